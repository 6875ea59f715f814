"""Evens out the channels of a tensor, so that one range serves them all."""

import math
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.algorithms import clipping, equalization
from fxquant.algorithms.equalization import Channels
from fxquant.equalization.sensitivity import measure_channels
from fxquant.equalization.sites import Site, find_sites
from fxquant.graph.analysis import ancestors, readers
from fxquant.graph.editing import Editor
from fxquant.graph.module import Captured, regions
from fxquant.graph.ops import Op, ops
from fxquant.nn import QuantLayer, quantizers_off
from fxquant.passes.base import TargetPass
from fxquant.passes.output_ranges import keep_parts_apart, take_offsets_off
from fxquant.running.batches import Batches
from fxquant.running.cache import Cache
from fxquant.running.evaluator import calls_by_graph, stateless
from fxquant.targets import Target

_SMALLEST_FACTOR = 2.0**-24
_SMALLEST_CLIPPED_FACTOR = 2.0**-10
_LEAST_COSTLY_GAIN = 4.0  # in the noise of the site
_UNEVEN_HEAD = 1 / 32

Tensors = dict[fx.Node, Channels]


class Equalize(TargetPass):
    """Divide the channels of a tensor by factors that lessen its rounding noise, and undo that in its readers.

    Before that, it takes a large offset off an output, and gives the unlike parts of one their own ranges.
    Without data it only adds the modules that would hold the factors.
    """

    def __init__(self, data: Any, target: str | Target = "onnxruntime") -> None:
        super().__init__(target)
        self.data = None if data is None else Batches.of(data)

    @torch.no_grad()
    def apply(self, model: Captured) -> Captured:
        if self.data and self.target.allows_float:
            take_offsets_off(model, self.data.for_ranges(model))
        elif self.data and self.target.joins_outputs_in_float:
            keep_parts_apart(model, self.data.for_ranges(model), self.target)
        found = {graph: sites for _, graph in regions(model) if (sites := find_sites(graph, self.target))}
        if self.data and found:
            data = self.data.for_ranges(model)
            with closing(Cache()) as cache, quantizers_off(model), stateless(model):
                for _, graph, calls in (each for each in calls_by_graph(model, data, cache) if each[1] in found):
                    tensors, peaked = _watched(found[graph])
                    measure_channels(graph, calls, data, graph is model, tensors, peaked)
                    for site in found[graph] * 2:  # a tensor after a gate carries the factors of two sites
                        _improve(site, tensors)
                    if self.target.noise_for_speed:
                        found[graph] = _without_idle_gates(found[graph], tensors, self.target.noise_for_speed)
        for graph, sites in found.items():
            editor = Editor(graph)
            for site in sites:
                if not site.is_costly:
                    site.stretch_clips()  # only now, or the old clips would have cut what was measured
                if not site.is_costly or (site.factors != 1).any():
                    site.insert_modules(editor)
            editor.finish()
        return model


def _watched(sites: list[Site]) -> tuple[Tensors, set[fx.Node]]:
    """The tensors to measure, and those of them whose peaks count."""
    carried = {node: axis for site in sites for node, axis in site.reach.carriers.items()}
    peaked = {op.node for site in sites for op in (*site.rounded(), *site.clips())}
    axes, any_layer = {node: carried[node] for node in peaked}, (sites[0].producers or sites[0].reach.layers)[0]
    for layer in (layer for site in sites for layer in (*site.reach.layers, *filter(_has_one_scale, site.producers))):
        axes |= dict.fromkeys(
            (layer.operands[0], layer.node), len(layer.shape or ()) + layer.module.geometry.channel_axis
        )
    device, shapes = any_layer.module.input_factors.device, {node: node.meta["shape"] for node in sorted(axes)}
    tensors = {node: Channels(shape[axes[node]], axes[node] - len(shape), device) for node, shape in shapes.items()}
    for site in (site for site in sites if not (site.producers and site.reach.layers)):
        for op in site.rounded():
            tensors[op.node].is_dense, tensors[op.node].is_head = True, _is_head(site)
    for site in sites:
        for op in site.rounded():
            channels, scheme = tensors[op.node], _scheme_of(op, site)
            if scheme.bits <= clipping.MOST_BITS and not scheme.dynamic and not channels.is_head:
                channels.magnitudes = clipping.Magnitudes(len(channels.peaks), scheme.bits)
    return tensors, peaked


def _scheme_of(op: Op, site: Site) -> Any:
    return op.module.scheme if op.kind == "quantize" else site.reach.layers[0].module.precision.input_scheme


def _peaks_after(clip: Op, tensors: Tensors) -> Tensor:
    """Those that it must let through. A coarse range that follows cuts them off sooner."""
    coarse = (node for node in readers(clip.node) if node in tensors and tensors[node].magnitudes)
    return tensors[next(coarse, clip.node)].peaks


def _has_one_scale(layer: Op) -> bool:
    return layer.module.has_one_weight_scale


def _roundings(site: Site, tensors: Tensors) -> Iterator[equalization.Rounding]:
    def weights_of(layer: Op) -> tuple[Any, ...]:
        module, sides = layer.module, (tensors[layer.operands[0]], tensors[layer.node])
        return module.geometry, module.float_rows()[0], module.precision.weights.bits, *sides

    for op in site.rounded():
        yield equalization.of_activation(tensors[op.node], _scheme_of(op, site).bits)
    for layer in site.reach.layers:
        if _has_one_scale(layer):
            yield equalization.of_one_scale(-1, *weights_of(layer))
        elif layer.module.geometry.in_channels > layer.module.geometry.groups:  # else each channel has its own scales
            yield equalization.of_rows(*weights_of(layer))
    for layer in filter(_has_one_scale, site.producers):
        yield equalization.of_one_scale(1, *weights_of(layer))


def _improve(site: Site, tensors: Tensors) -> None:
    if any(op.kind == "quantize" and op.module.is_preset for op in site.rounded()):
        return
    roundings = list(_roundings(site, tensors))
    # A ChannelClip relies on factors of at most one, and on peaks that stay within its bounds.
    whole = site.factors * equalization.balance(roundings)
    whole = (whole / whole.max()).clamp(min=_SMALLEST_CLIPPED_FACTOR if site.clips() else _SMALLEST_FACTOR)
    for clip in site.clips():
        if (bound := max(map(abs, clip.bounds or ()))) < math.inf:
            whole = torch.maximum(whole, _peaks_after(clip, tensors) * site.factors / bound).nan_to_num(1).clamp(max=1)
    change = whole / site.factors
    is_worth_it = not site.is_costly or equalization.gain(roundings, change) >= _LEAST_COSTLY_GAIN
    # The quiet channels of a head may be scores beside offsets, and count for more than their size says.
    if is_worth_it or (change.min() < _UNEVEN_HEAD and any(tensors[op.node].is_head for op in site.rounded())):
        _change(site, whole, tensors)


def _without_idle_gates(sites: list[Site], tensors: Tensors, share: float) -> list[Site]:
    """Give up the sites whose gate saves the least noise for its size, until the noise has grown by `share`."""
    roundings = {id(site): list(_roundings(site, tensors)) for site in sites}
    allowed = share * sum(map(equalization.noise, roundings.values()))
    gated = []
    for site in sites:
        if gate := site.gate():
            own = roundings[id(site)]
            gated.append((equalization.noise(own, 1 / site.factors) - equalization.noise(own), gate, site))
    for saved, gate, site in sorted(gated, key=lambda each: each[0] / math.prod(each[1].shape or ())):
        if saved <= allowed:
            allowed -= saved
            _change(site, torch.ones_like(site.factors), tensors)
            readers(gate.node)[0].replace_all_uses_with(gate.operands[0])
            sites = [other for other in sites if other is not site]
    for site in sites if len(sites) < len(roundings) else ():  # a squeeze-excite gain may now have more to do
        _improve(site, tensors)
    return sites


def _change(site: Site, factors: Tensor, tensors: Tensors) -> None:
    change, site.factors = factors / site.factors, factors
    site.divide(change)
    for node in {*site.reach.carriers, *(producer.node for producer in site.producers)} & tensors.keys():
        tensors[node].divide(change)


def _is_head(site: Site) -> bool:
    if site.reach.layers:
        return False
    (layer,) = site.producers
    later = (op for op in ops(layer.graph) if isinstance(op.module, QuantLayer) and op.node > layer.node)
    return not any(layer.node in ancestors(op.node) for op in later)
