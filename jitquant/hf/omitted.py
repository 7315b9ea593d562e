"""Works out a text's mask and token types from its ids, for a caller who leaves them out."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..passes import torchscript
from . import tokenization

# The default of such an argument, as a 0-d tensor. A tensor, unlike None, is a default that Triton can load.
OMITTED = -1

Filler = Callable[[Tensor], Tensor]


def rules_for(tokenizer: Any, takes_pairs: bool, batches: Iterable[dict[str, Tensor]]) -> dict[str, Filler]:
    """For each optional input, a function that derives it from the ids. ``batches`` are for calibration."""
    texts = tokenization.probe_texts(tokenizer)
    options = {"padding": True, "return_attention_mask": True, "return_tensors": "pt"}
    singles = tokenizer(texts, **options)
    mask = _mask_rule(tokenizer, texts[0])
    if "token_type_ids" not in singles:
        return {"attention_mask": mask}

    def holds(rule: Filler, batches: Iterable[Any]) -> bool:
        return all(
            not ((rule(batch["input_ids"]) != batch["token_type_ids"]) * batch["attention_mask"]).any()
            for batch in batches
        )

    if takes_pairs and (separator := _separator(tokenizer, texts[0])) is not None:
        rule = functools.partial(_types_of_pairs, separator=separator, mask=mask)
        if holds(rule, [singles, tokenizer(texts, texts[::-1], **options)]):
            return {"attention_mask": mask, "token_type_ids": rule}
    if holds(torch.zeros_like, [singles]) and holds(torch.zeros_like, batches):
        return {"attention_mask": mask, "token_type_ids": torch.zeros_like}
    # The types are required. The mask may come before them, where it could have no default.
    return {}


def filler(rule: Filler, example: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """A function of an argument and the ids. It is scripted, so that a trace keeps its branch."""
    derived = torchscript.trace(lambda ids: rule(ids), example, check_trace=False)

    def filled(given: Tensor, ids: Tensor) -> Tensor:
        return derived(ids) if given.dim() == 0 else given

    scripted: Callable[[Tensor, Tensor], Tensor] = torchscript.script(filled)
    return scripted


def _mask_rule(tokenizer: Any, text: str) -> Filler:
    pad = tokenization.pad_id(tokenizer)
    if pad is None:
        return torch.ones_like
    ids, is_left = tokenizer(text)["input_ids"], tokenizer.padding_side == "left"
    # Some tokenizers pad with the token that they also end each text with.
    return functools.partial(_unpadded, pad=pad, is_left=is_left, own=int(ids[0 if is_left else -1] == pad))


def _unpadded(ids: Tensor, pad: int, is_left: bool, own: int) -> Tensor:
    """0 for the run of pad tokens at one end of each row, but for the ``own`` ones next to the text."""
    real, places = (ids != pad).long(), torch.ones_like(ids).cumsum(1)
    so_far = real.cumsum(1)
    if is_left:
        return (places > (so_far == 0).sum(1, keepdim=True) - own).long()
    length = (so_far - real < so_far[:, -1:]).sum(1, keepdim=True)
    return (places <= length + own).long()


def _separator(tokenizer: Any, text: str) -> int | None:
    """The special token that ends a text, and that a pair has two of."""
    single, pair = tokenizer(text)["input_ids"], tokenizer(text, text)["input_ids"]
    last: int = single[-1]
    return last if last in tokenizer.all_special_ids and pair.count(last) == 2 else None


def _types_of_pairs(ids: Tensor, separator: int, mask: Filler) -> Tensor:
    """1 after the first separator, in each row that ends with a later one."""
    real, ends = mask(ids), (ids == separator).long()
    before = ends.cumsum(1) - ends
    is_closed = ((before == ends.sum(1, keepdim=True)) * real).sum(1, keepdim=True) == 0
    return ((before > 0) & is_closed).long() * real
