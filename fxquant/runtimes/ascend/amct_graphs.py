"""AMCT's two ONNX graphs: one of standard float ops that simulates, and one with AscendQuant and AscendDequant."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import Tensor

from fxquant.errors import ExportError
from fxquant.export.checking import Draft
from fxquant.export.job import ExportJob
from fxquant.export.lowering import FixedGrid, IntegerLayer, Primitives
from fxquant.export.onnx.constants import constant
from fxquant.export.onnx.finishing import drop_debug_information
from fxquant.export.onnx.saving import is_large, save
from fxquant.export.onnx.writing import build_unfinished
from fxquant.formats import Format
from fxquant.runtimes.ascend.write import RUNTIME

_DOMAIN = "fxquant"
_IR_VERSIONS = {11: 6, 13: 7, 17: 8}
"""By opset, in the order in which they are tried. AMCT writes 11, and Huawei's compiler lags behind ONNX."""


class _Markers(Primitives):
    """Brackets each layer with two nodes that say which one it is."""

    drops_implied_clips = False

    def __init__(self) -> None:
        self.layers: list[IntegerLayer] = []

    def prepare(self, layer: IntegerLayer) -> int:
        is_plain = layer.is_plain_int8 and layer.input_grid and layer.input_grid.grid.is_uniform
        if not is_plain or layer.geometry.is_transposed:
            what = "a transposed conv" if layer.geometry.is_transposed else str(layer.precision)
            raise ExportError(f"`{layer.name}` is {what}, which an Ascend graph cannot hold; leave that layer float")
        self.layers.append(layer)
        return len(self.layers) - 1

    def requantize(self, x: Tensor, scale: Tensor, zero_point: Tensor, grid: Format) -> Tensor:
        return x

    def compute(self, x: Tensor, layer: IntegerLayer) -> Tensor:
        def mark(kind: str, x: Tensor) -> Tensor:
            attributes: Any = {"layer": layer.note}
            return torch.onnx.ops.symbolic(
                f"{_DOMAIN}::{kind}", [x], attributes, dtype=x.dtype, shape=x.shape, version=1
            )

        return mark("Leave", super().compute(mark("Enter", x), layer))


def write_pair(job: ExportJob, simulation: Path, deployment: Path) -> None:
    markers = _Markers()
    marked = build_unfinished(job, markers)
    drop_debug_information(marked.graph)

    def write_simulation(model: ir.Model) -> None:
        save(_spelled_out(model, markers.layers, is_simulation=True), simulation)
        RUNTIME.require_right(Draft(job, simulation))

    def in_oldest_opset() -> ir.Model:
        if not is_large(marked):  # ONNX's converter takes only what fits one protobuf.
            for opset in _IR_VERSIONS:
                # The graph may hold an op that is newer than this opset.
                with suppress(ExportError, RuntimeError, onnx.version_converter.ConvertError):
                    older = _converted(marked, opset)
                    write_simulation(older)
                    return older
        write_simulation(marked)
        return marked

    save(_spelled_out(in_oldest_opset(), markers.layers, is_simulation=False), deployment)


def signed_offset(grid: FixedGrid) -> int:
    return grid.zero_point_value - int(grid.grid.lowest) - (1 << grid.grid.bits - 1)


def distinct_scales(steps: Tensor) -> np.ndarray:
    return (steps[:1] if bool((steps == steps[0]).all()) else steps).numpy()


def _converted(model: ir.Model, opset: int) -> ir.Model:
    model = model.clone()
    for node in model.graph:
        if node.op_type == "Reshape":
            node.attributes.pop("allowzero", None)  # It matters only for empty tensors, and older opsets lack it.
        elif node.op_type == "ReduceMean" and not node.attributes.get_int("noop_with_empty_axes", 0):
            node.attributes.pop("noop_with_empty_axes", None)
    result = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), opset))
    result.ir_version = _IR_VERSIONS[opset]
    return result


def _spelled_out(marked: ir.Model, layers: list[IntegerLayer], is_simulation: bool) -> ir.Model:
    model = marked.clone()
    writer = _Writer(model.graph, is_simulation)
    for leave in [node for node in model.graph if node.domain == _DOMAIN and node.op_type == "Leave"]:
        writer.replace(leave, layers[leave.attributes["layer"].as_int()])
    RemoveUnusedNodesPass()(model)
    model.opset_imports.pop(_DOMAIN, None)
    return model


class _Writer:
    def __init__(self, graph: ir.Graph, is_simulation: bool) -> None:
        self.graph = graph
        self.is_simulation = is_simulation
        self.quantized: dict[Any, ir.Value] = {}
        self.made: list[ir.Node] = []

    def _node(self, kind: str, name: str, inputs: list[Any], **attributes: Any) -> ir.Value:
        values = [
            x if isinstance(x, ir.Value) else constant(self.graph, f"{name}.{x[0]}", np.asarray(x[1])) for x in inputs
        ]
        self.made.append(ir.node(kind, values, attributes, name=name, outputs=[ir.Value(name=f"{name}.output")]))
        return self.made[-1].outputs[0]

    def _quantize(self, x: ir.Value, name: str, grid: FixedGrid) -> ir.Value:
        bits = grid.grid.bits
        offset = np.float32(signed_offset(grid))
        scale = np.float32(1 / grid.scale_value)
        if not self.is_simulation:
            return self._node(
                "AscendQuant", f"{name}.quant", [x], scale=float(scale), offset=float(offset), dst_type=f"INT{bits}"
            )
        ends = [("min", np.float32(-(1 << bits - 1))), ("max", np.float32((1 << bits - 1) - 1))]
        steps = {
            "Mul": [("scale", scale)],
            "Round": [],
            "Add": [("offset", offset)],
            "Clip": ends,
            "Sub": [("offset", offset)],
        }
        for kind, constants in steps.items():
            x = self._node(kind, f"{name}.quant.fakequant.{kind.lower()}", [x, *constants])
        return x

    def replace(self, leave: ir.Node, layer: IntegerLayer) -> None:
        grid: Any = layer.input_grid
        product: Any = leave.inputs[0].producer()  # type: ignore[union-attr]
        x = product.inputs[0].producer().inputs[0]  # This is the input of the layer's `Enter`.
        name = layer.name
        self.made = []
        key = x, grid.scale_value, grid.zero_point_value, grid.grid
        if key not in self.quantized:
            self.quantized[key] = self._quantize(x, name, grid)
        is_linear = not layer.geometry.kernel
        weight = (layer.weight.T if is_linear else layer.weight).contiguous()
        stored = [
            (role, (t.float() if self.is_simulation else t).numpy())
            for role, t in (("codes", weight), ("integer_bias", layer.bias))
        ]
        y = self._node(
            product.op_type,
            name,
            [self.quantized[key], *stored],
            **({"transB": 0} if is_linear else product.attributes),
        )
        steps = layer.row_scales() * grid.scale
        if self.is_simulation:
            y = self._node(
                "Mul", f"{name}.fakedequant", [y, ("scale", layer.geometry.per_channel(steps)[None].numpy())]
            )
        else:
            parameter = distinct_scales(steps).view(np.uint32).astype(np.uint64)
            y = self._node("AscendDequant", f"{name}.dequant", [y, ("param", parameter)], dtype=0)
        ir.convenience.replace_nodes_and_values(self.graph, leave, [leave], self.made, leave.outputs, [y])
