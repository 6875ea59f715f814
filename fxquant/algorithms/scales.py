"""Weight scales that minimize squared error."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fxquant.algorithms.block_scales import fit_block_scales
from fxquant.algorithms.group_scales import fit_group_scales, on_float16, rows_in_parts
from fxquant.formats import IntFormat, PairLimit, Scheme
from fxquant.formats.blocks import in_blocks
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
    Without `shares`, groups of integers get scales by least squares, which float16 can hold.
    """
    width = weight.shape[-1]
    if scheme.scale_format:
        scales = scheme.by_column(fit_block_scales(weight, scheme, importance), width)
        return scales, torch.zeros_like(scales)
    low, high = _full_range(weight, scheme, pair_limit)
    has_free_groups = scheme.group_size and scheme.takes_any_scale and type(scheme.format) is IntFormat
    if shares or pair_limit or not has_free_groups:
        scales, zero_points = _best_share(weight, scheme, low, high, pair_limit, importance, shares or _shares(scheme))
        return scheme.by_column(scales, width), scheme.by_column(zero_points, width)
    if scheme.bits > _FINE_BITS:
        scales, zero_points = scheme.fit(low, high)
    else:
        scales, zero_points = fit_group_scales(weight, scheme, low, high, importance)
    return scheme.by_column(on_float16(scales), width), scheme.by_column(zero_points.round(), width)


def _best_share(
    weight: Tensor,
    scheme: Scheme,
    low: Tensor,
    high: Tensor,
    pair_limit: PairLimit | None,
    importance: Tensor | None,
    shares: Sequence[float],
) -> tuple[Tensor, Tensor]:
    fits = [scheme.fit(low * share, high * share) for share in shares]
    scales, zero_points = (torch.stack(each) for each in zip(*fits, strict=True))
    zero_points = zero_points.round()
    if len(fits) > 1:
        best = _errors(weight, scheme, scales, zero_points, pair_limit, importance).min(0, keepdim=True).indices
        scales, zero_points = scales.gather(0, best), zero_points.gather(0, best)
    return scales[0], zero_points[0]


def _for_each_scale(reduce: Callable[..., Tensor], values: Tensor, scheme: Scheme) -> Tensor:
    """Reduce the values that share a scale: those of a group, of a row or of the whole tensor."""
    if size := scheme.group_size:
        return reduce(in_blocks(values, size), -1)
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
    """For each scale, the squared error of rounding its weights to nearest. The tries lie on the first axis."""
    width = weight.shape[-1]
    size = scheme.group_size or width
    scales_by_row, zero_points = (x.expand(len(x), *weight.shape[:-1], x.shape[-1]) for x in (scales, zero_points))
    errors = torch.empty_like(scales_by_row, memory_format=torch.contiguous_format)

    def laid_out(x: Tensor, part: slice) -> Tensor:
        return in_blocks(x.expand_as(weight)[..., part, :], size)

    for part in rows_in_parts(weight):
        values = laid_out(weight, part)
        counted = None if importance is None else laid_out(importance, part)
        tries = (x[..., part, :, None].contiguous() for x in (scales_by_row, zero_points))
        for scale, zero_point, error in zip(*tries, errors[..., part, :], strict=True):
            steps = values / scale
            codes = scheme.format.snap(steps, zero_point)
            if pair_limit:
                pair_limit.enforce(codes.flatten(-2)[..., :width])
            squares = codes.sub_(steps).square_()
            error.copy_((squares if counted is None else squares.mul_(counted)).sum(-1))
    return errors.sum_to_size(scales.shape) * scales.square()


def _shares(scheme: Scheme) -> list[float]:
    """The shares of the range that are worth a try."""
    # Even a fine grid may gain by clipping if a whole tensor has outliers, or if the next power of two is half.
    if scheme.bits < _FINE_BITS or scheme.per == "tensor" or not scheme.takes_any_scale:
        smallest = min(0.1 * scheme.bits, 0.6)  # The coarser the grid, the more clipping pays.
        return torch.linspace(1, smallest, _TRIED_SHARES).tolist()
    if scheme.bits == _FINE_BITS:
        return [1.0, 0.95, 0.9]
    return [1.0]
