"""Every failure fxquant raises on purpose."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_LONGEST_LINE = 600  # A line that quotes a value can be of any length, and would then hide what follows it.


class Error(Exception):
    """Base class. The message names the layer or the source line, and what to do."""

    def __str__(self) -> str:
        return "\n".join(map(_shortened, super().__str__().split("\n")))


def _shortened(line: str) -> str:
    if len(line) <= _LONGEST_LINE:
        return line
    half = _LONGEST_LINE // 2
    return f"{line[:half]} ... {line[-half:]}"


class ConfigError(Error, ValueError):
    """An option is unknown, malformed or matches nothing."""


class DataError(Error, ValueError):
    """The example or the data cannot be used."""


class ModelError(Error, ValueError):
    """The model cannot be used: nothing to quantize, already quantized, or weights that are not finite."""


class CaptureError(Error):
    """No graph could be made that behaves as the model does."""


class GuardError(Error):
    """A captured graph was called in a way that it was not traced for."""


class PassError(Error):
    """A pass or a rule failed, or changed what the graph computes."""


class ExportError(Error):
    """The file could not be written, or would not compute what the student does."""


class CheckpointError(Error):
    """A saved student is damaged, too new or needs other code, or it or a checkpoint folder cannot be written."""


class AccuracyError(Error):
    """The student is too far from the model. It is here all the same, as `student`, with its `report`."""

    def __init__(self, message: str, student: Any = None, report: Any = None) -> None:
        super().__init__(message)
        self.student = student
        self.report = report


class AccuracyWarning(UserWarning):
    """Layers were widened, the student is poor, or the data is unlike what the model was trained on."""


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
