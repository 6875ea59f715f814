"""LiteRT's builtin operators that the writers name. An elementwise op declares its operator in `table.py` instead."""

from typing import NamedTuple


class Builtin(NamedTuple):
    name: str
    """Its name in the schema's `BuiltinOperator`."""
    version: int
    """The version in which it learned int8. By the version, an older runtime knows what it cannot run."""
    options: str | None = None
    """The name of its options in the schema's `BuiltinOptions`, without the ending `Options`."""


CONV_2D = Builtin("CONV_2D", 3, "Conv2D")
GROUPED_CONV_2D = CONV_2D._replace(version=6)
DEPTHWISE_CONV_2D = Builtin("DEPTHWISE_CONV_2D", 3, "DepthwiseConv2D")
TRANSPOSE_CONV = Builtin("TRANSPOSE_CONV", 3, "TransposeConv")
FULLY_CONNECTED = Builtin("FULLY_CONNECTED", 4, "FullyConnected")
BATCH_MATMUL = Builtin("BATCH_MATMUL", 2, "BatchMatMul")

QUANTIZE = Builtin("QUANTIZE", 1, "Quantize")
DEQUANTIZE = Builtin("DEQUANTIZE", 2, "Dequantize")

MAXIMUM = Builtin("MAXIMUM", 2, "MaximumMinimum")
MINIMUM = Builtin("MINIMUM", 2, "MaximumMinimum")
PRELU = Builtin("PRELU", 1)
SOFTMAX = Builtin("SOFTMAX", 2, "Softmax")
LOG_SOFTMAX = Builtin("LOG_SOFTMAX", 2, "LogSoftmax")

MEAN = Builtin("MEAN", 2, "Reducer")
SUM = Builtin("SUM", 2, "Reducer")
REDUCE_MAX = Builtin("REDUCE_MAX", 2, "Reducer")
AVERAGE_POOL_2D = Builtin("AVERAGE_POOL_2D", 2, "Pool2D")
MAX_POOL_2D = Builtin("MAX_POOL_2D", 2, "Pool2D")
RESIZE_BILINEAR = Builtin("RESIZE_BILINEAR", 3, "ResizeBilinear")
RESIZE_NEAREST_NEIGHBOR = Builtin("RESIZE_NEAREST_NEIGHBOR", 3, "ResizeNearestNeighbor")

CONCATENATION = Builtin("CONCATENATION", 2, "Concatenation")
MIRROR_PAD = Builtin("MIRROR_PAD", 2, "MirrorPad")
PAD = Builtin("PAD", 2, "Pad")
PADV2 = Builtin("PADV2", 2, "PadV2")
RESHAPE = Builtin("RESHAPE", 1, "Reshape")
SLICE = Builtin("SLICE", 2, "Slice")
STRIDED_SLICE = Builtin("STRIDED_SLICE", 2, "StridedSlice")
TILE = Builtin("TILE", 3, "Tile")
TRANSPOSE = Builtin("TRANSPOSE", 2, "Transpose")
