"""Where a per-channel factor on a tensor can travel, and which layers can take it out again."""

import math
from typing import NamedTuple

from torch import fx

from fxquant.graph.analysis import readers
from fxquant.graph.ops import Op
from fxquant.nn.layer import QuantLayer

_ELEMENTWISE = ("relu", "leaky_relu", "identity", "dropout")
_SPATIAL = ("max_pool", "avg_pool", "adaptive_avg_pool", "resize")


class Reach(NamedTuple):
    """The tensors that carry a factor, each with its channel axis, and the layers that take it out."""

    carriers: dict[fx.Node, int]
    layers: list[Op]


def reach_of(start: Op, channel_axis: int) -> Reach | None:
    """None unless every use of `start` leads to a layer, through ops that commute with scaling its channels."""
    if start.shape is None:
        return None
    axes = {start.node: len(start.shape) + channel_axis}
    layers: dict[fx.Node, Op] = {}
    pending = [start]
    while pending:
        source = pending.pop()
        for reader in map(source.at, readers(source.node)):
            axis = axes[source.node]
            if isinstance(reader.module, QuantLayer):
                if reader.module.geometry.channel_axis != axis - len(source.shape or ()):
                    return None
                layers[reader.node] = reader
            elif reader.node in axes or not _commutes(reader, source, axis):  # met twice, a product squares the factor
                return None
            else:
                axes[reader.node] = axis
                pending.append(reader)
    return Reach(axes, list(layers.values())) if layers else None


def spatial_mean_axes(op: Op) -> list[int]:
    """The axes that a `mean` reduces, counted from the front. Empty if they are not given as literals."""
    dims = op.option("dim", 1)
    dims = [dims] if isinstance(dims, int) else dims
    shape = op.at(op.operands[0]).shape
    if not shape or not isinstance(dims, (list, tuple)) or not all(isinstance(dim, int) for dim in dims):
        return []
    return sorted(dim % len(shape) for dim in dims)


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
