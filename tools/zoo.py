"""Quantizes real architectures, and runs each result in a process that has not imported jitquant.

It prints the zoo's table in docs/benchmarks.md, and fails if any model does, or is far from its float form.
"""

import argparse
import itertools
import math
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.jit import ScriptModule
from zoo_models import MODELS, QUICK

import jitquant
from jitquant.passes import torchscript
from jitquant.passes.targets.registry import active_engine
from jitquant.reports.summary import plan_of
from jitquant.runtime.closeness import POOR_SQNR
from jitquant.runtime.engines import engine_of

COLUMNS = (
    "Model", "Multiply-adds quantized", "Weight bytes quantized", "SQNR, dB", "File, MB", "Speed-up",
    "Seconds",
)  # fmt: skip

# A detector's archive needs torchvision's own ops, as its float form did.
STOCK_TORCH = """
import sys, torch
from torch.jit._serialization import load
torch.set_num_threads(1)
archive, record, engine, *imports = sys.argv[1:]
for name in imports:
    __import__(name)
torch.backends.quantized.engine = engine
model = load(archive)
with torch.no_grad():
    for arguments, expected in torch.load(record):
        torch.testing.assert_close(model(*arguments), expected, rtol=1e-3, atol=1e-3)
assert "jitquant" not in sys.modules
"""


def speed_up(model: ScriptModule, quantized: ScriptModule, arguments: tuple[Any, ...]) -> float:
    """Over the frozen float model, by the best of a few calls in turn."""
    best = {torchscript.freeze(model.eval()): math.inf, quantized: math.inf}
    for _, candidate in itertools.product(range(8), best):
        start = time.process_time()
        candidate(*arguments)
        best[candidate] = min(best[candidate], time.process_time() - start)
    before, after = best.values()
    return before / after


def row(name: str, target: str, folder: Path) -> str:
    torch.manual_seed(0)
    model, samples = MODELS[name]()
    start = time.process_time()
    quantized = jitquant.quantize(model, samples, target=target)
    seconds = time.process_time() - start

    comparison = jitquant.compare(model, quantized, samples, layers=False)
    if comparison.sqnr is None or comparison.sqnr < POOR_SQNR:
        raise AssertionError(f"the result is far from the float model:\n{comparison}")

    original, archive, record = (folder / file for file in ("float.pt", "int8.pt", "record.pt"))
    model.save(original)
    quantized.save(archive)
    torch.save([(arguments, quantized(*arguments)) for arguments in samples[:3]], record)
    plan = plan_of(quantized)
    imports = {decision.kind.partition("::")[0] for decision in plan.decisions.values()} & {"torchvision"}
    command = [sys.executable, "-W", "ignore", "-c", STOCK_TORCH, archive, record]
    finished = subprocess.run(
        [*command, engine_of(quantized) or active_engine(), *imports], capture_output=True, text=True
    )
    if finished.returncode:
        raise AssertionError(f"stock torch ended with status {finished.returncode}:\n{finished.stderr}")

    macs, weights = (plan.quantized_share(measure) or 0 for measure in ("macs", "weight_bytes"))
    if not weights:
        raise AssertionError("nothing was quantized")
    sizes = " to ".join(f"{path.stat().st_size / 1e6:.1f}" for path in (original, archive))
    gain = speed_up(model, quantized, samples[0])
    cells = name, f"{macs:.1%}", f"{weights:.1%}", f"{comparison.sqnr:.1f}", sizes, f"{gain:.2f}"
    return f"| {' | '.join(cells)} | {seconds:.0f} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"default: {', '.join(MODELS)}")
    parser.add_argument("--quick", action="store_true", help="only a few that need no download")
    parser.add_argument("--target", default="auto")
    options = parser.parse_args()
    if unknown := set(options.names) - set(MODELS):
        parser.error(f"the zoo has no {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", jitquant.JitquantWarning)
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    failures = 0
    for name in options.names or (QUICK if options.quick else MODELS):
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            try:
                print(row(name, options.target, Path(folder)), flush=True)
            except Exception:
                failures += 1
                print(f"{name} failed:\n{traceback.format_exc()}", file=sys.stderr)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
