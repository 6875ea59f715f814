"""A resizing that is written as gathers moves codes, and not floats."""

import onnx_ir as ir

from fxquant.export.onnx.codes import has_one_grid, keep_on_grid


def gather_codes(graph: ir.Graph) -> None:
    """A runtime moves codes through an op only if it finds the same grid on both sides."""
    for first in [node for node in graph if node.op_type == "Transpose" and has_one_grid(node.inputs[0])]:
        chain = [first]
        while len(uses := list(chain[-1].outputs[0].uses())) == 1 and not chain[-1].outputs[0].is_graph_output():
            if uses[0].idx or uses[0].node.op_type not in ("Gather", "Transpose"):
                break
            chain.append(uses[0].node)
        if any(node.op_type == "Gather" for node in chain):
            for node in chain[:-1]:
                keep_on_grid(node)
