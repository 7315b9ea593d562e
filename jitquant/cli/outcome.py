"""What a command hands back."""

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
