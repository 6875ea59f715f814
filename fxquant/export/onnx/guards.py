"""Makes the guards of an ONNX file raise in every runtime."""

import numpy as np
import onnx_ir as ir

from fxquant.export.onnx.constants import constant


def make_guards_raise(graph: ir.Graph) -> None:
    """`raising_unless` gathers from one value. Out of range, OpenVINO, CUDA and TensorRT give 0 and go on.

    OpenVINO does check the index of a GatherElements. For the other two, the value is first reshaped to as many values
    as the index needs. That alone would not do in OpenVINO, which drops such a Reshape or checks it only once.
    """
    guards = [node for node in graph if _is_guard(node)]
    for node in guards:
        value, index = node.inputs
        tape = ir.tape.Tape()
        one = constant(graph, "guard.one", np.ones(1, np.int64))
        count = tape.op("Max", [tape.op("Add", [index, one]), one])
        checked = tape.op("Reshape", [value, count], name=f"guard_against_unsupported_size_{node.name}")
        graph.insert_before(node, tape.nodes)
        node.replace_input_with(0, checked)
        node.op_type = "GatherElements"


def _is_guard(node: ir.Node) -> bool:
    if node.op_type != "Gather":
        return False
    value, index = node.inputs
    is_one_constant = value is not None and value.const_value is not None and value.const_value.shape == (1,)
    return is_one_constant and index is not None and _is_one_index(index)


def _is_one_index(index: ir.Value) -> bool:
    if index.shape is not None:
        return index.shape == (1,) and index.dtype == ir.DataType.INT64
    # The older exporter records no shapes, so the shape is read from the Reshape that gives the index.
    producer = index.producer()
    if producer is None or producer.op_type != "Reshape" or producer.inputs[1] is None:
        return False
    shape = producer.inputs[1].const_value
    return shape is not None and shape.numpy().tolist() == [1]
