"""Rules that write constants and norms in the forms that Qualcomm's HTP runs on integers."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from fxquant.graph.ops import Op
from fxquant.patterns import Replace, op, rule
from fxquant.targets.integer_rules import stored_option

_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}


class _WithConstant(nn.Module):
    def __init__(self, kind: str, number: float, is_first: bool) -> None:
        super().__init__()
        self.function, self.is_first = _ARITHMETIC[kind], is_first
        self.register_buffer("number", torch.tensor([float(number)]))

    def forward(self, x: Tensor) -> Any:
        return self.function(self.number, x) if self.is_first else self.function(x, self.number)


def _has_number(found: Op) -> bool:
    is_plain = found.is_float and bool(found.shape) and not found.node.kwargs and not found.node.meta.get("writes")
    return is_plain and not found.is_constant and any(isinstance(each, (int, float)) for each in found.operands)


@rule(op(*_ARITHMETIC.values()).where(_has_number)("step"))
def quantize_numbers(step: Op) -> Replace:
    """As a tensor, a number gets a grid, on whose end it lies. As it is, it would make the op a float one."""
    is_first = not isinstance(step.operands[0], fx.Node)
    return Replace(_WithConstant(step.kind, step.operands[not is_first], is_first), inline=True)


class _BareNorm(nn.Module):
    """A layer norm with unit gains over `shape`, or within each of `groups` of channels, and then the true gains."""

    ones: Tensor
    weight: Tensor | None
    bias: Tensor | None

    def __init__(self, shape: tuple[int, ...], groups: int, eps: float, weight: Any, bias: Any) -> None:
        super().__init__()
        self.shape, self.groups, self.eps = shape, groups, eps
        for name, value in {"ones": torch.ones(shape), "weight": weight, "bias": bias}.items():
            self.register_buffer(name, value if value is None else value.detach().clone())

    def forward(self, x: Tensor) -> Tensor:
        y = x.flatten(1).unflatten(1, (self.groups, -1)) if self.groups else x
        y = F.layer_norm(y, self.shape, self.ones, None, self.eps)
        y = y.reshape(x.shape) if self.groups else y
        y = y if self.weight is None else y * self.weight
        return y if self.bias is None else y + self.bias


def _has_stored_gains(norm: Op) -> bool:
    sources = [norm.at(node) for node in norm.node.all_input_nodes[1:]]
    is_bare = (
        norm.module is None and (gains := stored_option(norm, "weight", 2)) is not None and bool((gains == 1).all())
    )
    is_done = norm.kind == "layer_norm" and is_bare and norm.option("bias", 3) is None
    return not is_done and not norm.is_constant and all(source.is_constant for source in sources)


@rule(op(nn.LayerNorm, nn.GroupNorm, F.group_norm).where(_has_stored_gains)("norm"))
def split_off_gains(norm: Op) -> Replace:
    """The kernel would round them to one grid. As a depthwise conv, each has a scale of its own."""
    weight, bias, eps = stored_option(norm, "weight", 2), stored_option(norm, "bias", 3), norm.option("eps", 4, 1e-5)
    if norm.kind == "layer_norm":
        return Replace(_BareNorm(tuple(norm.option("normalized_shape", 1)), 0, eps, weight, bias), inline=True)
    groups, (_, *sizes) = norm.option("num_groups", 1), norm.shape or ()
    weight, bias = (x if x is None else x.reshape(-1, *[1] * (len(sizes) - 1)) for x in (weight, bias))
    return Replace(_BareNorm((torch.Size(sizes).numel() // groups,), groups, eps, weight, bias), inline=True)


class _UnitLength(nn.Module):
    """Beside its negative a vector has the mean zero, so a layer norm divides it by its root mean square."""

    def __init__(self, axis: int, size: int, eps: float) -> None:
        super().__init__()
        self.axis, self.size, self.norm = axis, size, _BareNorm((2 * size,), 0, eps**2 / size, None, None)

    def forward(self, x: Tensor) -> Tensor:
        x = x.transpose(self.axis, -1)
        return (self.norm(torch.cat([x, x * -1], -1))[..., : self.size] * self.size**-0.5).transpose(self.axis, -1)


@rule(op(F.normalize).where(lambda found: found.option("p", 1, 2) == 2 and not found.is_constant)("norm"))
def normalize_as_layer_norm(norm: Op) -> Replace | None:
    """The HTP fails on the spellings that divide by a root."""
    axis = norm.option("dim", 2, 1)
    if not norm.shape or not isinstance(axis, int):
        return None
    return Replace(_UnitLength(axis, norm.shape[axis], norm.option("eps", 3, 1e-12)), inline=True)
