"""The statistics of one tensor's channels, and the peaks to expect of them on new data."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.algorithms.histogram import unaligned_step
from fxquant.equalization.clipping import Magnitudes
from fxquant.graph.layers import widened

_SMALLEST_PEAK = 1 / 256
"""The least share of the largest peak that a channel is expected to reach, unless the channel is steady.

A channel that the data hardly excited must not be scaled up without bound. Without this floor, MobileNetV3-Small's
KL divergence rises by 5% to 33%, on three sets of 64 images.
"""
_STEADY_SPREAD = 0.7  # A channel is steady if the deviation of its log peak is below this, or about a factor of two.
_FEW_BATCHES = 3  # So few batches cannot show that a channel is steady.
_LOG_FLOOR = 1e-4  # A batch's peak counts as at least this share of its largest, or one zero would decide the spread.
_DEVIATIONS_ABOVE = 2  # New data is expected to exceed the peak by this many deviations of the log peak.
_NOISE_FOR_HEADROOM = 1.5
"""Headroom above small channels may add this share of the noise, divided by the number of batches.

The more batches were seen, the less likely a channel is to surprise. Without headroom, DeiT-Tiny's KL divergence from
64 images rises from 0.006 to 0.017.
"""
_LEAST_EFFECT = 0.01  # Each channel has at least this share of the mean channel's effect on the outputs.
_ROWS_PER_GRADIENT = 1024  # So many positions of one call tell a channel's variance and sensitivity.


class Channels:
    """Statistics of one tensor along `axis`, counted from the end.

    Show it the peaks of batches with `see_peaks`, and gradients with `see_gradient`. Then call `settle`.
    """

    def __init__(self, size: int, axis: int, device: torch.device) -> None:
        self.axis = axis
        self.is_dense = False
        """Whether small steady channels may be trusted even if they are few. Behind a conv, they are all but dead."""
        self.is_head = False
        """Whether no layer follows. Small channels may then be confidences beside offsets, so they get no headroom.

        With headroom, channels that are 200 times smaller than the others fall from over 30 dB to 0 dB.
        """
        self.magnitudes: Magnitudes | None = None
        """A histogram, kept where the grid is so coarse that the peaks should be clipped."""
        self.peaks = torch.zeros(size, device=device)
        self.variances = torch.zeros_like(self.peaks)
        self.sensitivities = torch.zeros_like(self.peaks)
        """The squared error of the outputs for noise of variance one in the channel, up to a common factor."""
        self.divisors = torch.ones_like(self.peaks)
        """What the channels have been divided by since they were measured."""
        # The sums lie on the CPU, because some GPUs have no float64.
        self._log_sums = torch.zeros(3, 2, size, dtype=torch.float64)
        """Sums of the batches' log peaks to the powers 0, 1 and 2, each with and without `_LOG_FLOOR`."""
        self._sums = torch.zeros(3, size, dtype=torch.float64)
        """Sums of the values to the powers 0, 1 and 2, so that the variances do not depend on the batching."""

    def _by_channel(self, x: Tensor) -> Tensor:
        return widened(x.detach()).movedim(self.axis, -1).reshape(-1, len(self.peaks))

    def see_values(self, x: Tensor) -> None:
        if self.magnitudes and x.numel():
            self.magnitudes.add(self._by_channel(x))

    def see_peaks(self, peaks: Tensor) -> None:
        """`peaks` is `[batches, channels]`."""
        peaks = peaks[peaks.any(1)]
        if len(peaks):
            self.peaks.clamp_(min=peaks.amax(0))
            floored = peaks.clamp(min=peaks.amax(1, keepdim=True) * _LOG_FLOOR)
            logs = torch.stack([floored, peaks.clamp(min=1e-30)]).log_().cpu().double()
            self._log_sums[0] += len(peaks)
            self._log_sums[1] += logs.sum(1)
            self._log_sums[2] += logs.square_().sum(1)

    def see_gradient(self, x: Tensor, gradient: Tensor) -> None:
        x, gradient = self._by_channel(x), self._by_channel(gradient)
        count = len(x)
        step = unaligned_step(count, _ROWS_PER_GRADIENT)
        x, gradient = x[::step], gradient[::step]
        mean = x.mean(0)
        variance = (x - mean).square_().mean(0)
        mean, variance = mean.cpu().double(), variance.cpu().double()
        self._sums += count * torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
        # A zero is never rounded, so it adds nothing.
        self.sensitivities.add_(x.sign().mul_(gradient).square_().sum(0), alpha=count / len(x))

    def settle(self, add_up: Callable[..., None], gather: Callable[[Any], list[Any]]) -> None:
        """Join what all ranks saw, and set `variances` and the `peaks` to expect."""
        add_up(self._sums, self.sensitivities, self._log_sums)
        self.variances = _variances(self._sums).to(self.peaks)
        seen = torch.stack(gather(self.peaks.cpu())).amax(0).to(self.peaks.device)
        self.peaks = self._expected_peaks(seen)
        if not self.is_head:
            self._add_headroom()
        if self.magnitudes:
            add_up(self.magnitudes.counts, self.magnitudes.negatives)
            self.peaks = self.magnitudes.best_ends(self.peaks)
            self._add_headroom()

    @property
    def _batches(self) -> float:
        return float(self._log_sums[0, 0, 0])

    def _expected_peaks(self, seen: Tensor) -> Tensor:
        """A channel whose peak varies widely between batches will go higher on new data."""
        floored_spread, spread = _variances(self._log_sums).sqrt().to(seen)
        is_steady = self._are_steady(seen, spread)
        spread = spread.where(is_steady, floored_spread)
        expected = (seen * (_DEVIATIONS_ABOVE * spread).exp()).clamp(max=seen.max())
        # A channel that stayed zero may fire for other inputs, and then as high as any. Headroom covers that in
        # hidden layers, but an output's channel would be lost without this rule.
        if seen.any():
            expected = expected.where(seen > 0, expected[seen > 0].median())
        return expected.where(is_steady, expected.clamp(min=seen.max() * _SMALLEST_PEAK))

    def _are_steady(self, seen: Tensor, spread: Tensor) -> Tensor:
        """The channels whose peaks are trusted, however small they are."""
        is_steady = (spread < _STEADY_SPREAD) & (seen > 0)
        is_small = seen < seen.max() * _SMALLEST_PEAK
        most_are_small = (is_steady & is_small).float().mean() >= 0.5
        if self._batches > _FEW_BATCHES and (self.is_dense or most_are_small):
            return is_steady
        return torch.zeros_like(is_steady)

    def _add_headroom(self) -> None:
        """Raise the lowest peaks to the highest floor that adds no more than the allowed share to the noise.

        A channel that rests in the dip of a GELU looks steady, until one input makes it fire twenty times as high.
        """
        share = _NOISE_FOR_HEADROOM / max(_FEW_BATCHES, self._batches)
        energies, order = self.peaks.cpu().double().square().sort()
        # A channel that has never fired has a tiny peak, which says nothing of how much the channel counts.
        most = self.sensitivities.clamp(min=self.sensitivities.mean())
        weights = self.floored_sensitivities().minimum(most).cpu().double()[order]
        noises = (weights * energies).cumsum(0)
        if 0 < noises[-1] < math.inf:
            # Entry i is the floor that uses up the allowance if the i + 1 lowest channels are raised to it.
            floors = (noises + share * noises[-1]) / weights.cumsum(0)
            self.peaks = self.peaks.clamp(min=float(floors.min().clamp(max=energies[-1]).sqrt()))

    def floored_sensitivities(self) -> Tensor:
        """Gradients come from few samples. A channel that was idle in them must count, or it would lose its steps."""
        energies = self.peaks.square()
        least = _LEAST_EFFECT * (self.sensitivities * energies).mean() / energies
        return self.sensitivities.clamp(min=least.nan_to_num(0, 0))

    def divide(self, factors: Tensor) -> None:
        """Become the statistics of the tensor divided by `factors`."""
        self.divisors *= factors
        self.peaks /= factors
        self.variances /= factors.square()
        self.sensitivities *= factors.square()


ChannelsByNode = dict[fx.Node, Channels]


def _variances(power_sums: Tensor) -> Tensor:
    mean, mean_square = power_sums[1:] / power_sums[0].clamp(min=1)
    return (mean_square - mean.square()).clamp(min=0)
