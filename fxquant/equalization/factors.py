"""Chooses the factors of each site from the statistics of its tensors."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fxquant.equalization import noise
from fxquant.equalization.channels import ChannelsByNode
from fxquant.equalization.sites import Site
from fxquant.graph.dataflow import readers
from fxquant.graph.ops import Op

_ROUNDS = 2  # A tensor after a gate carries the factors of two sites, so each site must see the other's choice.
_SMALLEST_FACTOR = 2.0**-24  # This bounds how far a channel is scaled up.
_SMALLEST_CLIPPED_FACTOR = 2.0**-10  # The bound is tighter at a clip, whose ends are divided by the factors too.
_LEAST_COSTLY_GAIN = 4.0  # A Mul that takes time must divide the site's noise by this, which is worth one bit.
_UNEVEN_HEAD = 1 / 32
"""A head with a factor below this is equalized whatever the gain.

Its small channels may be confidences beside box offsets, and then count for more than their size says. The gain alone
misses one such channel among many: beside 16 channels that are 50 times as large, it can fall from 32 dB to 1 dB.
"""


def choose_factors(sites: list[Site], tensors: ChannelsByNode) -> None:
    """Put the best factors into the sites' layers, and keep `tensors` in step with them."""
    for _ in range(_ROUNDS):
        for site in sites:
            _improve(site, tensors)


def _improve(site: Site, tensors: ChannelsByNode) -> None:
    if any(quantizer.module.is_preset for quantizer in site.reach.quantizers()):
        return
    roundings = _roundings(site, tensors)
    factors = _within_limits(site.factors * noise.balance(roundings), site, tensors)
    if not site.is_costly or _is_worth_a_product(site, factors / site.factors, roundings, tensors):
        _set_factors(site, factors, tensors)


def _roundings(site: Site, tensors: ChannelsByNode) -> list[noise.Rounding]:
    """All the activations and weights whose rounding noise depends on the site's factors."""
    found = [noise.of_activation(tensors[op.node], site.scheme_at(op).bits) for op in site.rounded()]
    for layer in site.reach.layers:
        geometry = layer.module.geometry
        if layer.module.has_one_weight_scale:
            found.append(noise.of_one_scale(_weights_of(layer, tensors), noise.MULTIPLIED))
        elif geometry.in_channels > geometry.groups:  # In a depthwise layer, each row's scale absorbs its factor.
            found.append(noise.of_rows(_weights_of(layer, tensors)))
    for layer in site.producers_with_one_scale():
        found.append(noise.of_one_scale(_weights_of(layer, tensors), noise.DIVIDED))
    return found


def _weights_of(layer: Op, tensors: ChannelsByNode) -> noise.Weights:
    module = layer.module
    rows, _ = module.float_rows()
    bits = module.precision.weights.bits
    return noise.Weights(module.geometry, rows, bits, inputs=tensors[layer.operands[0]], outputs=tensors[layer.node])


def _within_limits(factors: Tensor, site: Site, tensors: ChannelsByNode) -> Tensor:
    """A `ChannelClip` relies on factors of at most one, and on peaks that stay within its bounds."""
    clips = site.clips()
    smallest = _SMALLEST_CLIPPED_FACTOR if clips else _SMALLEST_FACTOR
    factors = (factors / factors.max()).clamp(min=smallest)
    for clip in clips:
        bound = max(map(abs, clip.bounds or ()))
        if bound < math.inf:
            least = _peaks_after(clip, tensors) * site.factors / bound
            factors = torch.maximum(factors, least).nan_to_num(1).clamp(max=1)
    return factors


def _peaks_after(clip: Op, tensors: ChannelsByNode) -> Tensor:
    """The peaks that `clip` must let through. A coarse quantizer that follows cuts them off sooner."""
    for node in readers(clip.node):
        if node in tensors and tensors[node].magnitudes:
            return tensors[node].peaks
    return tensors[clip.node].peaks


def _is_worth_a_product(site: Site, change: Tensor, roundings: list[noise.Rounding], tensors: ChannelsByNode) -> bool:
    if noise.gain(roundings, change) >= _LEAST_COSTLY_GAIN:
        return True
    is_head = any(tensors[op.node].is_head for op in site.rounded())
    return is_head and bool(change.min() < _UNEVEN_HEAD)


def _set_factors(site: Site, factors: Tensor, tensors: ChannelsByNode) -> None:
    change = factors / site.factors
    site.factors = factors
    site.divide(change)
    changed = {*site.reach.carriers, *(producer.node for producer in site.producers)}
    for node in changed & tensors.keys():
        tensors[node].divide(change)


class _Gate(NamedTuple):
    op: Op
    site: Site
    saved_noise: float

    def saved_per_value(self) -> float:
        """The gate's time grows with the size of its tensor."""
        return self.saved_noise / math.prod(self.op.shape or ())


def drop_idle_gates(sites: list[Site], tensors: ChannelsByNode, share: float) -> list[Site]:
    """Give up the sites whose gate saves the least noise for its size, until the noise has grown by `share`.

    Returns the sites that remain.
    """
    noises, gates = [], []
    for site in sites:
        roundings = _roundings(site, tensors)
        noises.append(noise.total(roundings))
        if gate := site.gate():
            gates.append(_Gate(gate, site, saved_noise=noise.total(roundings, 1 / site.factors) - noises[-1]))
    allowed = share * sum(noises)
    kept = sites
    for op, site, saved_noise in sorted(gates, key=_Gate.saved_per_value):
        if saved_noise <= allowed:
            allowed -= saved_noise
            _set_factors(site, torch.ones_like(site.factors), tensors)
            (quantizer,) = readers(op.node)
            quantizer.replace_all_uses_with(op.operands[0])
            kept = [other for other in kept if other is not site]
    if len(kept) < len(sites):  # A squeeze-excite gain may now have more to do.
        for site in kept:
            _improve(site, tensors)
    return kept
