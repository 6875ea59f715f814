"""How integers are spelled in ONNX, and the last touches to the exported graph."""

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass
from torch import Tensor

from fxquant.export.lowering import FixedGrid

OPSET = 21


def _node(kind: str, inputs: list[Tensor], dtype: torch.dtype, **attributes: int) -> Tensor:
    return torch.onnx.ops.symbolic(kind, inputs, dict(attributes), dtype=dtype, shape=inputs[0].shape, version=OPSET)


class QuantizeDequantize:
    """Written out explicitly, because torch's own translation drops ranges narrower than 8 bits."""

    def requantize(self, x: Tensor, grid: FixedGrid) -> Tensor:
        stored = grid.zero_point.dtype
        codes = _node("QuantizeLinear", [x.float(), grid.scale, grid.zero_point], stored)
        if grid.grid.bits < 8:  # after the QuantizeLinear, which a conv needs right behind it
            ends = [torch.tensor(end, dtype=stored) for end in (grid.grid.lowest, grid.grid.highest)]
            codes = _node("Clip", [codes, *ends], stored)
        return _node("DequantizeLinear", [codes, grid.scale, grid.zero_point], torch.float32)

    def dequantize(self, codes: Tensor, steps: Tensor) -> Tensor:
        return _node("DequantizeLinear", [codes, steps], torch.float32, axis=0)


def finish(model: ir.Model, free_dims: list[dict[int, str]]) -> None:
    rename_dimensions(model.graph, free_dims)
    for step in (pool_spatial_means, add_zero_points, pack_narrow_weights, drop_debug_information):
        step(model.graph)
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)


def _constant(graph: ir.Graph, name: str, array: np.ndarray, dtype: ir.DataType | None = None) -> ir.Value:
    if name not in graph.initializers:
        tensor = ir.Tensor(array, dtype, name=name)
        graph.register_initializer(
            ir.Value(name=name, shape=tensor.shape, type=ir.TensorType(tensor.dtype), const_value=tensor)
        )
    return graph.initializers[name]


def add_zero_points(graph: ir.Graph) -> None:
    """ONNX Runtime takes weights for its integer kernels only if their zero points are written out."""
    for node in graph:
        if node.op_type == "DequantizeLinear" and len(node.inputs) == 2:
            codes, steps = node.inputs
            if codes and steps and codes.dtype == ir.DataType.INT8:
                size = steps.const_value.size  # type: ignore[union-attr]
                node.resize_inputs(3)
                node.replace_input_with(2, _constant(graph, f"zero_points_{size}", np.zeros(size, np.int8)))


def pool_spatial_means(graph: ir.Graph) -> None:
    """torch writes a global pool as ReduceMean, which has no integer kernel."""
    for node in list(graph):
        x, axes = (*node.inputs, None, None)[:2]
        if node.op_type != "ReduceMean" or not x or not x.shape or not axes or axes.const_value is None:
            continue
        source, rank, result = x.producer(), len(x.shape), node.outputs[0]
        is_spatial = sorted(axes.const_value.numpy().ravel() % rank) == list(range(2, rank))
        if not is_spatial or not source or source.op_type != "DequantizeLinear":
            continue
        made = [ir.node("GlobalAveragePool", [x])]
        if not node.attributes.get_int("keepdims", 1):
            reader = next(iter(result.consumers()), None)
            if reader and reader.op_type == "QuantizeLinear" and len(result.consumers()) == 1:
                for kind in ("QuantizeLinear", "DequantizeLinear"):
                    made.append(ir.node(kind, [made[-1].outputs[0], *reader.inputs[1:]]))
            made.append(ir.node("Flatten", made[-1].outputs))
        ir.convenience.replace_nodes_and_values(graph, node, [node], made, [result], made[-1].outputs)


def pack_narrow_weights(graph: ir.Graph) -> None:
    """Store as INT4 each weight whose rows span at most 16 codes.

    Casting them back ahead of the DequantizeLinear keeps the kernels integer: the runtime folds that on loading.
    """
    for name, value in list(graph.initializers.items()):
        readers = list(value.uses())
        if value.dtype != ir.DataType.INT8 or value.const_value is None or value.const_value.size < 256:
            continue
        codes = value.const_value.numpy().astype(np.int32)
        if codes.ndim < 2 or not all(use.node.op_type == "DequantizeLinear" for use in readers):
            continue
        offsets = codes.min(tuple(range(1, codes.ndim)), keepdims=True) + 8
        if (codes - offsets).max() > 7:
            continue
        del graph.initializers[name]
        packed = _constant(graph, f"{name}.int4", (codes - offsets).astype(np.int8), ir.DataType.INT4)
        wide = ir.node("Cast", [packed], {"to": ir.DataType.INT32})
        moved = ir.node("Add", [wide.outputs[0], _constant(graph, f"{name}.offsets", offsets)])
        narrow = ir.node("Cast", moved.outputs, {"to": ir.DataType.INT8})
        graph.insert_before(graph[0], [wide, moved, narrow])
        for use in readers:
            use.node.replace_input_with(use.idx, narrow.outputs[0])


def drop_debug_information(graph: ir.Graph) -> None:
    """Stack traces would put the paths of the exporting machine into the file."""
    graph.metadata_props.clear()
    for value in (*graph.inputs, *graph.initializers.values()):
        value.metadata_props.clear()
    for node in graph.all_nodes():
        node.metadata_props.clear()
        for value in node.outputs:
            value.metadata_props.clear()


def rename_dimensions(graph: ir.Graph, free_dims: list[dict[int, str]]) -> None:
    inputs = zip(graph.inputs, free_dims, strict=True)
    labels = {str(value.shape[axis]): label for value, dims in inputs for axis, label in dims.items() if value.shape}
    for value in (*graph.inputs, *(output for node in graph.all_nodes() for output in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape([dim if isinstance(dim, int) else labels.get(str(dim), dim) for dim in value.shape])
