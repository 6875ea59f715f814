"""The rules of TensorRT's parser and builder, checked without TensorRT, which needs a GPU."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir

from fxquant.runtimes.tensorrt.releases import need_of
from fxquant.runtimes.tensorrt.table import LARGEST_TOP_K

_CODES = (ir.DataType.INT8, ir.DataType.FLOAT8E4M3FN)
_WEIGHTED = ("Conv", "ConvTranspose", "Gemm")
# fmt: off
_NOT_PARSED = frozenset({
    "AffineGrid", "Bernoulli", "BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "CenterCropPad",
    "Col2Im", "Compress", "ConcatFromSequence", "ConvInteger", "DFT", "Det", "DynamicQuantizeLinear", "ImageDecoder",
    "MatMulInteger", "MaxRoiPool", "MaxUnpool", "MelWeightMatrix", "Multinomial", "NegativeLogLikelihoodLoss",
    "Optional", "OptionalGetElement", "OptionalHasElement", "QLinearConv", "QLinearMatMul", "RegexFullMatch",
    "SequenceAt", "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert", "SequenceLength",
    "SequenceMap", "SoftmaxCrossEntropyLoss", "SplitToSequence", "StringConcat", "StringNormalizer", "StringSplit",
    "TfIdfVectorizer", "Unique",
})
# fmt: on
_NO_SUCH_TYPES = (ir.DataType.INT16, ir.DataType.UINT16, ir.DataType.UINT32, ir.DataType.UINT64)
_RESIZE_MODES = ("half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn", "asymmetric", "align_corners")


def violations(path: Path) -> list[str]:
    """Each way in which TensorRT would reject an ONNX file, misread it, or run one of its quantized layers in float.

    The rules come from the source of TensorRT's ONNX parser, and need no GPU:

    - Quantized types are INT8 or FLOAT8E4M3FN, with a constant zero point of 0 and a positive constant scale.
    - An activation has one scale, which its QuantizeLinear and DequantizeLinear share.
    - Weights lie within ±127, feed their layer directly, and have one scale or one for each output channel. The
      layer's input has the same type, and its bias is float.
    - No op is from another domain or missing from the parser, as `MaxUnpool`, `Col2Im`, `DFT` and bitwise ops are.
    - There is no dilated pool, antialiased `Resize`, `ScatterND` with a reduction, or `TopK` above 3,840.
    """
    nodes = ir.load(path, "protobuf").graph.all_nodes()
    return [f"{node.op_type} `{node.name}`: {problem}" for node in nodes for problem in _problems(node)]


def oldest_release(path: Path) -> str:
    """The oldest release of TensorRT that has all the ops of an ONNX file, such as `"10.9"`."""
    return need_of(ir.load(path, "protobuf").graph).number


def _problems(node: ir.Node) -> Iterator[str]:
    if node.domain or node.op_type in _NOT_PARSED:
        yield "its parser has no such op"
    elif node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        yield from _of_quantizer(node)
    elif node.op_type in _WEIGHTED:
        yield from _of_layer(node)
    else:
        yield from _of_options(node)
        for dtype in {value.dtype for value in (*node.inputs, *node.outputs) if value}.intersection(_NO_SUCH_TYPES):
            yield f"there are no tensors of {dtype}"


def _of_options(node: ir.Node) -> Iterator[str]:
    kind, options = node.op_type, node.attributes
    if kind == "MaxPool" and len(node.outputs) > 1 and (node.outputs[1].uses() or node.outputs[1].is_graph_output()):
        yield "a max pool gives no indices"
    if kind in ("MaxPool", "AveragePool", "LpPool") and max(options.get_ints("dilations") or [1]) > 1:
        yield "a pool takes no dilation"
    if kind == "Resize" and options.get_int("antialias"):
        yield "a resizing takes no antialiasing"
    if kind == "Resize" and options.get_string("coordinate_transformation_mode", "half_pixel") not in _RESIZE_MODES:
        yield f"a resizing takes only the transformations {', '.join(_RESIZE_MODES)}"
    if kind == "ScatterND" and options.get_string("reduction", "none") != "none":
        yield "it takes no reduction"
    if kind == "TopK" and not options.get_int("sorted", 1):
        yield "it always sorts"
    if kind == "TopK" and (count := _stored(node.inputs[-1])) is not None and count.max() > LARGEST_TOP_K:
        yield f"it ranks at most {LARGEST_TOP_K:,} values, and not {count.max():,}"
    if kind == "GridSample" and node.inputs[0] and len(node.inputs[0].shape or ()) > 4:
        yield "it samples only in two dimensions"


def _stored(value: ir.Value | None) -> np.ndarray | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def _of_quantizer(node: ir.Node) -> Iterator[str]:
    source, scale, zero_point = (*node.inputs, None)[:3]
    assert source is not None
    scales = _stored(scale)
    zero_points = _stored(zero_point)
    weights = _stored(source)
    typed = zero_point or (source if node.op_type == "DequantizeLinear" else node.outputs[0])
    if typed.dtype not in _CODES:
        yield f"its codes are {typed.dtype or 'UINT8'}, but must be INT8 or FLOAT8E4M3FN"
    if zero_point and (zero_points is None or zero_points.astype(np.float32).any()):
        yield "its zero point is not a constant 0"
    if scales is None or not (np.isfinite(scales) & (scales > 0)).all():
        yield "its scale is not a positive constant"
    elif weights is None and scales.size > 1:
        yield "an activation has one scale"
    if node.op_type == "QuantizeLinear":
        if node.outputs[0].is_graph_output() or any(
            reader.op_type != "DequantizeLinear" or np.any(_stored(reader.inputs[1]) != scales)
            for reader in node.outputs[0].consumers()
        ):
            yield "only a DequantizeLinear with the same scale may read it"
    elif weights is not None:
        if weights.dtype == np.int8 and weights.min(initial=0) < -127:
            yield "weights must lie within ±127"
        if any(use.node.op_type not in (*_WEIGHTED, "MatMul") or use.idx != 1 for use in node.outputs[0].uses()):
            yield "stored codes must be the weights of a layer, with no op between; a bias stays float"


def _dequantizer(value: ir.Value | None) -> ir.Node | None:
    source = value and value.producer()
    return source if source and source.op_type == "DequantizeLinear" else None


def _of_layer(node: ir.Node) -> Iterator[str]:
    weights = _dequantizer(node.inputs[1])
    if weights is None:
        return
    codes = weights.inputs[0]
    scales = _stored(weights.inputs[1])
    inputs = _dequantizer(node.inputs[0])
    if inputs is None:
        yield "its weights are quantized and its input is not"
    elif len({each.dtype for each in (codes, inputs.inputs[-1]) if each and each.dtype in _CODES}) > 1:
        yield "its input and its weights differ in type"
    is_untransposed_gemm = node.op_type == "Gemm" and not node.attributes.get_int("transB", 0)
    axis = 1 if node.op_type == "ConvTranspose" or is_untransposed_gemm else 0
    if scales is not None and scales.size > 1 and (scales.ndim > 1 or weights.attributes.get_int("axis", 1) != axis):
        yield f"its weights need one scale, or one for each output channel along axis {axis}"
