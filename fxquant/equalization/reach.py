"""Where a per-channel factor on a tensor can travel, and which layers can take it out again."""

import math
from typing import NamedTuple

import torch
from torch import fx

from fxquant.graph.analysis import evaluate, readers
from fxquant.graph.neighbors import output_of, spatial_mean_axes
from fxquant.graph.ops import DROPS_PATHS, Op
from fxquant.nn import ChannelGain, QuantLayer

_ELEMENTWISE = ("relu", "leaky_relu", "identity", "dropout", "quantize", *DROPS_PATHS)
_SPATIAL = ("max_pool", "avg_pool", "adaptive_avg_pool", "resize")


class Reach(NamedTuple):
    """The tensors that carry a factor, each with its channel axis, and the layers that take it out."""

    carriers: dict[fx.Node, int]
    layers: list[Op]
    sources: list[Op]
    """Where the factor comes in. Both sides of an add need it, so a residual stream has several."""


def reach_of(start: Op, channel_axis: int, through_transposes: bool = False) -> Reach | None:
    """None unless every use of `start` leads to a layer, through ops that commute with scaling its channels."""
    if start.shape is None:
        return None
    axes = {start.node: len(start.shape) + channel_axis}
    layers: dict[fx.Node, Op] = {}
    pending, sources, sums = [start], [start], []
    while pending:
        source = pending.pop()
        for reader in map(source.at, readers(source.node)):
            axis = axes[source.node]
            if isinstance(reader.module, QuantLayer):
                if reader.module.geometry.channel_axis != axis - len(source.shape or ()):
                    return None
                layers[reader.node] = reader
            elif _is_plain_sum(reader):
                if reader.node not in axes:
                    axes[reader.node] = axis
                    pending.append(reader)
                    sums.append((reader, axis))
            elif through_transposes and (order := _permutation(reader)):
                axes[reader.node] = order.index(axis)
                pending.append(reader)
            elif reader.node in axes or not _commutes(reader, source, axis):  # met twice, a product squares the factor
                return None
            else:
                axes[reader.node] = axis
                pending.append(reader)
        missing = ((op.at(node), axis) for op, axis in sums for node in op.operands if node not in axes)
        if not pending and (term := next(missing, None)):
            origin = _origin(*term)
            if origin is None or origin.node in axes:
                return None
            axes[origin.node] = term[1]
            pending.append(origin)
            sources.append(origin)
    return Reach(axes, list(layers.values()), sources) if layers else None


def _permutation(op: Op) -> list[int] | None:
    """Of a transpose whose axes are literals. The strides of its result tell it, however it is spelled."""
    node = op.node
    if op.kind != "transpose" or op.shape is None or node.all_input_nodes != list(node.args[:1]):
        return None
    rank = len(op.shape)
    view = evaluate(op.graph, node, {op.operands[0].name: torch.empty([2] * rank, device="meta")})
    return [rank - stride.bit_length() for stride in view.stride()]


def _is_plain_sum(op: Op) -> bool:
    if op.kind != "add" or op.node.meta.get("writes") or op.shape is None:
        return False
    return all(isinstance(node, fx.Node) and op.at(node).shape == op.shape for node in op.operands)


def _origin(op: Op, axis: int) -> Op | None:
    """The output of a layer from which a factor could travel to `op`."""
    while not isinstance(op.module, QuantLayer):
        if op.kind == "mul" or not op.operands or not isinstance(op.operands[0], fx.Node):
            return None
        source = op.at(op.operands[0])
        is_own_clip = isinstance(source.module, QuantLayer) and output_of(source).node is op.node
        if not (is_own_clip or _is_plain_sum(op) or (len(source.shape or ()) > axis and _commutes(op, source, axis))):
            return None
        op = source
    is_aligned = op.module.geometry.channel_axis == axis - len(op.shape or ())
    return output_of(op) if is_aligned and not isinstance(op.module, ChannelGain) else None


def _commutes(op: Op, source: Op, axis: int) -> bool:
    before, after = source.shape or (), op.shape or ()
    if op.node.meta.get("writes") or op.operands.count(source.node) != 1 or after[axis : axis + 1] != (before[axis],):
        return False
    if op.kind in _ELEMENTWISE:
        return True
    if op.kind == "mul":
        return len(after) == len(before)
    if op.kind in _SPATIAL:
        return axis == 1 and len(before) == 2 + _pooled_dimensions(op, len(before) - 2)
    if op.kind == "mean":
        return min(spatial_mean_axes(op), default=0) > axis
    if op.kind == "pad":
        widths = op.option("pad", 1)
        return isinstance(widths, (list, tuple)) and len(widths) // 2 < len(before) - axis and not op.option("value", 3)
    # Only a reshape that drops or adds unit axes after the channels, as around a global pool.
    return op.kind == "reshape" and before[:axis] == after[:axis] and math.prod(before[axis + 1 :]) == 1


def _pooled_dimensions(op: Op, default: int) -> int:
    name = op.spelling.__name__
    return int(name[-2]) if name[-2].isdigit() else default
