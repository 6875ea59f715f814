"""What takes the place of an argument, to find out whether a model reads it or at most hands it on."""

from pathlib import PurePath
from typing import Any, NoReturn

import numpy as np

_BUILT_IN = (str, int, float, list, tuple, dict)
_ARITHMETIC = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "divmod", "pow")
_BITWISE = ("lshift", "rshift", "and", "or", "xor")
_USES = (
    *(side + name for name in (*_ARITHMETIC, *_BITWISE) for side in ("", "r")),
    *("eq", "ne", "lt", "le", "gt", "ge", "hash", "bool", "neg", "pos", "abs", "invert"),
    *("index", "int", "float", "complex", "round", "trunc", "floor", "ceil", "repr", "str", "format", "fspath"),
    *("getattr", "len", "iter", "reversed", "contains", "getitem", "setitem", "delitem"),
)


class WasRead(BaseException):
    """The model used an `Unread` value. This is no `Exception`, so that the model cannot swallow it."""

    def __init__(self, argument: "Unread") -> None:
        self.argument = argument


class Unread:
    """A wrapper that passes `isinstance` as the `hidden` value does. Any other use raises `WasRead`."""

    __slots__ = ("hidden",)

    def __init__(self, hidden: Any) -> None:
        self.hidden: Any = hidden.hidden if isinstance(hidden, Unread) else hidden

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.hidden)


def _raise(self: Unread, *_: Any) -> NoReturn:
    raise WasRead(self)


for _use in _USES:
    setattr(Unread, f"__{_use}__", _raise)


def can_hide(value: Any) -> bool:
    """None, flags and members of enums cannot be hidden, since code tests them with `is`, which leaves no trace."""
    return type(value) in _BUILT_IN or isinstance(value, (PurePath, bytes, np.ndarray, np.number))


def kind_of(value: Any) -> str:
    """All that a guard asks of an unread value. The model may have tested its type, and whether it is None."""
    if type(value) in (list, tuple):
        return "sequence"
    return type(value).__name__ if type(value) in (*_BUILT_IN, bool, type(None)) else "object"


def blank(value: Any) -> Any:
    """A value of the same kind that tells nothing."""
    return type(value)() if type(value) in _BUILT_IN else ...
