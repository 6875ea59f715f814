"""onnxscript's optimizer, with only the rewrites that keep every value.

These rewrites of onnxscript's are left out:

- taking 1e-8 for zero, and 1.00001 for one;
- merging two clips whose ranges may not meet;
- dropping the reshapes around a product, by the shapes at its ends alone;
- dropping a scatter although it adds;
- dropping a slice because the example was shorter.
"""

from typing import Any

import onnx_ir as ir
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules

# Rewriting leaves new constants to fold, and folding lets more rewrites match. onnxscript's default is two rounds too.
_ROUNDS = 2


def _drop_neutral(kind: str, neutral: int) -> rewriter.RewriteRule:
    """A rule that drops an operator whose second operand is exactly this scalar."""

    def is_neutral(_: Any, x: ir.Value, operand: ir.Value) -> bool:
        tensor = ir.convenience.get_const_tensor(operand)
        return tensor is not None and not tensor.shape.rank() and tensor.numpy().item() == neutral

    return rewriter.RewriteRule(
        lambda op, x, operand: getattr(op, kind)(x, operand), lambda op, x, operand: op.Identity(x), is_neutral
    )


def _should_fold(node: ir.Node) -> bool | None:
    """False for a Cast of int8 weights, which would make the file larger. None leaves the choice to onnxscript."""
    if node.op_type == "Cast":
        x = node.inputs[0]
        if x and x.dtype == ir.DataType.INT8 and x.shape and x.shape.rank() > 1:
            return False
    return None


def optimize(model: ir.Model) -> None:
    kept = [
        _drop_neutral("Add", 0),
        _drop_neutral("Sub", 0),
        _drop_neutral("Mul", 1),
        _drop_neutral("Div", 1),
        rules.dropout_zero_rule,
        rules.dropout_inference_rule,
        rules.cast_constant_of_shape_rule,
        rules.cast_constant_of_shape_without_value_rule,
        rules.collapse_slice_rule,
        rules.materialize_reshape_shape_rule,
        rules.no_op_cast_rule,
        rules.no_op_expand_rule,
        rules.no_op_transpose_rule,
        rules.no_op_dynamic_scatter_nd_rule,
        rules.flatten_to_reshape_rule,
        rules.reshape_reshape_rule,
        rules.transpose_transpose_rule,
        rules.unsqueeze_unsqueeze_rule,
        rules.squeeze_reshape_1d_rule,
        rules.fuse_pad_into_conv_rule,
        rules.remove_optional_bias_from_conv_rule,
        rules.remove_optional_bias_from_conv_transpose_rule,
        rules.remove_optional_bias_from_gemm_rule,
    ]
    optimizer.inline(model)
    for _ in range(_ROUNDS):
        optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=_should_fold)
        rewriter.rewrite(model, kept)
