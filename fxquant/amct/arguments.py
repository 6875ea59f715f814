"""Checks of arguments, and failures in the types that AMCT raises."""

import logging
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fxquant.errors import ConfigError, Error, nearest


class ArgumentTypeError(Error, TypeError):
    """An argument or a value in a config has the wrong type."""


class FlowError(Error, RuntimeError):
    """Distillation or export failed."""


class _FlowValueError(FlowError, ValueError):
    """AMCT raises either type for bad data and bad models, depending on where it notices."""


@contextmanager
def as_runtime_errors() -> Iterator[None]:
    """Raise fxquant's errors as RuntimeErrors too, which is the type that a script written for AMCT catches."""
    try:
        yield
    except Error as error:
        if isinstance(error, (RuntimeError, TypeError)):
            raise
        if isinstance(error, ValueError):
            raise _FlowValueError(str(error)) from error
        raise FlowError(str(error)) from error


def require(name: str, value: Any, kind: Any, wanted: str) -> None:
    """Check an argument's type. `wanted` is that type in words. A bool does not pass for an int."""
    if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
        raise ArgumentTypeError(f"{name} must be {wanted}, not {type(value).__name__} {value!r:.60}")


def require_known(name: str, known: Collection[str], complaint: str) -> None:
    if name not in known:
        raise ConfigError(f"{complaint}; {nearest(name, known)}")


def file_path(name: str, value: Any) -> Path:
    require(name, value, (str, os.PathLike), "a path")
    if not os.path.basename(value):
        raise ConfigError(f"{name} must name a file, but it is {os.fspath(value)!r}")
    return Path(value).expanduser()


def make_room(path: Path) -> Path:
    """Create the folder of a file that is about to be written, and warn if the file exists."""
    path.parent.mkdir(0o750, parents=True, exist_ok=True)
    if path.exists():
        logging.getLogger("fxquant").warning("%s exists, and will be overwritten", path)
    return path
