"""Finds the tensors whose channels can be evened out, and edits the graph so that it carries their factors."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.equalization.reach import Reach, reach_of
from fxquant.graph.analysis import overwritten_nodes, readers
from fxquant.graph.editing import Editor
from fxquant.graph.module import Captured
from fxquant.graph.neighbors import output_of, producer_of
from fxquant.graph.ops import Op, ops
from fxquant.nn import ChannelClip, ChannelGain, ChannelScale, QuantLayer
from fxquant.placement.grids import RUNS_ON_INTEGERS, grids_of, quantizers_of
from fxquant.targets import Target


@dataclass
class Site:
    """Tensors to even out together.

    `producers` put the factors in, and the layers of `reach` take them out. A `ChannelScale` stands in for either.
    """

    producers: list[Op]
    reach: Reach
    factors: Tensor
    is_costly: bool = False
    """Whether its `ChannelScale` takes time, so that it must gain much."""
    stretch: float = 1.0
    """What all channels are multiplied by, so that a clip's bound is the end of a grid whose scale is not free."""

    def rounded(self) -> list[Op]:
        """The quantizers that the factors pass. If none are placed yet, the inputs of the layers stand for them."""
        quantizers = [op for op in map(self.reach.sources[0].at, self.reach.carriers) if op.kind == "quantize"]
        return quantizers or [layer.at(layer.operands[0]) for layer in self.reach.layers]

    def clips(self) -> list[Op]:
        """The clips, other than ReLU, that must become per channel."""
        return [op for op in self.reach.sources if self.producers and op.bounds and op.bounds != (0, math.inf)]

    def gate(self) -> Op | None:
        """The `ChannelGain` that is there only to take the factors out ahead of a SiLU's sigmoid."""
        for layer in (layer for layer in self.reach.layers if isinstance(layer.module, ChannelGain)):
            rounded = readers(layer.node)
            if [layer.at(node).kind for each in rounded for node in (each, *readers(each))] == ["quantize", "sigmoid"]:
                return layer
        return None

    def divide(self, factors: Tensor | float) -> None:
        for layer in self.reach.layers:
            layer.module.input_factors *= factors
        for producer in self.producers:
            producer.module.output_factors *= factors

    def stretch_clips(self) -> None:
        """Or the grid would reach past the bound, and the file would need the clip for each channel, in float."""
        bounds = {clip.bounds[1] for clip in self.clips() if clip.bounds}
        rigid = [op.module for op in self.rounded() if op.kind == "quantize" and not op.module.scheme.takes_any_scale]
        if len(bounds) == 1 and (clipped := [each for each in rigid if each.limits[1] in bounds - {math.inf}]):
            scale, zero_point = clipped[0].scheme.fit(*torch.tensor(clipped[0].limits))
            self.stretch = float((clipped[0].grid.highest - zero_point.round()) * scale) / bounds.pop()
            for quantizer in set(clipped):
                quantizer.limits = tuple(limit * self.stretch for limit in quantizer.limits)
            self.divide(1 / self.stretch)

    def insert_modules(self, editor: Editor) -> None:
        if not self.producers:
            self._scale_ahead(editor)
        if not self.reach.layers:
            (quantizer,), (producer,) = self.rounded(), self.producers
            restore = ChannelScale(producer.module.geometry.per_channel(1 / self.factors))
            editor.insert_after(
                quantizer.node, editor.add(restore, f"{producer.path}_restoring"), readers(quantizer.node)
            )
        for old in self.clips():
            factors = producer_of(old).module.geometry.per_channel(self.factors)
            factors = factors * old.module.factors if isinstance(old.module, ChannelClip) else factors.clone()
            low, high = old.bounds or (0, 0)
            clip = editor.add(ChannelClip((low * self.stretch, high * self.stretch), factors), old.path)
            old.node.replace_all_uses_with(editor.call(clip, (old.operands[0],), old.node, old.node))

    def _scale_ahead(self, editor: Editor) -> None:
        layers, tensor = self.reach.layers, self.reach.sources[0]
        factors, is_quantizer = layers[0].module.geometry.per_channel(self.factors), tensor.kind == "quantize"
        source = (tensor if is_quantizer else layers[0]).operands[0]
        module = None if str(source.target).startswith("_waiting") else tensor.at(source).module
        if (
            isinstance(module, ChannelScale)
            and len(readers(source)) == (1 if is_quantizer else len(layers))
            and module.factors.shape == factors.shape
        ):
            module.factors *= factors
        else:
            scale = editor.add(ChannelScale(factors), f"{layers[0].path}_smoothing")
            editor.insert_after(source, scale, [tensor.node] if is_quantizer else [op.node for op in layers])
        if is_quantizer:  # its limits were those of the values before they were scaled
            low, high = tensor.module.limits
            tensor.module.limits = (-math.inf if low else 0.0, math.inf if high else 0.0)


def find_sites(graph: Captured, target: Target) -> list[Site]:
    found = ops(graph)
    layers = [op for op in found if isinstance(op.module, QuantLayer)]
    calls, sites = Counter(op.module for op in found), _between_layers(layers, target)
    served = {layer.node for site in sites for layer in site.reach.layers}
    by_input: dict[fx.Node, list[Op]] = {}
    for layer in (layer for layer in layers if layer.node not in served):
        by_input.setdefault(layer.operands[0], []).append(layer)
    for node, group in by_input.items() if target.allows_float else ():
        tensor, axis = group[0].at(node), group[0].module.geometry.channel_axis
        reach = Reach({node: len(tensor.shape or ()) + axis}, group, [tensor])
        is_aligned = all(layer.module.geometry.channel_axis == axis for layer in group)
        if is_aligned and _can_be_scaled(reach, calls) and _takes_product(tensor, group, target):
            sites.append(
                Site([], reach, torch.ones_like(group[0].module.input_factors), not _is_free(tensor, group, target))
            )
    claimed = {op.node for site in sites for op in site.producers}
    for layer in read_only_in_float(found) if target.allows_float else ():
        tensor = output_of(layer)
        carriers = dict.fromkeys(
            (tensor.node, *readers(tensor.node)), len(layer.shape or ()) + layer.module.geometry.channel_axis
        )
        if layer.node not in claimed and calls[layer.module] == calls[quantizers_of(layer)[1]] == 1:
            sites.append(
                Site([layer], Reach(carriers, [], [tensor]), torch.ones_like(layer.module.output_factors), True)
            )
    return sites


@torch.no_grad()
def drop_needless_products(graph: Captured) -> None:
    """Ahead of layers that no longer round their input, a `ChannelScale` only makes their weights uneven."""
    editor = Editor(graph)
    for op in (op for op in ops(graph) if isinstance(op.module, ChannelScale) and "_smoothing" in op.path):
        following = [op.at(node).module for node in readers(op.node)]
        if all(isinstance(each, QuantLayer) and not each.precision.activations for each in following):
            for layer in following:
                layer.input_factors /= op.module.factors.flatten()
            op.node.replace_all_uses_with(op.operands[0])
    editor.finish()


def _between_layers(layers: list[Op], target: Target) -> list[Site]:
    """Behind a transpose, a target with float ops can put a product ahead of the layer instead."""
    calls, sites, claimed = Counter(op.module for op in layers), [], set[fx.Node]()
    for layer in layers:
        tensor = output_of(layer)
        is_activation_gate = isinstance(layer.module, ChannelGain) and tensor is not layer
        if is_activation_gate or layer.node in claimed:
            continue
        if reach := reach_of(tensor, layer.module.geometry.channel_axis, through_transposes=not target.allows_float):
            producers = [producer_of(source) for source in reach.sources]
            is_free = claimed.isdisjoint(op.node for op in producers)
            if is_free and _can_be_scaled(reach, calls) and all(calls[op.module] == 1 for op in producers):
                claimed.update(op.node for op in producers)
                sites.append(Site(producers, reach, torch.ones_like(layer.module.output_factors)))
    return sites


def read_only_in_float(found: list[Op]) -> list[Op]:
    """The layers whose quantized output no kernel reads."""
    grids, overwritten = grids_of(found), overwritten_nodes(found[0].graph)
    kernels = [op for op in found if isinstance(op.module, QuantLayer) or op.node.meta.get(RUNS_ON_INTEGERS)]
    read = {grids[node].module for op in kernels for node in op.node.all_input_nodes if node in grids}
    sinks = [
        (op, quantizers_of(op)[1]) for op in kernels if isinstance(op.module, QuantLayer) and op.module.is_from_model
    ]
    return [
        op
        for op, sink in sinks
        if sink and sink not in read and not sink.enabled and op.shape and output_of(op).node not in overwritten
        if [op.at(node).module for node in readers(output_of(op).node)] == [sink]
        and (output_of(op) is not op or all(map(math.isinf, sink.limits)))
    ]


def _can_be_scaled(reach: Reach, calls: Counter[Any]) -> bool:
    """A float format gains nothing, and a range that was calibrated already would no longer fit."""
    is_open = not any(op.kind == "quantize" and op.module.enabled for op in map(reach.layers[0].at, reach.carriers))
    return is_open and all(calls[op.module] == 1 and op.module.precision.is_integer for op in reach.layers)


def _takes_product(tensor: Op, layers: list[Op], target: Target) -> bool:
    """Whether the tensor is float before it is quantized for these layers alone."""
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
    return source.shape is not None and not any(user.meta.get("writes") for user in source.node.users)


def _is_free(tensor: Op, layers: list[Op], target: Target) -> bool:
    """Beside a Linear over a sequence, one more Mul is nearly free on any target."""
    if not layers[0].module.geometry.kernel and len(tensor.shape or ()) > 2:
        return True
    is_inner = tensor.kind == "quantize" and tensor.operands[0].op != "placeholder"
    return is_inner and target.scales_channels_freely is not False
