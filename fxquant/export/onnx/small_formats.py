"""Stores weights in a block format, or in a format that ONNX has no type for, at their own width.

Until this step a graph holds their codes and scales as float32, with one node that stands for their product. Each is
now stored in the ONNX type of its format, if the runtime reads that type, and otherwise as packed indices into a list
of its values. The nodes that widen them read only constants, so a runtime can fold them on loading.
"""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from torch import Tensor

from fxquant.errors import ExportError
from fxquant.export.lowering import IntegerLayer
from fxquant.export.onnx.bit_planes import stored_as_planes
from fxquant.export.onnx.constants import constant, integers
from fxquant.export.onnx.nodes import DOMAIN, symbolic
from fxquant.formats import E2M1, ExponentFormat, Float8Format, Format, Scheme
from fxquant.formats.blocks import split_scales
from fxquant.formats.format import is_stored_as_integers

_PLACEHOLDER = "Weights"
_MICROSCALING_TYPES = (ir.DataType.FLOAT4E2M1, ir.DataType.FLOAT8E8M0)
# ONNX has both of those types from these versions on. No operator has changed its meaning since the usual opset.
_MICROSCALING_OPSET = 24
_MICROSCALING_IR_VERSION = 12


def has_onnx_type(grid: Format) -> bool:
    """Whether QuantizeLinear and DequantizeLinear take the type that stores the format."""
    return is_stored_as_integers(grid) or (grid.storage is not None and grid.storage.itemsize == 1)


def is_small_format(scheme: Scheme) -> bool:
    return scheme.scale_format is not None or not has_onnx_type(scheme.format)


def weights_of(layer: IntegerLayer) -> Tensor:
    """The layer's real weights, as the node that `store_small_formats` replaces."""
    inputs = [layer.weight, layer.weight_scale]
    if layer.weight_zero_point is not None:
        inputs.append(layer.weight_zero_point)
    return symbolic(f"{DOMAIN}::{_PLACEHOLDER}", inputs, torch.float32, scheme=str(layer.precision.weight_scheme))


def store_small_formats(model: ir.Model, schemes: Iterable[Scheme], has_microscaling_types: bool) -> None:
    """`schemes` are those of the student's weights."""
    graph = model.graph
    by_name = {str(scheme): scheme for scheme in schemes}
    writer = _Writer(graph, has_microscaling_types)
    for node in [node for node in graph.all_nodes() if (node.domain, node.op_type) == (DOMAIN, _PLACEHOLDER)]:
        scheme = by_name[node.attributes["scheme"].as_string()]
        operands = [value for value in node.inputs if value is not None]
        node.outputs[0].replace_all_uses_with(writer.weights(scheme, *operands))
        assert node.graph is not None
        node.graph.remove(node, safe=True)
    writer.finish()
    if holds_microscaling_types(graph):
        model.opset_imports[""] = _MICROSCALING_OPSET
        model.ir_version = max(model.ir_version, _MICROSCALING_IR_VERSION)


def holds_microscaling_types(graph: ir.Graph) -> bool:
    return any(value.dtype in _MICROSCALING_TYPES for value in graph.initializers.values())


def _array(value: ir.Value) -> np.ndarray:
    assert value.const_value is not None
    return value.const_value.numpy()


class _Writer:
    def __init__(self, graph: ir.Graph, has_microscaling_types: bool) -> None:
        self._graph = graph
        self._has_microscaling_types = has_microscaling_types
        self._tape = ir.tape.Tape()
        self._widened: dict[ir.Value, ir.Value] = {}
        """For each float32 initializer that is now stored otherwise, the value that gives it back."""

    def weights(
        self, scheme: Scheme, codes: ir.Value, scales: ir.Value, zero_points: ir.Value | None = None
    ) -> ir.Value:
        shape = _array(codes).shape
        size = scheme.group_size
        stored_codes = self._stored(f"{codes.name}.{scheme.format.name}", _array(codes), scheme.format)
        stored_scales = self._stored_scales(scales, scheme.scale_format) if scheme.scale_format else scales
        steps = self._widened[codes] = self._as_float(stored_codes)
        factors = self._as_float(stored_scales)
        if scheme.scale_format:
            self._widened[scales] = factors
        # A DequantizeLinear over whole blocks of a matrix is the form that a runtime's kernels look for.
        has_whole_blocks = size is not None and len(shape) == 2 and shape[1] % size == 0
        if self._has_microscaling_types and scheme.scale_format and has_whole_blocks and stored_codes.is_initializer():
            attributes = {"axis": 1, "block_size": int(scheme.per)}
            if stored_scales.dtype != ir.DataType.FLOAT8E8M0:
                return self._tape.op("DequantizeLinear", [stored_codes, factors], attributes)
            attributes["output_dtype"] = int(ir.DataType.FLOAT)
            return self._tape.op("DequantizeLinear", [stored_codes, stored_scales], attributes)
        if zero_points is not None:
            steps = self._tape.op("Sub", [steps, self._spread(zero_points, shape, size)])
        return self._tape.op("Mul", [steps, self._spread(factors, shape, size)])

    def _spread(self, values: ir.Value, shape: tuple[int, ...], size: int | None) -> ir.Value:
        """Make the values of each block, or of each row, broadcast over weights of this shape."""
        if size is None:
            return self._tape.op("Reshape", [values, integers(self._graph, [-1, *[1] * (len(shape) - 1)])])
        columns = self._tape.op("Range", [integers(self._graph, each) for each in (0, shape[1], 1)])
        blocks = self._tape.op("Div", [columns, integers(self._graph, size)])
        return self._tape.op("Gather", [values, blocks], {"axis": 1})

    def _stored_scales(self, scales: ir.Value, scale_format: Format) -> ir.Value:
        parts = split_scales(torch.tensor(_array(scales)), scale_format)
        if parts is None:
            raise ExportError(f"`{scales.name}` holds scales that {scale_format.name} cannot hold")
        of_blocks = self._stored(f"{scales.name}.{scale_format.name}", parts.of_blocks.numpy(), scale_format)
        if parts.of_tensor is None:
            return of_blocks
        of_tensor = constant(self._graph, f"{scales.name}.of_tensor", parts.of_tensor.numpy())
        return self._tape.op("Mul", [self._as_float(of_blocks), of_tensor])

    def _type_of(self, grid: Format) -> ir.DataType | None:
        """The ONNX type that holds the format in its own width, if the runtime reads one."""
        if self._has_microscaling_types and grid == E2M1:
            return ir.DataType.FLOAT4E2M1
        if self._has_microscaling_types and isinstance(grid, ExponentFormat):
            return ir.DataType.FLOAT8E8M0
        if grid.bits > 8 or (grid.bits == 8 and (is_stored_as_integers(grid) or isinstance(grid, Float8Format))):
            return from_torch_dtype(grid.storage or torch.float32)
        return None

    def _stored(self, name: str, values: np.ndarray, grid: Format) -> ir.Value:
        """An initializer of the format's own type, or else the float32 values as nodes unpack them."""
        if dtype := self._type_of(grid):
            return constant(self._graph, name, values.astype(dtype.numpy()))
        table = np.unique(values)
        if len(table) > 2**grid.bits:
            raise ExportError(f"the format {grid.name} says that it has {grid.bits} bits, but gave {len(table)} values")
        indices = stored_as_planes(self._graph, self._tape, name, np.searchsorted(table, values), grid.bits)
        return self._tape.op("Gather", [constant(self._graph, f"{name}.values", table), indices])

    def _as_float(self, value: ir.Value) -> ir.Value:
        if value.dtype in (None, ir.DataType.FLOAT):  # Each value that a node of the tape gives is float32.
            return value
        return self._tape.op("Cast", [value], {"to": ir.DataType.FLOAT})

    def finish(self) -> None:
        """A tied embedding reads the codes and the scales too."""
        for original, widened in self._widened.items():
            original.replace_all_uses_with(widened)
            del self._graph.initializers[str(original.name)]
        if self._tape.nodes:
            self._graph.insert_before(self._graph[0], self._tape.nodes)
