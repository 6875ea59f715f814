"""Stores weights of under 8 bits at their own width, with nodes that widen them to int8 again.

ONNX has no type for most such widths, and ONNX Runtime widens INT4 only from 1.23 on. So each code is cut into digits
of 1, 2 or 4 bits. A *plane* holds one digit of every code, packed into bytes. The widening comes ahead of the
DequantizeLinear and reads only constants, so a runtime folds it on loading and keeps its integer kernels.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from fxquant.export.onnx.constants import constant

# A smaller weight is left as it is, since the nodes that unpack it take room in the file too.
_FEWEST_CODES = 256
_FEWEST_BITS = 2


def pack_narrow_weights(graph: ir.Graph) -> None:
    """Store each weight in as many bits as its widest row spans, counted from each row's lowest code."""
    for name, value in list(graph.initializers.items()):
        readers = list(value.uses())
        if value.dtype != ir.DataType.INT8 or value.const_value is None or value.const_value.size < _FEWEST_CODES:
            continue
        codes = value.const_value.numpy().astype(np.int32)
        if codes.ndim < 2 or not all(use.node.op_type in ("DequantizeLinear", "Transpose") for use in readers):
            continue
        offsets = codes.min(tuple(range(1, codes.ndim)), keepdims=True)
        unsigned = codes - offsets
        bits = max(_FEWEST_BITS, int(unsigned.max()).bit_length())
        packed_bits = bits * codes.size + 8 * offsets.nbytes
        if packed_bits >= 8 * codes.size:
            continue

        del graph.initializers[name]
        tape = ir.tape.Tape()
        unpacked = stored_as_planes(graph, tape, name, unsigned, bits)
        restored = tape.op("Add", [unpacked, constant(graph, f"{name}.offsets", offsets)])
        as_int8 = tape.op("Cast", [restored], {"to": ir.DataType.INT8})
        graph.insert_before(graph[0], tape.nodes)
        for use in readers:
            use.node.replace_input_with(use.idx, as_int8)


def stored_as_planes(graph: ir.Graph, tape: ir.tape.Tape, name: str, codes: np.ndarray, bits: int) -> ir.Value:
    """Add the planes of these unsigned codes to the graph. Returns the codes as the tape's nodes unpack them."""

    def literal(values: Any, dtype: Any = np.int64) -> ir.Value:
        array = np.array(values, dtype)
        return constant(graph, "_".join(map(str, (array.dtype, array.ndim, *array.flat))), array)

    # Wide digits make few planes, which spares the runtime memory while it unpacks them.
    digit_bits = math.gcd(bits, 8)
    shifts_in_byte = np.arange(0, 8, digit_bits)
    shifts_in_code = np.arange(0, bits, digit_bits)[:, None, None]
    digits_per_byte = len(shifts_in_byte)

    padded = np.pad(codes.ravel(), (0, -codes.size % digits_per_byte)).astype(np.uint8)
    digits = (padded.reshape(-1, digits_per_byte) >> shifts_in_code.astype(np.uint8)) & ((1 << digit_bits) - 1)
    planes = (digits << shifts_in_byte.astype(np.uint8)).sum(2, np.uint8, keepdims=True)  # [planes, bytes, 1]

    wide = tape.op("Cast", [constant(graph, f"{name}.planes", planes)], {"to": ir.DataType.INT32})
    shifted = tape.op("Div", [wide, literal(1 << shifts_in_byte, np.int32)])
    unpacked = tape.op("Mod", [shifted, literal(1 << digit_bits, np.int32)])
    weighted = tape.op("Mul", [unpacked, literal(1 << shifts_in_code, np.int32)])
    summed = tape.op("ReduceSum", [weighted, literal([0])])
    flat = tape.op("Reshape", [summed, literal([-1])])
    unpadded = tape.op("Slice", [flat, literal([0]), literal([codes.size])])
    return tape.op("Reshape", [unpadded, literal(codes.shape)])
