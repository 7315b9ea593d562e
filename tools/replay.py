"""Records what the compiler makes of many models, so that a refactoring can show that it changed nothing.

    python tools/replay.py record before        # on the old commit
    python tools/replay.py record after         # on the new one
    python tools/replay.py compare before after

A record holds a quantized model's plan, its IR with exact numbers, a hash of each stored tensor, and a
hash of its output for the first sample. Both runs need the same machine and the same torch.
"""

import argparse
import contextlib
import copy
import difflib
import hashlib
import io
import itertools
import json
import os
import re
import sys
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
import torch
from torch.jit import ScriptModule

import jitquant
from jitquant import compiler
from jitquant.driver import phases
from jitquant.metrics.outputs import leaves
from jitquant.passes import flatten
from jitquant.passes.ir import printer
from jitquant.passes.program import manifest
from jitquant.reports.summary import plan_of
from jitquant.runtime.calls import calls

Record = dict[str, list[str]]

ROOT = Path(__file__).resolve().parent.parent
ZOO_TARGETS = ("server", "turbo", "portable", "x86", "fbgemm", "onednn", "qnnpack", "reference")
# pytest's workers learn the folder from this variable.
_FOLDER = "JITQUANT_REPLAY_FOLDER"


def record_of(model: ScriptModule, calibration: Any) -> Record:
    archive = io.BytesIO(model.save_to_buffer())
    tensors = [each for each in zipfile.ZipFile(archive).infolist() if Path(each.filename).name.isdigit()]
    return {
        "plan": _plan(model),
        "ir": _exact_ir(model),
        "weights": sorted(f"{each.file_size} bytes, CRC {each.CRC:08x}" for each in tensors),
        "output": _output(io.BytesIO(archive.getvalue()), calibration),
    }


def _plan(model: ScriptModule) -> list[str]:
    if manifest.kind_of(model) is not manifest.ModelKind.QUANTIZED:
        return []
    return [
        f"{op.name} {op.scheme} {op.rounding} {op.fused} {op.kernel}"
        for op in jitquant.explain(model).ops
        if op.scheme != "float" or op.kernel
    ] + sorted(str(site.qparams) for site in plan_of(model).tensors.values())


def _exact_ir(model: ScriptModule) -> list[str]:
    rounded = printer.show_data
    with mock.patch.object(printer, "show_data", lambda x: repr(x) if isinstance(x, float) else rounded(x)):
        # Torch numbers its warnings as it compiles them.
        return re.sub(r"(?<=aten::warn)\[\d+\]", "", str(flatten(model))).splitlines()


def _output(archive: io.BytesIO, calibration: Any) -> list[str]:
    """Hashes of the outputs for the first sample. A generator or a function can be read only once."""
    if not isinstance(calibration, list) or not calibration:
        return []
    model = jitquant.load(archive)
    torch.manual_seed(0)
    result = next(iter(calls(model, copy.deepcopy(calibration[:1])))).on(model)
    return [
        f"{name} {hashlib.sha256(x.flatten().contiguous().view(torch.uint8).numpy()).hexdigest()[:16]}"
        for name, x in leaves("output", result).items()
    ]


@contextlib.contextmanager
def recording(name: str) -> Iterator[None]:
    """Write a record for each model that ``quantize``, the command or a drop-in function returns."""
    numbers = itertools.count()

    def write(model: ScriptModule, calibration: Any = None) -> None:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                record = record_of(model, calibration)
            except Exception as error:
                # Some tests break a model or the compiler on purpose.
                record = {"error": [type(error).__name__]}
        key = f"{name} #{next(numbers)}"
        path = Path(os.environ[_FOLDER], hashlib.sha256(key.encode()).hexdigest()[:24] + ".json")
        path.write_text(json.dumps({"key": key, "record": record}))

    def then(function: Callable[..., Any], note: Callable[..., None]) -> Callable[..., Any]:
        def recorded(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            note(result, *args)
            return result

        return recorded

    quantized = then(compiler.quantize, lambda made, model, data, *rest: write(made.module, data))
    delivered = then(phases.deliver, lambda made, *rest: None if compiler.is_prepared(made) else write(made))
    with mock.patch.object(compiler, "quantize", quantized), mock.patch.object(phases, "deliver", delivered):
        yield


@pytest.fixture(autouse=True)
def recorded_test(request: pytest.FixtureRequest) -> Iterator[None]:
    # The file is left out of the name, so that tests can move.
    with recording(f"test {request.node.name} in {request.node.path.stem}"):
        yield


def record_tests(arguments: list[str]) -> int:
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tools")])
    return pytest.main(["-q", "-p", "replay", *(arguments or ["-n", "auto"])])


def record_programs(arguments: list[str]) -> int:
    """Consecutive seeds take every target and style of call in turn."""
    sys.path.insert(0, str(ROOT / "tests"))
    from programs.trial import Trial

    from jitquant.passes.backend.packing import using_engine

    for seed in range(int(arguments[0]) if arguments else 200):
        trial = Trial.of(seed)
        torch.manual_seed(seed)
        with recording(f"program {seed}"), using_engine(trial.engine):
            trial.quantized(trial.scripted())
    return 0


def record_zoo(arguments: list[str]) -> int:
    """Each argument is a model, or ``model:target``. It needs the zoo's environment."""
    from zoo_models import MODELS, QUICK

    for name, _, target in (argument.partition(":") for argument in arguments or QUICK):
        torch.manual_seed(0)
        model, samples, _ = MODELS[name]()
        for each in [target] if target else ZOO_TARGETS:
            with recording(f"zoo {name} on {each}"):
                jitquant.quantize(model, samples, target=each)
    return 0


def read(folder: Path) -> dict[str, Record]:
    entries = (json.loads(path.read_text()) for path in folder.glob("*.json"))
    return {entry["key"]: _renumbered(entry["record"]) for entry in entries}


def _renumbered(record: Record) -> Record:
    """Packed weights are numbered in the order of their use, as their own numbers mean nothing."""
    numbers: dict[str, str] = {}

    def renumbered(match: re.Match[str]) -> str:
        return numbers.setdefault(match[0], f"_packed.{len(numbers)}")

    return record | {"ir": [re.sub(r"_packed\.\d+", renumbered, line) for line in record.get("ir", [])]}


def compare(before: dict[str, Record], after: dict[str, Record], lines: int) -> int:
    """Print the differences. A record whose name is new is equal if any old record has its content."""
    old_contents = set(map(json.dumps, before.values()))
    counts: Counter[str] = Counter()
    for key, new in sorted(after.items()):
        if key not in before:
            counts["equal" if json.dumps(new) in old_contents else "new"] += 1
            continue
        parts = [part for part in before[key] | new if before[key].get(part) != new.get(part)]
        counts[f"differ in {', '.join(parts)}" if parts else "equal"] += 1
        if parts:
            print(f"{key}: {', '.join(parts)}")
        for part in parts:
            difference = difflib.unified_diff(before[key].get(part, []), new.get(part, []), n=0, lineterm="")
            for line in itertools.islice(difference, 3, 3 + lines):
                print(f"    {part}: {line}")
    counts["not recorded again"] = len(before.keys() - after.keys())
    print("; ".join(f"{count} {outcome}" for outcome, count in counts.most_common() if count))
    return int(any(outcome.startswith("differ") for outcome in counts))


def main() -> int:
    recorders = {"tests": record_tests, "programs": record_programs, "zoo": record_zoo}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    record = commands.add_parser("record", help="compile models, and write a record of each")
    record.add_argument("folder", type=Path)
    record.add_argument("source", nargs="?", choices=recorders, help="default: all three")
    record.add_argument("rest", nargs=argparse.REMAINDER, help="pytest's arguments, a count, or models")
    differences = commands.add_parser("compare", help="list the records that differ")
    differences.add_argument("folders", type=Path, nargs=2)
    differences.add_argument("--lines", type=int, default=6, help="how much of each difference to show")
    options = parser.parse_args()
    if options.command == "compare":
        return compare(*map(read, options.folders), options.lines)
    options.folder.mkdir(parents=True, exist_ok=True)
    os.environ[_FOLDER] = str(options.folder.resolve())
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    return max(
        recorders[source](options.rest) for source in ([options.source] if options.source else recorders)
    )


if __name__ == "__main__":
    sys.exit(main())
