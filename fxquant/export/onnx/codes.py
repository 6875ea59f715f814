"""Finds the integers behind a Q/DQ graph's floats."""

import zlib
from typing import Any

import numpy as np
import onnx_ir as ir

from fxquant.export.onnx.qdq import constant


def dequantizer_of(value: ir.Value | None) -> Any:
    node = value.producer() if value else None
    return node if node and node.op_type == "DequantizeLinear" else None


def is_on_bytes(value: ir.Value | None) -> bool:
    """Whether it is uint8 codes with one scale, which is what the integer kernels read."""
    return has_one_grid(value) and dequantizer_of(value).inputs[2].const_value.dtype == ir.DataType.UINT8


def has_one_grid(value: ir.Value | None) -> bool:
    """Whether it is integer codes of any type, with one scale."""
    node = dequantizer_of(value)
    zero_point = node.inputs[2].const_value if node and len(node.inputs) == 3 else None
    return zero_point is not None and zero_point.dtype.is_integer() and not zero_point.shape.rank()


def keep_on_grid(node: ir.Node) -> None:
    """Put the grid of its first input after a node whose values all lie on that grid."""
    grid, uses = dequantizer_of(node.inputs[0]).inputs[1:], list(node.outputs[0].uses())
    codes = ir.node("QuantizeLinear", [node.outputs[0], *grid])
    node.append([codes, values := ir.node("DequantizeLinear", [*codes.outputs, *grid])])
    for use in uses:
        use.node.replace_input_with(use.idx, values.outputs[0])


def filters_of(node: ir.Node) -> np.ndarray | None:
    """The int8 codes of a conv that runs on integers, if zero stands for zero among them."""
    weight = dequantizer_of(node.inputs[1]) if node.op_type == "Conv" and is_on_bytes(node.inputs[0]) else None
    if not weight or len(weight.inputs) > 2 or "block_size" in weight.attributes:
        return None
    codes = weight.inputs[0].const_value
    return codes.numpy() if codes is not None and codes.dtype == ir.DataType.INT8 else None


def read_other_codes(node: ir.Node, place: int, *inputs: ir.Value) -> None:
    """Give an input of `node` a DequantizeLinear of its own, with these as its first inputs."""
    old = dequantizer_of(node.inputs[place])
    new = ir.node("DequantizeLinear", [*inputs, *old.inputs[len(inputs) :]], old.attributes)
    node.prepend(new)
    node.replace_input_with(place, new.outputs[0])


def integers(graph: ir.Graph, values: Any) -> ir.Value:
    array = np.array(values, np.int64)
    return constant(graph, f"integers_{zlib.crc32(repr(array.tolist()).encode()):x}", array)
