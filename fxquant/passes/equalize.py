"""Evens out the channels of a tensor, so that one range serves them all."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.algorithms import equalization
from fxquant.algorithms.equalization import Channels
from fxquant.distillation import Batches
from fxquant.distillation.cache import Cache, SpillList
from fxquant.distillation.evaluation import calls_by_graph, stateless
from fxquant.distillation.ranks import Ranks
from fxquant.distillation.sensitivity import measure_channels
from fxquant.graph.analysis import readers
from fxquant.graph.calls import BatchAxes
from fxquant.graph.editing import Editor
from fxquant.graph.module import Captured, regions
from fxquant.graph.ops import Op, ops
from fxquant.nn import ChannelClip, ChannelScale, QuantLayer, quantizers_off
from fxquant.nn.reach import Reach, output_of, producer_of, reach_of
from fxquant.passes.base import TargetPass
from fxquant.placement.grids import RUNS_ON_INTEGERS, quantizers_of
from fxquant.targets import Target

_SMALLEST_FACTOR = 2.0**-10


@dataclass
class _Site:
    """Tensors to even out together. `producers` absorb the factors; without any, a `ChannelScale` applies them."""

    producers: list[Op]
    reach: Reach
    factors: Tensor
    stretch: float = 1.0
    """What all channels are multiplied by, so that a clip's bound is the end of a grid whose scale is not free."""


class Equalize(TargetPass):
    """Divide the channels of a tensor by factors that lessen its rounding noise, and undo that in its readers.

    Without data it only adds the modules that would hold the factors.
    """

    def __init__(self, data: Any, target: str | Target = "onnxruntime") -> None:
        super().__init__(target)
        self.data = None if data is None else Batches.of(data)

    def apply(self, model: Captured) -> Captured:
        found = {graph: sites for _, graph in regions(model) if (sites := _sites(graph, self.target))}
        for site in (site for sites in found.values() for site in sites):
            _stretch(site)
        if self.data and found:
            with closing(Cache()) as cache, quantizers_off(model), stateless(model):
                for _, graph, calls in calls_by_graph(model, self.data, cache):
                    if graph in found:
                        _equalize(
                            graph, found[graph], calls, self.data.axes if graph is model else None, self.data.ranks
                        )
        for graph, sites in found.items():
            editor = Editor(graph)
            for site in sites:
                _insert_modules(editor, site)
            editor.finish()
        return model


def _equalize(
    graph: Captured, sites: list[_Site], calls: SpillList, batch_axes: BatchAxes | None, ranks: Ranks
) -> None:
    axes = {node: axis for site in sites for node, axis in site.reach.carriers.items()}
    layers = [layer for site in sites for layer in (*site.reach.layers, *filter(_has_one_scale, site.producers))]
    peaked = {op.node for site in sites for op in (*_rounded(site), *_clips(site))}
    axes = {node: axes[node] for node in peaked}
    for layer in layers:
        axes |= dict.fromkeys(
            (layer.operands[0], layer.node), len(layer.shape or ()) + layer.module.geometry.channel_axis
        )
    tensors = {
        node: _channels(Op(graph, node), axes[node], layers[0].module.input_factors.device) for node in sorted(axes)
    }
    measure_channels(graph, calls, batch_axes, tensors, peaked, ranks)
    with torch.no_grad():
        for site in sites * 2:  # a tensor after a gate carries the factors of two sites
            if not any(op.kind == "quantize" and op.module.is_preset for op in _rounded(site)):
                _improve(site, tensors)


def _channels(op: Op, axis: int, device: torch.device) -> Channels:
    shape = op.shape or ()
    return Channels(shape[axis], axis - len(shape), device)


def _sites(graph: Captured, target: Target) -> list[_Site]:
    layers = [op for op in ops(graph) if isinstance(op.module, QuantLayer)]
    calls = Counter(op.module for op in layers)
    sites = []
    claimed: set[fx.Node] = set()
    for layer in layers:
        tensor = output_of(layer)
        is_activation_gate = layer.module.is_helper and tensor is not layer
        if is_activation_gate or layer.node in claimed:
            continue
        if reach := reach_of(tensor, layer.module.geometry.channel_axis):
            producers = [producer_of(source) for source in reach.sources]
            is_free = claimed.isdisjoint(op.node for op in producers)
            if is_free and _can_be_scaled(reach, calls) and all(calls[op.module] == 1 for op in producers):
                claimed.update(op.node for op in producers)
                sites.append(_Site(producers, reach, torch.ones_like(layer.module.output_factors)))
    served = {layer.node for site in sites for layer in site.reach.layers}
    by_input: dict[fx.Node, list[Op]] = {}
    for layer in layers:
        if layer.node not in served:
            by_input.setdefault(layer.operands[0], []).append(layer)
    for node, group in by_input.items():
        tensor, axis = group[0].at(node), group[0].module.geometry.channel_axis
        reach = Reach({node: len(tensor.shape or ()) + axis}, group, [tensor])
        is_aligned = all(layer.module.geometry.channel_axis == axis for layer in group)
        if is_aligned and _can_be_scaled(reach, calls) and _takes_product(tensor, group, target):
            sites.append(_Site([], reach, torch.ones_like(group[0].module.input_factors)))
    return sites


def _can_be_scaled(reach: Reach, calls: Counter[Any]) -> bool:
    """A float format gains nothing, and a range that was calibrated already would no longer fit."""
    is_open = not any(op.kind == "quantize" and op.module.enabled for op in map(reach.layers[0].at, reach.carriers))
    return is_open and all(calls[op.module] == 1 and op.module.precision.is_integer for op in reach.layers)


def _takes_product(tensor: Op, layers: list[Op], target: Target) -> bool:
    """The input of a Linear over a sequence is float anyway, so one more Mul there is nearly free on any target."""
    is_quantizer = tensor.kind == "quantize"
    source = tensor.at(tensor.operands[0]) if is_quantizer else tensor
    if is_quantizer:
        producer = producer_of(source)
        ends_a_kernel = isinstance(producer.module, QuantLayer) and quantizers_of(producer)[1] is not None
        ends_a_kernel |= bool(producer.node.meta.get(RUNS_ON_INTEGERS)) and not target.scales_channels_freely
        if ends_a_kernel or len(readers(tensor.node)) > len(layers):
            return False
    elif quantizers_of(layers[0])[0] is not None:  # it lies on the grid of an earlier quantizer
        return False
    if source.shape is None or not target.allows_float or any(user.meta.get("writes") for user in source.node.users):
        return False
    if not layers[0].module.geometry.kernel and len(source.shape) > 2:
        return True
    return target.scales_channels_freely is not False and is_quantizer and source.node.op != "placeholder"


def _rounded(site: _Site) -> list[Op]:
    """The quantizers that the factors pass. If none are placed yet, the inputs of the layers stand for them."""
    layers = site.reach.layers
    quantizers = [op for op in map(layers[0].at, site.reach.carriers) if op.kind == "quantize"]
    return quantizers or [layer.at(layer.operands[0]) for layer in layers]


def _clips(site: _Site) -> list[Op]:
    """The clips, other than ReLU, that must become per channel."""
    return [op for op in site.reach.sources if site.producers and op.bounds and op.bounds != (0, math.inf)]


def _has_one_scale(layer: Op) -> bool:
    return layer.module.precision.weight_scheme.per == "tensor" and not layer.module.scales_before_norm


def _roundings(site: _Site, tensors: dict[fx.Node, Channels]) -> Iterator[equalization.Rounding]:
    def weights_of(layer: Op) -> tuple[Any, ...]:
        module = layer.module
        return (
            module.geometry,
            module.float_rows()[0],
            module.precision.weights.bits,
            tensors[layer.operands[0]],
            tensors[layer.node],
        )

    for op in _rounded(site):
        scheme = op.module.scheme if op.kind == "quantize" else site.reach.layers[0].module.precision.activations
        yield equalization.of_activation(tensors[op.node], scheme.bits)
    for layer in site.reach.layers:
        if _has_one_scale(layer):
            yield equalization.of_one_scale(-1, *weights_of(layer))
        elif layer.module.geometry.in_channels > layer.module.geometry.groups:  # else each channel has its own scales
            yield equalization.of_rows(*weights_of(layer))
    for layer in filter(_has_one_scale, site.producers):
        yield equalization.of_one_scale(1, *weights_of(layer))


@torch.no_grad()
def _stretch(site: _Site) -> None:
    """Otherwise the grid would reach past the bound, and the file would need the clip for each channel, in float."""
    bounds = {clip.bounds[1] for clip in _clips(site) if clip.bounds}
    rigid = [op.module for op in _rounded(site) if op.kind == "quantize" and not op.module.scheme.takes_any_scale]
    if len(bounds) == 1 and (clipped := [each for each in rigid if each.limits[1] in bounds - {math.inf}]):
        scale, zero_point = clipped[0].scheme.fit(*torch.tensor(clipped[0].limits))
        site.stretch = float((clipped[0].grid.highest - zero_point.round()) * scale) / bounds.pop()
        for quantizer in set(clipped):
            quantizer.limits = tuple(limit * site.stretch for limit in quantizer.limits)
        _divide(site, 1 / site.stretch)


def _divide(site: _Site, factors: Tensor | float) -> None:
    for layer in site.reach.layers:
        layer.module.input_factors *= factors
    for producer in site.producers:
        producer.module.output_factors *= factors


def _improve(site: _Site, tensors: dict[fx.Node, Channels]) -> None:
    # A ChannelClip relies on factors of at most one, and on peaks that stay within its bounds.
    whole = site.factors * equalization.balance(list(_roundings(site, tensors)))
    whole = (whole / whole.max()).clamp(min=_SMALLEST_FACTOR)
    for clip in _clips(site):
        if (bound := max(map(abs, clip.bounds or ()))) < math.inf:
            whole = (
                torch.maximum(whole, tensors[clip.node].peaks * site.factors / (bound * site.stretch))
                .nan_to_num(1)
                .clamp(max=1)
            )
    change, site.factors = whole / site.factors, whole
    _divide(site, change)
    for node in {*site.reach.carriers, *(producer.node for producer in site.producers)} & tensors.keys():
        tensors[node].divide(change)


def _insert_modules(editor: Editor, site: _Site) -> None:
    layers, tensor = site.reach.layers, site.reach.sources[0]
    if not site.producers:
        factors, is_quantizer = layers[0].module.geometry.per_channel(site.factors), tensor.kind == "quantize"
        source = tensor.at(tensor.operands[0] if is_quantizer else layers[0].operands[0])
        if isinstance(source.module, ChannelScale):
            source.module.factors *= factors
        else:
            scale = editor.add(ChannelScale(factors), f"{layers[0].path}_smoothing")
            editor.insert_after(source.node, scale, [tensor.node] if is_quantizer else [op.node for op in layers])
        if is_quantizer:  # its limits were those of the values before they were scaled
            low, high = tensor.module.limits
            tensor.module.limits = (-math.inf if low else 0.0, math.inf if high else 0.0)
    for old in _clips(site):
        factors = producer_of(old).module.geometry.per_channel(site.factors)
        factors = factors * old.module.factors if isinstance(old.module, ChannelClip) else factors.clone()
        low, high = old.bounds or (0, 0)
        clip = editor.add(ChannelClip((low * site.stretch, high * site.stretch), factors), old.path)
        old.node.replace_all_uses_with(editor.call(clip, (old.operands[0],), old.node, old.node))
