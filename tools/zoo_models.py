"""The zoo's models. Each builder gives a compiled float model, and two sets of samples for it.

MobileNetV3-large, the language models and Silero are trained. The others have random weights and see
noise, so their figures show a change in the compiler, but not how accurate a trained model would be.
"""

import importlib.util
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import jitquant

Samples = list[tuple[Any, ...]]

SAMPLES, PHOTOGRAPHS = 4, 16
SENTENCES = (
    "The ferry left the harbour an hour late, and nobody on board seemed to mind.",
    "It is a slow, clumsy film with two good scenes.",
    "Add the flour a spoonful at a time, then let the dough rest overnight in a cold place.",
    "Prices rose by three per cent in March, the largest step since the survey began.",
)
HELD_OUT_SENTENCES = (
    "She repaired the old radio with a borrowed soldering iron, and it worked on the first try.",
    "What a warm, funny and generous piece of theatre this is.",
    "The river freezes in December, so the villagers cross it on foot until the thaw.",
    "I asked for a refund twice, and the shop never answered.",
    "Turn left at the library, and the station is the second building on your right.",
    "The match was dull, and the home side deserved to lose it.",
    "A leaf turns sunlight, water and carbon dioxide into sugar.",
    "Every chapter of this book is a delight, and I was sorry to reach the end.",
)


class Entry(NamedTuple):
    model: ScriptModule
    calibration: Samples
    held_out: Samples


def scripted(model: nn.Module, sample: Callable[[], tuple[Any, ...]], tests: int = SAMPLES) -> Entry:
    calibration, held_out = ([sample() for _ in range(count)] for count in (SAMPLES, tests))
    return Entry(jitquant.script(model.eval()), calibration, held_out)


def settled(model: nn.Module, images: Tensor) -> nn.Module:
    """Give the batch norms real statistics, without which an untrained net's signal dies out."""
    for module in model.eval().modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train().momentum = 1.0
        elif isinstance(module, nn.Linear) and not module.weight.any():
            module.reset_parameters()
    model(images)
    return model.eval()


def classifier(name: str) -> Entry:
    import torchvision

    model = settled(torchvision.models.get_model(name), torch.randn(2, 3, 224, 224))
    return scripted(model, lambda: (torch.randn(1, 3, 224, 224),))


def trained_classifier(checkpoint: str) -> Entry:
    import photographs
    import timm

    calibration, held_out = (
        [(photographs.imagenet_input(crop),) for crop in photographs.crops(names, PHOTOGRAPHS)]
        for names in (photographs.CALIBRATION, photographs.HELD_OUT)
    )
    model = timm.create_model(checkpoint, pretrained=True).eval()
    return Entry(jitquant.trace(model, calibration[0], check_trace=False), calibration, held_out)


class InAnyOrder(nn.Module):
    """A detector's scores and each coordinate of its boxes, sorted, as rounding reorders near ties."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, images: list[Tensor]) -> tuple[Tensor, Tensor]:
        found = self.net(images)[1][0]
        return found["scores"], found["boxes"].sort(0).values


def detector() -> Entry:
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    model = ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=5)
    # Each ReLU that cuts its input in half makes an untrained net magnify rounding. The detections would
    # then change by chance, and so would what repair does, from one CPU to the next.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.constant_(module.bias, 2.0)
    net = InAnyOrder(settled(model, torch.rand(4, 3, 320, 320)))
    # One box that is swapped for another is a large error, so it takes many samples to average them.
    return scripted(net, lambda: ([torch.rand(3, 320, 320)],), tests=24)


def double_conv(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)),
        *(nn.Conv2d(outputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)),
    )


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 64)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(double_conv, (3, *widths), widths))
        self.bottom = double_conv(widths[-1], 2 * widths[-1])
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[::-1])
        self.up = nn.ModuleList(double_conv(2 * width, width) for width in widths[::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            skips.append(block(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for grow, block in zip(self.grow, self.up):  # noqa: B905 (TorchScript has no strict)
            x = block(torch.cat([skips.pop(), grow(x)], 1))
        return self.head(x)


def unet() -> Entry:
    return scripted(settled(UNet(), torch.randn(2, 3, 96, 96)), lambda: (torch.randn(1, 3, 96, 96),))


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(5000, 128, padding_idx=0)
        self.lstm = nn.LSTM(128, 256, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(512, 17)

    def forward(self, words: Tensor, lengths: Tensor) -> Tensor:
        packed = pack_padded_sequence(self.words(words), lengths, batch_first=True, enforce_sorted=False)
        return self.head(pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0])


def tagger() -> Entry:
    return scripted(Tagger(), lambda: (torch.randint(5000, (8, 24)), torch.randint(4, 25, (8,))))


def perceptron(*widths: int) -> nn.Sequential:
    layers = map(nn.Linear, widths, widths[1:])
    return nn.Sequential(*(module for layer in layers for module in (layer, nn.ReLU())))


class DLRM(nn.Module):
    def __init__(self, tables: int = 8) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(10_000, 64, mode="sum") for _ in range(tables))
        self.bottom = perceptron(13, 512, 256, 64)
        self.top = perceptron(64 + math.comb(tables + 1, 2), 512, 256, 1)[:-1]

    def forward(self, dense: Tensor, ids: list[Tensor], offsets: list[Tensor]) -> Tensor:
        features = [self.bottom(dense)]
        for index, table in enumerate(self.tables):
            features.append(table(ids[index], offsets[index]))
        stacked = torch.stack(features, 1)
        pairs = torch.tril_indices(len(features), len(features), -1)
        products = torch.bmm(stacked, stacked.transpose(1, 2))[:, pairs[0], pairs[1]]
        return torch.sigmoid(self.top(torch.cat([features[0], products], 1)))


def dlrm() -> Entry:
    offsets = [torch.arange(0, 96, 3)] * 8
    return scripted(DLRM(), lambda: (torch.randn(32, 13), list(torch.randint(10_000, (8, 96))), offsets))


def encoder() -> Entry:
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 4)
    padding = torch.arange(32) >= torch.tensor([[32], [20]])
    return scripted(model, lambda: (torch.randn(2, 32, 256), None, padding))


class FirstOutput(nn.Module):
    """A Hugging Face model with tensors in and one tensor out, so that it can be traced."""

    def __init__(self, net: nn.Module, **options: Any) -> None:
        super().__init__()
        self.net, self.options = net, options

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.net(input_ids=ids, attention_mask=mask, **self.options)[0]


def language_model(kind: str, checkpoint: str, **options: Any) -> Entry:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    net = getattr(transformers, kind).from_pretrained(checkpoint, attn_implementation="eager")

    def samples(sentences: tuple[str, ...]) -> Samples:
        tokens = tokenizer(list(sentences), return_tensors="pt", padding="max_length", max_length=32)
        return list(zip(tokens["input_ids"].split(1), tokens["attention_mask"].split(1), strict=True))

    calibration = samples(SENTENCES)
    model = jitquant.trace(FirstOutput(net, **options).eval(), calibration[0], check_trace=False)
    return Entry(model, calibration, samples(HELD_OUT_SENTENCES))


def buzz(pitch: float) -> Samples:
    """A second of sound that swells like speech, in the chunks that Silero takes."""
    time = torch.arange(512 * 32) / 16000
    tone = sum(torch.sin(2 * math.pi * pitch * overtone * time) / overtone for overtone in range(1, 20))
    audio = 0.2 * tone * torch.sin(2 * math.pi * 2 * time) ** 2 + 0.01 * torch.randn_like(time)
    return [(chunk[None], 16000) for chunk in audio.split(512)]


def silero() -> Entry:
    """A stateful archive that comes without source."""
    package = importlib.util.find_spec("silero_vad")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("The zoo needs the silero-vad package.")
    model = jitquant.load(Path(package.origin).parent / "data" / "silero_vad.jit")
    return Entry(model, buzz(140), buzz(120) + buzz(170))


CLASSIFIERS = "resnet18 mobilenet_v2 mobilenet_v3_small efficientnet_b0 shufflenet_v2_x1_0 densenet121"

MODELS: dict[str, Callable[[], Entry]] = {
    **{name: partial(classifier, name) for name in (*CLASSIFIERS.split(), "convnext_tiny", "vit_b_32")},
    "mobilenet_v3_large": partial(trained_classifier, "mobilenetv3_large_100.ra_in1k"),
    "ssdlite": detector,
    "unet": unet,
    "lstm_tagger": tagger,
    "dlrm": dlrm,
    "transformer_encoder": encoder,
    "distilbert": partial(
        language_model,
        "AutoModelForSequenceClassification",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    ),
    "minilm": partial(language_model, "AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),
    "distilgpt2": partial(language_model, "AutoModelForCausalLM", "distilbert/distilgpt2", use_cache=False),
    "silero_vad": silero,
}

# These take a few minutes together.
QUICK = (
    "resnet18",
    "mobilenet_v2",
    "mobilenet_v3_large",
    "ssdlite",
    "unet",
    "lstm_tagger",
    "dlrm",
    "transformer_encoder",
    "minilm",
    "distilgpt2",
    "silero_vad",
)
