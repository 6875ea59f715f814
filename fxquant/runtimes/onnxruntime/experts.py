"""Puts each expert of a mixture into an If, and gives it only its own tokens.

While the student is traced, every expert takes every token, between two marks. `route_tokens` then replaces the marks.
"""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from torch import Tensor, nn

from fxquant.export.onnx.branches import CHOICE
from fxquant.export.onnx.constants import integers
from fxquant.export.onnx.nodes import DOMAIN, symbolic_multi_out
from fxquant.graph.editing import swap_modules
from fxquant.graph.nodes import Leaf
from fxquant.graph.routing import Combine, Dispatch


class _Mark(Leaf):
    """A node of this `kind`, with a result like its first input."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind

    def forward(self, *arguments: Any) -> Tensor:
        *inputs, expert = arguments
        like = inputs[0]
        return symbolic_multi_out(f"{DOMAIN}::{self.kind}", inputs, {"expert": expert}, [like.shape], [like.dtype])[0]


def mark_experts(lowered: nn.Module) -> None:
    marked = [module for module in lowered.modules() if isinstance(module, (Dispatch, Combine))]
    swap_modules(lowered, {module: _Mark(type(module).__name__) for module in marked})


def route_tokens(graph: ir.Graph) -> None:
    routings: dict[ir.Value, _Routing] = {}
    for dispatch in [node for node in graph if _is_mark(node, "Dispatch")]:
        routing: Any = dispatch.inputs[1]
        if routing not in routings:
            routings[routing] = _Routing(graph, routing, dispatch)
        _route(graph, dispatch, routings[routing])


def _is_mark(node: ir.Node, kind: str) -> bool:
    return (node.domain, node.op_type) == (DOMAIN, kind)


def _writer(graph: ir.Graph, before: ir.Node) -> Callable[..., ir.Value]:
    """A function that adds a node. A number or a list among its inputs becomes a constant."""

    def write(kind: str, *inputs: Any, **attributes: Any) -> ir.Value:
        values = [x if isinstance(x, ir.Value) else integers(graph, x) for x in inputs]
        domain, _, name = kind.rpartition("::")
        node = ir.node(name, values, attributes, domain=domain)
        graph.insert_before(before, node)
        return node.outputs[0]

    return write


class _Routing:
    """What all the experts of one mixture read."""

    def __init__(self, graph: ir.Graph, routing: ir.Value, first_dispatch: ir.Node) -> None:
        write = _writer(graph, first_dispatch)
        self.weights = write("Transpose", routing)
        """`[experts, tokens]`"""
        self.is_reached = write("Cast", write("ReduceL1", routing, [0], keepdims=0), to=ir.DataType.BOOL)
        """`[experts]`"""


def _route(graph: ir.Graph, dispatch: ir.Node, routing: _Routing) -> None:
    inner, combine = _nodes_of_expert(dispatch)
    expert = dispatch.attributes["expert"].as_int()
    for node in inner:
        for value in node.outputs:  # The trace noted a row for every token, and the runtime would plan by that.
            value.shape = None

    write = _writer(graph, dispatch)
    weights = write("Gather", routing.weights, expert)
    is_taken = write("Equal", weights, weights) if _reads_other_tokens(inner, dispatch) else weights
    tokens = write("Transpose", write("NonZero", is_taken))
    dispatch.outputs[0].replace_all_uses_with(write("GatherND", dispatch.inputs[0], tokens))

    write = _writer(graph, combine)
    total, y, _ = combine.inputs
    added = write("ScatterND", total, tokens, write("Mul", y, write("Gather", weights, tokens)), reduction="add")
    result = write(CHOICE, write("Gather", routing.is_reached, expert), added, total)
    added.type = combine.outputs[0].type
    ir.convenience.replace_nodes_and_values(graph, combine, [combine, dispatch], [], combine.outputs, [result])


def _nodes_of_expert(dispatch: ir.Node) -> tuple[set[ir.Node], ir.Node]:
    """The nodes between the two marks, and the second mark."""
    inner: set[ir.Node] = set()
    pending = list(dispatch.successors())
    while pending:
        node = pending.pop()
        if _is_mark(node, "Combine"):
            combine = node
        elif node not in inner:
            inner.add(node)
            pending += node.successors()
    return inner, combine


def _reads_other_tokens(inner: set[ir.Node], dispatch: ir.Node) -> bool:
    """Whether the expert depends on the input by another way than its rows. An exporter may take a size from there."""
    seen = inner | {dispatch}
    pending = list(inner)
    while pending:
        for value in filter(None, pending.pop().inputs):
            node = value.producer()
            if value.is_graph_input():
                return True
            if node is not None and node not in seen:
                seen.add(node)
                pending.append(node)
    return False
