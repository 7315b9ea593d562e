"""Runs another library's native code in a child process, where a crash becomes an exception.

The child is forked, so it starts at once and has the caller's modules, custom ops and ONNX symbolics.
"""

import contextlib
import faulthandler
import gc
import os
import pickle
import signal
import socket
import sys
import tempfile
import warnings
import weakref
from collections.abc import Callable
from typing import IO, Any, NoReturn

import torch

from ..passes.errors import last_line


class WorkerError(Exception):
    """The function raised, or its process died. The message is the cause, in one line."""


class Worker:
    """Calls ``function`` in one child, which keeps its state from call to call and prints nothing.

    Arguments and results are pickled. Where there is no ``fork``, the function runs in this process.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._child = _Child(function) if hasattr(os, "fork") else None
        self.close = weakref.finalize(self, self._child.stop if self._child else lambda: None)

    def __call__(self, *args: Any) -> Any:
        failure, result = self._child.ask(args) if self._child else _outcome(self._function, args)
        if failure is not None:
            raise WorkerError(failure)
        return result


def _outcome(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[str | None, Any]:
    try:
        return None, function(*args)
    except Exception as error:
        return last_line(error), None


class _Child:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._parent, self._exit_reason = os.getpid(), ""
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        self._connection, far_end = socket.socketpair()
        # The caller's socket.setdefaulttimeout must not end a long conversion.
        self._connection.settimeout(None)
        far_end.settimeout(None)
        with far_end, warnings.catch_warnings():
            # Python warns of any fork with threads. The child uses none of them, as in a DataLoader.
            warnings.simplefilter("ignore", DeprecationWarning)
            self._pid = os.fork()
            if not self._pid:
                self._connection.close()
                _serve(function, far_end, self._stderr)

    def ask(self, args: tuple[Any, ...]) -> tuple[str | None, Any]:
        try:
            _send(self._connection, args)
            outcome: tuple[str | None, Any] = _receive(self._connection)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.stop()
            return self._exit_reason, None
        return outcome

    def stop(self) -> None:
        # A later fork inherits this object, and must leave its sibling alone.
        if self._exit_reason or os.getpid() != self._parent:
            return
        self._exit_reason = "it crashed"
        # Both fail if the caller has chosen to ignore SIGCHLD.
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(self._pid, signal.SIGKILL)
            code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
            self._exit_reason += f" ({signal.strsignal(-code)})" if code < 0 else f" (exit code {code})"
        with self._connection, self._stderr:
            self._stderr.seek(0)
            if lines := self._stderr.read().decode(errors="replace").strip().splitlines():
                self._exit_reason += f" after it printed: {lines[-1].strip()}"


def _send(connection: socket.socket, data: Any) -> None:
    # Multiprocessing would move tensors to shared memory, of which a container has little.
    with connection.makefile("wb") as stream:
        pickle.dump(data, stream, pickle.HIGHEST_PROTOCOL)


def _receive(connection: socket.socket) -> Any:
    with connection.makefile("rb") as stream:
        return pickle.load(stream)


def _serve(function: Callable[..., Any], connection: socket.socket, stderr: IO[bytes]) -> NoReturn:
    try:
        # Collecting the parent's garbage could close files and processes that it owns.
        gc.freeze()
        faulthandler.disable()
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: PTH123, SIM115
        os.dup2(sys.stdout.fileno(), 1)
        os.dup2(stderr.fileno(), 2)
        # OpenMP would wait for threads that exist only in the parent.
        torch.set_num_threads(1)
        while True:
            _send(connection, _outcome(function, _receive(connection)))
    finally:
        os._exit(1)
