"""The tensors and operators of a `.tflite`, and their bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

_ALIGNMENT = 16  # kernels read weights in place
_ENUMS = {"padding": "Padding", "fusedActivationFunction": "ActivationFunctionType", "mode": "MirrorPadMode"}
# fmt: off
_OPERATORS: dict[str, tuple[int, str | None]] = {
    "ABS": (2, "Abs"), "ADD": (2, "Add"), "AVERAGE_POOL_2D": (2, "Pool2D"), "BATCH_MATMUL": (2, "BatchMatMul"),
    "CONCATENATION": (2, "Concatenation"), "CONV_2D": (3, "Conv2D"), "DEPTHWISE_CONV_2D": (3, "DepthwiseConv2D"),
    "DEQUANTIZE": (2, "Dequantize"), "ELU": (1, None), "EXP": (2, "Exp"), "FULLY_CONNECTED": (4, "FullyConnected"),
    "GELU": (2, "Gelu"), "HARD_SWISH": (1, "HardSwish"), "LEAKY_RELU": (2, "LeakyRelu"), "LOGISTIC": (2, None),
    "LOG_SOFTMAX": (2, "LogSoftmax"), "MAXIMUM": (2, "MaximumMinimum"), "MAX_POOL_2D": (2, "Pool2D"),
    "MEAN": (2, "Reducer"), "MINIMUM": (2, "MaximumMinimum"), "MIRROR_PAD": (2, "MirrorPad"), "MUL": (2, "Mul"),
    "PAD": (2, "Pad"), "PADV2": (2, "PadV2"), "PRELU": (1, None), "QUANTIZE": (1, "Quantize"),
    "REDUCE_MAX": (2, "Reducer"), "RESHAPE": (1, "Reshape"), "RESIZE_BILINEAR": (3, "ResizeBilinear"),
    "RESIZE_NEAREST_NEIGHBOR": (3, "ResizeNearestNeighbor"), "RSQRT": (2, None), "SLICE": (2, "Slice"),
    "SOFTMAX": (2, "Softmax"), "STRIDED_SLICE": (2, "StridedSlice"), "SUB": (2, "Sub"), "SUM": (2, "Reducer"),
    "TANH": (2, None), "TILE": (3, "Tile"), "TRANSPOSE": (2, "Transpose"), "TRANSPOSE_CONV": (3, "TransposeConv"),
}
"""The version in which each learned int8, and the name of its options."""
# fmt: on


class Grid(NamedTuple):
    """Of an int8 activation."""

    scale: float
    zero_point: int


NO_GRID = Grid(0.0, 0)
"""That of a float tensor."""


@dataclass
class FileTensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    scales: Sequence[float] = ()
    zero_point: int = 0
    axis: int = 0
    data: np.ndarray | None = None


@dataclass
class Operator:
    name: str
    inputs: list[int]
    output: int
    options: dict[str, Any]


@dataclass
class File:
    """Tensors go by their index. New ones are named after `scope`, the op of the student that is being written."""

    tensors: list[FileTensor] = field(default_factory=list)
    operators: list[Operator] = field(default_factory=list)
    scope: str = ""
    _moves: dict[Any, int] = field(default_factory=dict)

    def tensor(self, shape: Sequence[int], grid: Grid | None, data: np.ndarray | None = None) -> int:
        """Of int8 on `grid`, or else of floats."""
        if grid is None or grid == NO_GRID:
            return self._add(FileTensor(self.scope, tuple(shape), "float32"))
        return self._add(FileTensor(self.scope, tuple(shape), "int8", [grid.scale], grid.zero_point, data=data))

    def stored(self, data: Any, scales: Sequence[float] = (), axis: int = 0) -> int:
        """An array with a scale for each index along `axis`, or plain whole numbers."""
        array = data if isinstance(data, np.ndarray) else np.array(data, np.int32)
        return self._add(FileTensor(self.scope, array.shape, array.dtype.name, scales, axis=axis, data=array))

    def _add(self, tensor: FileTensor) -> int:
        tensor.name += f":{len(self.tensors)}"
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def apply(self, name: str, inputs: Sequence[int], shape: Sequence[int], grid: Grid | None, **options: Any) -> int:
        self.operators.append(Operator(name, list(inputs), self.tensor(shape, grid), options))
        return self.operators[-1].output

    def moved(self, name: str, source: int, argument: Sequence[int], shape: Sequence[int]) -> int:
        """A `RESHAPE` or a `TRANSPOSE`, which all its readers share."""
        if (key := (name, source, tuple(argument))) not in self._moves:
            tensor = self.tensors[source]
            grid = Grid(tensor.scales[0], tensor.zero_point) if tensor.scales else None
            options = {"newShape": list(shape)} if name == "RESHAPE" else {}
            self._moves[key] = self.apply(name, [source, self.stored(argument)], shape, grid, **options)
        return self._moves[key]

    def to_bytes(self, inputs: Mapping[str, int], outputs: Mapping[str, int]) -> bytes:
        import flatbuffers
        from ai_edge_litert import schema_py_generated as schema

        class AlignedBuffer(schema.BufferT):
            def Pack(self, builder: Any) -> int:
                builder.Prep(_ALIGNMENT, len(self.data))
                return int(super().Pack(builder))

        names = {index: name for name, index in (*outputs.items(), *inputs.items())}
        buffers, tensors = [schema.BufferT()], []
        for index, tensor in enumerate(self.tensors):
            if tensor.data is not None:
                little_endian = tensor.data.astype(tensor.data.dtype.newbyteorder("<"))
                buffers.append(AlignedBuffer(data=np.frombuffer(little_endian.tobytes(), np.uint8)))
            tensors.append(_tensor(schema, tensor, names.get(index, tensor.name), len(buffers) - 1))
        kinds = list(dict.fromkeys(map(self._kind, self.operators)))
        operators = [_operator(schema, each, kinds.index(self._kind(each))) for each in self.operators]
        sides = [[schema.TensorMapT(name, index) for name, index in side.items()] for side in (inputs, outputs)]
        model = schema.ModelT(
            version=3,
            operatorCodes=[_operator_code(schema, *kind) for kind in kinds],
            subgraphs=[schema.SubGraphT(tensors, list(inputs.values()), list(outputs.values()), operators, "main")],
            description="fxquant",
            buffers=buffers,
            signatureDefs=[schema.SignatureDefT(*sides, "serving_default")],
        )
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def _kind(self, operator: Operator) -> tuple[str, int]:
        """With its version, by which an older runtime knows what it cannot run."""
        shapes = [self.tensors[index].shape for index in operator.inputs]
        is_grouped = operator.name == "CONV_2D" and shapes[0][3] != shapes[1][3]
        return operator.name, 6 if is_grouped else _OPERATORS[operator.name][0]


def _tensor(schema: Any, tensor: FileTensor, name: str, buffer: int) -> Any:
    result = schema.TensorT(list(tensor.shape), getattr(schema.TensorType, tensor.dtype.upper()), name=name)
    result.buffer, result.hasRank = 0 if tensor.data is None else buffer, True
    if len(tensor.scales):
        result.quantization = schema.QuantizationParametersT(
            scale=np.array(tensor.scales, np.float32),
            zeroPoint=np.full(len(tensor.scales), tensor.zero_point, np.int64),
            quantizedDimension=tensor.axis,
        )
    return result


def _operator(schema: Any, operator: Operator, code: int) -> Any:
    result = schema.OperatorT(code, operator.inputs, [operator.output])
    if options := _OPERATORS[operator.name][1]:
        values = {
            key: getattr(getattr(schema, _ENUMS[key]), value) if key in _ENUMS else value
            for key, value in operator.options.items()
        }
        result.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
        result.builtinOptions = getattr(schema, f"{options}OptionsT")(**values)
    return result


def _operator_code(schema: Any, name: str, version: int) -> Any:
    code = getattr(schema.BuiltinOperator, name)
    return schema.OperatorCodeT(deprecatedBuiltinCode=min(code, 127), version=version, builtinCode=code)
