"""The suite on the jobs of a chat model: long prompts, long contexts, batches, and answers that repeat."""

import functools
import timeit
from collections.abc import Callable

import torch
from torch import Tensor

import jitquant
from jitquant.runtime.timers import time_interleaved

from . import commands, measures
from .tables import Rows
from .workload import Workload

BATCH = 8


def measure(name: str, workload: Workload) -> Rows:
    tokenizer, passages = commands.MODELS[name].processor, workload.passages().test
    text = torch.tensor(tokenizer(" ".join(passages * (1 + 64 // len(passages)))).input_ids)

    def asked(question: str) -> Tensor:
        chat = [{"role": "user", "content": question}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids

    # Each job's prompts, and the tokens that follow their first. With none, the prompt itself is timed.
    jobs = {
        "prompt512": (text[None, :512], 0),
        "prompt2048": (text[None, :2048], 0),
        "token": (asked("Explain the tides."), commands.NEW_TOKENS),
        "token2048": (text[None, :2048], 3 * commands.NEW_TOKENS),
        "batch8": (text[: BATCH * 64].view(BATCH, -1), commands.NEW_TOKENS),
        "rewrite": (asked(f"Fix the punctuation of this text:\n{passages[0]}"), commands.NEW_TOKENS),
    }
    models = {
        variant: jitquant.load(path) for variant, (path, _) in commands.quantized(name, workload).items()
    }
    rows: Rows = {variant: {} for variant in models}
    for job, (prompts, count) in jobs.items():
        timers = {
            (variant, tokens): _timer(model, prompts, 1 + tokens)
            for variant, model in models.items()
            for tokens in {0, count}
        }
        rounds = time_interleaved(list(timers.values()), workload.sizes.slow_rounds)
        seconds = dict(zip(timers, map(torch.tensor, rounds), strict=True))
        for variant in models:
            first, whole = seconds[variant, 0], seconds[variant, count]
            each = (whole - first) / (count * len(prompts)) if count else first
            rows[variant][job] = measures.timing_of(each.tolist())
    return rows


def _timer(model: torch.jit.ScriptModule, prompts: Tensor, tokens: int) -> Callable[[], float]:
    request = functools.partial(model.generate, prompts, max_new_tokens=tokens, end_tokens=[])
    return functools.partial(timeit.timeit, request, number=1)
