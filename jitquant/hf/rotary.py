"""Rotary embeddings whose frequencies depend on the length of the sequence: LongRoPE and dynamic RoPE.

transformers keeps the current frequencies in a buffer, which a trace cannot follow.
"""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from ..runtime.extras import require

_LENGTH_DEPENDENT = ("longrope", "dynamic")


@contextlib.contextmanager
def without_state(model: nn.Module) -> Iterator[None]:
    """Have each such embedding compute its frequencies from the positions alone."""
    with contextlib.ExitStack() as patches:
        for module in model.modules():
            if _depends_on_length(module):
                forward = functools.partial(_embedded, module)
                patches.enter_context(mock.patch.object(module, "forward", forward))
        yield


def depends_on_length(model: nn.Module) -> bool:
    """Whether a token's keys depend on how many later tokens are read in the same pass."""
    return any(map(_depends_on_length, model.modules()))


def _depends_on_length(module: nn.Module) -> bool:
    return any(kind in _LENGTH_DEPENDENT for kind in _kinds(module).values())


def short_positions(model: Any) -> int:
    """The length past which the model's own ``generate`` computes all keys again, as Phi-3 does; else 0."""
    original = require("transformers", "hf").GenerationMixin.prepare_inputs_for_generation
    is_long = any("longrope" in _kinds(module).values() for module in model.modules())
    if is_long and type(model).prepare_inputs_for_generation is not original:
        return getattr(model.config, "original_max_position_embeddings", None) or 0
    return 0


def _kinds(module: nn.Module) -> dict[str | None, str]:
    """The kind of embedding for each type of layer. A model whose layers are alike has no such types."""
    kinds = getattr(module, "rope_type", {})
    return kinds if isinstance(kinds, dict) else {None: kinds}


def _embedded(module: Any, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
    kind, fixed = _kinds(module)[layer_type], copy.copy(module)
    prefix, options = (f"{layer_type}_", {"layer_type": layer_type}) if layer_type else ("", {})
    if kind in _LENGTH_DEPENDENT:
        length, config = position_ids.max() + 1, module.config
        if kind == "longrope":
            parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
            limit = parameters["original_max_position_embeddings"]
        else:
            limit = module.original_max_seq_len
        compute = require("transformers.modeling_rope_utils", "hf").ROPE_INIT_FUNCTIONS[kind]
        long, _ = compute(config, seq_len=limit + 1 if kind == "longrope" else length, **options)
        frequencies = torch.where(length > limit, long, getattr(module, f"{prefix}original_inv_freq"))
        fixed._buffers = module._buffers | {f"{prefix}inv_freq": frequencies}
        fixed.rope_type = {layer_type: "default"} if layer_type else "default"
    return type(module).forward(fixed, x, position_ids, **options)
