"""A residual sum ahead of a LayerNorm."""

import onnx_ir as ir


def keep_norms_unfused(graph: ir.Graph) -> None:
    """The runtime would join an Add to the norm after it, in a kernel that takes four times as long as the two."""
    for norm in (node for node in graph if node.op_type == "LayerNormalization"):
        total = norm.inputs[0] and norm.inputs[0].producer()
        if total and total.op_type == "Add":
            total.op_type = "Sum"
