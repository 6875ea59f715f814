"""Every failure fxquant raises on purpose."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_LONGEST_LINE = 600  # A line that quotes a value can be of any length, and would then hide what follows it.


class Error(Exception):
    """The base class of fxquant's errors. A failed call leaves the model and any existing file as they were."""

    def __str__(self) -> str:
        return "\n".join(map(_shortened, super().__str__().split("\n")))


def _shortened(line: str) -> str:
    if len(line) <= _LONGEST_LINE:
        return line
    half = _LONGEST_LINE // 2
    return f"{line[:half]} ... {line[-half:]}"


class ConfigError(Error, ValueError):
    """An option is unknown, is malformed, matches no layer, or asks for something that the target cannot run."""


class DataError(Error, ValueError):
    """The data is empty or constant, holds NaN or Inf, or does not fit the example inputs."""


class ModelError(Error, ValueError):
    """The model has nothing to quantize, is already quantized, has NaN or Inf weights, or is not the student's."""


class CaptureError(Error):
    """The model could not be traced to a graph that computes the same outputs."""


class GuardError(Error):
    """A student or captured graph was called with arguments or shapes that it was not traced for."""


class PassError(Error):
    """A pass or rule failed or changed the outputs, or a range estimator or weight solver gave an unusable result."""


class ExportError(Error):
    """The file could not be written, cannot hold this model, or does not compute what the student computes."""


class CheckpointError(Error):
    """A saved student or a checkpoint is damaged, is too new, needs code that is missing, or cannot be written."""


class AccuracyError(Error):
    """The student's outputs are too far from the float model's, or it missed `min_snr_db` or `max_drop`.

    Attributes:
        student: the rejected student, which you can still inspect, train or export.
        report: the `Report` that compares that student with the float model, or None after a check with no data.
    """

    def __init__(self, message: str, student: Any = None, report: Any = None) -> None:
        super().__init__(message)
        self.student = student
        self.report = report


class AccuracyWarning(UserWarning):
    """Some layers were given more bits, the student is inaccurate, or the data is unlike the model's training data."""


class QuantMaxError(Error, ValueError):
    """A bad argument to `quant_max`. `code` is the status that `aclnnQuantMax` returns for it."""

    MISSING = 161001
    INVALID = 161002

    def __init__(self, message: str, code: int = INVALID) -> None:
        super().__init__(message)
        self.code = code


def nearest(name: object, known: Iterable[str]) -> str:
    """A hint for a message about a name that is not known."""
    return f"the nearest names are {difflib.get_close_matches(str(name), list(known), cutoff=0.0)}"


@contextmanager
def unless_out_of_memory() -> Iterator[None]:
    """Suppress what a trial raises. A lack of memory says nothing about the model, and must not pass for a result."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError) or re.search("allocate memory|out of memory|bad_alloc", str(error)):
            raise


def summary(error: BaseException) -> str:
    """One line about a foreign exception, to quote in a message of ours."""
    first_line = str(error).strip().partition("\n")[0]
    return first_line if isinstance(error, Error) else f"{type(error).__name__}: {first_line}"
