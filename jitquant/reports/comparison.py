"""A quantized model beside the float model that it came from."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.jit import ScriptModule

from .. import tracing
from ..passes import Program
from ..passes.errors import CalibrationError, ConfigError
from ..passes.program import manifest
from ..passes.quant.plan import Plan
from ..runtime import archives, models
from ..runtime.calls import Call, Inputs, calls_with_progress
from ..runtime.distinct_shapes import DistinctShapes, Shapes, shapes_of, starting_with
from ..runtime.files import write
from . import output_table, page, text, timing
from .explanation import Explanation, explain
from .output_figures import Output, OutputMeter
from .per_layer import Layer, measure_layers, replanned
from .summary import plan_of

_LAYER_SAMPLES = 16
_TIMING_SECONDS = 1.0
_LAYERS_SHOWN = 10
# A reference graph whose SQNR differs from the quantized model's by more than this gives only estimates.
_MAX_SQNR_GAP = 3.0


@dataclass(frozen=True)
class TimedShape:
    """The median latencies of a call whose tensors have these shapes."""

    method: str
    shapes: Shapes
    latency_ms: tuple[float, float]

    @property
    def label(self) -> str:
        return text.call(self.method, self.shapes)


@dataclass(frozen=True, repr=False)
class Comparison:
    """Pairs are the float model's figure, then the quantized model's. ``sqnr`` is the worst output's.

    ``latency_ms`` is the first sample's, with which ``latency_by_shape`` starts too.
    """

    samples: int
    sqnr: float | None
    outputs: tuple[Output, ...]
    size_bytes: tuple[int, int]
    latency_ms: tuple[float, float]
    threads: int
    layers: tuple[Layer, ...]
    notes: tuple[str, ...]
    explanation: Explanation | None
    latency_by_shape: tuple[TimedShape, ...] = ()

    def worst_layers(self) -> list[Layer]:
        """The layers, from the one with the most error of its own."""
        return sorted(self.layers, key=lambda layer: layer.own_sqnr)

    def to_json(self) -> dict[str, Any]:
        return text.as_json(self)

    def save_report(
        self,
        path: str | os.PathLike[str],
        *,
        title: str = "Quantization report",
        min_sqnr: float | None = None,
    ) -> None:
        """Write one self-contained HTML page. Its verdict is judged by ``min_sqnr``, if that is given."""
        write(Path(path), page.render(self, title, min_sqnr).encode(errors="replace"))

    def __repr__(self) -> str:
        outputs = output_table.columns(self.outputs)
        headings = [f"output, {self.samples} samples", *list(outputs)[1:]]
        layers = [_layer_row(layer) for layer in self.worst_layers()[:_LAYERS_SHOWN]]
        costs = [
            ("size", *map(text.size, self.size_bytes)),
            (f"latency, {self.threads} thread(s)", *map(text.milliseconds, self.latency_ms)),
        ]
        if len(self.latency_by_shape) > 1:
            costs += [(f"  {x.label}", *map(text.milliseconds, x.latency_ms)) for x in self.latency_by_shape]
        sections = [
            text.table(headings, zip(*outputs.values(), strict=True)),
            text.table(("", "float", "quantized"), costs),
            text.table(("worst layers", "scheme", "own", "accumulated", "clipped"), layers) if layers else "",
            *self.notes,
        ]
        return "\n\n".join(filter(None, sections))


def _layer_row(layer: Layer) -> tuple[str, ...]:
    errors = map(text.decibels, (layer.own_sqnr, layer.accumulated_sqnr))
    return layer.name, layer.scheme, *errors, text.percent(layer.clipped, 3)


def compare(
    float_model: models.Model,
    quantized: models.Model,
    inputs: Inputs,
    *,
    layers: bool = True,
    progress: bool = False,
) -> Comparison:
    """Error at the outputs and in each layer, clipping, size and latency. Neither model is changed.

    Args:
        inputs: Samples, in the forms that ``quantize`` takes other than a function. Outputs are
            compared on all of them, layers on the first 16 of each method, and latency on the first
            and on up to three of other shapes for each method.
        layers: Measure each layer, which takes longer.
    """
    return compare_as_planned(float_model, quantized, inputs, None, layers, progress)


def compare_as_planned(
    float_model: models.Model,
    quantized: models.Model,
    inputs: Inputs,
    planned: Program | None,
    layers: bool = True,
    progress: bool = False,
) -> Comparison:
    """``compare``, which need not calibrate again if it has the program that ``quantized`` came from."""
    source, inputs = tracing.compiled(float_model, inputs)
    other, inputs = tracing.compiled(quantized, inputs)
    pair = [models.private_copy(source), models.private_copy(other)]
    original, result = pair
    is_quantized = manifest.kind_of(result) is manifest.ModelKind.QUANTIZED
    if manifest.kind_of(original) is manifest.ModelKind.QUANTIZED and not is_quantized:
        raise ConfigError("The first model is quantized and the second is not. Give the float model first.")
    sizes = len(archives.archive_of(original)), len(archives.archive_of(result))
    meter, first_meter, count = OutputMeter(original), OutputMeter(), 0
    first: list[Call] = []
    first_expected = []
    distinct = DistinctShapes()
    for call in calls_with_progress(original, inputs, "comparing", progress):
        expected = models.run(original, call, f"The float model raised on sample {count}")
        actual = models.run(result, call, f"The quantized model raised on sample {count}")
        meter.add(call.method, expected, actual)
        distinct.add(call)
        count += 1
        if sum(kept.method == call.method for kept in first) < _LAYER_SAMPLES:
            first.append(call.copy())
            first_expected.append(expected)
            first_meter.add(call.method, expected, actual)
    if not count:
        raise CalibrationError("There are no inputs to compare the models on. Give at least one sample.")

    reshaped = output_table.folded([output for output in meter.outputs() if output.reshaped])
    notes = [f"{output.name} changed its shape on {output.reshaped} sample(s)." for output in reshaped]
    measured: list[Layer] = []
    if layers and not is_quantized:
        notes.append("The second model carries no plan of jitquant's, so there are no figures for layers.")
    elif layers:
        planned = planned or replanned(source, plan_of(result), first)
        measured, caveats = _layers(planned, plan_of(result), first, first_expected, first_meter.sqnr)
        notes += caveats
    timed = _timed(pair, starting_with(first[0], distinct.calls()))
    return Comparison(
        samples=count,
        sqnr=meter.sqnr,
        outputs=meter.outputs(),
        size_bytes=sizes,
        latency_ms=timed[0].latency_ms,
        threads=torch.get_num_threads(),
        layers=tuple(measured),
        notes=tuple(notes),
        explanation=explain(result) if is_quantized else None,
        latency_by_shape=tuple(timed),
    )


def _timed(pair: Sequence[ScriptModule], calls: Sequence[Call]) -> list[TimedShape]:
    timed = []
    for call in calls:
        before, after = timing.latencies(pair, call, _TIMING_SECONDS / len(calls))
        timed.append(TimedShape(call.method, shapes_of(call), (before.median_ms, after.median_ms)))
    return timed


def _layers(
    program: Program | None, plan: Plan, calls: Sequence[Call], expected: list[Any], sqnr: float | None
) -> tuple[list[Layer], list[str]]:
    """The layers, and what the reader should know before trusting them."""
    if program is None:
        return [], ["The plan names ops that the float model lacks, so there are no figures for layers."]
    layers, outputs = measure_layers(program, plan, calls)
    meter = OutputMeter()
    for call, wanted, given in zip(calls, expected, outputs, strict=True):
        meter.add(call.method, wanted, given)
    if sqnr is None or meter.sqnr is None or abs(sqnr - meter.sqnr) <= _MAX_SQNR_GAP:
        return layers, []
    return layers, [
        f"The figures for layers are estimates. They come from a rebuilt graph that scores "
        f"{text.decibels(meter.sqnr)} where the quantized model scores {text.decibels(sqnr)}."
    ]
