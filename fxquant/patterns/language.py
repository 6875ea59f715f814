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
    """Match a call of any of these module types, functions or method names: `op(nn.GELU)`, `op("flip")`.

    Other known ways to call the same operation match too. So `op(nn.LayerNorm)` matches `F.layer_norm`, where the
    captured op's `module` is None. A subclass of `nn.LayerNorm`, such as timm's, is traced to that function.
    `op.stored_option("weight")` reads the weight in either case.
    """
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
"""A Linear layer, or a call of `F.linear`."""
layer = OpPattern(lambda found: found.is_layer, "a conv or a linear", text="layer")
"""A conv or a Linear."""
batch_norm = _of_kind("batch_norm")
"""Any BatchNorm, including frozen and synchronized BatchNorms."""
relu = _of_kind("relu")
"""A ReLU, as a module, a function or a method."""
activation = OpPattern(lambda found: found.has(Trait.ACTIVATION), "an activation", text="activation")
"""Any common activation function, such as ReLU, GELU or SiLU."""
add = OpPattern(
    lambda found: found.kind == "add" and _combines_tensors(found), "a sum of two float tensors", text="add"
)
"""The sum of two float tensors."""
mul = OpPattern(
    lambda found: found.kind == "mul" and _combines_tensors(found), "a product of two float tensors", text="mul"
)
"""The elementwise product of two float tensors."""
value = OpPattern(lambda _: True, "a value", is_consumed=False, text="value")
"""Any value that flows into the match. The op that computes the value is not part of the match."""
