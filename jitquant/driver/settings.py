"""The options of ``quantize``, checked before any work starts."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ..config import Config, as_rules
from ..config.feasibility import check_linear_bits
from ..custom import CustomModules
from ..passes import pipelines
from ..passes.backend.deployment import Runtime, parse_version
from ..passes.backend.target import Target
from ..passes.errors import ConfigError
from ..passes.program.options import Options
from ..passes.program.runner import Dump
from ..passes.targets import registry
from .budget import Budget, Metric

EFFORTS = ("normal", "high")
WEIGHT_BITS = (8, 4)


@dataclass
class Settings:
    """See ``quantize`` for what each means."""

    target: str = "auto"
    config: Config = ()
    custom_modules: CustomModules | None = None
    cost_model: bool = True
    tune: bool = False
    effort: str = "normal"
    weight_bits: int = 8
    quantized_dtypes: bool = True
    oldest_torch: str | None = None
    skip_passes: Iterable[str] = ()
    repair: bool = True
    evaluate: Metric | None = None
    max_drop: float | None = None
    min_sqnr: float | None = None
    save_recipe: str | os.PathLike[str] | None = None
    distributed: bool = False
    preserved_attrs: Iterable[str] = ()
    progress: bool = False
    dump: Dump | None = None
    budget: Budget = field(init=False)

    def __post_init__(self) -> None:
        self.skip_passes, self.preserved_attrs = _names(self.skip_passes), _names(self.preserved_attrs)
        self.config = as_rules(self.config)
        self.budget = Budget(self.evaluate, self.max_drop, self.min_sqnr)
        if self.effort not in EFFORTS:
            raise ConfigError(f"effort is one of {', '.join(EFFORTS)}, not {self.effort!r}.")
        if type(self.weight_bits) is not int or self.weight_bits not in WEIGHT_BITS:
            raise ConfigError(f"weight_bits is 8 or 4, not {self.weight_bits!r}.")
        if unknown := [name for name in self.skip_passes if name not in pipelines.OPTIONAL]:
            raise ConfigError(
                f"{unknown[0]!r} cannot be skipped. These can: {', '.join(pipelines.OPTIONAL)}."
            )
        if self.tune and not self.cost_model:
            raise ConfigError(
                "tune=True times what the cost model would estimate, so it needs cost_model=True."
            )
        if self.distributed and (self.tune or self.budget):
            raise ConfigError(
                "With tune or an accuracy budget, each rank would decide from its own samples and get "
                "another result. Use prepare, calibrate and sync_calibration, then quantize on one rank."
            )
        if self.save_recipe is not None and not Path(self.save_recipe).resolve().parent.is_dir():
            raise ConfigError(f"The recipe cannot be written to {self.save_recipe}: there is no such folder.")

    def chosen_target(self) -> Target:
        oldest = None if self.oldest_torch is None else parse_version(self.oldest_torch)
        target = registry.find(self.target, Runtime(oldest, self.quantized_dtypes))
        if self.weight_bits != 8:
            check_linear_bits(target, self.weight_bits, f"weight_bits={self.weight_bits}")
        # A library that is missing should show before any time goes into calibration.
        if target.library is not None:
            target.library.load()
        return target

    def options(self) -> Options:
        return Options(
            float(self.cost_model),
            frozenset(self.skip_passes),
            grams=self.effort == "high",
            weight_bits=self.weight_bits,
        )

    def may_repair(self) -> bool:
        """A budget, or fewer bits, says what accuracy the user wants."""
        return self.repair and not self.budget and self.weight_bits == 8

    def needs_samples(self) -> str | None:
        """The option, if any, that cannot work without calibration data."""
        asked = {"tune": self.tune, "min_sqnr": self.min_sqnr is not None, "distributed": self.distributed}
        return next((name for name, is_set in asked.items() if is_set), None)


def _names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
