"""One assignment of precisions, with its plan, and on demand its module and that module's errors."""

import functools
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from torch.jit import ScriptModule

from ..metrics.judge import Verdict
from ..metrics.output_error import Errors
from ..passes import Program, pipelines, run, torchscript
from ..passes.bridge import assembler, process, scratch_weights
from ..passes.log import timed
from ..passes.ops import table
from ..passes.program import manifest
from ..passes.program.runner import Dump
from ..passes.quant.precision import Precision
from ..passes.quant.request import Origin, Request
from ..runtime.archive_formats import File
from . import phases
from .validator import Validator


@dataclass
class Trial:
    """Holds the program at three points: as ``measured``, with its precisions ``chosen``, and planned."""

    measured: Program
    chosen: Program
    program: Program
    validator: Validator
    dump: Dump | None = None
    debug: bool = False

    @classmethod
    def of(cls, measured: Program, chosen: Program, validator: Validator, dump: Dump | None) -> "Trial":
        program = chosen.copy()
        run(program, pipelines.PLAN, dump)
        return cls(measured, chosen, program, validator, dump)

    def raising(self, raised: Mapping[str, Request], dump: Dump | None = None) -> "Trial":
        """The trial in which these layers have other precisions, and all others keep theirs.

        Each layer is fixed as a recipe would fix it, and the rest is chosen anew. So a recipe replays it
        exactly.
        """
        chosen = self.measured.copy()
        for name, node in self.chosen.named_nodes().items():
            present, op_def = self.chosen.requests.get(name), table.lookup(node)
            if not (present and present.is_automatic and op_def and op_def.weights) or op_def.refusal(node):
                continue
            new = raised.get(name, present)
            if new.precision is not Precision.STATIC_WITH_FALLBACK:
                request = chosen.requests[name].at(new.precision, new.reason)
                origin = Origin.FLOAT_RULE if new.precision is Precision.FLOAT else Origin.RULE
                chosen.requests[name] = replace(request, weight_format=new.weight_format, origin=origin)
        run(chosen, pipelines.CHOOSE, dump)
        return Trial.of(self.measured, chosen, self.validator, dump)

    @functools.cached_property
    def module(self) -> ScriptModule:
        with timed("building"):
            return phases.finish(self.program.copy(), self.debug, self.dump)

    @functools.cached_property
    def errors(self) -> Errors:
        # This reads every float weight, so it comes before the module takes its memory.
        self.validator.run_float_model()
        saving = assembler.saved(self.take_module(), self.program.max_archive_bytes())
        with timed("validation"):
            return self.validator.errors_of_saved(lambda: self._reloaded(saving), self.program)

    def _reloaded(self, saving: AbstractContextManager[File]) -> ScriptModule:
        """The copy takes the place of a large module, so that only one is in memory."""
        with saving as archive:
            loaded: ScriptModule = torchscript.load(archive)
        vars(self).setdefault("module", loaded)
        return loaded

    @functools.cached_property
    def is_large(self) -> bool:
        return scratch_weights.is_large(self.measured.max_archive_bytes())

    def take_module(self) -> ScriptModule:
        """The module, which the trial no longer holds if it is large."""
        module = self.module
        if self.is_large:
            self.release()
        return module

    @property
    def verdicts(self) -> list[Verdict]:
        """How each output stands to the tolerance of repair, the worst first."""
        return self.validator.verdicts(self.errors)

    def check(self) -> None:
        """Raise if the module is broken, and warn if it is merely far from the float model."""
        if unusable := self.validator.unusable(self.errors, self.program):
            self.validator.find_fault(self.program, unusable)
            self.validator.warn(self.program, unusable)

    def note_repair(self, summary: str) -> None:
        self.program.plan.repair = summary
        if "module" in vars(self):
            manifest.note_repair(self.module, summary)

    def release(self) -> None:
        """Free the module's memory. It would be built again."""
        vars(self).pop("module", None)
        if self.is_large:
            process.release_garbage()
