"""What happens to each op, and why."""

from dataclasses import dataclass, field
from typing import Any

from .. import compiler, tracing
from ..options import Options, takes_options
from ..passes import pipelines, run
from ..passes.errors import ConfigError
from ..passes.program import manifest
from ..passes.quant.plan import Plan
from ..runtime import models
from ..runtime.feeding import Calibration
from . import braces, folding, text
from .summary import plan_of, summarize, totals

# A listing with no more lines than this is not folded.
_SCREEN_LINES = 50


@dataclass(frozen=True)
class ExplainedOp:
    """One op, with those ``fused`` into its kernel. ``reason`` says why it has no better scheme.

    ``precision`` refines ``scheme``, as in "dynamic-per-row". ``rounding`` mentions weights under 8 bits,
    and rotation.
    """

    name: str
    path: str
    method: str
    kind: str
    scheme: str
    kernel: str
    reason: str
    fused: tuple[str, ...]
    macs: int
    weight_bytes: int
    rounding: str
    precision: str


@dataclass(frozen=True, repr=False)
class Explanation:
    """The shares are those of multiply-adds and of float weight bytes that are quantized, if known.

    ``repair`` says which layers got a higher precision to bring the outputs within tolerance. As text, an
    explanation that would not fit a screen has its repeated blocks folded and its minor ops left out.
    """

    target: str
    dry_run: bool
    mac_share: float | None
    weight_share: float | None
    summary: tuple[str, ...]
    ops: tuple[ExplainedOp, ...]
    repair: str
    _plan: Plan = field(compare=False)

    @classmethod
    def _of(cls, plan: Plan, dry_run: bool) -> "Explanation":
        ops = tuple(
            ExplainedOp(
                d.name, d.path, d.method, d.kind, str(d.scheme), d.kernel, str(d.reason),
                (*d.fused, *d.members), d.macs, d.weight_bytes, folding.weight_notes(d), str(d.precision),
            )
            for d in plan.decisions.values()
        )  # fmt: skip
        shares = plan.quantized_share("macs"), plan.quantized_share("weight_bytes")
        return cls(plan.target, dry_run, *shares, tuple(summarize(plan, None)), ops, plan.repair, plan)

    def to_json(self) -> dict[str, Any]:
        return text.as_json(self)

    def in_full(self) -> str:
        """The text with a line for every op."""
        rows = [
            (
                " + ".join([op.name, *(braces.op_of(name) for name in op.fused)]),
                op.scheme,
                "; ".join(filter(None, (op.kernel, op.rounding, op.reason))),
            )
            for op in self.ops
        ]
        listing = text.table(("op", "scheme", "kernel, or why not"), rows)
        return f"{listing}\n\n{self._heading}" + "\n".join(map(text.printable, self.summary))

    def __repr__(self) -> str:
        in_full = self.in_full()
        if len(in_full.splitlines()) <= _SCREEN_LINES:
            return in_full
        # The folded listing counts the layers that stay in float, by reason.
        first, *rest = totals(self._plan)
        return folding.folded(list(self._plan.decisions.values()), [self._heading + first, *rest])

    @property
    def _heading(self) -> str:
        return f"{'Dry run for' if self.dry_run else 'Quantized for'} {self.target}: "


@takes_options
def explain(model: models.Model, calibration: Calibration | None = None, **options: Any) -> Explanation:
    """Each op's scheme and kernel, or the reason that it stays float.

    A quantized model carries this in its plan. For any other model this is a dry run of
    ``quantize``, which takes the same calibration data and options.
    """
    module, calibration = tracing.compiled(model, calibration, options.get("preserved_attrs", ()))
    if manifest.kind_of(module) is manifest.ModelKind.QUANTIZED:
        if calibration is not None or options.keys() - {"progress"}:
            raise ConfigError(
                "This model is quantized already, so data and options cannot change its plan. Leave them "
                "out, or give the float model."
            )
        return Explanation._of(plan_of(module), dry_run=False)
    program = compiler.decide(module, calibration, Options(**options)).program
    run(program, pipelines.DRY_RUN)
    return Explanation._of(program.plan, dry_run=True)
