"""Adds constants to an ONNX graph."""

import zlib
from typing import Any

import numpy as np
import onnx_ir as ir


def constant(graph: ir.Graph, name: str, array: np.ndarray) -> ir.Value:
    """The initializer of this name. It is made from `array` only if the graph does not have it yet."""
    if name not in graph.initializers:
        tensor = ir.Tensor(array, name=name)
        graph.register_initializer(
            ir.Value(name=name, shape=tensor.shape, type=ir.TensorType(tensor.dtype), const_value=tensor)
        )
    return graph.initializers[name]


def integers(graph: ir.Graph, values: Any) -> ir.Value:
    """An int64 initializer, such as a shape. It is named after its values, so that equal ones are stored once."""
    array = np.array(values, np.int64)
    return constant(graph, f"integers_{zlib.crc32(repr(array.tolist()).encode()):x}", array)
