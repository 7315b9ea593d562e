"""What every stand-in has, and what those for the models of transformers add."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.jit import ScriptModule

from ...passes.bridge import assembler
from ...passes.errors import ConfigError
from ...runtime.extras import require
from ...runtime.files import write
from ..checkpoints import class_of
from ..pretrained import PROCESSOR_PARTS
from . import tasks
from .stored import Stored

transformers = require("transformers", "hf")


class StandIn:
    """Comes before the library's class among the bases. The result is no child, so nothing can convert it."""

    _stored: Stored

    @property
    def script_module(self) -> ScriptModule:
        """The result itself, as ``jitquant.load`` gives it."""
        return self._stored.module

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result with the config and processor that it was made with, as one file."""
        stored = self._stored
        with assembler.saved(stored.module, stored.max_bytes, stored.files) as archive:
            write(Path(path), archive)

    def save_pretrained(self, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError(
            'A quantized model has no float weights to save. Call save("model.pt"), and open that file with '
            "jitquant.load_pretrained."
        )

    def train(self, mode: bool = True) -> Any:
        if mode:
            raise ConfigError("A quantized model cannot be trained. Train the float one, and quantize again.")
        return super().train(False)  # type: ignore[misc]

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """``to``, ``cuda`` and ``half`` all come here."""
        probe = convert(torch.zeros(0, dtype=self.dtype, device=self.device))
        if (probe.device, probe.dtype) != (self.device, self.dtype):
            raise ConfigError(
                f"A quantized model takes float32 on the CPU, not {probe.dtype} on {probe.device}. Give a "
                'pipeline device="cpu".'
            )
        return self


class ModelStandIn(StandIn):
    """A subclass has ``_outputs``, which is given the arguments of ``forward`` that are not None."""

    config: Any
    processor: Any
    tokenizer: Any = None
    image_processor: Any = None
    feature_extractor: Any = None

    def __init__(self, stored: Stored, folder: Path, config: Any) -> None:
        # The model's own class would make its layers.
        transformers.PreTrainedModel.__init__(self, config)
        self._stored = stored
        vars(self).update(stored.processors(folder))
        self.train(False)

    def _outputs(self, given: dict[str, Any]) -> Any:
        raise NotImplementedError

    def pipeline(self, task: str | None = None, **options: Any) -> Any:
        """``transformers.pipeline`` with this model and its processor. The task defaults to the model's."""
        parts = {name: getattr(self, name) for name in PROCESSOR_PARTS}
        options = parts | {"device": "cpu"} | options
        return transformers.pipeline(tasks.for_pipeline(self, task), model=self, **options)


def stand_in(mixin: Any, stored: Stored, folder: Path) -> Any:
    config = stored.config(folder)
    return _subclass(mixin, class_of(transformers, stored.name, config))(stored, folder, config)


@functools.cache
def _subclass(mixin: Any, original: Any) -> Any:
    """It has the name and the signature of the original, as the libraries go by both."""
    _, *parameters = inspect.signature(original.forward).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]

    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, return_dict: bool | None = None, **kwargs: Any) -> Any:
        if len(args) > len(names) or not kwargs.keys().isdisjoint(names[: len(args)]):
            raise TypeError(f"{original.__name__} was given too many arguments, or one of them twice.")
        given = dict(zip(names, args, strict=False)) | kwargs
        outputs = self._outputs({name: value for name, value in given.items() if value is not None})
        return outputs if (self.config.return_dict if return_dict is None else return_dict) else outputs[:]

    return type(original.__name__, (mixin, original), {"forward": forward, "original_class": original})


def refuse_others(given: Mapping[str, Any]) -> None:
    """Raise if any of these arguments, which the result does not take, asks for something."""
    for name, value in given.items():
        if value is not None and value is not False:
            raise ConfigError(
                f"A quantized model does not take {name}, as it was traced without it. Leave it out, or use "
                "the float model."
            )
