"""Which line of the model's own code is running, and whether that line only checks its input."""

import ast
import functools
import itertools
import linecache
import sys
import warnings
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from fxquant.graph.redaction import without_folders
from fxquant.internals.torch import ASSERTION_CALLS

_LIBRARIES = (str(Path(torch.__file__).parent) + "/", str(Path(__file__).parents[1]) + "/")


@functools.lru_cache(1024)  # Each recorded node asks this of every frame.
def is_users(filename: str) -> bool:
    """Whether the file belongs neither to torch nor to fxquant."""
    return not filename.replace("\\", "/").startswith(tuple(path.replace("\\", "/") for path in _LIBRARIES))


def users_frame(start: FrameType | None = None) -> FrameType:
    frame = start or sys._getframe(1)
    while frame.f_back and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """The warning points at the user's call, however deep in fxquant or torch it arises."""
    frame = sys._getframe()
    level = 1
    while frame.f_back and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)


def source_line(filename: str, number: int | None) -> str:
    text = without_folders(linecache.getline(filename, number or 0).strip())  # It ends up in files that people share.
    return f"{Path(filename).name}:{number}" + (f" (`{text}`)" if text else "")


def current_line() -> str:
    frame = users_frame()
    return source_line(frame.f_code.co_filename, frame.f_lineno)


def only_checks(frame: FrameType) -> bool:
    """Whether what the frame now decides can do nothing but raise an error."""
    frame = users_frame(frame)
    instruction = frame.f_lasti // 2  # Each instruction takes two bytes.
    line, _, column, _ = next(itertools.islice(frame.f_code.co_positions(), instruction, None))
    position = (line or 0, column or 0)
    source = "".join(linecache.getlines(frame.f_code.co_filename))
    return any(start <= position < end for start, end in _checks_in(source))


@functools.lru_cache(64)
def _checks_in(source: str) -> list[tuple[Any, Any]]:
    """Where each assertion begins and ends, and each `if` that only raises."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # A notebook's cell need not be Python.
        return []
    found = []
    for part in ast.walk(tree):
        if isinstance(part, ast.If) and isinstance(part.body[0], ast.Raise):
            found.append(_span(part, part.test))
        elif isinstance(part, ast.Assert) or (isinstance(part, ast.Call) and ast.unparse(part.func) in ASSERTION_CALLS):
            found.append(_span(part, part))
    return found


def _span(first: Any, last: Any) -> tuple[Any, Any]:
    return (first.lineno, first.col_offset), (last.end_lineno, last.end_col_offset)
