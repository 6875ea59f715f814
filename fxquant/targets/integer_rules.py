"""Rules for runtimes without float ops. They write norms and rarer ops in terms of convs and plain arithmetic."""

import operator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from fxquant.graph.layers import norm_gain, widened
from fxquant.graph.ops import Op
from fxquant.nn import InverseRoot, QuantLayer
from fxquant.patterns import Replace, op, optional, rule
from fxquant.patterns.language import OpPattern

_PAD_MODES = {
    "ConstantPad": "constant",
    "ZeroPad": "constant",
    "ReflectionPad": "reflect",
    "ReplicationPad": "replicate",
}
_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_PADS = {getattr(nn, f"{name}{rank}d"): mode for name, mode in _PAD_MODES.items() for rank in (1, 2, 3)}


class _Affine(NamedTuple):
    """`x * gain + shift`, with one of each for every index along `axis`."""

    axis: int
    gain: Tensor
    shift: Tensor


class _PerChannel(nn.Module):
    """An `_Affine` as a depthwise conv, which has a scale for each gain and 32 bits for each shift."""

    def __init__(self, affine: _Affine, rank: int) -> None:
        super().__init__()
        self.axis, self.rank, channels = affine.axis, rank, len(affine.gain)
        conv = getattr(nn, f"Conv{max(rank - 2, 1)}d")(channels, channels, 1, groups=channels, device="meta")
        conv.weight = nn.Parameter(affine.gain.detach().reshape(conv.weight.shape).clone(), requires_grad=False)
        conv.bias = nn.Parameter(affine.shift.detach().clone(), requires_grad=False)
        self.affine = QuantLayer(conv)

    def forward(self, x: Tensor) -> Tensor:
        if self.rank == 2:
            return self.affine(x.unsqueeze(2)).squeeze(2)
        if self.axis == 1:
            return self.affine(x)
        last = [0, self.axis, *(axis for axis in range(1, self.rank) if axis != self.axis)]
        return self.affine(x.permute(last)).permute([last.index(axis) for axis in range(self.rank)])


def stored_option(found: Op, name: str, position: int, default: Any = None) -> Any:
    value = found.option(name, position, default)
    return found.at(value).constant if isinstance(value, fx.Node) else value


def _has_one_input(found: Op) -> bool:
    """Whether all else that it reads is constant, and a conv can take that input."""
    inputs = [source for source in map(found.at, found.node.all_input_nodes) if not source.is_constant]
    is_plain = found.is_float and not found.node.meta.get("writes") and 2 <= len(found.shape or ()) <= 5
    return is_plain and len(inputs) == 1 and inputs[0].shape == found.shape and inputs[0].is_float


def _as_affine(found: Op) -> _Affine | None:
    if found.kind not in ("batch_norm", "add", "sub", "mul", "div") or not _has_one_input(found):
        return None
    if found.kind == "batch_norm":
        norm = found.module
        if norm is None or norm.running_mean is None:
            return None
        gain = norm_gain(norm)
        return _Affine(1, gain, (0 if norm.bias is None else norm.bias) - norm.running_mean * gain)
    values = [found.at(each).constant if isinstance(each, fx.Node) else None for each in found.operands]
    stored, shape = next((each for each in values if isinstance(each, Tensor)), None), found.shape or ()
    if stored is None or found.node.kwargs.keys() - {"input", "other"}:
        return None
    axes = [len(shape) - stored.dim() + axis for axis, size in enumerate(stored.shape) if size > 1]
    is_first, vector = values[0] is stored, widened(stored.flatten())
    if len(axes) != 1 or axes == [0] or (found.kind == "div" and is_first):
        return None
    ones, sign = torch.ones_like(vector), 1 if found.kind == "add" else -1
    if found.kind in ("add", "sub"):
        return _Affine(axes[0], sign * ones, vector) if is_first else _Affine(axes[0], ones, sign * vector)
    return _Affine(axes[0], vector if found.kind == "mul" else 1 / vector, 0 * ones)


_affine = OpPattern(lambda found: _as_affine(found) is not None, "a product or sum for each channel")


def _joins(later: Op) -> bool:
    found = [_as_affine(each) for each in (later, *map(later.at, later.node.all_input_nodes))]
    return len({each.axis for each in found if each}) == 1


@rule(_affine("first") >> optional(_affine.where(_joins)("second")))
def affine_as_conv(first: Op, second: Op | None) -> Replace:
    """A BatchNorm that follows no layer, a layer scale, or `(x - mean) / std`."""
    affine, *later = filter(None, map(_as_affine, filter(None, (first, second))))
    for axis, gain, shift in later:
        affine = _Affine(axis, affine.gain * gain, affine.shift * gain + shift)
    return Replace(_PerChannel(affine, len(first.shape or ())), inline=True)


class _Norm(nn.Module):
    """Over the last `rank` axes, or within each of `groups` of channels."""

    def __init__(self, rank: int, groups: int, eps: float, weight: Tensor | None, bias: Tensor | None) -> None:
        super().__init__()
        self.axes, self.groups, self.root = tuple(range(-rank, 0)), groups, InverseRoot(eps)
        self.register_buffer("weight", None if weight is None else weight.detach().clone())
        self.register_buffer("bias", None if bias is None else bias.detach().clone())

    def forward(self, x: Tensor) -> Tensor:
        y = x.flatten(2).unflatten(1, (self.groups, -1)) if self.groups else x
        y = y - y.mean(self.axes, keepdim=True)
        y = y * self.root((y * y).mean(self.axes, keepdim=True) + self.root.least)
        y = y.reshape(x.shape) if self.groups else y
        y = y if self.weight is None else y * self.weight
        return y if self.bias is None else y + self.bias


@rule(op(nn.LayerNorm).where(_has_one_input)("norm"))
def spell_out_layer_norm(norm: Op) -> Replace:
    rank, eps = len(norm.option("normalized_shape", 1)), norm.option("eps", 4, 1e-5)
    return Replace(_Norm(rank, 0, eps, stored_option(norm, "weight", 2), stored_option(norm, "bias", 3)), inline=True)


@rule(op(nn.GroupNorm, F.group_norm).where(_has_one_input).where(lambda found: len(found.shape or ()) > 2)("norm"))
def spell_out_group_norm(norm: Op) -> Replace:
    shape = (-1, *[1] * (len(norm.shape or ()) - 2))
    weight, bias = (
        x if x is None else x.reshape(shape) for x in (stored_option(norm, "weight", 2), stored_option(norm, "bias", 3))
    )
    return Replace(_Norm(2, norm.option("num_groups", 1), norm.option("eps", 4, 1e-5), weight, bias), inline=True)


@rule(op(*_INSTANCE_NORMS).where(_has_one_input).where(lambda found: not found.module.track_running_stats)("norm"))
def spell_out_instance_norm(norm: Op) -> Replace | None:
    rank, module = len(norm.shape or ()), norm.module
    if rank != 3 + _INSTANCE_NORMS.index(norm.spelling):  # it has no batch
        return None
    weight, bias = (x if x is None else x.reshape(-1, *[1] * (rank - 2)) for x in (module.weight, module.bias))
    return Replace(_Norm(2, (norm.shape or ())[1], module.eps, weight, bias), inline=True)


class _UnitLength(nn.Module):
    def __init__(self, axis: int, eps: float) -> None:
        super().__init__()
        self.axis, self.root = axis, InverseRoot(eps**2)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.root((x * x).sum(self.axis, keepdim=True))


@rule(op(F.normalize).where(_has_one_input).where(lambda found: found.option("p", 1, 2) == 2)("norm"))
def spell_out_normalize(norm: Op) -> Replace:
    return Replace(_UnitLength(norm.option("dim", 2, 1), norm.option("eps", 3, 1e-12)), inline=True)


class _Formula(nn.Module):
    def __init__(self, function: Any, weight: Tensor | None = None) -> None:
        super().__init__()
        self.function = function
        self.register_buffer("weight", weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x) if self.weight is None else self.function(x, self.weight)


def _silu(x: Tensor) -> Tensor:
    return x * x.sigmoid()


def _hardsigmoid(x: Tensor) -> Tensor:
    return (x * (1 / 6) + 0.5).clamp(0, 1)


@rule(op(nn.SiLU, nn.Hardsigmoid).where(lambda found: not found.is_constant)("act"))
def spell_out_activation(act: Op) -> Replace:
    """Those that follow no conv, and that `GATE_RULES` therefore leave."""
    return Replace(_Formula(_silu if act.kind == "silu" else _hardsigmoid), inline=True)


@rule(op(nn.PReLU).where(lambda found: found.module is not None)("act"))
def expose_slopes(act: Op) -> Replace:
    """As an operand, they are rounded as the runtime holds them."""
    return Replace(_Formula(F.prelu, act.module.weight.detach().clone()), inline=True)


@rule(op(operator.truediv).where(_has_one_input)("quotient"))
def divide_by_product(quotient: Op) -> Replace | None:
    divisor = quotient.operands[1]
    stored = quotient.at(divisor).constant if isinstance(divisor, fx.Node) else None
    if not isinstance(stored, Tensor) or quotient.node.kwargs.get("rounding_mode"):
        return None
    return Replace(_Formula(operator.mul, 1 / stored), inline=True)


def _square(x: Tensor) -> Tensor:
    return x * x


@rule(op(operator.pow, torch.pow, "pow", torch.square, "square").where(_has_one_input)("power"))
def square_by_product(power: Op) -> Replace | None:
    is_square = power.kind == "square" or power.option("exponent", 1) == 2
    return Replace(_Formula(_square), inline=True) if is_square else None


@rule(op(torch.max, "max")("largest") >> op(operator.getitem)("part"))
def max_without_indices(largest: Op, part: Op) -> Replace | None:
    axis, keeps = largest.option("dim", 1), largest.option("keepdim", 2, False)
    if not isinstance(axis, int) or part.node.args[1] != 0:
        return None
    return Replace(_Formula(partial(torch.amax, dim=axis, keepdim=keeps)), inline=True)


@rule(op(*_PADS)("pad"))
def pad_as_function(pad: Op) -> Replace:
    widths, mode, value = pad.module.padding, _PADS[pad.spelling], getattr(pad.module, "value", None)
    return Replace(_Formula(partial(F.pad, pad=widths, mode=mode, value=value)), inline=True)


INTEGER_RULES = (
    spell_out_layer_norm,
    spell_out_group_norm,
    spell_out_instance_norm,
    spell_out_normalize,
    affine_as_conv,
    spell_out_activation,
    expose_slopes,
    divide_by_product,
    square_by_product,
    max_without_indices,
    pad_as_function,
)
"""They need kernels for `depthwise_conv`, `add`, `sub`, `mul`, `mean`, `sum`, `rsqrt`, `amax` and `sigmoid`."""
