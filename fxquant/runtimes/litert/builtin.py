"""LiteRT's builtin operators that the writers name. An elementwise op declares its operator in `table.py` instead."""

from typing import NamedTuple


class Builtin(NamedTuple):
    name: str
    """Its name in the schema's `BuiltinOperator`."""
    version: int
    """The version in which it learned int8. `versions.py` has the rules for all else."""
    options: str | None = None
    """The name of its options in the schema's `BuiltinOptions`, without the ending `Options`."""
    version16: int | None = None
    """The version in which it learned int16, or None if it has no such kernel."""


CONV_2D = Builtin("CONV_2D", 3, "Conv2D", 4)
DEPTHWISE_CONV_2D = Builtin("DEPTHWISE_CONV_2D", 3, "DepthwiseConv2D", 5)
TRANSPOSE_CONV = Builtin("TRANSPOSE_CONV", 3, "TransposeConv", 3)
FULLY_CONNECTED = Builtin("FULLY_CONNECTED", 4, "FullyConnected", 7)
BATCH_MATMUL = Builtin("BATCH_MATMUL", 2, "BatchMatMul", 3)

QUANTIZE = Builtin("QUANTIZE", 1, "Quantize", 1)
DEQUANTIZE = Builtin("DEQUANTIZE", 2, "Dequantize", 3)
CAST = Builtin("CAST", 3, None, 1)

ADD = Builtin("ADD", 2, "Add", 3)
SUB = Builtin("SUB", 2, "Sub", 5)
MUL = Builtin("MUL", 2, "Mul", 4)
DIV = Builtin("DIV", 1, "Div", 1)
RSQRT = Builtin("RSQRT", 2, None, 3)
MAXIMUM = Builtin("MAXIMUM", 2, "MaximumMinimum", 4)
MINIMUM = Builtin("MINIMUM", 2, "MaximumMinimum", 4)
PRELU = Builtin("PRELU", 1)
SOFTMAX = Builtin("SOFTMAX", 2, "Softmax", 3)
LOG_SOFTMAX = Builtin("LOG_SOFTMAX", 2, "LogSoftmax")

EQUAL = Builtin("EQUAL", 2)
NOT_EQUAL = Builtin("NOT_EQUAL", 2)
GREATER = Builtin("GREATER", 2)
GREATER_EQUAL = Builtin("GREATER_EQUAL", 2)
LESS = Builtin("LESS", 2)
LESS_EQUAL = Builtin("LESS_EQUAL", 2)
LOGICAL_AND = Builtin("LOGICAL_AND", 1)
LOGICAL_OR = Builtin("LOGICAL_OR", 1)
LOGICAL_NOT = Builtin("LOGICAL_NOT", 1)
SELECT_V2 = Builtin("SELECT_V2", 1, None, 1)

MEAN = Builtin("MEAN", 2, "Reducer", 3)
SUM = Builtin("SUM", 2, "Reducer", 1)
REDUCE_MAX = Builtin("REDUCE_MAX", 2, "Reducer", 3)
REDUCE_ALL = Builtin("REDUCE_ALL", 1, "Reducer")
CUMSUM = Builtin("CUMSUM", 1, "Cumsum")
ARG_MAX = Builtin("ARG_MAX", 2, "ArgMax")
ARG_MIN = Builtin("ARG_MIN", 2, "ArgMin")
AVERAGE_POOL_2D = Builtin("AVERAGE_POOL_2D", 2, "Pool2D", 3)
MAX_POOL_2D = Builtin("MAX_POOL_2D", 2, "Pool2D", 3)
RESIZE_BILINEAR = Builtin("RESIZE_BILINEAR", 2, "ResizeBilinear", 4)
RESIZE_NEAREST_NEIGHBOR = Builtin("RESIZE_NEAREST_NEIGHBOR", 2, "ResizeNearestNeighbor", 4)

BROADCAST_TO = Builtin("BROADCAST_TO", 3, None, 3)
CONCATENATION = Builtin("CONCATENATION", 2, "Concatenation", 3)
GATHER = Builtin("GATHER", 2, "Gather", 4)
MIRROR_PAD = Builtin("MIRROR_PAD", 2, "MirrorPad", 3)
PAD = Builtin("PAD", 2, "Pad", 3)
PADV2 = Builtin("PADV2", 2, "PadV2", 3)
RESHAPE = Builtin("RESHAPE", 1, "Reshape", 1)
SLICE = Builtin("SLICE", 2, "Slice", 4)
STRIDED_SLICE = Builtin("STRIDED_SLICE", 2, "StridedSlice", 1)
TILE = Builtin("TILE", 3, "Tile", 1)
TRANSPOSE = Builtin("TRANSPOSE", 2, "Transpose", 5)
