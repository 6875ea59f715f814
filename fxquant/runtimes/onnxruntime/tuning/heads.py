"""Heads that share their keys and values. Models repeat those, which copies the whole cache for each token."""

from typing import Any

import onnx_ir as ir

from fxquant.export.onnx.codes import integers


def share_repeated_heads(graph: ir.Graph) -> None:
    """The heads that share a matrix become further rows of one product with it."""
    for node in [node for node in graph if node.op_type in ("MatMul", "FusedMatMul")]:
        rows, repeated, result = node.inputs[0], node.inputs[1], node.outputs[0]
        shared = _before_repeating(repeated)
        if shared is None or _heads(rows) != _heads(repeated) or result.is_graph_output():
            continue
        tape = ir.tape.Tape()
        stacked = tape.op("Reshape", [rows, integers(graph, [0, _heads(shared), -1, 0])])
        product = tape.op(node.op_type, [stacked, shared], node.attributes, domain=node.domain)
        apart = tape.op("Reshape", [product, integers(graph, [0, _heads(rows), -1, 0])])
        ir.convenience.replace_nodes_and_values(graph, node, [node], tape.nodes, [result], [apart])


def _heads(value: Any) -> int | None:
    return value.shape[1] if value.shape and len(value.shape) == 4 and isinstance(value.shape[1], int) else None


def _before_repeating(value: Any) -> ir.Value | None:
    """The `x` of `x[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)`."""
    steps = [value]
    for kind in ("Reshape", "Expand", "Unsqueeze"):
        if not (maker := steps[-1].producer()) or maker.op_type != kind or not maker.inputs[0].shape:
            return None
        steps.append(maker.inputs[0])
    if not _heads(value) or not _heads(steps[-1]):
        return None
    (batch, heads, *matrix), times = steps[-1].shape, value.shape[1] // steps[-1].shape[1]
    wanted = [[batch, *middle, *matrix] for middle in ([heads * times], [heads, times], [heads, 1], [heads])]
    is_known = not steps[-1].shape.has_unknown_dim()
    return steps[-1] if is_known and [list(step.shape) for step in steps] == wanted else None
