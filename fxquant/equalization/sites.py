"""A site is a set of tensors that share their factors. This file edits a graph so that it carries those factors."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fxquant.equalization.reach import Reach
from fxquant.formats import Scheme
from fxquant.graph.dataflow import ancestors, overwritten_nodes, readers
from fxquant.graph.editing import Editor
from fxquant.graph.module import Captured
from fxquant.graph.neighbors import output_of, producer_of
from fxquant.graph.ops import Op, ops
from fxquant.nn import ChannelClip, ChannelGain, ChannelScale, QuantLayer
from fxquant.placement.grids import RUNS_ON_INTEGERS, grids_of, quantizers_of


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

    @property
    def needs_product(self) -> bool:
        """Whether it lacks a layer on one side, where a `ChannelScale` must then stand."""
        return not self.producers or not self.reach.layers

    def rounded(self) -> list[Op]:
        """The quantizers that the factors pass. If none are placed yet, the inputs of the layers stand for them."""
        return self.reach.quantizers() or [layer.at(layer.operands[0]) for layer in self.reach.layers]

    def scheme_at(self, rounded: Op) -> Scheme:
        if rounded.kind == "quantize":
            return rounded.module.scheme
        return self.reach.layers[0].module.precision.input_scheme

    def clips(self) -> list[Op]:
        """The clips, other than ReLU, that must become per channel."""
        if not self.producers:
            return []
        return [op for op in self.reach.sources if op.bounds and op.bounds != (0, math.inf)]

    def producers_with_one_scale(self) -> list[Op]:
        """The producers whose weights round differently with the factors. A scale for each row would absorb them."""
        return [layer for layer in self.producers if layer.module.has_one_weight_scale]

    def gate(self) -> Op | None:
        """The `ChannelGain` that is there only to take the factors out ahead of a SiLU's sigmoid."""
        for layer in self.reach.layers:
            if not isinstance(layer.module, ChannelGain):
                continue
            following = [node for reader in readers(layer.node) for node in (reader, *readers(reader))]
            if [layer.at(node).kind for node in following] == ["quantize", "sigmoid"]:
                return layer
        return None

    def is_head(self) -> bool:
        """Whether no layer comes after the site, however far."""
        if self.reach.layers:
            return False
        (layer,) = self.producers
        later = (op for op in ops(layer.graph) if isinstance(op.module, QuantLayer) and op.node > layer.node)
        return not any(layer.node in ancestors(op.node) for op in later)

    def divide(self, factors: Tensor | float) -> None:
        """Make the layers on both sides divide the site's channels by `factors`."""
        for layer in self.reach.layers:
            layer.module.input_factors *= factors
        for producer in self.producers:
            producer.module.output_factors *= factors


def insert_modules(graph: Captured, sites: list[Site]) -> None:
    """Add the products and the per-channel clips that the sites' factors need."""
    editor = Editor(graph)
    earlier_modules = set(graph.modules())
    for site in sites:
        if site.is_costly and (site.factors == 1).all():
            continue
        # The stretch comes only now, or the old clips would have cut what was measured.
        stretch = 1.0 if site.is_costly else _stretch_to_grid(site)
        if not site.producers:
            _scale_ahead(site, editor, earlier_modules)
        if not site.reach.layers:
            _restore_behind(site, editor)
        for clip in site.clips():
            _clip_by_channel(clip, site.factors, stretch, editor)
    editor.finish()


def _stretch_to_grid(site: Site) -> float:
    """Multiply all channels by one number, so that a clip's bound is the end of a grid whose scale is not free.

    Otherwise the grid would reach past the bound, and the file would need the clip for each channel, in float.
    Returns the number.
    """
    bounds = {clip.bounds[1] for clip in site.clips() if clip.bounds}
    if len(bounds) != 1 or math.inf in bounds:
        return 1.0
    (bound,) = bounds
    quantizers = [op.module for op in site.reach.quantizers()]
    rigid = [each for each in quantizers if not each.scheme.takes_any_scale and each.limits[1] == bound]
    if not rigid:
        return 1.0
    scale, zero_point = rigid[0].scheme.fit(*torch.tensor(rigid[0].limits))
    stretch = float((rigid[0].grid.highest - zero_point.round()) * scale) / bound
    for quantizer in set(rigid):
        quantizer.limits = tuple(limit * stretch for limit in quantizer.limits)
    site.divide(1 / stretch)
    return stretch


def _scale_ahead(site: Site, editor: Editor, earlier_modules: set[nn.Module]) -> None:
    """Put the factors in with a product. A product that an earlier run left at the same place takes them too."""
    layers, tensor = site.reach.layers, site.reach.sources[0]
    factors = layers[0].module.geometry.per_channel(site.factors)
    scaled = [tensor] if tensor.kind == "quantize" else layers
    source = tensor.at(scaled[0].operands[0])
    can_merge = (
        isinstance(source.module, ChannelScale)
        and source.module in earlier_modules
        and len(readers(source.node)) == len(scaled)
        and source.module.factors.shape == factors.shape
    )
    if can_merge:
        source.module.factors *= factors
    else:
        scale = editor.add(ChannelScale(factors, is_smoothing=True), f"{layers[0].path}_smoothing")
        editor.insert_after(source.node, scale, [op.node for op in scaled])
    if tensor.kind == "quantize":  # Its limits held for the values before scaling. Only a limit of zero still holds.
        low, high = tensor.module.limits
        tensor.module.limits = (-math.inf if low else 0.0, math.inf if high else 0.0)


def _restore_behind(site: Site, editor: Editor) -> None:
    (quantizer,) = site.rounded()
    (producer,) = site.producers
    restore = ChannelScale(producer.module.geometry.per_channel(1 / site.factors))
    editor.insert_after(quantizer.node, editor.add(restore, f"{producer.path}_restoring"), readers(quantizer.node))


def _clip_by_channel(old: Op, factors: Tensor, stretch: float, editor: Editor) -> None:
    factors = producer_of(old).module.geometry.per_channel(factors).clone()
    if isinstance(old.module, ChannelClip):
        factors = factors * old.module.factors
    assert old.bounds is not None
    low, high = old.bounds
    clip = editor.add(ChannelClip((low * stretch, high * stretch), factors), old.path)
    old.node.replace_all_uses_with(editor.call(clip, (old.operands[0],), old.node, old.node))


@torch.no_grad()
def drop_needless_products(graph: Captured) -> None:
    """Ahead of layers that no longer round their input, a `ChannelScale` only makes their weights uneven."""
    editor = Editor(graph)
    for op in ops(graph):
        if not (isinstance(op.module, ChannelScale) and op.module.is_smoothing):
            continue
        following = [op.at(node).module for node in readers(op.node)]
        if all(isinstance(each, QuantLayer) and not each.precision.activations for each in following):
            for layer in following:
                layer.input_factors /= op.module.factors.flatten()
            op.node.replace_all_uses_with(op.operands[0])
    editor.finish()


def read_only_in_float(found: list[Op]) -> list[Op]:
    """The layers whose quantized output no kernel reads, and whose output quantizer may still change its range."""
    grids = grids_of(found)
    overwritten = overwritten_nodes(found[0].graph)
    kernels = [op for op in found if isinstance(op.module, QuantLayer) or op.node.meta.get(RUNS_ON_INTEGERS)]
    read_by_kernels = {grids[node].module for op in kernels for node in op.node.all_input_nodes if node in grids}
    result = []
    for layer in kernels:
        if not (isinstance(layer.module, QuantLayer) and layer.module.is_from_model and layer.shape):
            continue
        _, sink = quantizers_of(layer)
        output = output_of(layer)
        if sink is None or sink in read_by_kernels or sink.enabled or output.node in overwritten:
            continue
        only_sink_reads = [layer.at(node).module for node in readers(output.node)] == [sink]
        sink_does_the_clipping = output is layer and not all(map(math.isinf, sink.limits))
        if only_sink_reads and not sink_does_the_clipping:
            result.append(layer)
    return result
