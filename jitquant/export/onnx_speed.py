"""Warns of an ONNX file that is slower than the float model."""

from functools import partial

from ..passes.notices import notify
from ..runtime.timers import time_interleaved
from .onnx_session import Session
from .other_shapes import Feed

_MARGIN = 1.15
# Below this, in seconds, a difference says more about the calls than about the model.
_MIN_LOSS = 0.5e-3
_MIN_ROUNDS, _MAX_ROUNDS = 3, 20
_PATIENCE_SECONDS = 2.0


def warn_if_slower(quantized: Session, float_graph: Session, feed: Feed) -> None:
    """Noise only adds time, so compare the minimums, and time further only if the file seems slow."""
    timers = [partial(session.seconds, feed) for session in (quantized, float_graph)]
    for most in (_MIN_ROUNDS, _MAX_ROUNDS):
        ours, theirs = map(min, time_interleaved(timers, _MIN_ROUNDS, most, _PATIENCE_SECONDS))
        if ours <= max(_MARGIN * theirs, theirs + _MIN_LOSS):
            return
    notify(
        f"The ONNX file is slower than the float model in ONNX Runtime, on one thread of this CPU: "
        f"{1e3 * ours:.1f} ms against {1e3 * theirs:.1f} ms. Leave its smallest layers in float with a "
        "Rule, or export the float model with torch.onnx.export if size does not matter."
    )
