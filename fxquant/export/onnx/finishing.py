"""The last edits to an exported Q/DQ graph. Every target's file gets them, whichever runtime gave the reason."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from fxquant.export.onnx.bit_planes import pack_narrow_weights
from fxquant.export.onnx.codes import dequantizer_of, keep_on_grid, producer_of
from fxquant.export.onnx.constants import constant

# Two scales that differ by this share put no value a whole code off, on a grid of 255 steps.
_SAME_SCALE = 0.0025
_MOVE_VALUES = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "MaxPool")


def deduplicate(model: ir.Model) -> None:
    """Keep one copy of equal constants, and one of equal nodes."""
    ir.passes.Sequential(
        passes.NameFixPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    )(model)


def finish(model: ir.Model, packs_weights: bool, tunings: Sequence[Callable[[ir.Graph], None]] = ()) -> None:
    """Make all the edits in place. `tunings` are further edits that only one runtime wants."""
    for step in (read_bytes_as_codes, pool_spatial_means, shield_float_layers, carry_signed_grids, *tunings):
        step(model.graph)
    passes.RemoveUnusedNodesPass()(model)  # Codes that a tuning has replaced would otherwise still count as read.
    add_zero_points(model.graph)
    unshare_codes(model.graph)
    if packs_weights:
        pack_narrow_weights(model.graph)
    drop_debug_information(model.graph)
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)


def read_bytes_as_codes(graph: ir.Graph) -> None:
    """Pixels that are cast to float and quantized with a scale of 1 are their own codes."""
    for node in graph:
        cast = producer_of(node.inputs[0]) if node.op_type == "QuantizeLinear" and len(node.inputs) == 3 else None
        if not cast or cast.op_type != "Cast" or not cast.inputs[0] or cast.inputs[0].dtype != ir.DataType.UINT8:
            continue
        scale, zero_point = map(_stored_array, node.inputs[1:])
        is_identity = scale.tolist() == 1 and zero_point.tolist() == 0 and zero_point.dtype == np.uint8
        if is_identity and not node.outputs[0].is_graph_output():
            ir.convenience.replace_all_uses_with(node.outputs[0], cast.inputs[0])


def pool_spatial_means(graph: ir.Graph) -> None:
    """Write a global pool as GlobalAveragePool. torch writes it as ReduceMean, which has no integer kernel."""
    for node in list(graph):
        if not _is_spatial_mean(node) or not dequantizer_of(node.inputs[0]):
            continue
        result = node.outputs[0]
        tape = ir.tape.Tape()
        pooled = tape.op("GlobalAveragePool", node.inputs[:1])
        if not node.attributes.get_int("keepdims", 1):
            readers = result.consumers()
            if len(readers) == 1 and readers[0].op_type == "QuantizeLinear":
                # The integer kernel needs the output's grid right behind the pool, and so ahead of the Flatten.
                grid = readers[0].inputs[1:]
                codes = tape.op("QuantizeLinear", [pooled, *grid])
                pooled = tape.op("DequantizeLinear", [codes, *grid])
            pooled = tape.op("Flatten", [pooled])
        ir.convenience.replace_nodes_and_values(graph, node, [node], tape.nodes, [result], [pooled])


def _is_spatial_mean(node: ir.Node) -> bool:
    if node.op_type != "ReduceMean" or len(node.inputs) < 2:
        return False
    x, axes = node.inputs
    if not x or not x.shape or not axes or axes.const_value is None:
        return False
    rank = len(x.shape)
    return sorted(axes.const_value.numpy().ravel() % rank) == list(range(2, rank))


def shield_float_layers(graph: ir.Graph) -> None:
    """Put a Sum of one term before a float layer that reads codes. ONNX Runtime would else quantize it, crudely."""
    for node in list(graph):
        if node.op_type in ("Conv", "ConvTranspose", "Gemm") and node.inputs[1] and node.inputs[1].is_initializer():
            source = producer_of(node.inputs[0])
            while source and source.op_type in _MOVE_VALUES:
                source = producer_of(source.inputs[0])
            if source and source.op_type == "DequantizeLinear":
                shield = ir.node("Sum", node.inputs[:1])
                graph.insert_before(node, shield)
                node.replace_input_with(0, shield.outputs[0])


def carry_signed_grids(graph: ir.Graph) -> None:
    """Repeat an int8 grid after each op that moves values. ONNX Runtime would do so itself, with the wrong type."""
    for node in list(graph):
        if node.op_type in _MOVE_VALUES and _has_signed_grid(node.inputs[0]):
            float_uses = [use for use in node.outputs[0].uses() if use.node.op_type != "QuantizeLinear"]
            if float_uses:
                keep_on_grid(node, float_uses)


def _has_signed_grid(value: ir.Value | None) -> bool:
    dequantizer = dequantizer_of(value)
    if not dequantizer or len(dequantizer.inputs) < 3:
        return False
    zero_point = dequantizer.inputs[2]
    return zero_point is not None and zero_point.dtype == ir.DataType.INT8 and zero_point.shape == ()


def add_zero_points(graph: ir.Graph) -> None:
    """ONNX Runtime takes weights for its integer kernels only if their zero points are written out."""
    for node in graph:
        if node.op_type == "DequantizeLinear" and len(node.inputs) == 2:
            codes, scales = node.inputs
            if codes and scales and codes.dtype == ir.DataType.INT8 and "block_size" not in node.attributes:
                zeros = np.zeros(scales.const_value.shape.numpy(), np.int8)  # type: ignore[union-attr]
                length = zeros.size if zeros.ndim else 0  # A scalar must not share its name with a vector of one.
                node.resize_inputs(3)
                node.replace_input_with(2, constant(graph, f"zero_points_{length}", zeros))


def unshare_codes(graph: ir.Graph) -> None:
    """Copy stored codes for each reader with other scales. The QNN provider gives them those of their first reader.

    Layers share codes because equal tensors have been merged, and all `ChannelGain`s of one width have equal codes.
    The calls of one layer keep sharing theirs, since they differ too little in scale to matter.
    """
    for name, value in list(graph.initializers.items()):
        readers = [use.node for use in value.uses() if use.node.op_type == "DequantizeLinear" and use.idx == 0]
        scales = [_stored_array(reader.inputs[1]) for reader in readers]
        for index, (reader, own) in enumerate(zip(readers, scales, strict=True)):
            if own.shape != scales[0].shape or not np.allclose(own, scales[0], rtol=_SAME_SCALE, atol=0):
                reader.replace_input_with(0, constant(graph, f"{name}.{index}", _stored_array(value)))


def _stored_array(value: Any) -> np.ndarray:
    """A constant's values, or an empty array for a value that is computed."""
    return np.zeros(0) if value.const_value is None else value.const_value.numpy()


def drop_debug_information(graph: ir.Graph) -> None:
    """Stack traces would put the paths of the exporting machine into the file."""
    graph.metadata_props.clear()
    for value in (*graph.inputs, *graph.initializers.values()):
        value.metadata_props.clear()
    for node in graph.all_nodes():
        node.metadata_props.clear()
        for value in node.outputs:
            value.metadata_props.clear()
