"""The logger "jitquant": each pass at DEBUG, and each stage and trial at INFO, with its time."""

import contextlib
import logging
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm.auto import tqdm

_Item = TypeVar("_Item")
logger = logging.getLogger("jitquant")


@contextlib.contextmanager
def timed(what: str, level: int = logging.INFO) -> Iterator[None]:
    start = time.perf_counter()
    yield
    logger.log(level, "%s: %.3f s", what, time.perf_counter() - start)


def with_progress(items: Iterable[_Item], work: str, is_shown: bool) -> Iterable[_Item]:
    """The items, with a bar if stderr is a terminal and they take over a second."""
    bar: Iterable[_Item] = tqdm(items, work, leave=False, delay=1, disable=None if is_shown else True)
    return bar
