import argparse
from pathlib import Path
from typing import Any

from .. import api, data, models, summary
from ..passes.errors import ConfigError
from ..passes.targets import registry


def add_to(commands: Any) -> None:
    parser = commands.add_parser("quantize", help="quantize an archive", description="Quantize an archive.")
    parser.add_argument("model", type=Path, help="a TorchScript archive")
    parser.add_argument("-o", "--output", type=Path, required=True, help="where to write the result")
    parser.add_argument("--calibration", type=Path, metavar="FILE", help="typical inputs, as .npy or .pt")
    parser.add_argument(
        "--target", default="auto", choices=registry.names(), help="where the result will run"
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    if options.output.is_dir() or not options.output.resolve().parent.is_dir():
        raise ConfigError(f"Cannot write {options.output}. Give a file name in a folder that exists.")
    model = models.load(options.model)
    samples = data.read_samples(options.calibration) if options.calibration else None
    result = api.quantize(model, samples, target=options.target, progress=True)
    before = options.model.stat().st_size
    models.save(result, options.output, models.extra_files(options.model))
    after = options.output.stat().st_size
    plan = summary.plan_of(result)
    print(f"{options.output}: {before / 1e6:.2f} MB -> {after / 1e6:.2f} MB, for {plan.target}")
    print("\n".join(summary.summarize(plan)))
    return 0
