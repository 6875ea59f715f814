"""Spellings of norms that the runtime should fuse, and that it should not."""

from typing import Any

import onnx_ir as ir


def keep_norms_unfused(graph: ir.Graph) -> None:
    """The runtime would join an Add to the norm after it, in a kernel that takes four times as long as the two."""
    for norm in (node for node in graph if node.op_type == "LayerNormalization"):
        total = norm.inputs[0] and norm.inputs[0].producer()
        if total and total.op_type == "Add":
            total.op_type = "Sum"


def divide_by_roots(graph: ir.Graph) -> None:
    """The runtime knows an RMSNorm only with a Div, and torch writes `rsqrt` as a product with a Reciprocal."""
    for inverse in [node for node in graph if node.op_type == "Reciprocal"]:
        root: Any = inverse.inputs[0]
        if not root.producer() or root.producer().op_type != "Sqrt":
            continue
        for product, place in inverse.outputs[0].uses():
            if product.op_type == "Mul" and place == 1:
                product.op_type = "Div"
                product.replace_input_with(1, root)
