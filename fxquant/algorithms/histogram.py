"""A histogram of a stream of tensors, and the error of quantizing what it has seen."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.formats import Scheme

BINS = 16384


class Histogram:
    """`counts` over `[-reach, reach]`. The reach is a power of two, so that bins merge exactly when it grows.

    It counts about `sample` values of each batch, or all for None. `extremes` has each batch's true low and high.
    """

    def __init__(self, sample: int | None = 100_000) -> None:
        self.sample, self.counts, self.reach = sample, torch.zeros(BINS), 0.0
        self.extremes: list[tuple[float, float]] = []

    def add(self, x: Tensor) -> None:
        x = x.permute(
            sorted(range(x.dim()), key=x.stride, reverse=True)
        ).flatten()  # in memory order, that copies nothing
        low, high = map(float, torch.aminmax(x))
        self.extremes.append((low, high))
        self._cover(max(-low, high))
        if self.reach:
            stride = len(x) // (self.sample or len(x)) | 1
            while math.gcd(stride, len(x)) > 1 and stride > 1:  # or it would skip whole channels
                stride += 2
            bins = (x[int(torch.randint(stride, ())) :: stride] / self.reach).add_(1).mul_(BINS // 2).int()
            self.counts += torch.bincount(bins.clamp_(0, BINS - 1), minlength=BINS).cpu() * stride

    def merge(self, other: "Histogram") -> None:
        for each in (self, other):
            each._cover(max(self.reach, other.reach))
        self.counts += other.counts
        self.extremes += other.extremes

    def _cover(self, magnitude: float) -> None:
        if magnitude > 0:
            self.reach = self.reach or 2.0 ** math.ceil(math.log2(magnitude))
        while self.reach < magnitude:
            self.counts = F.pad(self.counts.view(-1, 2).sum(1), (BINS // 4, BINS // 4))
            self.reach *= 2

    def seen(self) -> Tensor:
        """The lowest and the highest value."""
        lows, highs = zip(*self.extremes, strict=True)
        return torch.tensor([min(lows), max(highs)])

    def quantiles(self, share: float) -> Tensor:
        """The value that `share` of all lie above, and the one that as many lie below."""
        tail = (1 - share) * self.counts.double().sum()
        low, high = ((counts.double().cumsum(0) <= tail).sum() for counts in (self.counts, self.counts.flip(0)))
        return (torch.stack([low - BINS // 2, BINS // 2 - high]) * (2 * self.reach / BINS)).clamp(*self.seen())

    def errors(self, ranges: Tensor, scheme: Scheme, clipping: float = 1, unseen: Tensor | None = None) -> Tensor:
        """For each row of low and high, the squared error in units of a bin, with that of clipping counted so often.

        Each row of `unseen` is a low and a high that may yet come; together they count as one value at each end.
        """
        unit, filled = (
            self.reach / BINS * 2,
            self.counts.nonzero()[:, 0],
        )  # in bins, squares neither vanish nor overflow
        centres, counts, grid = filled - BINS // 2 + 0.5, self.counts[filled], scheme.format
        if unseen is not None:
            centres = torch.cat([centres, unseen.flatten() / unit])
            counts = torch.cat([counts, torch.full((unseen.numel(),), 1 / len(unseen))])
        scales, zero_points = scheme.fit(ranges[:, :1], ranges[:, 1:])
        scales, zero_points = scales / unit, zero_points.round()
        exact = centres.where(centres.abs() >= 1, 0) / scales  # zeros from a ReLU are exact
        inside = exact.clamp(grid.lowest - zero_points - 0.5, grid.highest - zero_points + 0.5)
        errors = (
            grid.snap(inside, zero_points).sub_(inside).square_().add_(exact.sub_(inside).square_(), alpha=clipping)
        )
        return errors @ counts * scales[:, 0].square()
