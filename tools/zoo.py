"""Quantizes real architectures, and holds each result to the figures that are recorded in zoo.json.

A figure is the SQNR of the worst output, on samples that calibration did not see. There is one for the
defaults and one for repair=False, so that repair cannot hide a loss. The default result must also give no
warning, and must run in a process that has not imported jitquant.
"""

import argparse
import copy
import functools
import json
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import torch
from torch import Tensor
from torch.jit import ScriptModule
from zoo_models import MODELS, QUICK, Entry, Samples

import jitquant
from jitquant.testing import sqnr

RECORD = Path(__file__).with_name("zoo.json")
TARGETS = ("server", "turbo")
DECIBELS_ALLOWED = 2.0

Figures = dict[str, float]

STOCK_TORCH = """
import sys, torch
from torch.jit._serialization import load
torch.set_num_threads(1)
archive, calls, *libraries = sys.argv[1:]
for library in libraries:
    __import__(library) if library.isidentifier() else torch.ops.load_library(library)
model = load(archive)
with torch.no_grad():
    for arguments, expected in torch.load(calls):
        torch.testing.assert_close(model(*arguments), expected, rtol=1e-3, atol=1e-3)
assert "jitquant" not in sys.modules
"""


@functools.cache
def kernel_library() -> str:
    return subprocess.check_output([sys.executable, "-m", "jitquant", "library"], text=True).strip()


def check_in_stock_torch(result: ScriptModule, samples: Samples) -> None:
    explanation = jitquant.explain(result)
    # A detector's archive needs torchvision's own ops, as its float form did.
    libraries = {op.kind.partition("::")[0] for op in explanation.ops} & {"torchvision"}
    if explanation.target == "turbo":
        libraries.add(kernel_library())
    with tempfile.TemporaryDirectory() as folder:
        archive, calls = Path(folder, "result.pt"), Path(folder, "calls.pt")
        result.save(archive)
        loaded = jitquant.load(archive)
        torch.save([(arguments, loaded(*arguments)) for arguments in samples[:3]], calls)
        command = [sys.executable, "-W", "ignore", "-c", STOCK_TORCH, archive, calls, *libraries]
        finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        raise AssertionError(f"stock torch ended with status {finished.returncode}:\n{finished.stderr}")


def outputs(model: ScriptModule, samples: Samples) -> list[tuple[Tensor, ...]]:
    """Each output's values over all samples. A model with state is left in another one."""
    with torch.jit.optimized_execution(False):
        results = [model(*arguments) for arguments in samples]
    return list(zip(*(each if isinstance(each, tuple) else (each,) for each in results), strict=True))


def figures_of(entry: Entry, expected: list[tuple[Tensor, ...]], target: str) -> Figures:
    def figure(result: ScriptModule) -> float:
        return round(min(map(sqnr, expected, outputs(result, entry.held_out))), 1)

    result = jitquant.quantize(entry.model, entry.calibration, target=target)
    explanation = jitquant.explain(result)
    if not explanation.weight_share:
        raise AssertionError("nothing was quantized")
    check_in_stock_torch(result, entry.held_out)
    figures = dict.fromkeys(("defaults", "repair=False"), figure(result))
    if explanation.repair:
        # Without repair, such a result may rightly be called poor.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            unrepaired = jitquant.quantize(entry.model, entry.calibration, target=target, repair=False)
        figures["repair=False"] = figure(unrepaired)
    return figures


def departures(figures: Figures, recorded: Figures | None) -> list[str]:
    """A gain counts too, as it would leave room for a later loss, or may mean that layers stay in float."""
    if recorded is None:
        return ["no figures are recorded"]
    return [
        f"with {setting} it has {figure} dB, and the record has {recorded[setting]}"
        for setting, figure in figures.items()
        if not abs(figure - recorded[setting]) <= DECIBELS_ALLOWED
    ]


def measure(name: str, targets: list[str]) -> dict[str, Figures]:
    torch.manual_seed(0)
    entry, measured = MODELS[name](), {}
    expected = outputs(copy.deepcopy(entry.model), entry.held_out)
    for target in targets:
        key, start = f"{name} on {target}", time.process_time()
        measured[key] = figures_of(entry, expected, target)
        shown = ", ".join(f"{figure} dB with {setting}" for setting, figure in measured[key].items())
        print(f"{key}: {shown} ({time.process_time() - start:.0f} s)", flush=True)
    return measured


def write_record(record: dict[str, Figures]) -> None:
    """One line for each entry, so that a change is easy to review."""
    lines = (f"  {json.dumps(key)}: {json.dumps(figures)}" for key, figures in sorted(record.items()))
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"default: {', '.join(MODELS)}")
    parser.add_argument("--quick", action="store_true", help=f"only those that CI runs: {', '.join(QUICK)}")
    parser.add_argument("--target", choices=TARGETS, help="default: each in turn")
    parser.add_argument("--record", action="store_true", help=f"write the figures to {RECORD.name}")
    options = parser.parse_args()
    if unknown := set(options.names) - set(MODELS):
        parser.error(f"the zoo has no {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", jitquant.JitquantWarning)
    record, failures = json.loads(RECORD.read_text()), []
    for name in options.names or (QUICK if options.quick else MODELS):
        try:
            measured = measure(name, [options.target] if options.target else list(TARGETS))
        except Exception:
            failures.append(f"{name} failed:\n{traceback.format_exc()}")
            continue
        if options.record:
            write_record(record := record | measured)
        for key, figures in measured.items():
            failures += [
                f"{key}: {departure}. If that is meant, run tools/zoo --record {name}"
                for departure in departures(figures, record.get(key))
            ]
    for failure in failures:
        print(failure, file=sys.stderr)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
