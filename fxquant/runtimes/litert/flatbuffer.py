"""Collects the tensors and operators of a `.tflite`, and makes its bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fxquant.runtimes.litert.builtin import RESHAPE, Builtin
from fxquant.runtimes.litert.dialect import Dialect
from fxquant.runtimes.litert.tensors import FileTensor, Grid, Operator
from fxquant.runtimes.litert.versions import version_of

_ALIGNMENT = 16
"""Kernels read weights in place, so each buffer starts at a multiple of this many bytes."""
_ENUMS = {
    "padding": "Padding",
    "fusedActivationFunction": "ActivationFunctionType",
    "mode": "MirrorPadMode",
    "outputType": "TensorType",
    "quantizedBiasType": "TensorType",
}
"""The options whose values are names in one of the schema's enums."""
_HIGHEST_OLD_CODE = 127
"""The deprecated field for an operator's code is an int8. This value in it refers the reader to the new field."""


@dataclass
class File:
    """Tensors go by their index. New ones are named after `scope`, the op of the student that is being written."""

    dialect: Dialect = field(default_factory=Dialect)
    tensors: list[FileTensor] = field(default_factory=list)
    operators: list[Operator] = field(default_factory=list)
    metadata: dict[str, bytes] = field(default_factory=dict)
    scope: str = ""
    _moves: dict[Any, int] = field(default_factory=dict)

    def tensor(self, shape: Sequence[int], grid: Grid, data: np.ndarray | None = None) -> int:
        scales = [grid.scale] if grid.is_quantized else []
        return self._add(FileTensor(self.scope, tuple(shape), grid.dtype, scales, grid.zero_point, data=data))

    def stored(self, data: Any, scales: Sequence[float] = (), axis: int = 0) -> int:
        """Add a constant: an array with a scale for each index along `axis`, or plain whole numbers."""
        array = data if isinstance(data, np.ndarray) else np.array(data, np.int32)
        return self._add(FileTensor(self.scope, array.shape, array.dtype.name, scales, axis=axis, data=array))

    def _add(self, tensor: FileTensor) -> int:
        tensor.name += f":{len(self.tensors)}"
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def apply(self, builtin: Builtin, inputs: Sequence[int], shape: Sequence[int], grid: Grid, **options: Any) -> int:
        """Add an operator, and return the index of its result."""
        self.operators.append(Operator(builtin, list(inputs), self.tensor(shape, grid), options))
        return self.operators[-1].output

    def moved(self, builtin: Builtin, source: int, argument: Sequence[int], shape: Sequence[int]) -> int:
        """The result of a `RESHAPE` or a `TRANSPOSE`, which all its readers share."""
        key = (builtin, source, tuple(argument))
        if key not in self._moves:
            options = {"newShape": list(shape)} if builtin is RESHAPE else {}
            inputs = [source, self.stored(argument)]
            self._moves[key] = self.apply(builtin, inputs, shape, self.tensors[source].grid, **options)
        return self._moves[key]

    def to_bytes(self, inputs: Mapping[str, int], outputs: Mapping[str, int]) -> bytes:
        import flatbuffers
        from ai_edge_litert import schema_py_generated as schema

        class AlignedBuffer(schema.BufferT):
            data: Any  # The schema declares a list, and also packs an array.

            def Pack(self, builder: Any) -> int:
                builder.Prep(_ALIGNMENT, len(self.data))
                return int(super().Pack(builder))

        zero_points: dict[tuple[int, int], int] = {}

        class SharedZeroPoints(schema.QuantizationParametersT):
            """A zero point takes eight bytes for each channel, at each call of a layer."""

            zeroPoint: Any

            def Pack(self, builder: Any) -> int:
                key = (len(self.zeroPoint), int(self.zeroPoint[0]))
                if key not in zero_points:
                    zero_points[key] = builder.CreateNumpyVector(self.zeroPoint)
                scales = builder.CreateNumpyVector(self.scale)
                schema.QuantizationParametersStart(builder)
                schema.QuantizationParametersAddScale(builder, scales)
                schema.QuantizationParametersAddZeroPoint(builder, zero_points[key])
                schema.QuantizationParametersAddQuantizedDimension(builder, self.quantizedDimension)
                return int(schema.QuantizationParametersEnd(builder))

        names = {index: name for name, index in (*outputs.items(), *inputs.items())}
        buffers = [schema.BufferT()]  # Buffer 0 is empty, and serves all tensors that are no constants.
        known: dict[bytes | int, int] = {}
        tensors = []
        for index, tensor in enumerate(self.tensors):
            buffer = 0
            if tensor.data is not None:
                content = tensor.data.astype(tensor.data.dtype.newbyteorder("<")).tobytes()
                # The calls of one layer share its codes. Their scales differ, so each keeps a bias of its own, by
                # which a cache of packed weights can tell them apart.
                buffer = known.setdefault(content if tensor.data.dtype == np.int8 else index, len(buffers))
                if buffer == len(buffers):
                    buffers.append(AlignedBuffer(data=np.frombuffer(content, np.uint8)))
            tensors.append(_tensor(schema, tensor, names.get(index, tensor.name), buffer, SharedZeroPoints))
        kinds = [(each.builtin.name, version_of(each, self.tensors)) for each in self.operators]
        codes = list(dict.fromkeys(kinds))
        operators = [
            _operator(schema, each, codes.index(kind)) for each, kind in zip(self.operators, kinds, strict=True)
        ]
        metadata = []
        for name, content in self.metadata.items():
            metadata.append(schema.MetadataT(name, len(buffers)))
            buffers.append(AlignedBuffer(data=np.frombuffer(content, np.uint8)))
        taken, given = ([schema.TensorMapT(*port) for port in side.items()] for side in (inputs, outputs))
        model = schema.ModelT(
            version=3,
            operatorCodes=[_operator_code(schema, name, version) for name, version in codes],
            subgraphs=[schema.SubGraphT(tensors, list(inputs.values()), list(outputs.values()), operators, "main")],
            description="fxquant",
            buffers=buffers,
            metadata=metadata or None,
            signatureDefs=[schema.SignatureDefT(taken, given, "serving_default")],
        )
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


def _tensor(schema: Any, tensor: FileTensor, name: str, buffer: int, quantization_type: Any) -> Any:
    result = schema.TensorT(list(tensor.shape), getattr(schema.TensorType, tensor.dtype.upper()), name=name)
    result.buffer = buffer
    result.hasRank = True
    if len(tensor.scales):
        result.quantization = quantization_type(
            scale=np.array(tensor.scales, np.float32),
            zeroPoint=np.full(len(tensor.scales), tensor.zero_point, np.int64),
            quantizedDimension=tensor.axis,
        )
    return result


def _operator(schema: Any, operator: Operator, code: int) -> Any:
    result = schema.OperatorT(code, operator.inputs, [operator.output])
    if options := operator.builtin.options:
        values = {
            key: getattr(getattr(schema, _ENUMS[key]), value) if key in _ENUMS else value
            for key, value in operator.options.items()
        }
        result.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
        result.builtinOptions = getattr(schema, f"{options}OptionsT")(**values)
    return result


def _operator_code(schema: Any, name: str, version: int) -> Any:
    code = getattr(schema.BuiltinOperator, name)
    old_code = min(code, _HIGHEST_OLD_CODE)
    return schema.OperatorCodeT(deprecatedBuiltinCode=old_code, version=version, builtinCode=code)
