"""What jitquant raises and warns."""

PLEASE_REPORT = "This is a fault in jitquant or in torch's kernel; please report it."


class JitquantError(Exception):
    """Base of every error whose message is written for the user."""


class ModelError(JitquantError, ValueError):
    """The model cannot be read, or holds something that cannot be compiled."""


class CalibrationError(JitquantError, ValueError):
    """The calibration data is missing, unreadable or does not fit the model."""


class ConfigError(JitquantError, ValueError):
    """A qconfig, target or option cannot be used."""


class BudgetError(JitquantError, ValueError):
    """The accuracy budget cannot be met."""


class PassError(JitquantError, RuntimeError):
    """A pass failed or left invalid IR. The message names the pass."""


class VerificationError(JitquantError, RuntimeError):
    """The quantized model does not compute what it should."""


class JitquantWarning(UserWarning):
    """The result is usable, but something about it deserves a look."""


def last_line(error: Exception) -> str:
    """An error's cause in one line, without the TorchScript traceback that torch puts before it."""
    lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return lines[-1] if "TorchScript" in lines[0] else lines[0]
