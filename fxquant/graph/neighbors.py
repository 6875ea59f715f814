"""Small questions about an op and its neighbors, which placement, equalization and lowering all ask."""

from collections.abc import Iterable

from torch import fx

from fxquant.graph.dataflow import readers
from fxquant.graph.ops import Op


def output_of(layer: Op) -> Op:
    """The clip that alone reads the layer, since a kernel includes that clip. Without such a clip, the layer."""
    following = [layer.at(node) for node in readers(layer.node)]
    is_clipped = len(following) == 1 and following[0].bounds and not following[0].writes_in_place
    return following[0] if is_clipped else layer


def producer_of(output: Op) -> Op:
    """The inverse of `output_of`: the op that a clip reads, or `output` itself if it is no clip."""
    return output.at(output.operands[0]) if output.bounds else output


def spatial_mean_axes(op: Op) -> list[int]:
    """The axes that a `mean` reduces, counted from the front. Empty if they are not given as literals."""
    dims = op.option("dim")
    if isinstance(dims, int):
        dims = [dims]
    shape = op.at(op.operands[0]).shape
    if not shape or not isinstance(dims, (list, tuple)) or not all(isinstance(dim, int) for dim in dims):
        return []
    return sorted(dim % len(shape) for dim in dims)


def by_input(layers: Iterable[Op]) -> dict[fx.Node, list[Op]]:
    """The layers that read each tensor, in their order."""
    found: dict[fx.Node, list[Op]] = {}
    for layer in layers:
        found.setdefault(layer.operands[0], []).append(layer)
    return found
