"""The rule that turns a product or a sum with a constant for each channel into a depthwise conv."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from fxquant.formats import IntFormat, Precision, Scheme
from fxquant.graph.layers import norm_gain, widened
from fxquant.graph.op_table import Trait
from fxquant.graph.ops import Op
from fxquant.nn import QuantLayer
from fxquant.patterns import Replace, optional, rule
from fxquant.patterns.language import OpPattern


def has_one_input(found: Op) -> bool:
    """Whether the op reads only one tensor that is not constant, keeps its shape, and a conv could take that tensor."""
    inputs = [source for source in map(found.at, found.node.all_input_nodes) if not source.is_constant]
    is_plain = found.is_float and not found.writes_in_place and 2 <= len(found.shape or ()) <= 5
    return is_plain and len(inputs) == 1 and inputs[0].shape == found.shape and inputs[0].is_float


class _Affine(NamedTuple):
    """`x * gain + shift`, with a gain and a shift for each index along `axis`."""

    axis: int
    gain: Tensor
    shift: Tensor

    def then(self, later: "_Affine") -> "_Affine":
        return _Affine(later.axis, self.gain * later.gain, self.shift * later.gain + later.shift)


class _PerChannel(nn.Module):
    """An `_Affine` as a depthwise conv, which has a scale for each gain and 32 bits for each shift."""

    def __init__(self, affine: _Affine, rank: int, inputs: Scheme | None) -> None:
        super().__init__()
        self.axis, self.rank = affine.axis, rank
        channels = len(affine.gain)
        conv = getattr(nn, f"Conv{max(rank - 2, 1)}d")(channels, channels, 1, groups=channels, device="meta")
        conv.weight = nn.Parameter(affine.gain.detach().reshape(conv.weight.shape).clone(), requires_grad=False)
        conv.bias = nn.Parameter(affine.shift.detach().clone(), requires_grad=False)
        if inputs is None:
            self.affine = QuantLayer(conv)
        else:
            self.affine = QuantLayer(conv, None, Precision(IntFormat(8, signed=True), inputs, is_named=True))

    def forward(self, x: Tensor) -> Tensor:
        if self.rank == 2:
            return self.affine(x.unsqueeze(2)).squeeze(2)
        if self.axis == 1:
            return self.affine(x)
        order = [0, self.axis, *(axis for axis in range(1, self.rank) if axis != self.axis)]
        return self.affine(x.permute(order)).permute([order.index(axis) for axis in range(self.rank)])


def _as_affine(found: Op) -> _Affine | None:
    if found.kind == "batch_norm" and has_one_input(found):
        return _of_batch_norm(found.module)
    if found.has(Trait.ARITHMETIC) and has_one_input(found):
        return _of_arithmetic(found)
    return None


def _of_batch_norm(norm: Any) -> _Affine | None:
    if norm is None or norm.running_mean is None:
        return None
    gain = norm_gain(norm)
    bias = 0 if norm.bias is None else norm.bias
    return _Affine(1, gain, bias - norm.running_mean * gain)


def _of_arithmetic(found: Op) -> _Affine | None:
    values = [found.at(each).constant if isinstance(each, fx.Node) else None for each in found.operands]
    constant = next((each for each in values if isinstance(each, Tensor)), None)
    if constant is None or found.node.kwargs.keys() - {"input", "other"}:
        return None
    missing_axes = len(found.shape or ()) - constant.dim()
    axes = [missing_axes + axis for axis, size in enumerate(constant.shape) if size > 1]
    if len(axes) != 1 or axes == [0]:
        return None
    (axis,) = axes
    is_constant_first = values[0] is constant
    vector = widened(constant.flatten())
    ones, zeros = torch.ones_like(vector), torch.zeros_like(vector)
    if found.kind == "add":
        return _Affine(axis, ones, vector)
    if found.kind == "sub":
        return _Affine(axis, -ones, vector) if is_constant_first else _Affine(axis, ones, -vector)
    if found.kind == "mul":
        return _Affine(axis, vector, zeros)
    return None if is_constant_first else _Affine(axis, 1 / vector, zeros)


def _wide_inputs(found: Op) -> Scheme | None:
    """The input scheme of the nearest layer before the op, or else after it, if that has more than 8 bits."""
    for neighbors in (lambda node: node.all_input_nodes, lambda node: node.users):
        nearest_first = [found.node]
        for node in nearest_first:  # The list grows while it is walked.
            if isinstance(layer := found.at(node).module, QuantLayer):
                inputs = layer.precision.input_scheme
                return inputs if inputs and inputs.is_one_grid and inputs.bits > 8 else None
            nearest_first += [each for each in neighbors(node) if each not in nearest_first]
    return None


def _shares_axis_with_input(later: Op) -> bool:
    found = [_as_affine(each) for each in (later, *map(later.at, later.node.all_input_nodes))]
    return len({each.axis for each in found if each}) == 1


_affine = OpPattern(lambda found: _as_affine(found) is not None, "a product or sum for each channel")


@rule(_affine("first") >> optional(_affine.where(_shares_axis_with_input)("second")))
def affine_as_conv(first: Op, second: Op | None) -> Replace:
    """It matches a BatchNorm that follows no layer, a layer scale, and `(x - mean) / std`."""
    affine = _as_affine(first)
    assert affine is not None
    if second and (later := _as_affine(second)):
        affine = affine.then(later)
    return Replace(_PerChannel(affine, len(first.shape or ()), _wide_inputs(first)), inline=True)
