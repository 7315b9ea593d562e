"""Writes docs/reference/ops.md from the op table and the targets."""

from pathlib import Path

from jitquant.passes.backend.target import Kernel, Target
from jitquant.passes.ops import table
from jitquant.passes.ops.definition import Op, Worth
from jitquant.passes.quant.precision import Scheme
from jitquant.passes.targets import registry

PAGE = Path(__file__).resolve().parent.parent / "docs/reference/ops.md"

WHEN = {
    Worth.ALWAYS: "always",
    Worth.IF_ASKED: "under a qconfig, or after a quantized op",
    Worth.IF_AVAILABLE: "if every operand is quantized",
    Worth.IF_PRODUCED: "after a quantized op",
}

INTRODUCTION = """# Ops

`python tools/op_table.py` writes this page from the op table and the targets.

Other spellings are first rewritten into these ops: in-place forms, traced convolutions, string padding,
`addmm` and `matmul` with a constant, `relu6`, and the fused ops of `nn.MultiheadAttention` and
`nn.TransformerEncoderLayer`. A transposed convolution becomes an ordinary one and a shuffle, on every
target that has no kernel for it below. Any other op stays in float, and the plan gives the reason. The
`reference` target takes every entry."""


def grid(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def ops_by_entry(entries: list[Op]) -> str:
    rows = [
        [
            entry.name,
            ", ".join(f"`{kind.partition('::')[2]}`" for kind in sorted(entry.kinds)),
            WHEN[entry.worth] if Scheme.STATIC in entry.schemes else "never",
        ]
        for entry in entries
    ]
    return grid(["Entry", "`aten::` ops", "When it may be static"], rows)


def describe(kernel: Kernel | None) -> list[str]:
    if kernel is None:
        return ["none", "", ""]
    label = f"`{kernel.label}`" if "::" in kernel.label else kernel.label
    return [
        label,
        ", ".join(
            dict.fromkeys(" + ".join(x) for x in (*kernel.tails, *kernel.float_tails) if isinstance(x, tuple))
        ),
        "; ".join(dict.fromkeys(trap.reason for trap in kernel.traps)),
    ]


def kernels(entries: list[Op], targets: list[Target]) -> str:
    """Targets that agree share a row."""
    rows = []
    for entry in entries:
        for scheme in entry.schemes:
            groups: dict[tuple[str, ...], list[str]] = {}
            for target in targets:
                cells = describe(target.kernels.get((entry.name, scheme)))
                groups.setdefault(tuple(cells), []).append(target.name)
            for cells, names in groups.items():
                rows.append(
                    [entry.name, str(scheme), "all" if len(groups) == 1 else ", ".join(names), *cells]
                )
    return grid(["Entry", "Scheme", "Targets", "Kernel", "Fuses", "Not used where"], rows)


def page() -> str:
    entries = [entry for entry in table.op_defs() if all(kind.startswith("aten::") for kind in entry.kinds)]
    targets = [
        target for name in registry.names() if name != "auto" and (target := registry.find(name)).lowers
    ]
    sections = (
        INTRODUCTION,
        "## Entries",
        ops_by_entry(entries),
        "## Kernels by target",
        kernels(entries, targets),
    )
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
