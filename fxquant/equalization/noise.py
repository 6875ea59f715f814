"""A model of the rounding noise in a network's outputs, and the factors on a tensor's channels that minimize it."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.algorithms.solvers import LEFT_BY_DISTILLATION
from fxquant.equalization.channels import Channels
from fxquant.graph.layers import Geometry
from fxquant.graph.trees import map_tensors

DIVIDED = 1
"""The sign of values that the factors divide: the tensor itself, and the weights of a layer that gives it."""
MULTIPLIED = -1
"""The sign of values that the factors multiply: the weights of a layer that reads the tensor."""

_SAMPLED_ROWS = 64  # So many rows of a weight matrix are enough to estimate its noise.
_SHARPNESS = (2, 2, 4, 4, 8, 8, 16, 16, 32, 32, 32, 32)
"""The exponent of the smooth maximum in each iteration. A low one takes long steps, and a high one is accurate."""


class Rounding(NamedTuple):
    """Rows of values that each share one step. Its noise is `Σ importance · max(peaks)² · Σ spread`.

    Dividing the channels by `s` divides `peaks` by `s ** sign` and multiplies `spread` by `s ** (2 * sign)`.
    """

    peaks: Tensor
    """`[rows, channels]`: the largest magnitude that each channel has in each row."""
    importance: Tensor
    """`[rows]`: how much each row's squared range counts."""
    spread: Tensor
    """`[channels]`: how much of an error in each channel reaches the outputs."""
    sign: int
    """`DIVIDED` or `MULTIPLIED`."""


class Weights(NamedTuple):
    """A layer's weight matrix, with the statistics of the layer's two sides."""

    geometry: Geometry
    rows: Tensor
    bits: int
    inputs: Channels
    outputs: Channels

    def noise_per_peak(self) -> float:
        """The noise for a peak of one. The range is twice the peak, and every kernel position adds noise."""
        return 4.0 ** (1 - self.bits) * math.prod(self.geometry.kernel) * LEFT_BY_DISTILLATION


def of_activation(channels: Channels, bits: int) -> Rounding:
    """The rounding of the tensor itself, with one scale."""
    peaks = channels.peaks
    return Rounding(peaks[None], peaks.new_tensor([4.0**-bits]), channels.floored_sensitivities(), DIVIDED)


def of_one_scale(weights: Weights, sign: int) -> Rounding:
    """The rounding of weights with one scale for all, in a layer that gives the channels or reads them."""
    rows, groups = weights.rows, weights.geometry.groups
    by_position = rows.abs().view(groups, len(rows) // groups, -1, weights.geometry.in_channels // groups)
    # Both are [groups, outputs, inputs].
    peaks = by_position.amax(2)
    spread = weights.outputs.sensitivities.view(groups, -1, 1) * weights.inputs.variances.view(groups, 1, -1)
    other_side = 2 if sign == DIVIDED else 1
    importance = rows.new_tensor([weights.noise_per_peak()])
    return Rounding(peaks.amax(other_side).view(1, -1), importance, spread.sum(other_side).flatten(), sign)


def of_rows(weights: Weights) -> Rounding:
    """The rounding of weights with a scale for each row, in a layer that reads the channels."""
    rows, groups = weights.rows, weights.geometry.groups
    step = max(1, len(rows) // _SAMPLED_ROWS)
    picked = torch.arange(len(rows), device=rows.device)[::step]
    filters = rows[picked].abs().unflatten(1, (-1, weights.geometry.in_channels // groups))
    own_group = F.one_hot(picked * groups // len(rows), groups)
    peaks = (own_group[:, :, None] * filters.amax(1)[:, None]).flatten(1)
    noise_per_row = weights.noise_per_peak() * len(rows) / len(picked) / groups
    return Rounding(peaks, weights.outputs.sensitivities[picked] * noise_per_row, weights.inputs.variances, MULTIPLIED)


def total(roundings: list[Rounding], factors: Tensor | None = None) -> float:
    """The sum of the noises as they are, or with the channels divided by `factors`."""
    divisors = torch.ones(1, dtype=torch.float64) if factors is None else factors.cpu().double()
    noises = []
    for peaks, importance, spread, sign in roundings:
        squared_ranges = (peaks.cpu() / divisors**sign).amax(1).square()
        total_spread = (spread.cpu() * divisors ** (2 * sign)).sum()
        noises.append(float(importance.cpu().double() @ squared_ranges * total_spread))
    return sum(noises)


def gain(roundings: list[Rounding], factors: Tensor) -> float:
    """By what factor the noise falls when the channels are divided by `factors`."""
    return total(roundings) / max(total(roundings, factors), 1e-300)


def balance(roundings: list[Rounding]) -> Tensor:
    """The factors `s` of least total noise, of which the largest is one.

    With a smooth maximum the noise is convex in `log s`. At its minimum, the terms that fall as a factor grows are
    as large as the terms that rise, and a fixed-point iteration finds that balance.
    """
    device = roundings[0].spread.device
    roundings = map_tensors(Tensor.cpu, roundings)  # Some GPUs have no float64.
    logs = torch.zeros(len(roundings[0].spread), dtype=torch.float64)
    log_peaks = [rounding.peaks.double().clamp(min=1e-30).log() for rounding in roundings]
    for sharpness in _SHARPNESS:
        upward, downward = torch.zeros_like(logs), torch.zeros_like(logs)
        for rounding, peaks in zip(roundings, log_peaks, strict=True):
            by_range, by_spread = _pulls(rounding, peaks, logs, sharpness)
            if rounding.sign == DIVIDED:
                upward += by_range
                downward += by_spread
            else:
                downward += by_range
                upward += by_spread
        whole_pull = upward.sum()
        if not 0 < whole_pull < torch.inf:
            break
        tiny = whole_pull * 1e-6 / len(logs)  # With this, a channel that nothing depends on stays where it is.
        logs += ((upward + tiny).log() - (downward + tiny).log()) / (sharpness + 2)
    return (logs - logs.max()).exp().float().to(device)


def _pulls(rounding: Rounding, log_peaks: Tensor, log_factors: Tensor, sharpness: int) -> tuple[Tensor, Tensor]:
    """Each channel's part in the noise, through the ranges and through the spread. The two pull opposite ways."""
    scaled = log_peaks - rounding.sign * log_factors
    largest = scaled.amax(1)
    shares = scaled.sub_(largest[:, None]).mul_(sharpness).clamp_(min=-60).exp_()
    sums = shares.sum(1)
    ranges = rounding.importance * (2 * largest).exp() * sums ** (2 / sharpness)
    spreads = rounding.spread * (2 * rounding.sign * log_factors).exp()
    return (ranges / sums) @ shares * spreads.sum(), ranges.sum() * spreads
