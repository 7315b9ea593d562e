"""Measures jitquant, writes the figures to results.json, and rewrites the tables of the docs from that file.

With no names it runs everything, and starts the file anew. Name suites, models or both to run only those,
and to merge them into the file. It needs Linux, and a machine that does nothing else.
"""

import argparse
import json
import re
import sys
import tempfile
import time
import traceback
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import jitquant

from . import batches, chat, commands, peers, tables
from .workload import FULL, SMOKE, Workload

SUITES = {
    "peers": (peers.measure, peers.MODELS),
    "batches": (batches.measure, batches.MODELS),
    "commands": (commands.measure_command, commands.MODELS),
    "generation": (commands.measure_generation, commands.GENERATORS),
    "chat": (chat.measure, commands.LARGEST),
    "loading": (commands.measure_loading, commands.LARGEST),
}
PACKAGES = ("torch", "transformers", "onnxruntime", "openvino", "nncf")


def parse_arguments() -> argparse.Namespace:
    names = "; ".join(f"{suite}: {', '.join(models)}" for suite, (_, models) in SUITES.items())
    parser = argparse.ArgumentParser("tools/benchmark", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SUITE|MODEL", help=names)
    parser.add_argument("--images", type=Path, metavar="FOLDER", help="default: scikit-image's photographs")
    parser.add_argument("--text", type=Path, metavar="FILE", help="a passage a line; default: Python's help")
    parser.add_argument("--credit", help="what those data are, to show above the tables")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--smoke", action="store_true", help="the least work that shows that a suite runs")
    parser.add_argument("--output", type=Path, help="default: results.json, or with --smoke no file")
    parser.add_argument("--tables", action="store_true", help="only rewrite the tables")
    options = parser.parse_args()
    if unknown := set(options.names).difference(SUITES, *(models for _, models in SUITES.values())):
        parser.error(f"there is no suite or model {', '.join(sorted(unknown))}")
    if not chosen_jobs(options.names):
        parser.error("those suites have none of those models")
    options.output = options.output or (None if options.smoke else tables.RESULTS)
    return options


def chosen_jobs(names: list[str]) -> list[tuple[str, str]]:
    suites, models = set(names) & SUITES.keys(), set(names) - SUITES.keys()
    return [
        (suite, model)
        for suite, (_, own) in SUITES.items()
        for model in own
        if (suite in suites or not suites) and (model in models or not models)
    ]


def setup_of(options: argparse.Namespace, workload: Workload) -> dict[str, Any]:
    """All that two runs must share for their figures to stand in one table."""
    # This loads the kernel library, and builds it if need be, so that no figure includes that.
    jitquant.quantize(torch.nn.Linear(64, 64).eval(), target="turbo", cost_model=False)
    cpu = dict(re.findall(r"(.+?)\t*: (.*)", Path("/proc/cpuinfo").read_text()))
    return {
        "cpu": f"{cpu.get('model name')} (family {cpu.get('cpu family')}, model {cpu.get('model')})",
        "isa": torch.ops.jitquant_turbo.instruction_set(),
        "threads": options.threads,
        "versions": {"jitquant": jitquant.__version__, **{name: version(name) for name in PACKAGES}},
        "data": options.credit or workload.description,
        "sizes": vars(workload.sizes),
        "smoke": options.smoke,
    }


def starting_results(options: argparse.Namespace, setup: dict[str, Any]) -> tables.Results:
    if not (options.names and options.output and options.output.exists()):
        return {"setup": setup}
    results = tables.read(options.output)
    if other := {key: value for key, value in results["setup"].items() if setup.get(key) != value}:
        sys.exit(f"{options.output} was measured with {other}. Run everything, or give another --output.")
    return results


def run(options: argparse.Namespace, scratch: Path) -> list[str]:
    """The jobs that failed. The file is written after each job, so that a failure loses only that one."""
    workload = Workload(options.images, options.text, SMOKE if options.smoke else FULL, scratch)
    results, failed = starting_results(options, setup_of(options, workload)), []
    for suite, model in chosen_jobs(options.names):
        start = time.perf_counter()
        try:
            rows = SUITES[suite][0](model, workload)
        except Exception:
            traceback.print_exc()
            failed.append(f"{suite} {model}")
            continue
        print(f"{suite} {model}, in {time.perf_counter() - start:.0f} s: {json.dumps(rows)}", flush=True)
        results.setdefault(suite, {})[model] = rows
        if options.output:
            options.output.write_text(json.dumps(results, indent=1) + "\n")
    return failed


def main() -> None:
    options, failed = parse_arguments(), []
    if not options.tables:
        warnings.simplefilter("ignore")
        torch.set_num_threads(options.threads)
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            failed = run(options, Path(scratch))
    tables.rewrite_pages()
    if failed:
        sys.exit(f"These failed: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
