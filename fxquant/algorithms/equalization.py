"""The factors on a tensor's channels that leave the least rounding noise in the model's outputs."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxquant.algorithms.clipping import Magnitudes
from fxquant.graph.layers import Geometry, widened
from fxquant.graph.trees import map_tensors

_SMALLEST_PEAK = 1 / 256  # of the largest: a channel that the data hardly excited must not be blown up
_STEADY = 0.7  # the deviation of a channel's log peak, below which it is trusted however small it is
_LEAST_WEIGHT = 0.01  # of the mean channel's effect on the outputs
_NOISE_FOR_HEADROOM = 1.5  # over the number of batches: the share that room above quiet channels may add to the noise
_ROWS = 64  # of a weight matrix, enough to estimate its noise
LEFT_BY_DISTILLATION = 0.3  # of the noise of rounding weights to nearest
_SHARPNESS = (2, 2, 4, 4, 8, 8, 16, 16, 32, 32, 32, 32)  # of the smooth maximum, in each iteration


def _variances(power_sums: Tensor) -> Tensor:
    mean, mean_square = power_sums[1:] / power_sums[0].clamp(min=1)
    return (mean_square - mean.square()).clamp(min=0)


def _weights(peaks: Tensor, sensitivities: Tensor) -> Tensor:
    """Gradients come from few samples. A channel that was idle in those must count, or it would lose its steps."""
    energies = peaks.square()
    return sensitivities.clamp(min=(_LEAST_WEIGHT * (sensitivities * energies).mean() / energies).nan_to_num(0, 0))


def _with_headroom(peaks: Tensor, sensitivities: Tensor, share: float) -> Tensor:
    """Raise the lowest peaks to the highest floor that adds no more than `share` to the noise.

    A channel that rests in the dip of a GELU looks steady, until one input makes it fire twenty times as high.
    """
    energies, order = peaks.cpu().double().square().sort()
    # One that has never fired has a tiny peak, which says nothing of how much it counts.
    most = sensitivities.clamp(min=sensitivities.mean())
    weights = _weights(peaks, sensitivities).minimum(most).cpu().double()[order]
    own = (weights * energies).cumsum(0)
    if not 0 < own[-1] < math.inf:
        return peaks
    floors = (own + share * own[-1]) / weights.cumsum(0)  # if the channels up to each were raised
    return peaks.clamp(min=float(floors.min().clamp(max=energies[-1]).sqrt()))


class Channels:
    """Statistics of one tensor along `axis`, counted from the end."""

    def __init__(self, size: int, axis: int, device: torch.device) -> None:
        self.axis = axis
        self.is_dense = False
        """Whether small channels may be trusted even if they are few. Among a conv's, those are all but dead."""
        self.is_head = False
        """Whether no layer follows. Then quiet channels may be scores beside offsets, and must keep their steps."""
        self.magnitudes: Magnitudes | None = None
        """Kept where the grid is so coarse that the peaks should be clipped."""
        self.peaks, self._latest = torch.zeros(size, device=device), torch.zeros(size, device=device)
        self._log_sums = torch.zeros(3, 2, size, dtype=torch.float64)  # on the CPU: some GPUs have no float64
        """Of the logarithms of the batches' peaks, with and without a floor, to the powers 0, 1 and 2."""
        self._sums = torch.zeros(3, size, dtype=torch.float64)
        """Of the values likewise, so that the variances do not depend on how samples are batched."""
        self.variances = torch.zeros_like(self.peaks)
        self.sensitivities = torch.zeros_like(self.peaks)
        """The squared error of the outputs for noise of variance one in the channel, up to a common factor."""

    def _by_channel(self, x: Tensor) -> Tensor:
        return widened(x.detach()).movedim(self.axis, -1).reshape(-1, len(self.peaks))

    def see(self, x: Tensor) -> None:
        if x.numel():
            rows = self._by_channel(x)
            wide = rows.reshape(-1, math.gcd(len(rows), 16) * len(self.peaks))  # long rows reduce far faster
            peaks = torch.maximum(-wide.amin(0), wide.amax(0)).view(-1, len(self.peaks)).amax(0)
            self._latest.clamp_(min=peaks)
            if self.magnitudes:
                self.magnitudes.add(rows)

    def end_batch(self) -> None:
        """What `see` was shown since the last time is one batch."""
        peaks, self._latest = self._latest, torch.zeros_like(self._latest)
        if peaks.any():
            self.peaks.clamp_(min=peaks)
            logs = torch.stack([peaks.clamp(min=peaks.max() * 1e-4), peaks.clamp(min=1e-30)]).log().cpu().double()
            self._log_sums += torch.stack([torch.ones_like(logs), logs, logs.square()])

    def settle(self, add_up: Callable[..., None], gather: Callable[[Any], list[Any]]) -> None:
        """Set the peaks to expect. A channel whose peak varies widely between batches will go higher on new data."""
        add_up(self._sums, self.sensitivities, self._log_sums)
        self.variances = _variances(self._sums).to(self.peaks)
        seen = torch.stack(gather(self.peaks.cpu())).amax(0).to(self.peaks.device)
        spread, true_spread = _variances(self._log_sums).sqrt().to(seen)
        is_steady = (true_spread < _STEADY) & (seen > 0) & (self._log_sums[0, 0].to(seen) > 3)
        if not self.is_dense and (is_steady & (seen < seen.max() * _SMALLEST_PEAK)).float().mean() < 0.5:
            is_steady.zero_()
        expected = (seen * (2 * true_spread.where(is_steady, spread)).exp()).clamp(max=seen.max())
        if seen.any():  # a channel that stayed zero may fire for other inputs, and then as high as any
            expected = expected.where(seen > 0, expected[seen > 0].median())
        expected = expected.where(is_steady, expected.clamp(min=seen.max() * _SMALLEST_PEAK))
        share = _NOISE_FOR_HEADROOM / max(3.0, float(self._log_sums[0, 0, 0]))
        self.peaks = expected if self.is_head else _with_headroom(expected, self.sensitivities, share)
        if self.magnitudes:
            add_up(self.magnitudes.counts, self.magnitudes.negatives)
            self.peaks = _with_headroom(self.magnitudes.best_ends(self.peaks), self.sensitivities, share)

    def see_gradient(self, x: Tensor, gradient: Tensor) -> None:
        x, gradient = self._by_channel(x), self._by_channel(gradient)
        mean = x.mean(0)
        mean, variance = (each.cpu().double() for each in (mean, (x - mean).square_().mean(0)))
        self._sums += len(x) * torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
        self.sensitivities += x.sign().mul_(gradient).square_().sum(0)  # a zero is never rounded

    def divide(self, factors: Tensor) -> None:
        self.peaks /= factors
        self.variances /= factors.square()
        self.sensitivities *= factors.square()


class Rounding(NamedTuple):
    """Rows of values that each share one step. Its noise is `Σ importance · max(peaks)² · Σ spread`.

    Dividing the channels by `s` divides `peaks` by `s ** sign` and multiplies `spread` by `s ** (2 * sign)`.
    """

    peaks: Tensor
    importance: Tensor
    spread: Tensor
    sign: int


def of_activation(channels: Channels, bits: int) -> Rounding:
    peaks = channels.peaks
    return Rounding(peaks[None], peaks.new_tensor([4.0**-bits]), _weights(peaks, channels.sensitivities), 1)


def _weight_noise(geometry: Geometry, bits: int) -> float:
    """The range is twice the peak, and every kernel position adds noise."""
    return 4.0 ** (1 - bits) * math.prod(geometry.kernel) * LEFT_BY_DISTILLATION


def of_one_scale(
    sign: int, geometry: Geometry, rows: Tensor, bits: int, inputs: Channels, outputs: Channels
) -> Rounding:
    """Of weights with one scale for all, in a layer that gives the channels (sign 1) or reads them (sign -1)."""
    grouped = rows.abs().view(
        geometry.groups, len(rows) // geometry.groups, -1, geometry.in_channels // geometry.groups
    )
    spread = outputs.sensitivities.view(geometry.groups, -1, 1) * inputs.variances.view(geometry.groups, 1, -1)
    other = 2 if sign > 0 else 1
    noise = rows.new_tensor([_weight_noise(geometry, bits)])
    return Rounding(grouped.amax(2).amax(other).view(1, -1), noise, spread.sum(other).flatten(), sign)


def of_rows(geometry: Geometry, rows: Tensor, bits: int, inputs: Channels, outputs: Channels) -> Rounding:
    """Of weights with a scale for each row, in a layer that reads the channels."""
    picked = torch.arange(len(rows), device=rows.device)[:: len(rows) // _ROWS or 1]
    filters = rows[picked].abs().unflatten(1, (-1, geometry.in_channels // geometry.groups))
    own_group = torch.nn.functional.one_hot(picked * geometry.groups // len(rows), geometry.groups)
    peaks = (own_group[:, :, None] * filters.amax(1)[:, None]).flatten(1)
    importance = outputs.sensitivities[picked] * (
        _weight_noise(geometry, bits) * len(rows) / len(picked) / geometry.groups
    )
    return Rounding(peaks, importance, inputs.variances, -1)


def noise(roundings: list[Rounding], factors: Tensor | None = None) -> float:
    """As it is, or with the channels divided by `factors`."""
    divisors = torch.ones(1, dtype=torch.float64) if factors is None else factors.cpu().double()
    return sum(
        float(
            importance.cpu().double()
            @ (peaks.cpu() / divisors**sign).amax(1).square()
            * (spread.cpu() * divisors ** (2 * sign)).sum()
        )
        for peaks, importance, spread, sign in roundings
    )


def gain(roundings: list[Rounding], factors: Tensor) -> float:
    """By what factor the noise falls when the channels are divided by `factors`."""
    return noise(roundings) / max(noise(roundings, factors), 1e-300)


def balance(roundings: list[Rounding]) -> Tensor:
    """Minimize the sum of the noises. With a smooth maximum it is convex in log s, and a fixed point finds it."""
    like, roundings = roundings[0].spread, map_tensors(Tensor.cpu, roundings)  # some GPUs have no float64
    logs = torch.zeros(len(like), dtype=torch.float64)
    log_peaks = [rounding.peaks.double().clamp(min=1e-30).log() for rounding in roundings]
    for sharpness in _SHARPNESS:
        pulls = {1: torch.zeros_like(logs), -1: torch.zeros_like(logs)}  # toward larger and smaller factors
        for peaks, (_, importance, spread, sign) in zip(log_peaks, roundings, strict=True):
            scaled = peaks - sign * logs
            largest = scaled.amax(1)
            shares = scaled.sub_(largest[:, None]).mul_(sharpness).clamp_(min=-60).exp_()
            sums = shares.sum(1)
            ranges = importance * (2 * largest).exp() * sums ** (2 / sharpness)
            spreads = spread * (2 * sign * logs).exp()
            pulls[sign] += (ranges / sums) @ shares * spreads.sum()
            pulls[-sign] += ranges.sum() * spreads
        total = pulls[1].sum()
        if not 0 < total < torch.inf:
            break
        tiny = total * 1e-6 / len(logs)  # a channel that nothing depends on stays where it is
        logs += ((pulls[1] + tiny).log() - (pulls[-1] + tiny).log()) / (sharpness + 2)
    return (logs - logs.max()).exp().float().to(like.device)
