"""Where each channel of a tensor is best cut off, on a grid too coarse to cover its peak."""

import torch
from torch import Tensor

MOST_BITS = 4
"""The widest grid whose range cuts peaks off, so that a channel's best end must stand for its peak."""
_BINS_PER_OCTAVE = 4  # Neighboring ends then differ by a fifth.
_OCTAVES = 48  # The bins reach from 2**-24 to 2**24.
_ROWS_PER_BATCH = 256  # Counting all rows would take more time than it adds precision.
_ENOUGH_VALUES = 100  # With fewer, a channel's histogram says little about its tail.
_CLIPPING_WEIGHT = 8  # Clipping errors all point one way, so they count this many times as much as rounding errors.


class Magnitudes:
    """For each channel, a histogram of the logarithms of its values. Zeros are never rounded, and do not count."""

    def __init__(self, channels: int, bits: int) -> None:
        self.bits = bits
        self.counts = torch.zeros(_BINS_PER_OCTAVE * _OCTAVES, channels)
        self.negatives = torch.zeros(())
        self._generator = torch.Generator().manual_seed(0)

    def add(self, rows: Tensor) -> None:
        if len(rows) > _ROWS_PER_BATCH:
            rows = rows[torch.randint(len(rows), (_ROWS_PER_BATCH,), generator=self._generator, device="cpu")]
        rows = rows.cpu().nan_to_num(0, 0, 0)
        bins = (rows.abs().log2() + _OCTAVES / 2).mul_(_BINS_PER_OCTAVE).clamp_(0, len(self.counts) - 1)
        self.counts.scatter_add_(0, bins.long(), (rows != 0).to(self.counts))
        self.negatives += (rows < 0).sum()

    def best_ends(self, peaks: Tensor) -> Tensor:
        """The ends of least squared error, up to `peaks`. A channel that was seldom seen gives up the usual share."""
        is_known = (self.counts.sum(0) >= _ENOUGH_VALUES).to(peaks.device) & (peaks > 0)
        if not is_known.any():
            return peaks
        values = ((torch.arange(len(self.counts)).double() + 0.5) / _BINS_PER_OCTAVE - _OCTAVES / 2).exp2()
        ends = values[:, None]
        step = ends / (2**self.bits - 1)
        if self.negatives:  # The grid must then reach as far below zero.
            step = step * 2
        rounding = values.square().minimum(step.square() / 12)
        clipping = (values - ends - step / 2).relu().square()
        errors = (rounding + _CLIPPING_WEIGHT * clipping) @ self.counts.double()
        shares = values[errors.argmin(0)].to(peaks) / peaks
        return peaks * shares.where(is_known, shares[is_known].median()).clamp(max=1)
