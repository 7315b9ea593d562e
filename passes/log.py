"""The logger "jitquant": each pass at DEBUG, and each stage and trial at INFO, with its time."""

import contextlib
import logging
import time
from collections.abc import Iterator

logger = logging.getLogger("jitquant")


@contextlib.contextmanager
def timed(what: str, level: int = logging.INFO) -> Iterator[None]:
    start = time.perf_counter()
    yield
    logger.log(level, "%s: %.3f s", what, time.perf_counter() - start)
