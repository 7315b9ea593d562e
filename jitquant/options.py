"""The options of ``quantize``. The command's flags are made from this class too."""

import inspect
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from torch.jit import ScriptModule

from .config import Config, as_rules
from .config.feasibility import check_linear_bits
from .custom import CustomModules
from .passes import pipelines
from .passes.backend.deployment import Runtime, parse_version
from .passes.backend.target import Target
from .passes.errors import ConfigError
from .passes.program.runner import Dump
from .passes.program.settings import PassSettings
from .passes.targets import registry

_Value = TypeVar("_Value")
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _option(default: _Value, meaning: str, flag: str = "", choices: tuple[Any, ...] = ()) -> _Value:
    """``flag`` is how the command spells the option, with a placeholder for its value if it takes one."""
    return field(default=default, metadata={"meaning": meaning, "flag": flag, "choices": choices})


@dataclass(kw_only=True)
class Options:
    """The keyword arguments of ``quantize`` and ``explain``. They are checked before any work starts."""

    target: str = _option("auto", "Where the result will run.", "--target NAME")
    config: Config = _option(
        (),
        "Rules, a qconfig_dict, a QConfigMapping or a recipe file. What it leaves out is automatic.",
        "--config RECIPE.json",
    )
    custom_modules: CustomModules | None = _option(
        None, "Your own classes, as {Float: (Observed, Quantized)}."
    )
    cost_model: bool = _option(True, "Leave in float the ops that int8 would slow down.", "--no-cost-model")
    tune: bool = _option(False, "Time candidates on this machine, in place of estimating.", "--tune")
    effort: str = _option(
        "normal", '"high" spends time and memory on accuracy.', "--effort LEVEL", ("normal", "high")
    )
    weight_bits: int = _option(
        8, "4 gives most linear layers 4-bit weights, on the turbo target.", "--weight-bits BITS", (8, 4)
    )
    quantized_dtypes: bool = _option(
        True, "Let the result hold and create quint8 and qint8 tensors.", "--no-quantized-dtypes"
    )
    oldest_torch: str | None = _option(
        None, "The oldest torch that must load the result, such as 2.7.", "--oldest-torch VERSION"
    )
    skip_passes: Iterable[str] = _option((), "Optional passes to switch off.", "--skip-passes A,B")
    repair: bool = _option(
        True, "Raise the precision of layers until the outputs are within tolerance.", "--no-repair"
    )
    min_sqnr: float | None = _option(
        None, "The least SQNR of each output on calibration samples, in decibels.", "--min-sqnr DB"
    )
    evaluate: Callable[[ScriptModule], float] | None = _option(None, "Scores a model; higher is better.")
    max_drop: float | None = _option(None, "How far that score may fall below the float model's.")
    save_recipe: str | os.PathLike[str] | None = _option(
        None, "A file to write the decisions to, which config can replay.", "--save-recipe RECIPE.json"
    )
    distributed: bool = _option(False, "Combine what all ranks of the default process group observe.")
    preserved_attrs: Iterable[str] = _option((), "Attributes to keep in the result.", "--preserve A,B")
    debug: bool = _option(False, "Give the reference graph: float ops between quantize and dequantize.")
    progress: bool = _option(False, "Show a progress bar, if stderr is a terminal.")
    dump: Dump | None = _option(None, "Is called after each pass with its name and the IR.")

    def __post_init__(self) -> None:
        self.skip_passes, self.preserved_attrs = _names(self.skip_passes), _names(self.preserved_attrs)
        self.config = as_rules(self.config)
        for name, option in self.__dataclass_fields__.items():
            value, choices = getattr(self, name), option.metadata["choices"]
            if choices and (type(value) is not type(option.default) or value not in choices):
                raise ConfigError(f"{name} is {' or '.join(map(str, choices))}, not {value!r}.")
        if unknown := [name for name in self.skip_passes if name not in pipelines.OPTIONAL]:
            raise ConfigError(
                f"{unknown[0]!r} cannot be skipped. These can: {', '.join(pipelines.OPTIONAL)}."
            )
        if self.tune and not self.cost_model:
            raise ConfigError(
                "tune=True times what the cost model would estimate, so it needs cost_model=True."
            )
        if self.save_recipe is not None and not Path(self.save_recipe).resolve().parent.is_dir():
            raise ConfigError(f"The recipe cannot be written to {self.save_recipe}: there is no such folder.")
        self._check_budget()

    def _check_budget(self) -> None:
        has_neither = self.evaluate is None and self.max_drop is None
        if not (has_neither or (callable(self.evaluate) and self.max_drop is not None)):
            raise ConfigError(
                "evaluate and max_drop go together: a function that gives a model's score, higher being "
                "better, and how far the score may fall."
            )
        for name, limit in (("max_drop", self.max_drop), ("min_sqnr", self.min_sqnr)):
            if limit is not None and not (isinstance(limit, int | float) and math.isfinite(limit)):
                raise ConfigError(f"{name} must be a finite number, not {limit!r}.")
        if self.distributed and (self.tune or self.has_budget):
            raise ConfigError(
                "With tune or an accuracy budget, each rank would decide from its own samples and get "
                "another result. Use prepare, calibrate and sync_calibration, then quantize on one rank."
            )

    @property
    def has_budget(self) -> bool:
        return self.max_drop is not None or self.min_sqnr is not None

    @property
    def has_low_bits(self) -> bool:
        return self.weight_bits < 8 or any(rule.bits < 8 for rule in as_rules(self.config))

    def chosen_target(self) -> Target:
        oldest = None if self.oldest_torch is None else parse_version(self.oldest_torch)
        target = registry.find(self.target, Runtime(oldest, self.quantized_dtypes))
        if self.weight_bits != 8:
            check_linear_bits(target, self.weight_bits, f"weight_bits={self.weight_bits}")
        # A library that is missing should show before any time goes into calibration.
        if target.library is not None:
            target.library.load()
        return target

    def for_passes(self) -> PassSettings:
        grams = self.effort == "high"
        return PassSettings(
            float(self.cost_model),
            frozenset(self.skip_passes),
            grams,
            self.weight_bits,
            progress=self.progress,
        )


def takes_options(function: _Function) -> _Function:
    """Have ``help`` and ``inspect.signature`` list each option in place of a function's ``**options``."""
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    options = (
        each
        for name, each in inspect.signature(Options).parameters.items()
        if name not in signature.parameters
    )
    vars(function)["__signature__"] = signature.replace(parameters=[*own, *options])
    return function


def _names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
