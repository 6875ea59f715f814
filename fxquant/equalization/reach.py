"""Where a per-channel factor on a tensor can travel, and which layers can take it out again."""

import math
from typing import NamedTuple

import torch
from torch import fx

from fxquant.graph.analysis import evaluate
from fxquant.graph.dataflow import readers
from fxquant.graph.neighbors import output_of, spatial_mean_axes
from fxquant.graph.op_table import Trait
from fxquant.graph.ops import Op
from fxquant.nn import ChannelGain, QuantLayer


class Reach(NamedTuple):
    """The tensors that carry a factor, and the layers that take it out."""

    carriers: dict[fx.Node, int]
    """Each tensor with its channel axis, counted from the front."""
    layers: list[Op]
    sources: list[Op]
    """Where the factor comes in. Both sides of an add need it, so a residual stream has several sources."""

    def quantizers(self) -> list[Op]:
        """The quantizers that the factor passes."""
        carriers = (self.sources[0].at(node) for node in self.carriers)
        return [op for op in carriers if op.kind == "quantize"]


def channel_axis_of(layer: Op) -> int:
    """The channel axis of a layer's input and output, counted from the front."""
    return len(layer.shape or ()) + layer.module.geometry.channel_axis


def reach_of(start: Op, channel_axis: int, through_transposes: bool = False) -> Reach | None:
    """None unless every use of `start` leads to a layer, through ops that commute with scaling its channels.

    `channel_axis` is counted from the end.
    """
    if start.shape is None:
        return None
    carriers = {start.node: len(start.shape) + channel_axis}
    layers: dict[fx.Node, Op] = {}
    sources = [start]
    sums: list[Op] = []
    pending = [start]
    while pending:
        tensor = pending.pop()
        axis = carriers[tensor.node]
        for reader in map(tensor.at, readers(tensor.node)):
            if isinstance(reader.module, QuantLayer):
                if reader.module.geometry.channel_axis != axis - len(tensor.shape or ()):
                    return None
                layers[reader.node] = reader
            elif _is_plain_sum(reader):
                if reader.node not in carriers:
                    carriers[reader.node] = axis
                    pending.append(reader)
                    sums.append(reader)
            elif through_transposes and (order := _permutation(reader)):
                carriers[reader.node] = order.index(axis)
                pending.append(reader)
            elif reader.node in carriers:  # A product that is met twice would square the factor.
                return None
            elif _commutes(reader, tensor, axis):
                carriers[reader.node] = axis
                pending.append(reader)
            else:
                return None
        if pending:
            continue
        # Nothing more lies downstream. A term of a sum that still lacks the factor must get it from its own layer.
        if missing := _term_without_factor(sums, carriers):
            term, axis = missing
            origin = _origin(term, axis)
            if origin is None or origin.node in carriers:
                return None
            carriers[origin.node] = axis
            pending.append(origin)
            sources.append(origin)
    return Reach(carriers, list(layers.values()), sources) if layers else None


def _term_without_factor(sums: list[Op], carriers: dict[fx.Node, int]) -> tuple[Op, int] | None:
    """The first operand of `sums` that is no carrier, with its channel axis."""
    for op in sums:
        for node in op.operands:
            if node not in carriers:
                return op.at(node), carriers[op.node]
    return None


def _permutation(op: Op) -> list[int] | None:
    """The order of the axes behind a transpose by literals. The result's strides tell it, however it is spelled."""
    node = op.node
    if op.kind != "transpose" or op.shape is None or node.all_input_nodes != list(node.args[:1]):
        return None
    rank = len(op.shape)
    view = evaluate(op.graph, node, {op.operands[0].name: torch.empty([2] * rank, device="meta")})
    return [rank - stride.bit_length() for stride in view.stride()]


def _is_plain_sum(op: Op) -> bool:
    """Whether it adds two tensors of one shape, and not in place."""
    if op.kind != "add" or op.writes_in_place or op.shape is None:
        return False
    return all(isinstance(node, fx.Node) and op.at(node).shape == op.shape for node in op.operands)


def _origin(op: Op, axis: int) -> Op | None:
    """The output of a layer from which a factor could travel to `op`."""
    while not isinstance(op.module, QuantLayer):
        source = op.source
        if source is None or op.kind == "mul":
            return None
        is_clip_of_layer = isinstance(source.module, QuantLayer) and output_of(source).node is op.node
        has_axis = len(source.shape or ()) > axis
        if not (is_clip_of_layer or _is_plain_sum(op) or (has_axis and _commutes(op, source, axis))):
            return None
        op = source
    if channel_axis_of(op) != axis or isinstance(op.module, ChannelGain):
        return None
    return output_of(op)


def _commutes(op: Op, source: Op, axis: int) -> bool:
    """Whether scaling the channels of `source`, on `axis`, scales those of `op` alike."""
    before, after = source.shape or (), op.shape or ()
    keeps_channels = after[axis : axis + 1] == (before[axis],)
    if op.writes_in_place or op.operands.count(source.node) != 1 or not keeps_channels:
        return False
    if op.has(Trait.HOMOGENEOUS) or op.kind == "quantize":
        return True
    if op.kind == "mul":
        return len(after) == len(before)
    if op.has(Trait.SPATIAL):
        return axis == 1 and _has_batch_axis(op, len(before))
    if op.kind == "mean":
        return min(spatial_mean_axes(op), default=0) > axis
    if op.kind == "pad":
        widths = op.option("pad")
        spares_channels = isinstance(widths, (list, tuple)) and len(widths) // 2 < len(before) - axis
        return spares_channels and not op.option("value")
    # A reshape passes only if it drops or adds unit axes after the channels, as around a global pool.
    return op.kind == "reshape" and before[:axis] == after[:axis] and math.prod(before[axis + 1 :]) == 1


def _has_batch_axis(spatial: Op, rank: int) -> bool:
    """A pool also takes a single sample, and then pools axis 1. A name such as `MaxPool2d` gives its dimensions."""
    digit = spatial.spelling.__name__[-2]
    return not digit.isdigit() or rank == 2 + int(digit)
