"""The patterns of one op: `op(...)`, `conv`, `add` and the like."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from fxquant.errors import ConfigError, nearest
from fxquant.graph.op_table import Trait, same_operation
from fxquant.graph.ops import Op
from fxquant.patterns.core import OpPattern, Pattern, written

__all__ = ["OpPattern", "activation", "add", "batch_norm", "conv", "layer", "linear", "mul", "op", "relu", "value"]

_NAMESPACES = {"nn": nn, "torch": torch, "F": F, "operator": operator}


def op(*spellings: Any) -> OpPattern:
    """Any of these module types, functions or method names, and the other spellings of the same operations."""
    if not spellings:
        raise ConfigError("op takes module types, functions and method names, and needs at least one")
    for spelling in spellings:
        _check_spelling(spelling)
    wanted = " or ".join(f"`{getattr(spelling, '__name__', spelling)}`" for spelling in spellings)
    known = {same for spelling in spellings for same in same_operation(spelling)}
    types = tuple(spelling for spelling in spellings if isinstance(spelling, type))
    text = f"op({', '.join(map(_with_namespace, spellings))})"
    return OpPattern(lambda found: found.spelling in known, wanted, module_types=types, text=text)


def _with_namespace(spelling: Any) -> str:
    name = written(spelling)
    for prefix, namespace in _NAMESPACES.items():
        if vars(namespace).get(name) is spelling:
            return f"{prefix}.{name}"
    return name


def _check_spelling(spelling: Any) -> None:
    if isinstance(spelling, str):
        if not hasattr(Tensor, spelling):
            raise ConfigError(f"op({spelling!r}) names no method of a Tensor; {nearest(spelling, dir(Tensor))}")
    elif not callable(spelling) or isinstance(spelling, (nn.Module, Pattern)):
        near = nearest(type(spelling).__name__, dir(nn))
        raise ConfigError(f"op takes module types, functions and method names, not {spelling!r}; in torch.nn, {near}")


def _of_kind(kind: str) -> OpPattern:
    return OpPattern(lambda found: found.kind == kind, f"a {kind}", text=kind)


def _combines_tensors(found: Op) -> bool:
    """False for arithmetic on sizes, token ids or literals, and for `add(..., alpha=2)`."""
    operands = found.main_operands
    are_nodes = len(operands) == 2 and all(isinstance(operand, fx.Node) for operand in operands)
    if not are_nodes or found.node.kwargs.keys() - {"input", "other"}:
        return False
    return all(found.at(operand).is_float or "dtype" not in operand.meta for operand in operands)


conv = _of_kind("conv")
"""A conv of 1 to 3 dimensions, transposed or not."""
linear = _of_kind("linear")
layer = OpPattern(lambda found: found.is_layer, "a conv or a linear", text="layer")
batch_norm = _of_kind("batch_norm")
relu = _of_kind("relu")
activation = OpPattern(lambda found: found.has(Trait.ACTIVATION), "an activation", text="activation")
add = OpPattern(
    lambda found: found.kind == "add" and _combines_tensors(found), "a sum of two float tensors", text="add"
)
"""The sum of two float tensors."""
mul = OpPattern(
    lambda found: found.kind == "mul" and _combines_tensors(found), "a product of two float tensors", text="mul"
)
value = OpPattern(lambda _: True, "a value", is_consumed=False, text="value")
"""Any value. It stays outside the match; one name used twice means the same node."""
