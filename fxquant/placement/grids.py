"""What a graph with quantizers tells: which tensors lie on a grid, and which ops compute in float."""

import operator
from typing import Any

from torch import fx

from fxquant.graph.analysis import constant_value, is_impure, overwritten_nodes, reads_only_size
from fxquant.graph.ops import DROPS_PATHS, Op
from fxquant.nn import ActivationQuantizer, QuantLayer

RUNS_ON_INTEGERS = "runs_on_integers"
"""In the `meta` of a node that has a kernel and is no layer."""
RUNS_IN_FLOAT = "runs_in_float"
"""In that of a layer whose kernel takes any weights, and computes with their rounded values."""
SPLITS = frozenset({"split", "chunk", "unbind", "tensor_split", "split_with_sizes"})
# fmt: off
OTHER_MOVES = SPLITS | DROPS_PATHS | {
    "narrow", "select", "movedim", "swapaxes", "unflatten", "Unflatten", "view_as", "reshape_as", "expand", "expand_as",
    "pixel_shuffle", "PixelShuffle", "pixel_unshuffle", "PixelUnshuffle", "channel_shuffle", "ChannelShuffle",
    "repeat", "tile", "detach", "float", "to", "type_as",
}
"""Ops that move values and have no kind of their own."""
# fmt: on
_MOVES_VALUES = OTHER_MOVES | {"identity", "dropout", "reshape", "transpose", "max_pool", "relu"}


def keeps_grid(op: Op) -> bool:
    """Whether, in eval mode, `op` only picks, moves or zeroes the values of its first operand."""
    if not op.operands or not isinstance(op.operands[0], fx.Node) or op.node.meta.get("writes"):
        return False
    source = op.at(op.operands[0])
    if op.kind in SPLITS:
        return source.is_float
    if source.kind in SPLITS and op.spelling is operator.getitem:
        return op.is_float
    if op.node.meta.get("dtype") != source.node.meta.get("dtype") or not op.is_float:
        return False
    if op.kind == "resize":
        return op.option("mode", 3, "nearest") in ("nearest", "nearest-exact")
    if op.kind == "pad":
        return not op.option("value", 3)
    if op.kind == "dropout":
        return op.module is not None or op.option("training", 2, True) is not True
    return op.kind in _MOVES_VALUES or op.spelling is operator.getitem


def computes(op: Op) -> bool:
    """Whether it does more than hand over an input or a stored tensor."""
    is_unpacking = op.spelling is operator.getitem and op.at(op.operands[0]).kind == "unpack"
    return op.spelling is not None and not is_unpacking


def fixed_by_sizes(found: list[Op]) -> set[fx.Node]:
    """The nodes of one graph that no layer and no value of an input has a part in, such as a grid of positions."""
    fixed, overwritten = set[fx.Node](), overwritten_nodes(found[0].graph)
    for op in found:
        node = op.node
        is_pure = op.module is None and node not in overwritten and not is_impure(op.graph, node)
        if op.is_constant or reads_only_size(node) or (is_pure and fixed.issuperset(node.all_input_nodes)):
            fixed.add(node)
    return fixed


def quantizers_of(layer: Op, graph: fx.GraphModule | None = None) -> tuple[Any, Any]:
    """Those of a layer's input and of its output, each None if it has none. `graph` may be a copy of the layer's."""
    source, sink = constant_value(graph or layer.graph, (*layer.node.args[1:], None, None)[:2])
    return source, sink


def grids_of(found: list[Op]) -> dict[fx.Node, Op]:
    """For each tensor of one graph whose values lie on one grid, the quantizer that put them there."""
    overwritten, grids = overwritten_nodes(found[0].graph), dict[fx.Node, Op]()
    for op in (op for op in found if op.node not in overwritten):
        if isinstance(op.module, ActivationQuantizer) and op.module.scheme.is_one_grid:
            grids[op.node] = op
        elif keeps_grid(op) and op.operands[0] in grids:
            grids[op.node] = grids[op.operands[0]]
    return {node: grid for node, grid in grids.items() if grid.at(node).kind not in SPLITS}


def float_ops(found: list[Op]) -> list[Op]:
    """Those of one graph that compute on float activations. A clip behind a kernel is part of it."""

    def has_kernel(op: Op) -> bool:
        return isinstance(op.module, QuantLayer) or op.node.meta.get(RUNS_ON_INTEGERS, False)

    settled = grids_of(found).keys() | fixed_by_sizes(found)
    others = (op for op in found if op.is_float and computes(op) and op.node not in settled and op.kind != "quantize")
    return [op for op in others if not (has_kernel(op) or (op.bounds and has_kernel(op.at(op.operands[0]))))]
