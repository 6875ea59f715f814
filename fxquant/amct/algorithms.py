"""AMCT's four quantization algorithms, to use on any tensor."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from fxquant.errors import DataError
from fxquant.formats import IntFormat, fake_quantize, round_through

_EPSILON = torch.finfo(torch.float32).eps
# As in AMCT, IFMR tries ranges from 70% to 130% of this quantile, in steps of 1%.
_QUANTILE = 0.999999
_CANDIDATE_PERCENTS = range(70, 131)
# The values are taken in pieces of this many, so that a piece stays in the CPU's cache for all the candidates.
_PIECE = 1 << 16


def _usable(scale: Tensor) -> Tensor:
    """A scale too small to divide by, as for a tensor of zeros, becomes 1."""
    return scale.where(scale >= _EPSILON, 1)


@torch.no_grad()
def ifmr(batches: Tensor | Collection[Tensor], bits: int = 8) -> tuple[float, float]:
    """AMCT's IFMR range search: the symmetric `(clip_min, clip_max)` with the least squared error on `batches`."""
    if isinstance(batches, Tensor):
        batches = [batches]
    grid = IntFormat(bits, signed=True)
    count = sum(x.numel() for x in batches)
    if not count or not all(x.isfinite().all() for x in batches):
        raise DataError("IFMR needs at least one value, and no NaN or Inf; pass the batches as a list, not a generator")
    tail = count - math.floor(_QUANTILE * count)

    def reach(sign: int) -> float:
        """How far the quantile on this side lies from zero."""
        largest = torch.cat([(sign * x.flatten().float()).topk(min(tail, x.numel())).values for x in batches])
        return max(0.0, float(largest.topk(tail).values[-1]))

    high = reach(1)
    low = reach(-1)
    levels = -grid.lowest if low > high else grid.highest

    candidates = (percent / 100 * max(low, high) / levels for percent in _CANDIDATE_PERCENTS)
    errors = dict.fromkeys((step if step >= _EPSILON else 1.0 for step in candidates), 0.0)
    for x in batches:
        for piece in x.flatten().split(_PIECE):
            values = piece.float()
            for step in errors:
                difference = (values / step).clamp_(-levels, levels).round_().mul_(step).sub_(values)
                errors[step] += float(difference.dot(difference))
    best = min(errors, key=lambda step: errors[step])
    return grid.lowest * best, grid.highest * best


def ulq_activations(x: Tensor, clip_min: Tensor, clip_max: Tensor, bits: int = 8, fixed_min: bool = False) -> Tensor:
    """AMCT's ULQ for activations: asymmetric fake quantization of `x`, with gradients for `x` and both clips.

    With `fixed_min`, the lower clip is 0.
    """
    grid = IntFormat(bits, signed=True)
    steps = 2**bits - 1
    low = torch.zeros_like(clip_min) if fixed_min else clip_min
    with torch.no_grad():
        scale = _usable((clip_max.clamp(min=0) - low.clamp(max=0)) / steps)
        offset = (grid.lowest - low.clamp(max=0) / scale).round()
        result = fake_quantize(x, scale, offset, grid)
    if not torch.is_grad_enabled():
        return result
    above = x > scale * (grid.highest - offset)
    below = x < scale * (grid.lowest - offset)
    clipped = torch.where(above, clip_max, torch.where(below, low, x))
    exact = clipped.detach() / scale
    for_gradients = clipped + (exact.round() - exact) / steps * (clip_max - low)
    # The sum has the value of `result` and the gradients of `for_gradients`.
    return result + (for_gradients - for_gradients.detach())


def arq(weight: Tensor, bits: int = 8, channel_wise: bool = True) -> tuple[Tensor, Tensor]:
    """AMCT's ARQ: return the weight after symmetric min-max fake quantization, and its scales.

    The gradient passes straight through to `weight`.
    """
    grid = IntFormat(bits, signed=True)
    rows = weight.detach().reshape(len(weight) if channel_wise else 1, -1)
    low, high = rows.amin(1).abs(), rows.amax(1).abs()
    scales = _usable(torch.where(low > high, low / -grid.lowest, high / grid.highest))
    return ulq_weights(weight, scales, bits), scales


def ulq_weights(weight: Tensor, scales: Tensor, bits: int = 8) -> Tensor:
    """AMCT's ULQ for weights: symmetric fake quantization with learned `scales`, per output channel or per tensor."""
    grid = IntFormat(bits, signed=True)
    steps = scales.reshape(-1, *[1] * (weight.dim() - 1))
    exact = weight.detach() / steps
    inside = (exact >= grid.lowest) & (exact <= grid.highest)
    rounded = round_through(exact).where(inside, exact.detach().clamp(grid.lowest, grid.highest)) * steps
    # The weight's gradient passes unchanged, and that of the scales is damped as in LSQ.
    damped = rounded / math.sqrt(weight[0].numel() * grid.highest) + weight
    return rounded.detach() + (damped - damped.detach())
