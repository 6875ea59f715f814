"""The BatchNorm that a layer has taken in, and how its weights stay on their grid while that norm changes.

A layer's grid was fitted with the norm as it was then, and the weight quantizer keeps a snapshot of that. The weights
are always rounded as folded with the snapshot. What the norm's gain has drifted since goes into each row's scale. So
neither training gamma nor measuring the statistics again changes a code, and the layer is ready for a file at any time.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fxquant.graph.layers import norm_gain, widened

SNAPSHOT = "norm_snapshot"
"""The weight quantizer's buffer with the norm's running mean, running variance and gamma, one in each row."""

_MEASURING_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_USUAL_MOMENTUM = 0.1
_DEAD_GAIN = 1e-12  # A row with a smaller gain had no weights to fit a grid to.
_LEAST_DRIFT = 1e-6  # Gamma may pass through zero, and a scale may not.


class Gains(NamedTuple):
    """A norm's gain for each row is `rounded * drift`."""

    rounded: Tensor
    """The gain that is folded into the weights before they are rounded."""
    drift: Tensor
    """The positive factor on the row's scale."""


def snapshot_of(norm: Any) -> Tensor:
    gamma = torch.ones_like(norm.running_var) if norm.weight is None else norm.weight
    return torch.stack([widened(x.detach()) for x in (norm.running_mean, norm.running_var, gamma)])


def gains_since(snapshot: Tensor, norm: Any) -> Gains:
    gain = norm_gain(norm)
    _, variance, gamma = snapshot
    former = (torch.rsqrt(variance + norm.eps) * gamma).abs()
    is_dead = former < _DEAD_GAIN
    drift = (gain.abs() / former.masked_fill(is_dead, 1)).clamp(min=_LEAST_DRIFT).masked_fill(is_dead, 1)
    return Gains(torch.where(is_dead, gain, former.copysign(gain.detach())), drift)


def can_measure(norm: Any) -> bool:
    """Whether it is a BatchNorm with a train mode, and with a gamma and a beta."""
    return isinstance(norm, _MEASURING_NORMS) and norm.weight is not None and norm.bias is not None


def give_momentum(norm: Any) -> None:
    """Only then does a momentum of None tell that `update_bn` is at work."""
    if isinstance(norm, _MEASURING_NORMS) and norm.momentum is None:
        norm.momentum = _USUAL_MOMENTUM


def was_reset(norm: Any) -> bool:
    """Whether torch's `update_bn` or its like has cleared the statistics, and expects train mode to measure them."""
    return isinstance(norm, _MEASURING_NORMS) and norm.training and norm.momentum is None


@torch.no_grad()
def restore_statistics(norm: Any, snapshot: Tensor) -> None:
    norm.running_mean.copy_(snapshot[0])
    norm.running_var.copy_(snapshot[1])


def normalized(norm: Any, y: Tensor, shift: Tensor | float, factors: Tensor) -> Tensor:
    """`(norm(y) + shift) / factors`, in one pass over `y`."""
    return functional_call(norm, {"weight": norm.weight / factors, "bias": (norm.bias + shift) / factors}, (y,))
