"""Versions of `len`, `int` and `float` that keep a size symbolic. Python's own must return a plain number.

During a trace, a shadow hides the builtin in the globals of each source file that asked for it.
"""

import builtins
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxquant.tracing.symbols import Symbol, unary_method


def _shadow_type(builtin: type, symbolic: Callable[[Any], Any]) -> type:
    """A class that passes for `builtin`, but converts a symbol with the function `symbolic`."""

    class Shadow(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if len(args) == 1 and isinstance(args[0], Symbol):
                return unary_method(symbolic)(args[0])
            return builtin(*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, builtin)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is builtin

        def __hash__(cls) -> int:
            return hash(builtin)

    return Shadow(builtin.__name__, (builtin,), {})


def _symbolic_len(value: Any) -> Any:
    return value.size(0) if isinstance(value, Tensor) and value.dim() else builtins.len(value)


SHADOWS = {"len": _symbolic_len, "int": _shadow_type(int, torch.sym_int), "float": _shadow_type(float, torch.sym_float)}
