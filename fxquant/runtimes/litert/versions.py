"""The version that each operator declares. By it, an older runtime knows that it cannot run a file.

The rules are those of LiteRT's converter (`op_version.cc`), for the operators and types that fxquant writes.
"""

from collections.abc import Iterator, Sequence

from fxquant.runtimes.litert.tensors import FileTensor, Operator

_FOR_FIVE_AXES = {"TRANSPOSE": 4, "SLICE": 5, "STRIDED_SLICE": 4, "PAD": 4, "PADV2": 4}
_FOR_BROADCASTING_FIVE_AXES = {"MAXIMUM": 3, "MINIMUM": 3, "SUB": 3, "DIV": 2}
_FOR_BOOL = {"TRANSPOSE": 3, "STRIDED_SLICE": 3, "GATHER": 3, "PAD": 5, "PADV2": 5}
_FOR_INT64 = {"ADD": 4, "SUB": 4, "MUL": 5}
_FOR_BIAS_TYPE = {"CONV_2D": 8, "FULLY_CONNECTED": 11, "TRANSPOSE_CONV": 5}
_FIRST = {"BROADCAST_TO": 2, "TRANSPOSE_CONV": 3}
"""Version 1 of the first was withdrawn, and the second takes a bias only from version 3 on."""


def version_of(operator: Operator, tensors: Sequence[FileTensor]) -> int:
    inputs = [tensors[index] for index in operator.inputs]
    return max(_for_type(operator, inputs), *_for_features(operator, inputs, tensors[operator.output]))


def _for_type(operator: Operator, inputs: list[FileTensor]) -> int:
    builtin, dtype = operator.builtin, inputs[0].dtype
    if dtype == "int8":
        return builtin.version
    if dtype == "int16":
        assert builtin.version16, f"the table has no int16 kernel for {builtin.name}"
        return builtin.version16
    return {"bool": _FOR_BOOL, "int64": _FOR_INT64}.get(dtype, {}).get(builtin.name, 1)


def _for_features(operator: Operator, inputs: list[FileTensor], output: FileTensor) -> Iterator[int]:
    name, options, first = operator.builtin.name, operator.options, inputs[0]
    yield _FIRST.get(name, 1)
    if len(first.shape) > 4:
        yield _FOR_FIVE_AXES.get(name, 1)
    if name == "TRANSPOSE" and len(first.shape) > 5:
        yield 6
    if name in _FOR_BROADCASTING_FIVE_AXES and len(output.shape) > 4 and first.shape != inputs[1].shape:
        yield _FOR_BROADCASTING_FIVE_AXES[name]
    if "quantizedBiasType" in options:
        yield _FOR_BIAS_TYPE[name]
    if name == "CONV_2D" and inputs[1].shape[-1] != first.shape[-1]:  # It has groups.
        yield 6
    if name == "DEPTHWISE_CONV_2D" and (options["dilationHFactor"], options["dilationWFactor"]) != (1, 1):
        yield 2
    if options.get("halfPixelCenters") or (name == "RESIZE_NEAREST_NEIGHBOR" and options["alignCorners"]):
        yield 3
    if name == "MUL" and output.scales and first.scales[0] * inputs[1].scales[0] >= output.scales[0]:
        yield 3
    if name == "QUANTIZE" and output.dtype == "int16":
        yield 2
    if name == "DEQUANTIZE" and len(first.scales) > 1:
        yield 5
    if name == "CAST" and output.dtype == "int8":
        yield 3
