"""Grouped-query attention without copies. Models repeat the shared heads, which copies the KV cache for each token."""

from typing import Any

import onnx_ir as ir

from fxquant.export.onnx.constants import integers


def share_repeated_heads(graph: ir.Graph) -> None:
    """The heads that share a matrix become further rows of one product with that matrix."""
    products = [node for node in graph if node.op_type in ("MatMul", "FusedMatMul")]
    for node in products:
        rows, repeated = node.inputs
        result = node.outputs[0]
        shared = _before_repeating(repeated)
        if shared is None or _heads(rows) != _heads(repeated) or result.is_graph_output():
            continue
        tape = ir.tape.Tape()
        stacked = tape.op("Reshape", [rows, integers(graph, [0, _heads(shared), -1, 0])])
        product = tape.op(node.op_type, [stacked, shared], node.attributes, domain=node.domain)
        unstacked = tape.op("Reshape", [product, integers(graph, [0, _heads(rows), -1, 0])])
        ir.convenience.replace_nodes_and_values(graph, node, [node], tape.nodes, [result], [unstacked])


def _heads(value: Any) -> int | None:
    """The fixed number of heads of a `[batch, heads, rows, columns]` tensor. None for any other tensor."""
    if value.shape and len(value.shape) == 4 and isinstance(value.shape[1], int):
        return value.shape[1]
    return None


def _before_repeating(value: Any) -> ir.Value | None:
    """The `x` of `value = x[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)`, or None."""
    steps = [value]
    for kind in ("Reshape", "Expand", "Unsqueeze"):
        producer = steps[-1].producer()
        if not producer or producer.op_type != kind or not producer.inputs[0].shape:
            return None
        steps.append(producer.inputs[0])
    x = steps[-1]
    if not _heads(value) or not _heads(x) or x.shape.has_unknown_dim():
        return None
    batch, heads, *matrix = x.shape
    times = value.shape[1] // heads
    expected_shapes = [
        [batch, heads * times, *matrix],
        [batch, heads, times, *matrix],
        [batch, heads, 1, *matrix],
        [batch, heads, *matrix],
    ]
    return x if [list(step.shape) for step in steps] == expected_shapes else None
