"""A resizing that is written as gathers moves bytes, and not floats."""

import onnx_ir as ir

from fxquant.export.onnx_tuning.codes import dequantizer_of, is_on_bytes


def gather_codes(graph: ir.Graph) -> None:
    """The runtime carries a grid through a Transpose, but not through a Gather."""
    for first in [node for node in graph if node.op_type == "Transpose" and is_on_bytes(node.inputs[0])]:
        chain = [first]
        while len(uses := list(chain[-1].outputs[0].uses())) == 1 and not chain[-1].outputs[0].is_graph_output():
            if uses[0].idx or uses[0].node.op_type not in ("Gather", "Transpose"):
                break
            chain.append(uses[0].node)
        if not any(node.op_type == "Gather" for node in chain):
            continue
        codes, *grid = dequantizer_of(first.inputs[0]).inputs
        tape = ir.tape.Tape()
        for node in chain:
            codes = tape.op(node.op_type, [codes, *node.inputs[1:]], node.attributes)
        result = tape.op("DequantizeLinear", [codes, *grid])
        ir.convenience.replace_nodes_and_values(graph, chain[-1], chain, tape.nodes, chain[-1].outputs, [result])
