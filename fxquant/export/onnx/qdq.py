"""How integers are spelled in ONNX, and the last touches to the exported graph."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
import torch.nn.functional as F
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass
from torch import Tensor

from fxquant.export.lowering import IntegerLayer, Primitives
from fxquant.export.onnx.nodes import symbolic
from fxquant.formats import Float8Format, Format

_SAME_SCALE = 0.0025  # less than a code in 255
_MOVE_VALUES = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "MaxPool")


class QuantizeDequantize(Primitives):
    """Written out explicitly, because torch's own translation drops ranges narrower than 8 bits."""

    def requantize(self, x: Tensor, scale: Tensor, zero_point: Tensor, grid: Format) -> Tensor:
        stored, x = grid.storage or zero_point.dtype, x.float()
        is_narrow = grid.is_uniform and grid.bits < 8
        if not (is_narrow or isinstance(grid, Float8Format) or (grid.is_uniform and grid.bits in (8, 16))):
            x = super().requantize(x, scale, zero_point, grid)  # QuantizeLinear knows only whole types
        axis = {"axis": -scale.dim()} if scale.dim() else {}
        scales, zero_points = (each.flatten() if axis else each for each in (scale, zero_point.to(stored)))
        # ONNX Runtime would merge a float8 QuantizeLinear into a clip or a pool before it, and then fail.
        scaled = [x / scale, torch.ones_like(scales)] if stored.is_floating_point else [x, scales]
        codes = symbolic("QuantizeLinear", [*scaled, zero_points], stored, **axis)
        if is_narrow:  # after the QuantizeLinear, which a conv needs right behind it
            ends = [torch.tensor(end, dtype=stored) for end in (grid.lowest, grid.highest)]
            codes = symbolic("Clip", [codes, *ends], stored)
        return symbolic("DequantizeLinear", [codes, scales, zero_points], torch.float32, **axis)

    def dequantize(self, codes: Tensor, scales: Tensor, zero_points: Tensor | None = None, group: int = 0) -> Tensor:
        inputs = [codes, scales] if zero_points is None else [codes, scales, zero_points]
        units = {"axis": 1, "block_size": group} if group else {"axis": 0}
        return symbolic("DequantizeLinear", inputs, torch.float32, **units)

    def compute(self, x: Tensor, layer: IntegerLayer) -> Tensor:
        """ONNX Runtime would take integer weights for a kernel that saturates. A Sum of one term stops it."""
        is_shielded = layer.runs_in_float and not layer.weight.is_floating_point()
        return super().compute(symbolic("Sum", [x], x.dtype) if is_shielded else x, layer)


class DirectWeights(QuantizeDequantize):
    """For a compiler that looks for a layer's codes one DequantizeLinear away from it. They have no zero points."""

    def prepare(self, layer: IntegerLayer) -> None:
        if layer.geometry.is_transposed:
            layer.weight = layer.without_groups().transpose(0, 1).contiguous()

    def requantize(self, x: Tensor, scale: Tensor, zero_point: Tensor, grid: Format) -> Tensor:
        """A plain pair with one scale. Ahead of a float8 one, a Sum of one term stops ONNX Runtime's wrong fusions."""
        x = symbolic("Sum", [x.float()], torch.float32) if zero_point.is_floating_point() else x.float()
        codes = symbolic("QuantizeLinear", [x, scale, zero_point], zero_point.dtype)
        return symbolic("DequantizeLinear", [codes, scale, zero_point], torch.float32)

    def apply(self, x: Tensor, layer: IntegerLayer, bias: Tensor) -> Tensor:
        geometry, codes, axis = layer.geometry, layer.weight, int(layer.geometry.is_transposed)
        weight = symbolic("DequantizeLinear", [codes, layer.weight_scale], torch.float32, axis=axis)
        if not geometry.is_transposed:
            return geometry.apply(x, weight, bias)
        stride, padding, dilation, _ = geometry.conv_options
        transposed = getattr(F, f"conv_transpose{len(geometry.kernel)}d")
        return transposed(x, weight, bias, stride, padding, geometry.output_padding, 1, dilation)


def finish(model: ir.Model, packs_weights: bool, tunings: Sequence[Callable[[ir.Graph], None]] = ()) -> None:
    for step in (pool_spatial_means, shield_float_layers, carry_signed_grids, *tunings):
        step(model.graph)
    RemoveUnusedNodesPass()(model)  # or the codes that a tuning replaced would count as read
    add_zero_points(model.graph)
    unshare_codes(model.graph)
    if packs_weights:
        pack_narrow_weights(model.graph)
    drop_debug_information(model.graph)
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)


def constant(graph: ir.Graph, name: str, array: np.ndarray) -> ir.Value:
    if name not in graph.initializers:
        tensor = ir.Tensor(array, name=name)
        graph.register_initializer(
            ir.Value(name=name, shape=tensor.shape, type=ir.TensorType(tensor.dtype), const_value=tensor)
        )
    return graph.initializers[name]


def add_zero_points(graph: ir.Graph) -> None:
    """ONNX Runtime takes weights for its integer kernels only if their zero points are written out."""
    for node in graph:
        if node.op_type == "DequantizeLinear" and len(node.inputs) == 2:
            codes, scales = node.inputs
            if codes and scales and codes.dtype == ir.DataType.INT8 and "block_size" not in node.attributes:
                zeros = np.zeros(scales.const_value.shape.numpy(), np.int8)  # type: ignore[union-attr]
                node.resize_inputs(3)
                node.replace_input_with(2, constant(graph, f"zero_points_{zeros.size * zeros.ndim}", zeros))


def unshare_codes(graph: ir.Graph) -> None:
    """The QNN provider gives a stored tensor the scales of its first reader, and equal tensors have been merged.

    All `ChannelGain`s of one width have equal codes. The calls of one layer differ too little in scale to matter.
    """
    for name, value in list(graph.initializers.items()):
        readers = [use.node for use in value.uses() if use.node.op_type == "DequantizeLinear" and use.idx == 0]
        scales = [_stored(reader.inputs[1]) for reader in readers]
        for index, (reader, own) in enumerate(zip(readers, scales, strict=True)):
            if own.shape != scales[0].shape or not np.allclose(own, scales[0], _SAME_SCALE, 0):
                reader.replace_input_with(0, constant(graph, f"{name}.{index}", _stored(value)))


def _stored(value: Any) -> np.ndarray:
    return np.zeros(0) if value.const_value is None else value.const_value.numpy()


def shield_float_layers(graph: ir.Graph) -> None:
    """ONNX Runtime would quantize a float layer between two quantizers itself, crudely. A Sum of one term stops it."""
    for node in list(graph):
        if node.op_type in ("Conv", "ConvTranspose", "Gemm") and node.inputs[1] and node.inputs[1].is_initializer():
            source = node.inputs[0] and node.inputs[0].producer()
            while source and source.op_type in _MOVE_VALUES:
                source = source.inputs[0] and source.inputs[0].producer()
            if source and source.op_type == "DequantizeLinear":
                graph.insert_before(node, shield := ir.node("Sum", node.inputs[:1]))
                node.replace_input_with(0, shield.outputs[0])


def carry_signed_grids(graph: ir.Graph) -> None:
    """ONNX Runtime would put a grid after an op that moves values itself, and for int8 it gets the type wrong."""
    for node in list(graph):
        source = node.inputs[0] and node.inputs[0].producer() if node.op_type in _MOVE_VALUES else None
        grid = source.inputs[1:] if source and source.op_type == "DequantizeLinear" else ()
        is_signed = len(grid) == 2 and grid[1] and grid[1].dtype == ir.DataType.INT8 and grid[1].shape == ()
        uses = [use for use in node.outputs[0].uses() if use.node.op_type != "QuantizeLinear"]
        if is_signed and uses:
            codes = ir.node("QuantizeLinear", [node.outputs[0], *grid])
            graph.insert_after(node, [codes, values := ir.node("DequantizeLinear", [*codes.outputs, *grid])])
            for use in uses:
                use.node.replace_input_with(use.idx, values.outputs[0])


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
    """Store each weight in as many bits as its rows span, as bit planes. ONNX Runtime widens INT4 only from 1.23 on.

    Widening them ahead of the DequantizeLinear keeps the kernels integer: the runtime folds that on loading.
    """
    for name, value in list(graph.initializers.items()):
        readers = list(value.uses())
        if value.dtype != ir.DataType.INT8 or value.const_value is None or value.const_value.size < 256:
            continue
        codes = value.const_value.numpy().astype(np.int32)
        if codes.ndim < 2 or not all(use.node.op_type in ("DequantizeLinear", "Transpose") for use in readers):
            continue
        offsets = codes.min(tuple(range(1, codes.ndim)), keepdims=True)
        bits = max(2, int((codes - offsets).max()).bit_length())
        if bits * codes.size + 32 * offsets.size >= 8 * codes.size:
            continue
        del graph.initializers[name]
        tape = ir.tape.Tape()
        wide = _from_bit_planes(graph, tape, name, codes - offsets, bits)
        moved = tape.op("Add", [wide, constant(graph, f"{name}.offsets", offsets)])
        narrow = tape.op("Cast", [moved], {"to": ir.DataType.INT8})
        graph.insert_before(graph[0], tape.nodes)
        for use in readers:
            use.node.replace_input_with(use.idx, narrow)


def _from_bit_planes(graph: ir.Graph, tape: ir.tape.Tape, name: str, codes: np.ndarray, bits: int) -> ir.Value:
    def numbers(values: Any, dtype: Any = np.int64) -> ir.Value:
        array = np.array(values, dtype)
        return constant(graph, "_".join(map(str, (array.dtype, array.ndim, *array.flat))), array)

    width = math.gcd(bits, 8)  # of a plane's digits. Wide ones spare the runtime memory while it unpacks them
    shifts, places = np.arange(0, 8, width), np.arange(0, bits, width)[:, None, None]
    rows = np.pad(codes.ravel(), (0, -codes.size % len(shifts))).astype(np.uint8).reshape(-1, len(shifts))
    digits = rows >> places.astype(np.uint8) & (1 << width) - 1
    planes = (digits << shifts.astype(np.uint8)).sum(2, np.uint8, keepdims=True)
    wide = tape.op("Cast", [constant(graph, f"{name}.planes", planes)], {"to": ir.DataType.INT32})
    shifted = tape.op("Div", [wide, numbers(1 << shifts, np.int32)])
    unpacked = tape.op("Mod", [shifted, numbers(1 << width, np.int32)])
    weighted = tape.op("Mul", [unpacked, numbers(1 << places, np.int32)])
    flat = tape.op("Reshape", [tape.op("ReduceSum", [weighted, numbers([0])]), numbers([-1])])
    return tape.op("Reshape", [tape.op("Slice", [flat, numbers([0]), numbers([codes.size])]), numbers(codes.shape)])


def drop_debug_information(graph: ir.Graph) -> None:
    """Stack traces would put the paths of the exporting machine into the file."""
    graph.metadata_props.clear()
    for value in (*graph.inputs, *graph.initializers.values()):
        value.metadata_props.clear()
    for node in graph.all_nodes():
        node.metadata_props.clear()
        for value in node.outputs:
            value.metadata_props.clear()
