"""Weight scales that minimize squared error."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.algorithms.block_scales import fit_block_scales
from fxquant.formats import PairLimit, Scheme
from fxquant.formats.format import SMALLEST_SCALE

_FINE_BITS = 7  # From this width on, a row with a free scale gains little or nothing by clipping.
_TRIED_SHARES = 16  # Each try rounds the whole matrix once.
_END_OF_DEAD_MATRIX = 1e-2  # Where all weights are zero, any scale holds them. A small scale keeps the bias exact.


def fit_scales(
    weight: Tensor,
    scheme: Scheme,
    pair_limit: PairLimit | None = None,
    importance: Tensor | None = None,
    shares: Sequence[float] = (),
) -> tuple[Tensor, Tensor]:
    """Scales and zero points that `scheme` allows, and that broadcast over `weight`, whose last axis is a row.

    Each is the best for one of some `shares` of the weights' range, with each weight's error counted by `importance`.
    Without an `importance`, a block format gets the scales that its standard prescribes.
    """
    width = weight.shape[-1]
    if scheme.scale_format:
        scales = scheme.by_column(fit_block_scales(weight, scheme, importance), width)
        return scales, torch.zeros_like(scales)
    low, high = _full_range(weight, scheme, pair_limit)
    fits = []
    for share in shares or _shares(scheme):
        scales, zero_points = scheme.fit(low * share, high * share)
        fits.append((scales, zero_points.round()))
    if len(fits) == 1:
        scales, zero_points = fits[0]
    else:
        errors = torch.stack([_errors(weight, scheme, *fit, pair_limit, importance) for fit in fits])
        best = errors.argmin(0, keepdim=True)
        scales, zero_points = (torch.stack(each).gather(0, best)[0] for each in zip(*fits, strict=True))
    return scheme.by_column(scales, width), scheme.by_column(zero_points, width)


def _for_each_scale(reduce: Callable[..., Tensor], values: Tensor, scheme: Scheme) -> Tensor:
    """Reduce the values that share a scale: those of a group, of a row or of the whole tensor."""
    if size := scheme.group_size:
        padded = F.pad(values, (0, -values.shape[-1] % size))
        return reduce(padded.unflatten(-1, (-1, size)), -1)
    axes = tuple(range(values.dim())) if scheme.per == "tensor" else -1
    return reduce(values, axes, keepdim=True)


def _full_range(weight: Tensor, scheme: Scheme, pair_limit: PairLimit | None) -> tuple[Tensor, Tensor]:
    """For each scale, the ends of a range that clips no weight and keeps to the pair limit."""
    low = _for_each_scale(torch.amin, weight, scheme).clamp(max=0)
    high = _for_each_scale(torch.amax, weight, scheme).clamp(min=0)
    # A dead row still carries a bias, whose grid must be fine.
    peaks = torch.maximum(-low, high)
    is_live = peaks > SMALLEST_SCALE * scheme.format.highest
    high = high.where(is_live, peaks[is_live].min() if is_live.any() else _END_OF_DEAD_MATRIX)
    if not pair_limit:
        return low, high
    sums = torch.add(*pair_limit.pairs(weight)).abs_().amax(-1)
    largest_sums = sums.amax(-1, keepdim=True) if scheme.group_size else _for_each_scale(torch.amax, sums, scheme)
    free_scales, _ = Scheme(scheme.format, symmetric=scheme.symmetric).fit(low, high)
    stretch = (largest_sums / pair_limit.most / free_scales).clamp(min=1)
    return low * stretch, high * stretch


def _errors(
    weight: Tensor,
    scheme: Scheme,
    scales: Tensor,
    zero_points: Tensor,
    pair_limit: PairLimit | None,
    importance: Tensor | None,
) -> Tensor:
    """For each scale, the squared error of rounding its weights to nearest."""
    width = weight.shape[-1]
    steps = weight / scheme.by_column(scales, width)
    codes = scheme.format.snap(steps, scheme.by_column(zero_points, width))
    if pair_limit:
        pair_limit.enforce(codes)
    errors = codes.sub_(steps).square_()
    if importance is not None:
        errors.mul_(importance)
    return _for_each_scale(torch.sum, errors, scheme) * scales.square()


def _shares(scheme: Scheme) -> list[float]:
    """The shares of the range that are worth a try."""
    # Even a fine grid may gain by clipping if a whole tensor has outliers, or if the next power of two is half.
    if scheme.bits < _FINE_BITS or scheme.per == "tensor" or not scheme.takes_any_scale:
        smallest = min(0.1 * scheme.bits, 0.6)  # The coarser the grid, the more clipping pays.
        return torch.linspace(1, smallest, _TRIED_SHARES).tolist()
    if scheme.bits == _FINE_BITS:
        return [1.0, 0.95, 0.9]
    return [1.0]
