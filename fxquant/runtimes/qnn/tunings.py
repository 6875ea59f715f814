"""Last edits to a file, each of which gives an op the inputs that the QNN provider looks for."""

from typing import Any

import numpy as np
import onnx_ir as ir

from fxquant.export.onnx.codes import dequantizer_of, has_uint8_grid, producer_of
from fxquant.export.onnx.constants import constant, integers
from fxquant.export.onnx.gathers import gather_codes

_HIGHEST_BYTE = 255


def _quantizer_after(node: ir.Node) -> Any:
    """The QuantizeLinear that alone reads the node's result, or None."""
    readers = node.outputs[0].consumers()
    return readers[0] if len(readers) == 1 and readers[0].op_type == "QuantizeLinear" else None


def _dequantized(graph: ir.Graph, reader: ir.Node, name: str, codes: Any, scale: Any, zero_point: Any) -> ir.Value:
    parts = {"codes": codes, "scale": np.asarray(scale, np.float32), "zero_point": np.asarray(zero_point, codes.dtype)}
    node = ir.node("DequantizeLinear", [constant(graph, f"{name}.{key}", array) for key, array in parts.items()])
    reader.prepend(node)
    return node.outputs[0]


def store_tables_as_codes(graph: ir.Graph) -> None:
    """Rounding the rows that are looked up gives the same as looking up rounded rows."""
    for node in list(graph):
        table = node.inputs[0] if node.op_type == "Gather" else None
        quantizer = _quantizer_after(node) if table is not None else None
        if table is None or table.const_value is None or table.dtype != ir.DataType.FLOAT or quantizer is None:
            continue
        scale, zero_point = (value.const_value.numpy() for value in quantizer.inputs[1:])
        limits = np.iinfo(zero_point.dtype)
        codes = (np.rint(table.const_value.numpy() / scale) + zero_point).clip(limits.min, limits.max)
        if limits.bits == 16 and not node.attributes.get_int("axis"):  # The HTP loses the last row of a narrow table.
            codes = np.concatenate([codes, codes[-1:]])
        name = f"{table.name}.{quantizer.inputs[1].name}"
        node.replace_input_with(0, _dequantized(graph, node, name, codes.astype(zero_point.dtype), scale, zero_point))


def inverse_roots_as_powers(graph: ir.Graph) -> None:
    """ONNX has no `rsqrt`, and no quantizer stands between its root and its reciprocal."""
    for node in list(graph):
        root = producer_of(node.inputs[0]) if node.op_type == "Reciprocal" else None
        if root is None or root.op_type != "Sqrt" or _quantizer_after(node) is None:
            continue
        source = root.inputs[0]
        floor = producer_of(source)
        if floor is not None and floor.op_type in ("Clip", "Max"):  # The quantizer behind clips the infinity of 0.
            source = floor.inputs[0]
        if dequantizer := dequantizer_of(source):
            lowest = np.zeros((), dequantizer.inputs[2].dtype.numpy())
            exponent = _dequantized(graph, node, f"minus_half_{lowest.dtype}", lowest, 0.5, 1)
            _replace(graph, node, ir.node("Pow", [source, exponent]))


def gains_in_8_bits(graph: ir.Graph) -> None:
    """A layer norm of 16 bits takes no unsigned gains of 16 bits. The rules have left only gains of one."""
    for node in list(graph):
        gains = dequantizer_of(node.inputs[1]) if node.op_type == "LayerNormalization" else None
        if gains is None:
            continue
        quantizer = producer_of(gains.inputs[0])
        stored = quantizer.inputs[0].const_value if quantizer and quantizer.inputs[0] else None
        if stored is not None and gains.inputs[2].dtype == ir.DataType.UINT16 and (stored.numpy() == 1).all():
            codes = np.full(stored.shape.numpy(), _HIGHEST_BYTE, np.uint8)
            name = f"ones_{'x'.join(map(str, codes.shape))}"
            node.replace_input_with(1, _dequantized(graph, node, name, codes, 1 / _HIGHEST_BYTE, 0))


def keep_second_factors_narrow(graph: ir.Graph) -> None:
    """The provider would take codes that were widened from 8 bits back to 8, on another grid."""
    for node in graph:
        wide = dequantizer_of(node.inputs[1]) if node.op_type == "MatMul" else None
        widening = producer_of(wide.inputs[0]) if wide and wide.inputs[-1].dtype == ir.DataType.UINT16 else None
        if widening and has_uint8_grid(widening.inputs[0]):
            node.replace_input_with(1, widening.inputs[0])


def read_int16_as_codes(graph: ir.Graph) -> None:
    """The HTP has no plain int16, but it has codes of that type."""
    for node in list(graph):
        is_cast_to_float = node.op_type == "Cast" and node.attributes.get_int("to") == ir.DataType.FLOAT
        if is_cast_to_float and node.inputs[0] and node.inputs[0].dtype == ir.DataType.INT16:
            scale = constant(graph, "int16.scale", np.ones((), np.float32))
            zero_point = constant(graph, "int16.zero_point", np.zeros((), np.int16))
            _replace(graph, node, ir.node("DequantizeLinear", [node.inputs[0], scale, zero_point]))


def reshape_what_is_picked_whole(graph: ir.Graph) -> None:
    """`transformers` picks every value of a padding mask by its index, and the HTP's GatherND takes no bools."""
    for node in list(graph):
        if node.op_type != "GatherND":
            continue
        source, picks = node.inputs
        if not source or not picks or picks.const_value is None or not source.shape or len(source.shape) != 1:
            continue
        indices = picks.const_value.numpy()
        if indices.size == source.shape[0] and (indices.ravel() == np.arange(indices.size)).all():
            _replace(graph, node, ir.node("Reshape", [source, integers(graph, indices.shape[:-1])]))


def _replace(graph: ir.Graph, old: ir.Node, new: ir.Node) -> None:
    ir.convenience.replace_nodes_and_values(graph, old, [old], [new], old.outputs, new.outputs)


TUNINGS = (
    gather_codes,
    store_tables_as_codes,
    inverse_roots_as_powers,
    gains_in_8_bits,
    keep_second_factors_narrow,
    read_int16_as_codes,
    reshape_what_is_picked_whole,
)
