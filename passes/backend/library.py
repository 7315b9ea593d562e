"""The code that a target's kernels are in, where torch does not have them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from ..errors import ConfigError


@dataclass(frozen=True)
class Library:
    """``register_ops`` makes the ops known to torch, as ``torch.ops.load_library`` does.

    ``version`` goes up when ops are added. A result records it with the name, and never a path, so that
    a file cannot choose what code is loaded. ``version_check`` names an op, ``(int needed) -> int``, that
    raises if the library is older. A result runs it whenever it is loaded, with jitquant or without.
    """

    name: str
    register_ops: Callable[[], object]
    version: int = 1
    version_check: str | None = None

    def load(self) -> None:
        """Register the ops, unless that has been done."""
        try:
            _call_once(self.register_ops)
        except (OSError, ImportError, RuntimeError) as error:
            raise ConfigError(f"The kernel library {self.name} cannot be loaded: {error}") from error


@functools.cache
def _call_once(function: Callable[[], object]) -> object:
    # The cache also keeps the result alive: a torch.library.Library takes its ops with it when it dies.
    return function()
