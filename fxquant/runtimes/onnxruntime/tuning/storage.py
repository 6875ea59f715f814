"""Stores the constants of `MatMulNBits` in as few bytes as hold them exactly.

The runtime folds the nodes that widen them on loading, so the kernel gets what it would have got anyway.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from fxquant.export.onnx.bit_planes import stored_as_planes
from fxquant.export.onnx.constants import constant

_CODES, _SCALES, _ZERO_POINTS = 1, 2, 3
_FEWEST_VALUES = 1024  # The nodes that widen a constant take room in the file too.
_NIBBLE = 4


def store_groups_compactly(graph: ir.Graph) -> None:
    for node in list(graph.all_nodes()):
        if node.op_type != "MatMulNBits":
            continue
        for scales in _stored(graph, node, _SCALES):
            _store_in_half(graph, scales)
        for index in (_CODES, _ZERO_POINTS):
            for codes in _stored(graph, node, index):
                _store_at_own_width(graph, codes, node.attributes.get_int("bits") or _NIBBLE)


def _stored(graph: ir.Graph, node: ir.Node, index: int) -> Iterator[ir.Value]:
    """The initializer that an input is, or is reshaped from, if it is large enough to matter."""
    value = node.inputs[index] if index < len(node.inputs) else None
    producer = value.producer() if value else None
    if producer and producer.op_type == "Reshape":
        value = producer.inputs[0]
    if value and value.name in graph.initializers and value.const_value and value.const_value.size >= _FEWEST_VALUES:
        yield value


def _array(value: ir.Value) -> np.ndarray:
    assert value.const_value is not None
    return value.const_value.numpy()


def _store_in_half(graph: ir.Graph, value: ir.Value) -> None:
    scales = _array(value)
    if scales.dtype != np.float32 or scales.max() > np.finfo(np.float16).max:
        return
    halves = scales.astype(np.float16)
    if (halves == scales).all():
        tape = ir.tape.Tape()
        widened = tape.op("Cast", [constant(graph, f"{value.name}.half", halves)], {"to": ir.DataType.FLOAT})
        _replace(graph, value, tape, widened)


def _store_at_own_width(graph: ir.Graph, value: ir.Value, kernel_bits: int) -> None:
    """The kernel takes 4 bits or 8. Codes of 2 or 3 bits, and of 5 to 7, leave the upper bits of those empty."""
    packed = _array(value)
    if packed.dtype != np.uint8:
        return
    used = int(np.bitwise_or.reduce(packed, None))
    bits = (used if kernel_bits == 8 else (used | used >> _NIBBLE) & 0xF).bit_length()
    if not kernel_bits - _NIBBLE < bits < kernel_bits:
        return
    tape = ir.tape.Tape()
    low = stored_as_planes(graph, tape, f"{value.name}.low", packed & 0xF, min(bits, _NIBBLE))
    high_bits = bits - _NIBBLE if kernel_bits == 8 else bits
    high = stored_as_planes(graph, tape, f"{value.name}.high", packed >> _NIBBLE, high_bits)
    sixteen = constant(graph, "sixteen", np.array(1 << _NIBBLE, np.int32))
    joined = tape.op("Add", [tape.op("Mul", [high, sixteen]), low])
    _replace(graph, value, tape, tape.op("Cast", [joined], {"to": ir.DataType.UINT8}))


def _replace(graph: ir.Graph, stored: ir.Value, tape: ir.tape.Tape, widened: ir.Value) -> None:
    widened.shape, widened.type = stored.shape, stored.type
    graph.insert_before(graph[0], tape.nodes)
    stored.replace_all_uses_with(widened)
    del graph.initializers[str(stored.name)]
