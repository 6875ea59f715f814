"""Evens out the channels of a tensor, so that one range serves them all."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.distillation import Batches, observe
from fxquant.graph.analysis import readers
from fxquant.graph.editing import Editor
from fxquant.graph.layers import widened
from fxquant.graph.module import Captured, regions
from fxquant.graph.ops import Op, ops
from fxquant.nn import ChannelClip, ChannelScale, QuantLayer
from fxquant.nn.equalization import absorbers
from fxquant.passes.base import Pass

_SMALLEST_FACTOR = 1 / 64  # a channel that the data never excited must not be blown up


@dataclass
class _Site:
    """A tensor to even out. `producer` absorbs the factors; without one, a `ChannelScale` applies them."""

    tensor: Op
    producer: QuantLayer | None
    consumers: list[Op]
    peaks: Tensor | None = None

    @property
    def geometry(self) -> Any:
        return (self.producer or self.consumers[0].module).geometry

    def see(self, x: Tensor) -> None:
        if not x.numel():
            return
        axis = x.dim() + self.geometry.channel_axis
        others = [dim for dim in range(x.dim()) if dim != axis]
        low, high = (widened(x.amin(others)), widened(x.amax(others))) if others else (x, x)
        if self.producer and self.producer.output_floor is not None:
            low = low.clamp(min=self.producer.output_floor)
        peaks = torch.maximum(-low, high)
        self.peaks = peaks if self.peaks is None else torch.maximum(self.peaks, peaks)


class Equalize(Pass):
    """Divide each channel by a factor from its largest value, and undo that in the layers that read it."""

    def __init__(self, data: Any) -> None:
        self.data = Batches.of(data)

    def apply(self, model: Captured) -> Captured:
        sites = {site.tensor.node: site for _, graph in regions(model) for site in _sites(graph)}
        if sites:
            observe(model, self.data, {node: site.see for node, site in sites.items()}, "equalizing")
        for _, graph in regions(model):
            editor = Editor(graph)
            for node in list(graph.graph.nodes):
                if node in sites:
                    _equalize(editor, sites[node])
            editor.finish()
        return model


def _sites(graph: Captured) -> list[_Site]:
    layers = [op for op in ops(graph) if isinstance(op.module, QuantLayer)]
    calls = Counter(op.module for op in layers)
    sites = []
    for layer in layers:
        following = [layer.at(node) for node in readers(layer.node)]
        is_clipped = len(following) == 1 and following[0].bounds and not following[0].node.meta.get("writes")
        tensor = following[0] if is_clipped else layer
        consumers = absorbers(tensor, layer.module.geometry.channel_axis)
        is_candidate = not layer.module.is_helper and not layer.module.output_shift
        if is_candidate and consumers and all(calls[op.module] == 1 for op in (layer, *consumers)):
            sites.append(_Site(tensor, layer.module, consumers))
    served = {consumer.node for site in sites for consumer in site.consumers}
    by_input: dict[fx.Node, list[Op]] = {}
    for layer in layers:
        if layer.node not in served and calls[layer.module] == 1 and _reads_tokens(layer):
            by_input.setdefault(layer.operands[0], []).append(layer)
    return sites + [_Site(consumers[0].at(node), None, consumers) for node, consumers in by_input.items()]


def _reads_tokens(layer: Op) -> bool:
    """A Linear over a sequence, as in a transformer. Its input is float anyway, so one more Mul is nearly free."""
    source = layer.at(layer.operands[0])
    is_written = any(user.meta.get("writes") for user in source.node.users)
    return not layer.module.geometry.kernel and len(source.shape or ()) > 2 and not is_written


def _equalize(editor: Editor, site: _Site) -> None:
    if site.peaks is None or not site.peaks.isfinite().all() or not site.peaks.max() > 0:
        return
    # A depthwise layer takes any factor for free; a dense one pays for it in the precision of its weights.
    is_free = all(op.module.geometry.is_depthwise for op in site.consumers)
    factors = (site.peaks / site.peaks.max()).clamp(min=_SMALLEST_FACTOR) ** (1.0 if is_free else 0.5)
    for consumer in site.consumers:
        consumer.module.input_factors *= factors
    tensor, shaped = site.tensor, site.geometry.per_channel(factors)
    if site.producer is None:
        scale = editor.add(ChannelScale(shaped), f"{site.consumers[0].path}_smoothing")
        editor.insert_after(tensor.node, scale, [consumer.node for consumer in site.consumers])
        return
    site.producer.output_factors *= factors
    if tensor.bounds and tensor.bounds != (0, math.inf):
        clip = editor.add(ChannelClip(tensor.bounds, shaped), tensor.path)
        tensor.node.replace_all_uses_with(editor.call(clip, (tensor.operands[0],), tensor.node, tensor.node))
