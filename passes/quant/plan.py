"""The plan: what happens to each op, and why. Plain data, which every later pass reads."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from .qparams import Channels, QParams
from .request import Scheme


@dataclass
class Decision:
    """One op, or a group of ops that become one kernel: this one and those named in ``fused``.

    ``inputs`` and ``output`` are keys of ``Plan.sites``. A static op with no ``output`` gives floats.
    ``reason`` says why the op did not get the scheme that was asked for. ``macs`` is the number of
    multiply-adds in one call, which is 0 without calibration. A ``rescaled`` layer's channels were
    equalized or smoothed, so its ranges and weights are not the float model's.
    """

    name: str
    kind: str
    path: str
    method: str
    scheme: Scheme = Scheme.FLOAT
    reason: str = ""
    fused: list[str] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    output: str | None = None
    kernel: str = ""
    macs: int = 0
    weight_bytes: int = 0
    per_row: bool = False
    rescaled: bool = False

    @property
    def last(self) -> str:
        """The op whose result is the group's."""
        return self.fused[-1] if self.fused else self.name


@dataclass
class Site:
    """A tensor that is held in 8 bits, and the float dtype that it had."""

    qparams: QParams
    dtype: str = "float32"

    def to_row(self) -> list[Any]:
        qparams = self.qparams
        return [qparams.scale, qparams.zero_point, qparams.top, self.dtype, *(qparams.channels or ())]

    @classmethod
    def from_row(cls, row: list[Any]) -> Site:
        scale, zero_point, top, dtype, *rest = row
        channels = Channels(rest[0], tuple(rest[1]), tuple(rest[2])) if rest else None
        return cls(QParams(scale, zero_point, top, channels=channels), dtype)


@dataclass
class Plan:
    """``oldest_torch`` is the first version that has the target's kernels, if that is known."""

    target: str = ""
    decisions: dict[str, Decision] = field(default_factory=dict)
    sites: dict[str, Site] = field(default_factory=dict)
    oldest_torch: str = ""

    def __str__(self) -> str:
        width = max(map(len, self.decisions), default=0)
        return "\n".join(
            f"{d.name:{width}}  {d.scheme}{''.join(f' + {name}' for name in d.fused)}"
            + (f" ({d.reason})" if d.reason else "")
            for d in self.decisions.values()
        )

    def quantized(self) -> list[Decision]:
        return [d for d in self.decisions.values() if d.scheme is not Scheme.FLOAT]

    def quantized_share(self, measure: str) -> float | None:
        """The share of ``macs`` or of ``weight_bytes`` that is not left in float."""
        total = sum(getattr(d, measure) for d in self.decisions.values())
        return sum(getattr(d, measure) for d in self.quantized()) / total if total else None

    def to_json(self) -> dict[str, Any]:
        """Decisions are rows under ``columns``, and a site is [scale, zero point, top, dtype, *channels]."""
        columns = list(Decision.__dataclass_fields__)
        return {
            "target": self.target,
            "oldest_torch": self.oldest_torch,
            "columns": columns,
            "decisions": [[getattr(d, column) for column in columns] for d in self.decisions.values()],
            "sites": {key: site.to_row() for key, site in self.sites.items()},
        }

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Plan:
        rows = [dict(zip(content["columns"], row, strict=True)) for row in content["decisions"]]
        decisions = [Decision(**{**row, "scheme": Scheme(row["scheme"])}) for row in rows]
        sites = {key: Site.from_row(row) for key, row in content["sites"].items()}
        by_name = {decision.name: decision for decision in decisions}
        return cls(content["target"], by_name, sites, content.get("oldest_torch", ""))
