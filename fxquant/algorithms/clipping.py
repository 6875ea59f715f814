"""Where each channel of a tensor is best cut off, on a grid too coarse to cover its peak."""

import torch
from torch import Tensor

MOST_BITS = 4
_BINS_PER_OCTAVE, _OCTAVES = 4, 48
_ROWS = 256  # counted of each batch
_ENOUGH_VALUES = 100
_CLIPPING = 8  # its errors all point one way, so they count this many times


class Magnitudes:
    """For each channel, a histogram of the logarithms of its values. Zeros are never rounded, and do not count."""

    def __init__(self, channels: int, bits: int) -> None:
        self.bits = bits
        self.counts = torch.zeros(_BINS_PER_OCTAVE * _OCTAVES, channels)
        self.negatives = torch.zeros(())
        self._draws = torch.Generator().manual_seed(0)

    def add(self, rows: Tensor) -> None:
        if len(rows) > _ROWS:
            rows = rows[torch.randint(len(rows), (_ROWS,), generator=self._draws, device="cpu")]
        rows = rows.cpu().nan_to_num(0, 0, 0)
        bins = (rows.abs().log2() + _OCTAVES / 2).mul_(_BINS_PER_OCTAVE).clamp_(0, len(self.counts) - 1)
        self.counts.scatter_add_(0, bins.long(), (rows != 0).to(self.counts))
        self.negatives += (rows < 0).sum()

    def best_ends(self, peaks: Tensor) -> Tensor:
        """Those of least squared error, up to `peaks`. A channel that was seldom seen gives up the usual share."""
        is_known = (self.counts.sum(0) >= _ENOUGH_VALUES).to(peaks.device) & (peaks > 0)
        if not is_known.any():
            return peaks
        values = ((torch.arange(len(self.counts)).double() + 0.5) / _BINS_PER_OCTAVE - _OCTAVES / 2).exp2()
        ends = values[:, None]
        step = ends / (2**self.bits - 1) * (2 if self.negatives else 1)
        errors = values.square().minimum(step.square() / 12) + _CLIPPING * (values - ends - step / 2).relu().square()
        shares = values[(errors @ self.counts.double()).argmin(0)].to(peaks) / peaks
        return peaks * shares.where(is_known, shares[is_known].median()).clamp(max=1)
