"""Observers: scriptable modules that watch a tensor and choose its scale and zero point."""

from .base import Observer
from .dynamic import MinMaxDynamicQuantObserver
from .histogram import HistogramObserver, PercentileObserver
from .minmax import (
    MinMaxObserver,
    MovingAverageMinMaxObserver,
    MovingAveragePerChannelMinMaxObserver,
    PerChannelMinMaxObserver,
)
from .passive import FixedQParamsObserver, PlaceholderObserver, RecordingObserver

__all__ = [
    "FixedQParamsObserver",
    "HistogramObserver",
    "MinMaxDynamicQuantObserver",
    "MinMaxObserver",
    "MovingAverageMinMaxObserver",
    "MovingAveragePerChannelMinMaxObserver",
    "Observer",
    "PerChannelMinMaxObserver",
    "PercentileObserver",
    "PlaceholderObserver",
    "RecordingObserver",
]
