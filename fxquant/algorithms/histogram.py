"""A histogram of a stream of tensors, and the error of quantizing what it has seen."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.formats import Scheme

BINS = 16384
"""Enough for 64 bins to each step of an 8-bit grid over the whole reach."""
# A channel's extreme seldom stands alone. With this weight, ranges are as wide on average as those from all the values.
_VALUES_PER_EXTREME = 2


def in_memory_order(x: Tensor) -> Tensor:
    """`x` as one contiguous row. In this order, a dense tensor need not be copied."""
    return x.permute(sorted(range(x.dim()), key=x.stride, reverse=True)).contiguous().view(-1)


def unaligned_step(size: int, sample: int) -> int:
    """A step that picks about `sample` of `size` places. One that shared a factor with `size` would skip channels."""
    step = (size // sample) | 1
    while math.gcd(step, size) > 1:
        step += 2
    return step


class Histogram:
    """A streaming histogram, and a base class for range estimators.

    `counts` covers `[-reach, reach]`. The reach is a power of two, so that bins merge exactly when it grows.

    It counts about `sample` values of each batch, or all for None. `extremes` has each batch's true low and high.
    """

    def __init__(self, sample: int | None = 100_000) -> None:
        self.sample = sample
        self.counts = torch.zeros(BINS)
        self.reach = 0.0
        self.extremes: list[tuple[float, float]] = []

    def add(self, x: Tensor) -> None:
        """Count one batch."""
        x = in_memory_order(x)
        low, high = map(float, torch.aminmax(x))
        self.extremes.append((low, high))
        self._cover(max(-low, high))
        stride = unaligned_step(len(x), self.sample) if self.sample else 1
        if self.reach:
            self._count(x[int(torch.randint(stride, ())) :: stride], stride)

    def weigh(self, factor: float) -> None:
        """Make what has been counted stand for `factor` times as much data."""
        self.counts *= factor

    def add_extremes(self, ends: Tensor) -> None:
        """See batches of which only each channel's low and high are known, as `[batches, 2, channels]`."""
        lows, highs = ends[:, 0].amin(1).tolist(), ends[:, 1].amax(1).tolist()
        self.extremes += zip(lows, highs, strict=True)
        self._cover(max(-min(lows), max(highs)))
        if self.reach:
            self._count(ends.flatten(), _VALUES_PER_EXTREME)

    def _count(self, values: Tensor, weight: float) -> None:
        bins = (values / self.reach).add_(1).mul_(BINS // 2).int()
        self.counts.add_(torch.bincount(bins.clamp_(0, BINS - 1), minlength=BINS).cpu(), alpha=weight)

    def merge(self, other: "Histogram") -> None:
        """Add the counts of another histogram."""
        for each in (self, other):
            each._cover(max(self.reach, other.reach))
        self.counts += other.counts
        self.extremes += other.extremes

    def _cover(self, magnitude: float) -> None:
        if magnitude > 0 and not self.reach:
            self.reach = 2.0 ** math.ceil(math.log2(magnitude))
        while self.reach < magnitude:
            self.counts = F.pad(self.counts.view(-1, 2).sum(1), (BINS // 4, BINS // 4))
            self.reach *= 2

    def seen(self) -> Tensor:
        """The lowest and the highest value."""
        lows, highs = zip(*self.extremes, strict=True)
        return torch.tensor([min(lows), max(highs)])

    def quantiles(self, share: float) -> Tensor:
        """The value that `share` of all values lie above, and the value that as many lie below."""
        tail = (1 - share) * self.counts.double().sum()
        bins_below = (self.counts.double().cumsum(0) <= tail).sum()
        bins_above = (self.counts.flip(0).double().cumsum(0) <= tail).sum()
        ends = torch.stack([bins_below - BINS // 2, BINS // 2 - bins_above]) * (2 * self.reach / BINS)
        return ends.clamp(*self.seen())

    def errors(self, ranges: Tensor, scheme: Scheme, clipping: float = 1, unseen: Tensor | None = None) -> Tensor:
        """For each row of low and high, the squared error in units of a bin. Clipping counts `clipping` times.

        Each row of `unseen` is a low and a high that may yet come; together they count as one value at each end.
        """
        grid = scheme.format
        unit = self.reach / BINS * 2  # In units of a bin, squares neither vanish nor overflow.
        filled = self.counts.nonzero()[:, 0]
        centres, counts = filled - BINS // 2 + 0.5, self.counts[filled]
        if unseen is not None:
            centres = torch.cat([centres, unseen.flatten() / unit])
            counts = torch.cat([counts, torch.full((unseen.numel(),), 1 / len(unseen))])
        scales, zero_points = scheme.fit(ranges[:, :1], ranges[:, 1:])
        scales, zero_points = scales / unit, zero_points.round()
        # The two bins around zero hold the zeros of a ReLU, which have no error.
        exact = centres.where(centres.abs() >= 1, 0) / scales
        inside = exact.clamp(grid.lowest - zero_points - 0.5, grid.highest - zero_points + 0.5)
        rounding_errors = grid.snap(inside, zero_points).sub_(inside).square_()
        clipping_errors = exact.sub_(inside).square_()
        errors = rounding_errors.add_(clipping_errors, alpha=clipping)
        return errors @ counts * scales[:, 0].square()
