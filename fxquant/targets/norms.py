"""Rules that decompose norms into plain arithmetic, where each step gets a range of its own."""

import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.graph.ops import Op
from fxquant.nn import InverseRoot
from fxquant.patterns import Replace, op, rule
from fxquant.targets import formulas
from fxquant.targets.affine import has_one_input

_BATCHED_RANKS = {nn.InstanceNorm1d: 3, nn.InstanceNorm2d: 4, nn.InstanceNorm3d: 5}


def gain_and_bias_of(norm: Op) -> tuple[Tensor | None, Tensor | None]:
    """Copies of the weight and bias of a layer, group or instance norm, shaped to broadcast over its result."""
    gain, bias = (_copy(norm.stored_option(name)) for name in ("weight", "bias"))
    if norm.kind == "layer_norm":
        return gain, bias
    rank = len(norm.shape or ())
    return formulas.along_channels(gain, rank), formulas.along_channels(bias, rank)


def _copy(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach().clone()


class _Norm(nn.Module):
    """Normalizes over the last `rank` axes. With `groups`, it first splits the channels into that many groups."""

    weight: Tensor | None
    bias: Tensor | None

    def __init__(self, norm: Op, rank: int, groups: int | None = None) -> None:
        super().__init__()
        self.axes = tuple(range(-rank, 0))
        self.groups = groups
        self.root = InverseRoot(norm.option("eps"))
        gain, bias = gain_and_bias_of(norm)
        self.register_buffer("weight", gain)
        self.register_buffer("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        y = x.flatten(2).unflatten(1, (self.groups, -1)) if self.groups else x
        y = formulas.standardized(y, self.axes, self.root.least, self.root)
        if self.groups:
            y = y.reshape(x.shape)
        return formulas.with_gain_and_bias(y, self.weight, self.bias)


@rule(op(nn.LayerNorm).where(has_one_input)("norm"))
def decompose_layer_norm(norm: Op) -> Replace:
    return Replace(_Norm(norm, rank=len(norm.option("normalized_shape"))), inline=True)


@rule(op(nn.GroupNorm, F.group_norm).where(has_one_input).where(lambda found: len(found.shape or ()) > 2)("norm"))
def decompose_group_norm(norm: Op) -> Replace:
    return Replace(_Norm(norm, rank=2, groups=norm.option("num_groups")), inline=True)


@rule(op(*_BATCHED_RANKS).where(has_one_input).where(lambda found: not found.module.track_running_stats)("norm"))
def decompose_instance_norm(norm: Op) -> Replace | None:
    shape = norm.shape or ()
    if len(shape) != _BATCHED_RANKS[norm.spelling]:
        return None
    return Replace(_Norm(norm, rank=2, groups=shape[1]), inline=True)


class _UnitLength(nn.Module):
    def __init__(self, axis: int, eps: float) -> None:
        super().__init__()
        self.axis = axis
        self.root = InverseRoot(eps**2)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.root(formulas.square(x).sum(self.axis, keepdim=True))


@rule(op(F.normalize).where(has_one_input).where(lambda found: found.option("p") == 2)("norm"))
def decompose_normalize(norm: Op) -> Replace:
    return Replace(_UnitLength(norm.option("dim"), norm.option("eps")), inline=True)
