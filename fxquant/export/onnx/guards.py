"""Makes the guards of an ONNX file raise in every runtime."""

import numpy as np
import onnx_ir as ir

from fxquant.export.onnx.qdq import constant


def make_guards_raise(graph: ir.Graph) -> None:
    """`raising_unless` gathers from one value. Out of range, OpenVINO, CUDA and TensorRT give 0 and go on.

    OpenVINO does check the index of a GatherElements. For the other two, the value is first reshaped to as many values
    as the index needs. That alone would not do in OpenVINO, which drops such a Reshape or checks it only once.
    """
    for node in [node for node in graph if node.op_type == "Gather"]:
        value, index = node.inputs
        is_constant = value is not None and value.const_value is not None and value.const_value.shape == (1,)
        if not is_constant or not index or not _is_one_index(index):
            continue
        tape, one = ir.tape.Tape(), constant(graph, "guard.one", np.ones(1, np.int64))
        count = tape.op("Max", [tape.op("Add", [index, one]), one])
        checked = tape.op("Reshape", [value, count], name=f"guard_against_unsupported_size_{node.name}")
        graph.insert_before(node, tape.nodes)
        node.replace_input_with(0, checked)
        node.op_type = "GatherElements"


def _is_one_index(index: ir.Value) -> bool:
    if index.shape is not None:
        return index.shape == (1,) and index.dtype == ir.DataType.INT64
    maker = index.producer()  # the older exporter notes no shapes
    shape = maker and maker.op_type == "Reshape" and maker.inputs[1] and maker.inputs[1].const_value
    return bool(shape and shape.numpy().tolist() == [1])
