"""Finds the tensors whose channels can be evened out."""

from collections import Counter
from typing import Any

import torch
from torch import fx

from fxquant.equalization.reach import Reach, channel_axis_of, reach_of
from fxquant.equalization.sites import Site, read_only_in_float
from fxquant.graph.dataflow import readers
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured
from fxquant.graph.neighbors import by_input, output_of, producer_of
from fxquant.graph.ops import Op, ops
from fxquant.nn import ChannelGain, QuantLayer
from fxquant.placement.grids import RUNS_ON_INTEGERS, quantizers_of
from fxquant.targets import Target


def find_sites(graph: Captured, target: Target) -> list[Site]:
    """The sites between layers, and then the sites that need a float product, if the target allows one."""
    found = ops(graph)
    layers = [op for op in found if isinstance(op.module, QuantLayer)]
    calls = Counter(op.module for op in found)
    sites = _between_layers(layers, calls, target)
    if target.allows_float:
        reached = {layer.node for site in sites for layer in site.reach.layers}
        producing = {layer.node for site in sites for layer in site.producers}
        sites += _ahead_of([layer for layer in layers if layer.node not in reached], calls, target)
        sites += _behind([layer for layer in read_only_in_float(found) if layer.node not in producing], calls)
    return sites


def _between_layers(layers: list[Op], calls: Counter[Any], target: Target) -> list[Site]:
    """The sites where layers put the factors in and take them out."""
    sites = []
    producing: set[fx.Node] = set()
    for layer in layers:
        tensor = output_of(layer)
        is_activation_gate = isinstance(layer.module, ChannelGain) and tensor is not layer
        if is_activation_gate or layer.node in producing:
            continue
        # Behind a transpose, a target with float ops can put a product ahead of the layer instead.
        reach = reach_of(tensor, layer.module.geometry.channel_axis, through_transposes=not target.allows_float)
        if reach is None or not _can_be_scaled(reach, calls):
            continue
        producers = [producer_of(source) for source in reach.sources]
        if all(op.node not in producing and calls[op.module] == 1 for op in producers):
            producing.update(op.node for op in producers)
            sites.append(Site(producers, reach, torch.ones_like(layer.module.output_factors)))
    return sites


def _ahead_of(layers: list[Op], calls: Counter[Any], target: Target) -> list[Site]:
    """The sites where a product puts the factors in, and some of `layers` take them out."""
    sites = []
    for node, siblings in by_input(layers).items():
        first = siblings[0]
        tensor = first.at(node)
        axis = first.module.geometry.channel_axis
        reach = Reach({node: len(tensor.shape or ()) + axis}, siblings, [tensor])
        is_aligned = all(layer.module.geometry.channel_axis == axis for layer in siblings)
        # A product would take a streaming model's state off the grid that it shares with the output.
        may_be_state = bool(info_of(first.graph).states) and tensor.kind == "quantize" and calls[tensor.module] > 1
        if (
            is_aligned
            and not may_be_state
            and _can_be_scaled(reach, calls)
            and _takes_product(tensor, siblings, target)
        ):
            is_costly = not _product_is_free(tensor, first, target)
            sites.append(Site([], reach, torch.ones_like(first.module.input_factors), is_costly))
    return sites


def _behind(layers: list[Op], calls: Counter[Any]) -> list[Site]:
    """The sites where one of `layers` puts the factors in, and a product behind its quantizer takes them out."""
    sites = []
    for layer in layers:
        _, sink = quantizers_of(layer)
        if calls[layer.module] == 1 and calls[sink] == 1:
            tensor = output_of(layer)
            carriers = dict.fromkeys((tensor.node, *readers(tensor.node)), channel_axis_of(layer))
            factors = torch.ones_like(layer.module.output_factors)
            sites.append(Site([layer], Reach(carriers, [], [tensor]), factors, is_costly=True))
    return sites


def _can_be_scaled(reach: Reach, calls: Counter[Any]) -> bool:
    """A float format gains nothing, and a range that was calibrated already would no longer fit."""
    if any(quantizer.module.enabled for quantizer in reach.quantizers()):
        return False
    return all(calls[op.module] == 1 and op.module.precision.is_integer for op in reach.layers)


def _takes_product(tensor: Op, layers: list[Op], target: Target) -> bool:
    """Whether the tensor is float before it is quantized for these layers alone."""
    if tensor.kind == "quantize":
        source = tensor.at(tensor.operands[0])
        has_other_readers = len(readers(tensor.node)) > len(layers)
        if has_other_readers or _ends_a_kernel(source, target):
            return False
    else:
        source = tensor
        earlier_quantizer, _ = quantizers_of(layers[0])
        if earlier_quantizer is not None:  # The tensor lies on that quantizer's grid already.
            return False
    return source.shape is not None and not any(source.at(user).writes_in_place for user in source.node.users)


def _ends_a_kernel(output: Op, target: Target) -> bool:
    """Whether a product between `output` and its quantizer would break an integer kernel apart."""
    producer = producer_of(output)
    if isinstance(producer.module, QuantLayer) and quantizers_of(producer)[1] is not None:
        return True
    return bool(producer.node.meta.get(RUNS_ON_INTEGERS)) and not target.scales_channels_freely


def _product_is_free(tensor: Op, reader: Op, target: Target) -> bool:
    is_linear_over_tokens = not reader.module.geometry.kernel and len(tensor.shape or ()) > 2
    if is_linear_over_tokens:  # Beside such a Linear, one more Mul is nearly free on any target.
        return True
    is_inner = tensor.kind == "quantize" and tensor.operands[0].op != "placeholder"
    return is_inner and target.scales_channels_freely is not False
