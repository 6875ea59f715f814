"""Finds the integers behind a Q/DQ graph's floats, and edits the nodes that dequantize them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir


def producer_of(value: ir.Value | None) -> ir.Node | None:
    return None if value is None else value.producer()


def dequantizer_of(value: ir.Value | None) -> Any:
    """The DequantizeLinear that gives this value, or None. Its inputs are the codes, the scale and the zero point."""
    node = producer_of(value)
    return node if node and node.op_type == "DequantizeLinear" else None


def has_one_grid(value: ir.Value | None) -> bool:
    """Whether the value is dequantized from integer codes of any type, with one scale."""
    node = dequantizer_of(value)
    zero_point = node.inputs[2].const_value if node and len(node.inputs) == 3 else None
    return zero_point is not None and zero_point.dtype.is_integer() and not zero_point.shape.rank()


def has_uint8_grid(value: ir.Value | None) -> bool:
    """Whether the value is dequantized from uint8 codes with one scale, which is what the integer kernels read."""
    return has_one_grid(value) and dequantizer_of(value).inputs[2].const_value.dtype == ir.DataType.UINT8


def keep_on_grid(node: ir.Node, uses: Iterable[Any] | None = None) -> None:
    """Repeat the grid of a node's first input after the node, whose values must all lie on that grid.

    The given `uses` of the node's output then read the new pair of nodes. By default, all its uses do.
    """
    uses = list(node.outputs[0].uses() if uses is None else uses)
    grid = dequantizer_of(node.inputs[0]).inputs[1:]
    quantize = ir.node("QuantizeLinear", [node.outputs[0], *grid])
    dequantize = ir.node("DequantizeLinear", [quantize.outputs[0], *grid])
    node.append([quantize, dequantize])
    for use in uses:
        use.node.replace_input_with(use.idx, dequantize.outputs[0])


def filters_of(node: ir.Node) -> np.ndarray | None:
    """The int8 codes of a conv that runs on integers, if they have no zero point and no groups of scales."""
    if node.op_type != "Conv" or not has_uint8_grid(node.inputs[0]):
        return None
    weight = dequantizer_of(node.inputs[1])
    if not weight or len(weight.inputs) > 2 or "block_size" in weight.attributes:
        return None
    codes = weight.inputs[0].const_value
    return codes.numpy() if codes is not None and codes.dtype == ir.DataType.INT8 else None


def read_other_codes(node: ir.Node, index: int, *inputs: ir.Value) -> None:
    """Give input `index` of `node` a DequantizeLinear of its own, in which these replace the first inputs."""
    old = dequantizer_of(node.inputs[index])
    new = ir.node("DequantizeLinear", [*inputs, *old.inputs[len(inputs) :]], old.attributes)
    node.prepend(new)
    node.replace_input_with(index, new.outputs[0])
