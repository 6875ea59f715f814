"""The factors on a tensor's channels that leave the least rounding noise in the model's outputs."""

from typing import NamedTuple

import torch
from torch import Tensor

from fxquant.distillation.channels import Channels
from fxquant.graph.trees import map_tensors
from fxquant.nn import QuantLayer

_ROWS = 64  # of a weight matrix, enough to estimate its noise
_LEFT_BY_DISTILLATION = 0.3  # of the noise of rounding weights to nearest
_SHARPNESS = (2, 2, 4, 4, 8, 8, 16, 16, 32, 32, 32, 32)  # of the smooth maximum, in each iteration


class Rounding(NamedTuple):
    """Rows of values that each share one step. Its noise is `Σ importance · max(peaks)² · Σ spread`.

    Dividing the channels by `s` divides `peaks` by `s ** sign` and multiplies `spread` by `s ** (2 * sign)`.
    """

    peaks: Tensor
    importance: Tensor
    spread: Tensor
    sign: int


def of_activation(channels: Channels, bits: int) -> Rounding:
    return Rounding(channels.peaks[None], channels.peaks.new_tensor([4.0**-bits]), channels.sensitivities, 1)


def of_weights(layer: QuantLayer, inputs: Channels, outputs: Channels) -> Rounding:
    geometry, rows = layer.geometry, layer.float_rows()[0]
    picked = torch.arange(len(rows), device=rows.device)[:: len(rows) // _ROWS or 1]
    filters = rows[picked].abs().unflatten(1, (-1, geometry.in_channels // geometry.groups))
    own_group = torch.nn.functional.one_hot(picked * geometry.groups // len(rows), geometry.groups)
    peaks = (own_group[:, :, None] * filters.amax(1)[:, None]).flatten(1)
    # The range is twice the peak, and every kernel position adds noise.
    noise = 4.0 ** (1 - layer.precision.weights.bits) * filters.shape[1] * _LEFT_BY_DISTILLATION
    importance = outputs.sensitivities[picked] * (noise * len(rows) / len(picked) / geometry.groups)
    return Rounding(peaks, importance, inputs.variances, -1)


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
