"""The suite that times encoders on texts of mixed lengths, alone and in batches, beside other quantizers."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

import jitquant

from . import measures
from .contenders import CONTENDERS, Job, Runner
from .tables import DEFAULT, FEEDS, TURBO, Rows
from .workload import Workload

BATCH_SIZE, MOST_TOKENS = 32, 256
QUANTIZERS = ("ONNX Runtime", "OpenVINO", DEFAULT, TURBO)

Batch = tuple[Tensor, ...]


class Task(NamedTuple):
    """``text_of`` gives the part of a paragraph that the model reads."""

    checkpoint: str
    classifies: bool
    text_of: Callable[[str], str]


MODELS = {
    "DistilBERT": Task(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", True, lambda text: text.split(". ")[0]
    ),
    "MiniLM": Task("sentence-transformers/all-MiniLM-L6-v2", False, str),
}


class Encoder(nn.Module):
    """It gives a classifier's logits, or else the mean of the hidden states that are not padding."""

    def __init__(self, task: Task) -> None:
        import transformers

        super().__init__()
        kind = transformers.AutoModelForSequenceClassification if task.classifies else transformers.AutoModel
        self.net, self.classifies = kind.from_pretrained(task.checkpoint), task.classifies

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        output, weights = self.net(ids, mask)[0], mask.unsqueeze(-1).float()
        return output if self.classifies else (output * weights).sum(1) / weights.sum(1)


def measure(name: str, workload: Workload) -> Rows:
    import transformers

    task, paragraphs = MODELS[name], workload.paragraphs()
    model, tokenizer = Encoder(task).eval(), transformers.AutoTokenizer.from_pretrained(task.checkpoint)

    def batches(texts: list[str], size: int) -> list[Batch]:
        options = {"padding": True, "truncation": True, "max_length": MOST_TOKENS, "return_tensors": "pt"}
        coded = (tokenizer(texts[start : start + size], **options) for start in range(0, len(texts), size))
        return [(batch.input_ids, batch.attention_mask) for batch in coded]

    seen, texts = (list(map(task.text_of, part)) for part in (paragraphs.calibration, paragraphs.test))
    ordered = sorted(texts, key=lambda text: len(tokenizer.tokenize(text)))
    ways = batches(texts, 1), batches(texts, BATCH_SIZE), batches(ordered, BATCH_SIZE)
    feeds = dict(zip(FEEDS, ways, strict=True))
    # A trace of one text would leave out the mask.
    (example,) = batches(["a", "a longer text"], 2)
    with tempfile.TemporaryDirectory(dir=workload.scratch) as scratch:
        job = Job(Path(scratch, "float.pt"), batches(seen, 1), is_transformer=True, free=(model, example))
        jitquant.trace(model, example, check_trace=False).save(job.archive)
        runners = {each: CONTENDERS[each](job, Path(tempfile.mkdtemp(dir=scratch))) for each in QUANTIZERS}
    expected, rows = _results(model, feeds["arrival"]), {}
    for each, run in runners.items():
        pairs = zip(expected, _results(run, feeds["arrival"]), strict=True)
        rows[each] = {"sqnr": measures.accuracy(pairs, task.classifies)["sqnr"]}
    for feed, given in feeds.items():
        calls = {each: partial(_results, run, given) for each, run in runners.items()}
        for each, timing in measures.timings(calls, workload.sizes.slow_rounds, calls=1).items():
            rows[each][feed] = {key: round(ms / len(texts), 3) for key, ms in timing.items()}
    return rows


def _results(run: Runner, batches: list[Batch]) -> list[Tensor]:
    return [torch.clone(run(*batch)) for batch in batches]
