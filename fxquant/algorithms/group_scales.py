"""The scales of integer weights in groups: fitted by least squares, and rounded so that float16 holds them."""

import torch
from torch import Tensor

from fxquant.formats import Scheme
from fxquant.formats.blocks import in_blocks

# Each try lays the grid over a group as if the grid had so many more codes. A positive number clips the ends.
_EXTRA_CODES = (-0.7, 0.0, 0.7, 1.4, 2.5)
_WEIGHTS_AT_ONCE = 1 << 16  # So many weights and their copies stay in the CPU's cache through all the tries.
_HALF = torch.finfo(torch.half)
_FINEST_HALF = _HALF.smallest_normal * _HALF.eps
_LEAST_HALF = 64 * _FINEST_HALF  # A smaller float16 has under six bits.


def fit_group_scales(
    weight: Tensor, scheme: Scheme, low: Tensor, high: Tensor, importance: Tensor | None
) -> tuple[Tensor, Tensor]:
    """A scale and a zero point for each group, whose weights lie between `low` and `high`.

    A try gives codes, and the best scale for those codes is `Σ u w c / Σ u c²`, where `u` is the importance. That puts
    an important weight right on the grid, which a search over a few fixed scales would miss.
    """
    counted = weight.new_ones(1, 1) if importance is None else importance
    scales, zero_points = torch.empty_like(low), torch.empty_like(low)
    for rows in rows_in_parts(weight):
        part = (..., rows, slice(None))
        values, counts = (_side_by_side(x.expand_as(weight)[part], int(scheme.per)) for x in (weight, counted))
        scales[part], zero_points[part] = _best_try(values, counts, scheme, low[part], high[part])
    return scales, zero_points


def rows_in_parts(weight: Tensor) -> list[slice]:
    rows = weight.shape[-2]
    rows_at_once = max(1, _WEIGHTS_AT_ONCE * rows // weight.numel()) if weight.is_cpu else rows
    return [slice(start, start + rows_at_once) for start in range(0, rows, rows_at_once)]


def _side_by_side(x: Tensor, size: int) -> Tensor:
    """`[size, ..., groups]`, since a group is too short for a vectorized loop."""
    return in_blocks(x, size).movedim(-1, 0).contiguous()


def _best_try(values: Tensor, counts: Tensor, scheme: Scheme, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    grid = scheme.format
    span = grid.highest - grid.lowest
    whole_scales, whole_zero_points = scheme.fit(low, high)
    middle = (grid.lowest + grid.highest) / 2
    best_scales, best_zero_points = whole_scales, whole_zero_points.round()
    most_explained = torch.zeros_like(low)
    for extra in _EXTRA_CODES:
        stretch = max((span + extra) / span, 0.5)
        zero_points = whole_zero_points
        if scheme.has_zero_points:  # Both ends of the range are clipped alike.
            zero_points = (middle + (zero_points - middle) * stretch).round().clamp(grid.lowest, grid.highest)
        codes = grid.snap_(values * (stretch / whole_scales), zero_points)
        counted_codes = codes * counts
        products = (counted_codes * values).sum(0)
        scales = products / counted_codes.mul_(codes).sum(0)
        explained = products * scales  # The squared error is `Σ u w²` less this. It is NaN if all codes are zero.
        is_better = explained > most_explained
        most_explained = explained.where(is_better, most_explained)
        best_scales = scales.where(is_better, best_scales)
        best_zero_points = zero_points.where(is_better, best_zero_points)
    return best_scales, best_zero_points


def on_float16(scales: Tensor) -> Tensor:
    """Each scale raised to a value of float16. A row whose scales lie outside that type's range keeps them."""
    largest = scales.amax(-1, keepdim=True)
    rounded = (scales * (1 + _HALF.eps / 2) + _FINEST_HALF / 2).clamp(min=_FINEST_HALF).half().to(scales.dtype)
    return rounded.where((largest >= _LEAST_HALF) & (largest < _HALF.max / 2), scales)
