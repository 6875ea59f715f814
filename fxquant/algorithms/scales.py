"""Weight scales that minimize squared error."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.formats import PairLimit, Scheme
from fxquant.formats.format import SMALLEST_SCALE


def fit_scales(
    weight: Tensor,
    scheme: Scheme,
    pair_limit: PairLimit | None = None,
    importance: Tensor | None = None,
    shares: Sequence[float] = (),
) -> tuple[Tensor, Tensor]:
    """Scales and zero points that `scheme` allows, and that broadcast over `weight`, whose last axis is a row.

    Each is the best for one of some `shares` of the weights' range, with each weight's error counted by `importance`.
    """
    grid, width, size = scheme.format, weight.shape[-1], scheme.group_size

    def by_unit(values: Tensor, reduce: str) -> Tensor:
        if size:
            return getattr(F.pad(values, (0, -width % size)).unflatten(-1, (-1, size)), reduce)(-1)
        return getattr(values, reduce)(tuple(range(values.dim())) if scheme.per == "tensor" else -1, keepdim=True)

    low, high = by_unit(weight, "amin").clamp(max=0), by_unit(weight, "amax").clamp(min=0)
    # A dead row still carries a bias, whose grid must be fine.
    reach = torch.maximum(-low, high)
    is_live = reach > SMALLEST_SCALE * grid.highest
    high = high.where(is_live, reach[is_live].min() if is_live.any() else 1e-2)
    if pair_limit:
        sums = torch.add(*pair_limit.pairs(weight)).abs_().amax(-1)
        needed = (sums.amax(-1, keepdim=True) if size else by_unit(sums, "amax")) / pair_limit.most
        stretch = (needed / Scheme(grid, symmetric=scheme.symmetric).fit(low, high)[0]).clamp(min=1)
        low, high = low * stretch, high * stretch
    shares = shares or _shares(scheme)
    fits = [(scale, zero_point.round()) for scale, zero_point in (scheme.fit(low * x, high * x) for x in shares)]

    def error(scales: Tensor, zero_points: Tensor) -> Tensor:
        steps = weight / scheme.by_column(scales, width)
        codes = grid.snap(steps, scheme.by_column(zero_points, width))
        if pair_limit:
            pair_limit.enforce(codes)
        errors = codes.sub_(steps).square_()
        return by_unit(errors if importance is None else errors.mul_(importance), "sum") * scales.square()

    best = torch.stack([error(*fit) if len(fits) > 1 else low for fit in fits]).argmin(0, keepdim=True)
    scales, zero_points = (torch.stack(each).gather(0, best)[0] for each in zip(*fits, strict=True))
    return scheme.by_column(scales, width), scheme.by_column(zero_points, width)


def _shares(scheme: Scheme) -> list[float]:
    """A fine grid gains nothing by clipping a row. A whole tensor has outliers, and the next power of two is half."""
    if scheme.bits < 7 or scheme.per == "tensor" or not scheme.takes_any_scale:
        return torch.linspace(1, min(0.1 * scheme.bits, 0.6), 16).tolist()
    return [1.0] if scheme.bits > 7 else [1.0, 0.95, 0.9]
