"""Lets a resizing that is written as gathers move codes, and not floats."""

import onnx_ir as ir

from fxquant.export.onnx.codes import has_one_grid, keep_on_grid


def gather_codes(graph: ir.Graph) -> None:
    """A runtime moves codes through an op only if it finds the same grid on both sides."""
    starts = [node for node in graph if node.op_type == "Transpose" and has_one_grid(node.inputs[0])]
    for start in starts:
        chain = [start]
        while following := _next_move(chain[-1]):
            chain.append(following)
        if any(node.op_type == "Gather" for node in chain):
            for node in chain[:-1]:
                keep_on_grid(node)


def _next_move(node: ir.Node) -> ir.Node | None:
    """The Gather or Transpose that moves the node's result, if nothing else reads that result."""
    uses = list(node.outputs[0].uses())
    if len(uses) != 1 or node.outputs[0].is_graph_output():
        return None
    reader, index = uses[0]
    return reader if index == 0 and reader.op_type in ("Gather", "Transpose") else None
