"""AMCT's four quantization algorithms, to use on any tensor."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from fxquant.errors import DataError
from fxquant.formats import IntFormat, fake_quantize, round_through

_EPSILON = torch.finfo(torch.float32).eps
_PERCENTILE = 0.999999
_PIECE = 1 << 16  # stays in the cache for all candidates


def _usable(scale: Tensor) -> Tensor:
    return scale.where(scale >= _EPSILON, 1)


@torch.no_grad()
def ifmr(batches: Tensor | Collection[Tensor], bits: int = 8) -> tuple[float, float]:
    """The symmetric range `(clip_min, clip_max)` of least squared error. It reads the batches one at a time."""
    batches, grid = [batches] if isinstance(batches, Tensor) else batches, IntFormat(bits, signed=True)
    count = sum(x.numel() for x in batches)
    if not count or not all(x.isfinite().all() for x in batches):
        raise DataError("IFMR needs at least one value, and no NaN or Inf; a generator cannot be read again")
    rank = count - math.floor(_PERCENTILE * count)

    def extreme(sign: int) -> float:
        tops = torch.cat([(sign * x.flatten().float()).topk(min(rank, x.numel())).values for x in batches])
        return max(0.0, float(tops.topk(rank).values[-1]))

    high, low = extreme(1), extreme(-1)
    levels = -grid.lowest if low > high else grid.highest

    candidates = (percent / 100 * max(low, high) / levels for percent in range(70, 131))
    errors = dict.fromkeys((step if step >= _EPSILON else 1.0 for step in candidates), 0.0)
    for piece in (piece.float() for x in batches for piece in x.flatten().split(_PIECE)):
        for step in errors:
            difference = (piece / step).clamp_(-levels, levels).round_().mul_(step).sub_(piece)
            errors[step] += float(difference.dot(difference))
    step = min(errors, key=errors.__getitem__)
    return grid.lowest * step, grid.highest * step


def ulq_activations(x: Tensor, clip_min: Tensor, clip_max: Tensor, bits: int = 8, fixed_min: bool = False) -> Tensor:
    """Asymmetric fake quantization, with ULQ's gradients for `x` and both clips."""
    grid, steps = IntFormat(bits, signed=True), 2**bits - 1
    low = torch.zeros_like(clip_min) if fixed_min else clip_min
    with torch.no_grad():
        scale = _usable((clip_max.clamp(min=0) - low.clamp(max=0)) / steps)
        offset = (grid.lowest - low.clamp(max=0) / scale).round()
        result = fake_quantize(x, scale, offset, grid)
    if not torch.is_grad_enabled():
        return result
    above, below = x > scale * (grid.highest - offset), x < scale * (grid.lowest - offset)
    clipped = torch.where(above, clip_max, torch.where(below, low, x))
    exact = clipped.detach() / scale
    for_gradients = clipped + (exact.round() - exact) / steps * (clip_max - low)
    return result + (for_gradients - for_gradients.detach())


def arq(weight: Tensor, bits: int = 8, channel_wise: bool = True) -> tuple[Tensor, Tensor]:
    """Symmetric fake quantization that just covers the weights, and its steps. The gradient passes unchanged."""
    grid, rows = IntFormat(bits, signed=True), weight.detach().reshape(len(weight) if channel_wise else 1, -1)
    low, high = rows.amin(1).abs(), rows.amax(1).abs()
    scales = _usable(torch.where(low > high, low / -grid.lowest, high / grid.highest))
    return ulq_weights(weight, scales, bits), scales


def ulq_weights(weight: Tensor, scales: Tensor, bits: int = 8) -> Tensor:
    """Symmetric fake quantization with learned `scales`, one for each output channel or one in all."""
    grid, steps = IntFormat(bits, signed=True), scales.reshape(-1, *[1] * (weight.dim() - 1))
    exact = weight.detach() / steps
    inside = (exact >= grid.lowest) & (exact <= grid.highest)
    rounded = round_through(exact).where(inside, exact.detach().clamp(grid.lowest, grid.highest)) * steps
    damped = rounded / math.sqrt(weight[0].numel() * grid.highest) + weight
    return rounded.detach() + (damped - damped.detach())
