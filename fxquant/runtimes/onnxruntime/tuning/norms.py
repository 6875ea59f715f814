"""Writes norms so that ONNX Runtime makes the fusions that are faster, and not those that are slower."""

import onnx_ir as ir

from fxquant.export.onnx.codes import producer_of


def keep_norms_unfused(graph: ir.Graph) -> None:
    """Write an Add before a LayerNorm as a Sum. Fused, the two would take four times as long as they do apart."""
    for node in graph:
        if node.op_type == "LayerNormalization":
            source = producer_of(node.inputs[0])
            if source and source.op_type == "Add":
                source.op_type = "Sum"


def divide_by_roots(graph: ir.Graph) -> None:
    """The runtime knows an RMSNorm only with a Div, and torch writes `rsqrt` as a product with a Reciprocal."""
    reciprocals = [node for node in graph if node.op_type == "Reciprocal"]
    for reciprocal in reciprocals:
        root = reciprocal.inputs[0]
        source = producer_of(root)
        if not source or source.op_type != "Sqrt":
            continue
        for reader, index in reciprocal.outputs[0].uses():
            if reader.op_type == "Mul" and index == 1:
                reader.op_type = "Div"
                reader.replace_input_with(1, root)
