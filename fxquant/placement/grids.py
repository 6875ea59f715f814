"""What a graph with quantizers tells: which tensors lie on a grid, and which ops compute in float."""

import operator
from typing import Any

from torch import fx

from fxquant.graph.analysis import constant_value, overwritten_nodes
from fxquant.graph.ops import Op
from fxquant.nn import ActivationQuantizer, QuantLayer

RUNS_ON_INTEGERS = "runs_on_integers"
"""In the `meta` of a node that has a kernel and is no layer."""
RUNS_IN_FLOAT = "runs_in_float"
"""In that of a layer whose kernel takes any weights, and computes with their rounded values."""
_MOVES_VALUES = ("identity", "dropout", "reshape", "transpose", "max_pool", "relu")


def keeps_grid(op: Op) -> bool:
    """Whether, in eval mode, `op` only picks, moves or zeroes the values of its first operand."""
    if not op.operands or not isinstance(op.operands[0], fx.Node) or op.node.meta.get("writes"):
        return False
    if op.node.meta.get("dtype") != op.operands[0].meta.get("dtype") or not op.is_float:
        return False
    if op.kind == "resize":
        return op.option("mode", 3, "nearest") == "nearest"
    if op.kind == "pad":
        return not op.option("value", 3)
    if op.kind == "dropout":
        return op.module is not None or op.option("training", 2, True) is not True
    return op.kind in _MOVES_VALUES or op.spelling is operator.getitem


def computes(op: Op) -> bool:
    """Whether it does more than hand over an input or a stored tensor."""
    is_unpacking = op.spelling is operator.getitem and op.at(op.operands[0]).kind == "unpack"
    return op.spelling is not None and not is_unpacking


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
    return grids


def float_ops(found: list[Op]) -> list[Op]:
    """Those of one graph that compute on float activations. A clip behind a kernel is part of it."""

    def has_kernel(op: Op) -> bool:
        return isinstance(op.module, QuantLayer) or op.node.meta.get(RUNS_ON_INTEGERS, False)

    settled = grids_of(found).keys() | {op.node for op in found if op.is_constant}
    others = (op for op in found if op.is_float and computes(op) and op.node not in settled and op.kind != "quantize")
    return [op for op in others if not (has_kernel(op) or (op.bounds and has_kernel(op.at(op.operands[0]))))]
