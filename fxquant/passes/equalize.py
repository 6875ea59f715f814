"""Evens out the channels of a tensor, so that one range serves them all."""

import math
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.distillation import Batches, balance
from fxquant.distillation.cache import Cache, Shelf
from fxquant.distillation.channels import Channels, measure
from fxquant.distillation.streams import calls_by_graph, stateless
from fxquant.graph.analysis import readers
from fxquant.graph.editing import Editor
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, ops
from fxquant.nn import ChannelClip, ChannelScale, QuantLayer, quantizers_off
from fxquant.nn.equalization import Reach, reach_of
from fxquant.nn.grids import keeps_grid
from fxquant.passes.base import Pass

_SMALLEST_FACTOR = 2.0**-10


@dataclass
class _Site:
    """A tensor to even out. `producer` absorbs the factors; without one, a `ChannelScale` applies them."""

    tensor: Op
    producer: Op | None
    reach: Reach
    factors: Any = 1.0


class Equalize(Pass):
    """Divide the channels of a tensor by factors that lessen its rounding noise, and undo that in its readers."""

    def __init__(self, data: Any) -> None:
        self.data = Batches.of(data)

    def apply(self, model: Captured) -> Captured:
        with closing(Cache()) as cache, quantizers_off(model), stateless(model):
            for graph, calls in calls_by_graph(model, self.data, cache).items():
                if len(calls) and (sites := _sites(graph)):
                    _equalize(graph, sites, calls)
        return model


def _equalize(graph: Captured, sites: list[_Site], calls: Shelf) -> None:
    axes = {node: axis for site in sites for node, axis in site.reach.carriers.items()}
    layers = [layer for site in sites for layer in (site.producer, *site.reach.layers) if layer]
    axes |= {layer.node: len(layer.shape or ()) + layer.module.geometry.channel_axis for layer in layers}
    tensors = {
        node: _channels(Op(graph, node), axis, layers[0].module.input_factors.device) for node, axis in axes.items()
    }
    measure(graph, calls, tensors)
    with torch.no_grad():
        for site in sites * 2:  # a tensor after a gate carries the factors of two sites
            _improve(site, tensors)
    editor = Editor(graph)
    for site in sites:
        _insert_modules(editor, site)
    editor.finish()


def _channels(op: Op, axis: int, device: torch.device) -> Channels:
    shape = op.shape or ()
    floor = op.module.output_floor if isinstance(op.module, QuantLayer) else None
    return Channels(shape[axis], axis - len(shape), floor, device)


def _sites(graph: Captured) -> list[_Site]:
    layers = [op for op in ops(graph) if isinstance(op.module, QuantLayer)]
    calls = Counter(op.module for op in layers)
    sites = []
    for layer in layers:
        following = [layer.at(node) for node in readers(layer.node)]
        is_clipped = len(following) == 1 and following[0].bounds and not following[0].node.meta.get("writes")
        tensor = following[0] if is_clipped else layer
        reach = reach_of(tensor, layer.module.geometry.channel_axis)
        is_activation_gate = layer.module.is_helper and is_clipped
        if reach and not is_activation_gate and all(calls[op.module] == 1 for op in (layer, *reach.layers)):
            sites.append(_Site(tensor, layer, reach))
    served = {layer.node for site in sites for layer in site.reach.layers}
    by_input: dict[fx.Node, list[Op]] = {}
    for layer in layers:
        if layer.node not in served and calls[layer.module] == 1 and _reads_tokens(layer):
            by_input.setdefault(layer.operands[0], []).append(layer)
    for node, linears in by_input.items():
        tensor = linears[0].at(node)
        sites.append(_Site(tensor, None, Reach({node: len(tensor.shape or ()) - 1}, linears)))
    return sites


def _reads_tokens(layer: Op) -> bool:
    """A Linear over a sequence, as in a transformer. Its input is float anyway, so one more Mul is nearly free."""
    source = layer.at(layer.operands[0])
    is_written = any(user.meta.get("writes") for user in source.node.users)
    return not layer.module.geometry.kernel and len(source.shape or ()) > 2 and not is_written


def _improve(site: _Site, tensors: dict[fx.Node, Channels]) -> None:
    carriers, layers = [site.tensor.at(node) for node in site.reach.carriers], site.reach.layers
    bits = {layer.operands[0]: layer.module.input_grid.bits for layer in layers}
    rounded = [op for op in carriers if op is carriers[0] or not keeps_grid(op)]
    roundings = [balance.of_activation(tensors[op.node], bits.get(op.node, max(bits.values()))) for op in rounded]
    roundings += [
        balance.of_weights(layer.module, tensors[layer.operands[0]], tensors[layer.node])
        for layer in layers
        if layer.module.geometry.in_channels > layer.module.geometry.groups  # else each row has a step of its own
    ]
    # A ChannelClip relies on factors of at most one, and on peaks that stay within its bounds.
    whole = site.factors * balance.balance(roundings)
    whole = (whole / whole.max()).clamp(min=_SMALLEST_FACTOR)
    if site.producer and site.tensor.bounds and (bound := max(map(abs, site.tensor.bounds))) < math.inf:
        whole = torch.maximum(whole, tensors[site.tensor.node].peaks * site.factors / bound).nan_to_num(1).clamp(max=1)
    change, site.factors = whole / site.factors, whole
    for layer in layers:
        layer.module.input_factors *= change
    if site.producer:
        site.producer.module.output_factors *= change
    for node in {*site.reach.carriers, *([site.producer.node] if site.producer else [])}:
        tensors[node].divide(change)


def _insert_modules(editor: Editor, site: _Site) -> None:
    tensor, layers = site.tensor, site.reach.layers
    if site.producer is None:
        scale = editor.add(ChannelScale(site.factors), f"{layers[0].path}_smoothing")
        editor.insert_after(layers[0].operands[0], scale, [layer.node for layer in layers])
    elif tensor.bounds and tensor.bounds != (0, math.inf):
        factors: Tensor = site.producer.module.geometry.per_channel(site.factors)
        factors = factors * tensor.module.factors if isinstance(tensor.module, ChannelClip) else factors
        clip = editor.add(ChannelClip(tensor.bounds, factors), tensor.path)
        tensor.node.replace_all_uses_with(editor.call(clip, (tensor.operands[0],), tensor.node, tensor.node))
