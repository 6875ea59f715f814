"""Symbolic sizes for a trace. Arithmetic on a symbol is recorded, and a decision on a symbol leaves a guard."""

import enum
import math
import operator
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from torch import fx

from fxquant.graph.redaction import without_folders
from fxquant.tracing.source_lines import users_frame


class Depends(enum.IntEnum):
    """The most changeable thing that a value was computed from."""

    WEIGHTS = 0
    SIZES = 1
    VALUES = 2
    COUNTS = 3  # Even the value's size depends on tensor values, as after a mask.


class Untraceable(BaseException):
    """The module at `path` must run its own Python. This is no `Exception`, so no model can swallow it."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(reason)
        self.path = path
        self.reason = without_folders(reason)


class NeedsShadow(BaseException):
    """A source file passed a size to `len`, `int` or `float`. Trace again with that name shadowed there."""

    def __init__(self, namespace: dict[str, Any], name: str) -> None:
        self.namespace = namespace
        self.name = name


def ask_for_shadow(name: str) -> None:
    """Start the trace again, if the user's code that is running calls the real builtin of this name."""
    frame = users_frame()
    if name in frame.f_code.co_names and name not in frame.f_globals:
        raise NeedsShadow(frame.f_globals, name)


class Recorder(Protocol):
    def compute(self, function: Callable[..., Any], operands: tuple[Any, ...], text: str) -> Any: ...
    def decide(self, comparison: Callable[..., Any], left: "Symbol", right: Any, is_branch: bool = True) -> bool: ...
    def refuse(self, what: str) -> Untraceable: ...


_MAX_TEXT_LENGTH = 100  # A longer formula would make a guard's message unreadable, so the node's name replaces it.


class Symbol:
    """A number, the node that computes it, and how to say it in a guard's message."""

    def __init__(self, recorder: Recorder, value: Any, source: fx.Node, depends: Depends, text: str) -> None:
        self.recorder, self.value, self.source, self.depends = recorder, value, source, depends
        self.text = text if len(text) < _MAX_TEXT_LENGTH else source.name

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # The model may ask isinstance(size, int).
        return type(self.value)

    @property
    def node(self) -> Any:  # torch's C++ reads this when it needs the number itself.
        raise self.recorder.refuse("passes a size to code that cannot be traced")

    def pinned(self) -> Any:
        """The plain number, under a guard that it stays so."""
        self.recorder.decide(operator.eq, self, self.value, is_branch=False)
        return self.value

    def __bool__(self) -> bool:
        return self.recorder.decide(operator.ne, self, 0)

    def __int__(self) -> int:
        ask_for_shadow("int")
        return int(self.pinned())

    def __float__(self) -> float:
        ask_for_shadow("float")
        return float(self.pinned())

    def __hash__(self) -> int:
        return hash(self.pinned())

    def __round__(self, digits: int | None = None) -> Any:
        return self.recorder.compute(round, (self,) if digits is None else (self, digits), f"round({self.text})")

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def __deepcopy__(self, memo: Any) -> "Symbol":
        return self


def plain(value: Any) -> Any:
    return value.value if isinstance(value, Symbol) else value


def text_of(value: Any) -> str:
    return value.text if isinstance(value, Symbol) else repr(value)


def _binary_method(name: str, sign: str, reflected: bool = False) -> Callable[[Symbol, Any], Any]:
    function = getattr(operator, f"__{name}__")

    def method(self: Symbol, other: Any) -> Any:
        if isinstance(other, np.generic):
            other = other.item()
        if name == "mul" and isinstance(other, (list, tuple, str)):
            return other * self.pinned()
        if not isinstance(other, (int, float)):
            return NotImplemented
        if function in COMPARISONS:
            return self.recorder.decide(function, self, other)
        left, right = (other, self) if reflected else (self, other)
        return self.recorder.compute(function, (left, right), f"({text_of(left)} {sign} {text_of(right)})")

    return method


def unary_method(function: Callable[[Any], Any]) -> Callable[[Symbol], Any]:
    return lambda self: self.recorder.compute(function, (self,), f"{function.__name__}({self.text})")


COMPARISONS = {
    operator.eq: "==",
    operator.ne: "!=",
    operator.lt: "<",
    operator.le: "<=",
    operator.gt: ">",
    operator.ge: ">=",
}
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_BITWISE = {"and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>"}

for _name, _sign in (_ARITHMETIC | _BITWISE).items():
    setattr(Symbol, f"__{_name}__", _binary_method(_name, _sign))
    setattr(Symbol, f"__r{_name}__", _binary_method(_name, _sign, reflected=True))
for _comparison, _sign in COMPARISONS.items():
    setattr(Symbol, f"__{_comparison.__name__}__", _binary_method(_comparison.__name__, _sign))
for _function in (operator.neg, operator.pos, operator.abs, math.ceil, math.floor, math.trunc):
    setattr(Symbol, f"__{_function.__name__}__", unary_method(_function))


class IntSymbol(Symbol, torch.SymInt):  # type: ignore[override]
    """torch's argument parser takes only its own symbolic types where it expects a number."""

    def __index__(self) -> int:
        return int(self.pinned())


class FloatSymbol(Symbol, torch.SymFloat):  # type: ignore[misc,override]
    pass
