"""Run named passes, Python or C++, and print the IR after each.

examples:
  jitquant opt --list
  jitquant opt model.pt --passes freeze,canonicalize,fold_batch_norm --diff
  jitquant opt model.pt --passes freeze,canonicalize --parts --diff
  jitquant opt model.pt --planned --calibration samples.npy --passes quantize_weights,insert_quantization
"""

import argparse
import difflib
import itertools
from pathlib import Path

from .. import compiler
from ..data.overwriting import check_outputs
from ..options import Options
from ..passes import PASSES, Program, flatten, pipelines, run_on_module
from ..passes.errors import ConfigError
from ..passes.program.runner import find_pass
from ..passes.targets import registry
from ..reports import text
from ..runtime import archives, models
from ..runtime.files import write
from . import plan_options, sample_options
from .option_types import names
from .outcome import Outcome


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, nargs="?", help="a TorchScript archive or a .pt2")
    parser.add_argument(
        "--passes", type=names, default=[], metavar="A,B", help="in order; none prints the IR"
    )
    parser.add_argument("--diff", action="store_true", help="print only what each pass changed")
    parser.add_argument("--parts", action="store_true", help="also print the passes inside a compound one")
    parser.add_argument("--list", action="store_true", help="list the passes")
    parser.add_argument("--planned", action="store_true", help="start from the simplified, planned model")
    parser.add_argument("-o", "--output", type=Path, help="also save the result")
    sample_options.configure(parser, "--calibration")
    plan_options.configure(parser)


def run(options: argparse.Namespace) -> Outcome:
    if options.list:
        rows = [(p.name, "C++" if p.native else "Python", p.summary) for p in PASSES.values()]
        header = ("name", "language", "summary")
        return Outcome(
            text.table(header, rows), {"passes": [dict(zip(header, row, strict=True)) for row in rows]}
        )
    if options.model is None:
        raise ConfigError("Give a model, or --list to see the passes.")
    check_outputs(
        [options.output, vars(options).get("save_recipe")],
        [options.model, vars(options).get("config"), *sample_options.paths(options)],
    )
    steps = [find_pass(name) for name in options.passes]
    program = _start(options)
    stages = [("input", str(program))]
    pending = list(options.passes)

    def record(name: str, ir: str) -> None:
        if pending and name == pending[0]:
            del pending[0]
        elif name in pipelines.PARTS and not options.parts:
            return
        stages.append((name, ir))

    result = run_on_module(program, steps, record)
    if options.output:
        write(options.output, archives.archive_of(result, archives.extra_files(options.model)))
    sections, entries = [], []
    for (earlier, before), (name, after) in itertools.pairwise(stages):
        diff = "\n".join(
            difflib.unified_diff(before.splitlines(), after.splitlines(), earlier, name, lineterm="")
        )
        entries.append({"name": name, "changed": bool(diff), "ir": after, "diff": diff})
        sections.append(f"# after {name}\n{(diff or '(no change)') if options.diff else after}")
    return Outcome("\n\n".join(sections) or stages[0][1], {"input": stages[0][1], "passes": entries})


def _start(options: argparse.Namespace) -> Program:
    settings, model = plan_options.given(options), models.compiled(options.model)
    if options.planned:
        return compiler.decide(
            model, sample_options.read(options, model), Options(progress=True, **settings)
        ).program
    if options.samples or settings.keys() - {"target", "preserved_attrs"}:
        raise ConfigError("Samples and planning options take effect only with --planned.")
    program = flatten(model, settings.get("preserved_attrs", ()))
    program.target = registry.find(settings.get("target", "auto"))
    return program
