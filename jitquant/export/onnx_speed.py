"""Warns of an ONNX file that is slower than the float model."""

import math

from ..passes.notices import notify
from .onnx_check import Session
from .onnx_interface import Feed

_MARGIN = 1.15
# Below this, in seconds, a difference says more about the calls than about the model.
_LEAST_LOSS = 0.5e-3
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 20
_PATIENCE_SECONDS = 2.0


def warn_if_slower(quantized: Session, float_graph: Session, feed: Feed) -> None:
    """Time the two in turns. Noise only adds time, so the least of each counts, and only doubt goes on."""
    ours = theirs = math.inf
    spent = 0.0
    for done in range(1, _MOST_ROUNDS + 1):
        times = quantized.seconds(feed), float_graph.seconds(feed)
        ours, theirs, spent = min(ours, times[0]), min(theirs, times[1]), spent + sum(times)
        is_slower = ours > max(_MARGIN * theirs, theirs + _LEAST_LOSS)
        if done >= _FEWEST_ROUNDS and not is_slower:
            return
        if done >= _FEWEST_ROUNDS and spent > _PATIENCE_SECONDS:
            break
    notify(
        f"The ONNX file is slower than the float model in ONNX Runtime, on one thread of this CPU: "
        f"{1e3 * ours:.1f} ms against {1e3 * theirs:.1f} ms. Leave its smallest layers in float with a "
        "Rule, or export the float model with torch.onnx.export if size does not matter."
    )
