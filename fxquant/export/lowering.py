"""Folds BatchNorm and fixes the integers. A file format only has to write them."""

from typing import Any

import torch
from torch import Tensor, fx

from fxquant.errors import ExportError
from fxquant.formats import Format, IntFormat
from fxquant.graph import analysis
from fxquant.graph.editing import Editor
from fxquant.graph.module import Captured, regions
from fxquant.graph.nodes import Leaf, Observer
from fxquant.graph.ops import Op, ops
from fxquant.nn import ActivationQuantizer, QuantLayer
from fxquant.nn.grids import keeps_grid
from fxquant.nn.layer import Integers
from fxquant.nn.quantizers import PairLimit
from fxquant.passes import FoldBatchNorm


class Primitives:
    """How a file spells quantization. These spellings need nothing but torch's ordinary operators."""

    drops_implied_clips = True
    """Whether to leave out a clip, such as a ReLU, whose work the quantizer after it does."""

    def prepare(self, layer: "IntegerLayer") -> Any:
        """Look at a layer before tracing hides its values. The result becomes its `note`."""

    def requantize(self, x: Tensor, grid: "FixedGrid") -> Tensor:
        low, high = grid.grid.lowest - grid.offset, grid.grid.highest - grid.offset
        steps = (x / grid.scale).clamp(low, high)
        rounded = steps.round() if isinstance(grid.grid, IntFormat) else steps.to(grid.zero_point.dtype).float()
        return rounded * grid.scale

    def dequantize(self, codes: Tensor, steps: Tensor) -> Tensor:
        return codes.float() * steps.reshape(-1, *[1] * (codes.dim() - 1))

    def compute(self, x: Tensor, layer: "IntegerLayer") -> Tensor:
        weight = self.dequantize(layer.weight, layer.weight_scale)
        bias = layer.bias if layer.bias_scale is None else self.dequantize(layer.bias, layer.bias_scale)
        return layer.geometry.apply(x, weight, bias)


def _storage(grid: Format) -> torch.dtype:
    if grid.storage is None:
        raise ExportError(
            f"a {grid.name} student cannot be exported: neither ONNX nor torch has a type for that format. "
            "fxquant.save keeps it, and fp8_e4m3 and fp8_e5m2 export"
        )
    return grid.storage


class FixedGrid(Leaf):
    """An activation quantizer whose range is final. `step` and `offset` are its two buffers as plain numbers."""

    scale: Tensor
    zero_point: Tensor

    def __init__(self, quantizer: ActivationQuantizer, primitives: Primitives) -> None:
        super().__init__()
        self.grid, self.primitives = quantizer.grid, primitives
        scale, zero_point = quantizer.scale_and_zero_point()
        self.step, self.offset = float(scale), int(zero_point)
        self.register_buffer("scale", scale.float())
        self.register_buffer("zero_point", zero_point.to(_storage(self.grid)))

    def forward(self, x: Tensor) -> Tensor:
        return self.primitives.requantize(x, self)

    def clips_within(self, bounds: tuple[float, float]) -> bool:
        """Whether clipping to `bounds` beforehand changes no code."""
        zero_point = self.zero_point.float()
        low, high = self.grid.snap(torch.tensor(bounds) / self.scale, zero_point) + zero_point
        return bool(low == self.grid.lowest and high == self.grid.highest)


class IntegerLayer(Leaf):
    """8-bit weights counted from zero, and an int32 bias if the input is an integer too."""

    weight: Tensor
    weight_scale: Tensor
    bias: Tensor
    bias_scale: Tensor | None

    def __init__(self, op: Op, integers: Integers, grid: FixedGrid | None, primitives: Primitives) -> None:
        super().__init__()
        layer, self.name, self.precision = op.module, op.name, op.module.precision
        codes, steps, bias, bias_steps = integers
        self.geometry, self.is_helper = layer.geometry, layer.is_helper
        self.input_grid, self.primitives = grid, primitives
        self.register_buffer("weight", self.geometry.to_filters(codes).to(_storage(layer.weight_quantizer.grid)))
        self.register_buffer("weight_scale", steps)
        self.register_buffer("bias", bias if bias_steps is None else bias.to(torch.int32))
        self.register_buffer("bias_scale", bias_steps)
        self.note = primitives.prepare(self)

    def float_bias(self) -> Tensor:
        return self.bias if self.bias_scale is None else self.bias * self.bias_scale

    def suits_torch_kernels(self, weight: Tensor, run: int) -> bool:
        """Whether torch's uint8 kernels compute it exactly on any x86 CPU, if they pair `weight` along `run` columns.

        Unlike ONNX Runtime's and oneDNN's, FBGEMM's depthwise kernel adds pairs too.
        """
        geometry, grid = self.geometry, self.input_grid
        if self.is_helper or geometry.is_transposed or self.bias_scale is None or not grid or grid.grid.bits > 8:
            return False
        first, second = PairLimit(128, run).pairs(weight.movedim(1, -1).flatten(1).int())
        return bool(((first + second).abs() <= 128).all())

    def forward(self, x: Tensor) -> Tensor:
        geometry = self.geometry
        if geometry.kernel or x.dim() == 2:
            return self.primitives.compute(self._on_grid(geometry.pad(x)) if geometry.pads_first else x, self)
        # Integer kernels take a Linear only as a 2-D product.
        rows = self.primitives.compute(self._on_grid(x.reshape(-1, geometry.in_channels)), self)
        return rows.reshape(*x.shape[:-1], geometry.out_channels)

    def _on_grid(self, x: Tensor) -> Tensor:
        return x if self.input_grid is None else self.input_grid(x)


@torch.no_grad()
def lower(model: Captured, primitives: Primitives) -> None:
    """Lower a float32 copy of a student in place. Afterwards it runs only where `primitives` do."""
    for name, tensor in model.named_parameters():
        if not tensor.isfinite().all():
            raise ExportError(f"`{name}` holds NaN or Inf; training may have diverged")
    for _, graph in regions(model):
        _strip(graph)
    FoldBatchNorm().apply(model)
    for prefix, graph in regions(model):
        _lower_graph(graph, prefix, primitives)


def _strip(graph: Captured) -> None:
    """Remove hooks that only watch, and write out the numbers that Python read from constant tensors."""
    static: dict[fx.Node, Any] = {node: None for node in graph.graph.nodes if node.meta.get("is_static")}
    if static and (example := graph.example):
        analysis.run(graph, example.copy(), lambda node, value: static.update({node: value} if node in static else {}))
    for op in reversed(ops(graph)):
        if isinstance(op.module, Observer) or op.node in static:
            for user in list(op.node.users):
                user.args, user.kwargs = fx.node.map_arg((user.args, user.kwargs), lambda node: static.get(node, node))
            graph.graph.erase_node(op.node)
    graph.recompile()


def _lower_graph(graph: Captured, prefix: str, primitives: Primitives) -> None:
    editor = Editor(graph)
    found = ops(graph, prefix)
    grids: dict[Any, FixedGrid] = {
        op.module: FixedGrid(op.module, primitives)
        for op in found
        if isinstance(op.module, ActivationQuantizer) and op.module.enabled
    }
    targets = {op.module: editor.add(grids[op.module], f"grids.{op.node.name}") for op in found if op.module in grids}
    overwritten = analysis.overwritten_nodes(graph)
    on_grid: dict[fx.Node, str] = {}
    for op in found:
        node = op.node
        is_stable = node not in overwritten
        if op.spelling == "view" and is_stable and op.node.meta.get("dtype") == op.operands[0].meta.get("dtype"):
            node.target = "reshape"  # an exporter may lay memory out otherwise than eager mode did
        if op.module in grids:
            node.target = targets[op.module]
            on_grid.update({node: targets[op.module]} if is_stable and isinstance(op.module.grid, IntFormat) else {})
            if primitives.drops_implied_clips and op.module.grid.bits <= 8:  # OpenVINO strips wider quantizers
                _drop_implied_clip(op, grids[op.module])
        elif isinstance(op.module, QuantLayer) and op.module.weight_quantizer.enabled:
            source, sink = (*analysis.constant_value(graph, node.args[1:]), None, None)[:2]
            layer = IntegerLayer(op, op.module.integers(source, sink), grids.get(source), primitives)
            node.target, node.args = editor.add(layer, op.path), node.args[:1]
        elif keeps_grid(op) and op.operands[0] in on_grid and is_stable and analysis.readers(node):
            # A runtime moves integers through an op only if it finds the same grid on both sides.
            if op.kind in ("identity", "dropout"):
                node.replace_all_uses_with(op.operands[0])
            else:
                target = on_grid[op.operands[0]]
                on_grid[editor.insert_after(node, target, analysis.readers(node))] = target
    editor.finish(annotate=False)


def _drop_implied_clip(quantizer: Op, grid: FixedGrid) -> None:
    clip = quantizer.at(quantizer.operands[0])
    if clip.bounds and not clip.node.meta.get("writes") and grid.clips_within(clip.bounds):
        quantizer.node.replace_input_with(clip.node, clip.operands[0])
