"""What a graph with quantizers tells: which tensors lie on a grid, and which ops compute in float."""

import operator
from typing import Any

from torch import fx

from fxquant.graph.analysis import constant_value
from fxquant.graph.dataflow import overwritten_nodes
from fxquant.graph.fixed import fixed_by_sizes
from fxquant.graph.op_table import Trait
from fxquant.graph.ops import Op
from fxquant.nn import ActivationQuantizer, QuantLayer

RUNS_ON_INTEGERS = "runs_on_integers"
"""This key of `meta` marks a node that has a kernel and is no layer."""
RUNS_IN_FLOAT = "runs_in_float"
"""This key of `meta` marks a layer whose kernel takes any weights, and computes with their rounded values."""


def keeps_grid(op: Op) -> bool:
    """Whether, in eval mode, `op` only picks, moves or zeroes the values of its first operand."""
    source = op.source
    if source is None or op.writes_in_place:
        return False
    if op.has(Trait.SPLIT):
        return source.is_float
    if source.has(Trait.SPLIT) and op.spelling is operator.getitem:
        return op.is_float
    if op.dtype != source.dtype or not op.is_float:
        return False
    if op.kind == "resize":
        return op.option("mode") in ("nearest", "nearest-exact")
    if op.kind == "pad":
        return not op.option("value")
    if op.kind == "dropout":
        return op.module is not None or op.option("training") is not True
    return op.has(Trait.MOVES_VALUES)


def computes(op: Op) -> bool:
    """Whether `op` does more than hand over an input or a stored tensor."""
    is_unpacking = op.spelling is operator.getitem and op.at(op.operands[0]).kind == "unpack"
    return op.spelling is not None and not is_unpacking


def quantizers_of(layer: Op, graph: fx.GraphModule | None = None) -> tuple[Any, Any]:
    """The quantizers of a layer's input and output, or None for each it lacks. `graph` may be a copy of the layer's."""
    nodes = (*layer.node.args[1:], None, None)[:2]
    of_input, of_output = constant_value(graph or layer.graph, nodes)
    return of_input, of_output


def grids_of(found: list[Op]) -> dict[fx.Node, Op]:
    """For each tensor of one graph whose values lie on one grid, the quantizer that put them there."""
    overwritten = overwritten_nodes(found[0].graph)
    grids: dict[fx.Node, Op] = {}
    for op in found:
        if op.node in overwritten:
            continue
        if isinstance(op.module, ActivationQuantizer) and op.module.scheme.is_one_grid:
            grids[op.node] = op
        elif keeps_grid(op) and op.operands[0] in grids:
            grids[op.node] = grids[op.operands[0]]
    # A split hands its grid on to its parts, but its own result is a tuple.
    return {node: grid for node, grid in grids.items() if not grid.at(node).has(Trait.SPLIT)}


def float_ops(found: list[Op]) -> list[Op]:
    """The ops of one graph that compute on float activations. A clip behind a kernel is part of the kernel."""
    settled = grids_of(found).keys() | fixed_by_sizes(found)
    return [
        op
        for op in found
        if op.is_float and computes(op) and op.node not in settled and op.kind != "quantize" and not _is_in_kernel(op)
    ]


def _is_in_kernel(op: Op) -> bool:
    return _has_kernel(op) or (op.bounds is not None and _has_kernel(op.at(op.operands[0])))


def _has_kernel(op: Op) -> bool:
    return isinstance(op.module, QuantLayer) or op.node.meta.get(RUNS_ON_INTEGERS, False)
