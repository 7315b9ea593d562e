"""Makes the tables of the README and the docs from the file of results.

A page asks for one with two lines, ``<!-- benchmark: NAME -->`` and ``<!-- end -->``. The table goes between
them.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
RESULTS = Path(__file__).with_name("results.json")
MARKED = re.compile(r"^(<!-- benchmark: (\S+) -->\n).*?^(<!-- end -->)", re.DOTALL | re.MULTILINE)

FLOAT, DEFAULT, TURBO = "Float", "jitquant", "jitquant turbo"
# The ways in which the batches suite feeds its texts, and their headings.
FEEDS = {"single": "Alone, ms", "arrival": "As they arrive, ms", "by_length": "By length, ms"}
CHAT_JOBS = {
    "prompt512": "Prompt of 512, ms",
    "prompt2048": "Of 2,048, ms",
    "token": "A token, ms",
    "token2048": "After 2,048, ms",
    "batch8": "In a batch of 8, ms",
    "rewrite": "In a rewrite, ms",
}
TIMES = {"ms": "Time, ms", **FEEDS, **CHAT_JOBS}

# The median in milliseconds, and the ``low`` and ``high`` ends of the spread.
Timing = dict[str, float]
# One model's figures, by quantizer.
Rows = dict[str, dict[str, Any]]
# The setup, and for each suite the rows of each model.
Results = dict[str, Any]


def milliseconds(value: float) -> str:
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def with_spread(timing: Timing) -> str:
    return "{} ({} to {})".format(*(milliseconds(timing[key]) for key in ("median", "low", "high")))


def speedup(ours: Timing, theirs: Timing) -> str:
    if ours["low"] <= theirs["high"] and theirs["low"] <= ours["high"]:
        return "level"
    return f"{theirs['median'] / ours['median']:.2f}x"


def speedup_in(rows: Rows, name: str, key: str = "ms") -> str | None:
    """The speed of one of jitquant's results over the fastest row that is not jitquant's."""
    others = [row[key] for other, row in rows.items() if not other.startswith(DEFAULT) and key in row]
    if not (others and name.startswith(DEFAULT)):
        return None
    return speedup(rows[name][key], min(others, key=lambda timing: timing["median"]))


COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    **{
        column: form
        for key, heading in TIMES.items()
        for column, form in ((key, (heading, with_spread)), (f"{key} speedup", ("Speed-up", str)))
    },
    "file_mb": ("Size, MB", "{:.0f}".format),
    "sqnr": ("SQNR, dB", "{:.1f}".format),
    "kl": ("KL", "{:.4f}".format),
    "agreement": ("Agreement", "{:.1%}".format),
    "cosine": ("Cosine", "{:.4f}".format),
    "cpu_seconds": ("To quantize, s", "{:.0f}".format),
    "peak_mb": ("Peak memory, MB", "{:.0f}".format),
    "kept_mb": ("Kept memory, MB", "{:.0f}".format),
}


def markdown(labels: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The columns of ``figures`` come last, and are aligned to the right."""
    rule = ["---"] * len(labels) + ["--:"] * len(figures)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in ([*labels, *figures], rule, *rows))


def suite_table(suite: str, results: Results) -> str:
    """A line for each model and quantizer, and a column for each kind of figure that the suite has."""
    lines = [
        (
            [model if index == 0 else "", name],
            row | {f"{key} speedup": speedup_in(rows, name, key) for key in TIMES},
        )
        for model, rows in results.get(suite, {}).items()
        for index, (name, row) in enumerate(rows.items())
    ]
    keys = [key for key in COLUMNS if any(row.get(key) is not None for _, row in lines)]
    cells = (
        [*labels, *("" if row.get(key) is None else COLUMNS[key][1](row[key]) for key in keys)]
        for labels, row in lines
    )
    return markdown(["Model", "Quantizer"], [COLUMNS[key][0] for key in keys], cells)


def machine(setup: dict[str, Any]) -> str:
    threads = f"{setup['threads']} thread{'s' * (setup['threads'] > 1)}"
    notice = " **These figures are from a smoke test, and mean nothing.**" * setup["smoke"]
    return f"Measured on {threads} of this CPU: {setup['cpu']}, with `{setup['isa']}`.{notice}"


def setup_list(results: Results) -> str:
    setup, sizes = results["setup"], results["setup"]["sizes"]
    return "\n".join(
        [
            f"- {machine(setup)}",
            f"- Versions: {', '.join(f'{name} {version}' for name, version in setup['versions'].items())}.",
            f"- Data: {setup['data']}.",
            "- Calibration takes {calibration_images} images or {calibration_passages} passages. Accuracy is "
            "measured on {test_images} other images or {test_passages} other passages.".format(**sizes),
            "- Timings have {rounds} rounds, or {slow_rounds} for batches, generation and loading.".format(
                **sizes
            ),
        ]
    )


def headline(results: Results) -> str:
    def cell(row: dict[str, Any]) -> str:
        return f"{milliseconds(row['ms']['median'])} ms" + (
            f", {row['sqnr']:.0f} dB" if "sqnr" in row else ""
        )

    models = results.get("peers", {})
    lines = (
        [model, *map(cell, rows.values()), str(speedup_in(rows, TURBO))] for model, rows in models.items()
    )
    table = markdown(["Model"], [*next(iter(models.values()), ()), "Turbo over the fastest peer"], lines)
    legend = "Each cell has the time of one call, and the SQNR against float."
    return f"{table}\n\n{legend}\n{machine(results['setup'])}"


TABLES: dict[str, Callable[[Results], str]] = {
    "headline": headline,
    "setup": setup_list,
    **{
        suite: partial(suite_table, suite)
        for suite in ("peers", "batches", "commands", "generation", "chat", "loading")
    },
}


def read(path: Path = RESULTS) -> Results:
    return json.loads(path.read_text())


def pages() -> list[Path]:
    """The README, and every page of the manual."""
    return [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def filled(page: str, results: Results) -> str:
    return MARKED.sub(lambda marks: f"{marks[1]}\n{TABLES[marks[2]](results)}\n\n{marks[3]}", page)


def rewrite_pages() -> None:
    results = read()
    for page in pages():
        old = page.read_text("utf-8")
        if (new := filled(old, results)) != old:
            page.write_text(new, "utf-8")
