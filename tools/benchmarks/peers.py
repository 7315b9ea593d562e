"""The suite that sets one call of a pretrained model beside the same call under other quantizers."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

import jitquant

from . import measures
from .contenders import CONTENDERS, Job
from .tables import FLOAT, Rows
from .workload import PASSAGE_WORDS, Split, Workload

CALLS_IN_A_TURN = 5


class Subject(NamedTuple):
    model: nn.Module
    inputs: Split[Tensor]
    is_transformer: bool
    gives_logits: bool


class TextModel(nn.Module):
    """A Hugging Face model that takes tokens, and gives its logits or the mean of its hidden states."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, ids: Tensor) -> Tensor:
        if self.net.can_generate():
            # With no mask, it looks for packed sequences by an op that ONNX lacks.
            return self.net(ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
        return self.net(ids).last_hidden_state.mean(1)


def image_model(checkpoint: str, workload: Workload) -> Subject:
    import timm

    model = timm.create_model(checkpoint, pretrained=True)
    return Subject(model, workload.images(), is_transformer=False, gives_logits=True)


def text_model(kind: str, checkpoint: str, workload: Workload) -> Subject:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    net = getattr(transformers, kind).from_pretrained(checkpoint, attn_implementation="eager")

    def tokens(texts: list[str]) -> list[Tensor]:
        ids = tokenizer(texts, truncation=True, max_length=PASSAGE_WORDS, return_tensors="pt").input_ids
        return list(ids.split(1))

    passages = workload.passages()
    inputs = Split(tokens(passages.calibration), tokens(passages.test))
    return Subject(TextModel(net), inputs, is_transformer=True, gives_logits=net.can_generate())


MODELS: dict[str, Callable[[Workload], Subject]] = {
    "ResNet-18": partial(image_model, "resnet18.a1_in1k"),
    "MobileNetV3": partial(image_model, "mobilenetv3_large_100.ra_in1k"),
    "MiniLM": partial(text_model, "AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),
    "DistilGPT-2": partial(text_model, "AutoModelForCausalLM", "distilbert/distilgpt2"),
}


def measure(name: str, workload: Workload) -> Rows:
    model, inputs, is_transformer, gives_logits = MODELS[name](workload)
    expected = list(map(model.eval(), inputs.test))
    rows: Rows = {}
    calls = {}
    with tempfile.TemporaryDirectory(dir=workload.scratch) as scratch:
        job = Job(Path(scratch, "float.pt"), [(x,) for x in inputs.calibration], is_transformer)
        jitquant.trace(model, inputs.calibration[0], check_trace=False).save(job.archive)
        for contender, build in CONTENDERS.items():
            (folder := Path(scratch, contender)).mkdir()
            run = build(job, folder)
            rows[contender] = {"file_mb": measures.megabytes(folder.iterdir())}
            if contender != FLOAT:
                pairs = zip(expected, map(run, inputs.test), strict=True)
                rows[contender] |= measures.accuracy(pairs, gives_logits)
            calls[contender] = partial(run, inputs.test[0])
        for contender, timing in measures.timings(calls, workload.sizes.rounds, CALLS_IN_A_TURN).items():
            rows[contender]["ms"] = timing
    return rows
