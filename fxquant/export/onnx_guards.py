"""Makes the guards of an ONNX file raise in every runtime."""

import numpy as np
import onnx_ir as ir

from fxquant.export.onnx_graph import constant


def make_guards_raise(graph: ir.Graph) -> None:
    """`raising_unless` gathers from one value. Out of range, OpenVINO, CUDA and TensorRT give 0 and go on.

    So that value is first reshaped to a square whose side is as long as the index needs, which no runtime can do. With
    only one dynamic side, OpenVINO would work that side out for itself.
    """
    for node in [node for node in graph if node.op_type == "Gather"]:
        value, index = node.inputs
        is_constant = value is not None and value.const_value is not None and value.const_value.shape == (1,)
        if not is_constant or not index or index.dtype != ir.DataType.INT64 or index.shape != (1,):
            continue
        tape, one = ir.tape.Tape(), constant(graph, "guard.one", np.ones(1, np.int64))
        count = tape.op("Max", [tape.op("Add", [index, one]), one])
        shape = tape.op("Concat", [count, count], {"axis": 0})
        square = tape.op("Reshape", [value, shape], name=f"guard_against_unsupported_size_{node.name}")
        row = tape.op("Gather", [square, constant(graph, "guard.zero", np.zeros((), np.int64))])
        graph.insert_before(node, tape.nodes)
        node.replace_input_with(0, row)
