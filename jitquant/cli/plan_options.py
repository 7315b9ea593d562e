"""The options that decide a plan, which ``quantize`` and a dry run share."""

import argparse
from pathlib import Path
from typing import Any

from ..config import load_recipe
from ..driver.settings import EFFORTS, WEIGHT_BITS, Settings
from ..passes import pipelines
from ..passes.targets import registry
from .option_types import names, number


def configure(parser: argparse.ArgumentParser) -> None:
    # An option that is not given is not passed on, so the defaults are those of quantize().
    group = parser.add_argument_group("planning", argument_default=argparse.SUPPRESS)
    group.add_argument("--target", choices=registry.names(), help="where the result will run (default: auto)")
    group.add_argument("--config", type=Path, metavar="RECIPE.json", help="rules that choose ops' schemes")
    group.add_argument(
        "--no-cost-model", dest="cost_model", action="store_false",
        help="also quantize ops that are too small to gain from it",
    )  # fmt: skip
    group.add_argument(
        "--tune", action="store_true", help="time candidates on this machine; results may vary"
    )
    group.add_argument(
        "--no-quantized-dtypes", dest="quantized_dtypes", action="store_false",
        help="use only plain uint8 and int8 tensors (server target)",
    )  # fmt: skip
    group.add_argument(
        "--oldest-torch", metavar="VERSION", help="the oldest torch that must load the result, such as 2.7"
    )
    group.add_argument(
        "--no-repair", dest="repair", action="store_false",
        help="do not ease the layers that leave an output unsound",
    )  # fmt: skip
    group.add_argument(
        "--min-sqnr", type=number, metavar="DB", help="ease or skip layers until the outputs are this close"
    )
    group.add_argument(
        "--effort", choices=EFFORTS, help="high is more accurate, and takes more time and memory"
    )
    group.add_argument(
        "--weight-bits",
        type=int,
        choices=WEIGHT_BITS,
        help="4 halves most linear layers again (turbo target)",
    )
    group.add_argument(
        "--skip-passes", type=names, metavar="A,B", help=f"switch off any of: {', '.join(pipelines.OPTIONAL)}"
    )
    group.add_argument(
        "--save-recipe", type=Path, metavar="RECIPE.json", help="write the decisions, for --config to replay"
    )
    group.add_argument(
        "--preserve",
        dest="preserved_attrs",
        type=names,
        metavar="A,B",
        help="attributes to keep in the result",
    )


def given(options: argparse.Namespace) -> dict[str, Any]:
    """Keyword arguments for ``quantize``."""
    chosen = {name: value for name, value in vars(options).items() if name in Settings.__dataclass_fields__}
    if "config" in chosen:
        chosen["config"] = load_recipe(chosen["config"])
    return chosen
