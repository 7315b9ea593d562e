"""An extra file in a result's archive, with the shapes and dtypes of its samples but none of their data.

With it the result can be timed or exported later without samples.
"""

import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.jit import ScriptModule

from . import archives
from .calls import Call
from .distinct_shapes import one_of_each_shape

# The shape and the dtype's name of each argument.
Signature = list[tuple[list[int], str]]

_FILE = "jitquant_shapes.json"
_FORMAT = 1


def for_samples(model: ScriptModule, samples: Mapping[str, Sequence[Any]] | None) -> dict[str, bytes]:
    firsts, others = {}, {}
    for method, items in (samples or {}).items():
        first, *rest = map(_signature, one_of_each_shape(model, method, items))
        if first:
            firsts[method], others[method] = first, list(filter(None, rest))
    note = json.dumps({"format": _FORMAT, "methods": firsts, "other_shapes": others})
    return {_FILE: note.encode()} if firsts else {}


def _signature(call: Call) -> Signature:
    """This is empty if another kind of value comes before a tensor."""
    leading = list(itertools.takewhile(torch.is_tensor, call.args))
    if len(leading) < sum(map(torch.is_tensor, call.args)):
        return []
    return [(list(x.shape), str(x.dtype).removeprefix("torch.")) for x in leading]


def read(archive: Path) -> dict[str, list[Signature]]:
    note = json.loads(archives.extra_files(archive).get(_FILE, "{}"))
    if note.get("format") != _FORMAT:
        return {}
    others = note.get("other_shapes", {})
    return {method: [first, *others.get(method, [])] for method, first in note["methods"].items()}
