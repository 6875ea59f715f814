"""Turns what stays unquantized in a file into float16, where that is safe. Inputs and outputs stay float32.

A strongly typed engine computes each node in the type that the file gives it. A node gets float16 if three things hold:

- Its op does not magnify errors or magnitudes, as a power, an exponential or a long sum does.
- Its inputs are bounded by the model itself, since they come from a quantizer or a norm and not from the caller.
- In trial runs, its tensors kept well clear of both ends of float16's range.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from fxquant.export.onnx.constants import constant

FLOAT32, FLOAT16 = ir.DataType.FLOAT, ir.DataType.FLOAT16
Peaks = Mapping[str | None, float]
"""The largest magnitude that each computed float32 tensor had in the trial runs, by its name."""

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
_BOUNDING = ("DequantizeLinear", "LayerNormalization", "Softmax", "Sigmoid", "HardSigmoid", "Tanh", "Erf")
# fmt: off
_HARMLESS = frozenset({
    *_LAYERS, *_QUANTIZERS, *_BOUNDING,
    "Add", "Sub", "Mul", "Div", "Sum", "Max", "Min", "Neg", "Abs", "Where",
    "Relu", "LeakyRelu", "PRelu", "Clip", "HardSwish", "Gelu", "Elu",
    "MaxPool", "AveragePool", "GlobalAveragePool", "Resize", "DepthToSpace", "Pad",
    "Concat", "Split", "Slice", "Gather", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Expand",
})
# fmt: on
_LARGEST_PEAK = 2.0**12  # float16 ends at 65,504, so real inputs may give values 16 times as large as the trials did.
_SMALLEST_PEAK = 2.0**-10  # Under 2**-14, float16 loses digits. A norm's eps would be lost altogether.
_SCALE_TOLERANCE = 0.004  # A scale that is off by this share moves the last of 127 codes by half a step.


def to_float16(model: ir.Model, peaks: Peaks) -> None:
    """Edit `model` in place. Its values must have their types."""
    graph = model.graph
    halved = _without_split_layers(_safe_nodes(graph, peaks))
    floats = {value for node in graph for value in node.outputs if value.dtype == FLOAT32}
    casts: dict[ir.Value, ir.Value] = {}
    for node in list(graph):
        if node not in halved:
            continue
        for index, source in _float_inputs(node):
            if source.dtype == FLOAT32:
                if source not in casts:
                    casts[source] = _in_float16(graph, source, node)
                node.replace_input_with(index, casts[source])
        for result in floats.intersection(node.outputs):
            _halve_result(graph, result, halved)
        if node.op_type in _LAYERS:
            _split_off_bias(graph, node)
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)


def _float_inputs(node: ir.Node) -> list[tuple[int, ir.Value]]:
    """Those that have the node's own type. The scales of a Resize are always float32."""
    inputs = node.inputs[:1] if node.op_type == "Resize" else node.inputs
    return [(index, x) for index, x in enumerate(inputs) if x is not None and x.dtype in (FLOAT32, FLOAT16)]


def _stored(value: ir.Value | None) -> np.ndarray | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def _safe_nodes(graph: ir.Graph, peaks: Peaks) -> set[ir.Node]:
    bounded: set[ir.Value] = set(graph.initializers.values())
    safe = set()
    for node in graph:
        inputs = [x for _, x in _float_inputs(node)]
        reads_bounded = bool(inputs) and bounded.issuperset(inputs)
        if reads_bounded or node.op_type in _BOUNDING:
            bounded.update(node.outputs)
        if not _is_harmless(node):
            continue
        results = [y for y in node.outputs if y.dtype == FLOAT32]
        if node.op_type in _QUANTIZERS:  # An input that overflows is clipped to the last code, as it was before.
            is_safe = _scale_fits(_stored(node.inputs[1])) and all(_peak(y, peaks) <= _LARGEST_PEAK for y in results)
        else:
            is_safe = reads_bounded and bool(results) and all(_fits(_peak(x, peaks)) for x in (*inputs, *results))
        if is_safe:
            safe.add(node)
    return safe


def _is_harmless(node: ir.Node) -> bool:
    is_square = node.op_type == "Mul" and node.inputs[0] is node.inputs[1]
    divides_by_tensor = node.op_type == "Div" and _stored(node.inputs[1]) is None
    has_types = all(value is None or value.dtype is not None for value in (*node.inputs, *node.outputs))
    return node.op_type in _HARMLESS and has_types and not (node.domain or is_square or divides_by_tensor)


def _peak(value: ir.Value, peaks: Peaks) -> float:
    stored = _stored(value)
    return peaks.get(value.name, np.inf) if stored is None else float(np.abs(stored).max(initial=0))


def _fits(peak: float) -> bool:
    return peak == 0 or _SMALLEST_PEAK <= peak <= _LARGEST_PEAK


def _scale_fits(scales: np.ndarray | None) -> bool:
    if scales is None or scales.max() > _LARGEST_PEAK:
        return False
    return bool(np.allclose(scales.astype(np.float16).astype(np.float32), scales, rtol=_SCALE_TOLERANCE, atol=0))


def _without_split_layers(safe: set[ir.Node]) -> set[ir.Node]:
    """TensorRT finds a quantized layer only with no Cast between it and its quantizers, so all have one type."""
    halved = set(safe)
    pending = [node for node in safe if node.op_type in (*_QUANTIZERS, *_LAYERS)]
    while pending:
        node = pending.pop()
        joined = _joined_to(node)
        if node in halved and not halved.issuperset(joined):
            halved.remove(node)
            pending += joined
    return halved


def _joined_to(node: ir.Node) -> list[ir.Node]:
    """The neighbours that must have the node's type."""

    def is_joined(source: ir.Node, reader: ir.Node) -> bool:
        is_layer_input = source.op_type == "DequantizeLinear" and reader.op_type in _LAYERS
        return is_layer_input or source.op_type == "QuantizeLinear"

    sources = [source for source in node.predecessors() if is_joined(source, node)]
    return sources + [reader for reader in node.successors() if is_joined(node, reader)]


def _in_float16(graph: ir.Graph, source: ir.Value, first_reader: ir.Node) -> ir.Value:
    stored = _stored(source)
    if stored is not None:
        return constant(graph, f"{source.name}.float16", stored.astype(np.float16))
    cast = cast_of(source, FLOAT16)
    graph.insert_before(first_reader, cast)
    return cast.outputs[0]


def _halve_result(graph: ir.Graph, result: ir.Value, halved: set[ir.Node]) -> None:
    """Its other readers, and the caller, get it back in float32."""
    other_uses = [
        use for use in result.uses() if use.node not in halved or (use.idx, result) not in _float_inputs(use.node)
    ]
    result.type = ir.TensorType(FLOAT16)
    if not other_uses and not result.is_graph_output():
        return
    cast = cast_of(result, FLOAT32)
    producer = result.producer()
    assert producer is not None
    graph.insert_after(producer, cast)
    take_over(graph, result, cast.outputs[0], other_uses)


def _split_off_bias(graph: ir.Graph, layer: ir.Node) -> None:
    """ONNX Runtime would quantize the bias by the product of two scales, which float16 cannot hold."""
    _, weights, bias = (*layer.inputs, None)[:3]
    values = _stored(bias)
    if bias is None or values is None or weights is None or weights.shape is None or weights.producer() is None:
        return
    (result,) = layer.outputs
    uses = list(result.uses())
    spatial_axes = len(weights.shape) - 2
    by_channel = constant(graph, f"{bias.name}.{spatial_axes}", values.reshape(*values.shape, *[1] * spatial_axes))
    total = ir.Value(name=f"{result.name}.biased", shape=result.shape, type=result.type)
    layer.resize_inputs(2)
    graph.insert_after(layer, ir.node("Add", [result, by_channel], outputs=[total]))
    take_over(graph, result, total, uses)


def cast_of(source: ir.Value, dtype: ir.DataType) -> ir.Node:
    result = ir.Value(name=f"{source.name}.{dtype.name.lower()}", shape=source.shape, type=ir.TensorType(dtype))
    return ir.node("Cast", [source], {"to": int(dtype)}, outputs=[result])


def take_over(graph: ir.Graph, old: ir.Value, new: ir.Value, uses: Sequence[tuple[ir.Node, int]]) -> None:
    """Let `new` stand for `old` in these uses, and as an output of the graph, under the same name."""
    for reader, index in uses:
        reader.replace_input_with(index, new)
    for place, output in enumerate(list(graph.outputs)):
        if output is old:
            graph.outputs[place] = new
            old.name, new.name = new.name, old.name
