"""The stand-in for a model that runs in one call."""

import dataclasses
import functools
import typing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...passes.errors import ModelError
from .base import ModelStandIn, refuse_others, stand_in, transformers
from .stored import Stored

# What transformers assumes for a missing input. The result would derive it from the tokens.
_DEFAULTS = {"attention_mask": 1, "token_type_ids": 0}


def build(stored: Stored, folder: Path) -> Any:
    model = stand_in(EncoderStandIn, stored, folder)
    if model.can_generate():
        raise ModelError(f"{stored.name} holds a decoder without its cache. Quantize the model again.")
    return model


class EncoderStandIn(ModelStandIn):
    main_input_name: str
    original_class: Any

    @functools.cached_property
    def _inputs(self) -> list[str]:
        return self._stored.inputs

    def _outputs(self, given: dict[str, Any]) -> Any:
        inputs = {name: given.pop(name) for name in self._inputs if name in given}
        if "attention_mask" in given and given["attention_mask"].all():
            del given["attention_mask"]
        # The trace has these if the config asked for them.
        refuse_others({k: v for k, v in given.items() if not (k.startswith("output_") and self._has(k))})
        if self.main_input_name not in inputs:
            raise TypeError(f"{type(self).__name__} needs {self.main_input_name}.")
        for name, value in _DEFAULTS.items():
            if name in self._inputs and name not in inputs:
                inputs[name] = torch.full(inputs[self.main_input_name].shape[:2], value)
        outputs = _nested(self.script_module(**inputs))
        return _output_class(self.original_class, tuple(outputs))(**outputs)

    def _has(self, setting: str) -> bool:
        return bool(self._stored.json("config.json").get(setting))


def _nested(flat: dict[str, Tensor]) -> Any:
    """The inverse of the trace's keys, such as ``hidden_states.0``."""
    groups: dict[str, dict[str, Tensor]] = {}
    for key, tensor in flat.items():
        first, _, rest = key.partition(".")
        groups.setdefault(first, {})[rest] = tensor
    parts = {key: group[""] if "" in group else _nested(group) for key, group in groups.items()}
    return tuple(parts.values()) if all(map(str.isdigit, parts)) else parts


@functools.cache
def _output_class(original: Any, keys: tuple[str, ...]) -> Any:
    """The class that the original declares. Some declare none, or a wrong one."""
    declared = original.forward.__annotations__.get("return")
    for cls in (declared, *typing.get_args(declared)):
        if dataclasses.is_dataclass(cls) and {field.name for field in dataclasses.fields(cls)} >= set(keys):
            return cls
    fields = [(key, Any, None) for key in keys]
    return dataclasses.make_dataclass("Output", fields, bases=(transformers.utils.ModelOutput,))
