"""What a command hands back, and how it is printed."""

import errno
import os
import sys
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

EXIT_CODES = """\
exit codes:
  0    done
  1    a threshold such as --min-sqnr was missed
  2    bad input: an option, a model, data, or a file that cannot be written
  3    a result failed its own check, or jitquant has a fault
  130  interrupted
"""
# Windows reports a closed pipe as an invalid argument.
_READER_HAS_LEFT = (errno.EPIPE, errno.EINVAL)


class Exit(IntEnum):
    DONE = 0
    MISSED_THRESHOLD = 1
    BAD_INPUT = 2
    WRONG_RESULT = 3
    INTERRUPTED = 130


@dataclass(frozen=True)
class Outcome:
    """``text`` is for people and ``content`` for ``--json``. The ``complaint`` goes to stderr."""

    text: str
    content: dict[str, Any]
    code: Exit = Exit.DONE
    complaint: str = ""

    @classmethod
    def failure(cls, code: Exit, message: str) -> "Outcome":
        return cls("", {"error": message}, code, f"error: {message}")


def print_out(text: str, end: str = "\n") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)
    except OSError as error:
        # Python would flush once more on exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno not in _READER_HAS_LEFT:
            raise
