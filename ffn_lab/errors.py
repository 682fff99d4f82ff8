"""The ways that a command can end without a result. Each error has an `exit_status`."""

import difflib
import signal
from collections.abc import Iterable

__all__ = [
    "DataUnavailableError",
    "DivergedError",
    "InputError",
    "InterruptError",
    "LabError",
    "RunError",
]
_KERAS_PREAMBLES = ("Exception encountered when calling", "Could not automatically infer")


class LabError(Exception):
    """The base of the others. A command prints its message, with no traceback."""

    exit_status = 1


class InputError(LabError):
    """The user's input was refused. The message gives the cause, then the way out."""

    exit_status = 2


class DataUnavailableError(InputError):
    """A data set is not on this machine, and its host sends nothing or may not be asked."""


class TranslationError(InputError):
    """A PyTorch block cannot be run in Keras, or computes something else there."""


class RunError(LabError):
    """Work that had started could not go on: the disk is full, or a worker died."""


class DivergedError(RunError):
    """The loss became infinite or exploded."""


class InterruptError(LabError):
    """A signal stopped the work, after it was saved."""

    def __init__(self, message: str, signal_number: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or lists them all when none is near."""
    names = sorted(known)
    if near := difflib.get_close_matches(word.lower(), names, n=1):
        return f"Did you mean {near[0]}?"
    return f"Choose from {either(names)}." if 0 < len(names) <= 40 else ""


def either(options: Iterable[object], word: str = "or") -> str:
    """`a, b or c`."""
    *others, last = map(str, options)
    return f"{', '.join(others)} {word} {last}" if others else last


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote in ours."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    while len(lines) > 1 and lines[0].removeprefix("\x1b[1m").startswith(_KERAS_PREAMBLES):
        del lines[0]  # The cause follows, in bold.
    gist = lines[0].replace("\x1b[1m", "").replace("\x1b[0m", "") if lines else type(error).__name__
    return gist[:300].rstrip(".")
