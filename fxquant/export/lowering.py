"""Folds BatchNorm and fixes the integers. A file format only has to write them."""

from typing import Any, Protocol

import torch
from torch import Tensor, fx

from fxquant.errors import ExportError
from fxquant.graph import analysis
from fxquant.graph.editing import Editor
from fxquant.graph.layers import Geometry
from fxquant.graph.module import Captured, regions
from fxquant.graph.nodes import Leaf, Observer
from fxquant.graph.ops import Op, ops
from fxquant.nn import ActivationQuantizer, QuantLayer
from fxquant.nn.grids import keeps_grid
from fxquant.nn.layer import Integers
from fxquant.passes import FoldBatchNorm


class Primitives(Protocol):
    """The two operations that a format must supply."""

    def requantize(self, x: Tensor, grid: "FixedGrid") -> Tensor: ...
    def dequantize(self, codes: Tensor, steps: Tensor) -> Tensor: ...


class FixedGrid(Leaf):
    """An activation quantizer whose range is final."""

    scale: Tensor
    zero_point: Tensor

    def __init__(self, quantizer: ActivationQuantizer, primitives: Primitives) -> None:
        super().__init__()
        self.grid, self.primitives = quantizer.grid, primitives
        scale, zero_point = quantizer.scale_and_zero_point()
        self.register_buffer("scale", scale.float())
        self.register_buffer("zero_point", zero_point.to(torch.uint8 if self.grid.bits <= 8 else torch.uint16))

    def forward(self, x: Tensor) -> Tensor:
        return self.primitives.requantize(x, self)

    def clips_within(self, bounds: tuple[float, float]) -> bool:
        """Whether clipping to `bounds` beforehand changes no code."""
        zero_point = self.zero_point.float()
        low, high = self.grid.snap(torch.tensor(bounds) / self.scale, zero_point) + zero_point
        return bool(low == self.grid.lowest and high == self.grid.highest)


class IntegerLayer(Leaf):
    """int8 weights counted from zero, and an int32 bias."""

    weight: Tensor
    weight_scale: Tensor
    bias: Tensor
    bias_scale: Tensor | None

    def __init__(self, geometry: Geometry, integers: Integers, grid: FixedGrid | None, primitives: Primitives) -> None:
        super().__init__()
        codes, steps, bias, bias_steps = integers
        self.geometry, self.input_grid, self.primitives = geometry, grid, primitives
        self.register_buffer("weight", self.geometry.to_filters(codes).to(torch.int8))
        self.register_buffer("weight_scale", steps)
        self.register_buffer("bias", bias if bias_steps is None else bias.to(torch.int32))
        self.register_buffer("bias_scale", bias_steps)

    def forward(self, x: Tensor) -> Tensor:
        geometry = self.geometry
        weight = self.primitives.dequantize(self.weight, self.weight_scale)
        bias = self.bias if self.bias_scale is None else self.primitives.dequantize(self.bias, self.bias_scale)
        if geometry.kernel or x.dim() == 2:
            return geometry.apply(self._on_grid(geometry.pad(x)) if geometry.pads_first else x, weight, bias)
        # Integer kernels take a Linear only as a 2-D product.
        rows = geometry.apply(self._on_grid(x.reshape(-1, geometry.in_channels)), weight, bias)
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
    for _, graph in regions(model):
        _lower_graph(graph, primitives)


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


def _lower_graph(graph: Captured, primitives: Primitives) -> None:
    editor = Editor(graph)
    found = ops(graph)
    grids: dict[Any, FixedGrid] = {
        op.module: FixedGrid(op.module, primitives)
        for op in found
        if isinstance(op.module, ActivationQuantizer) and op.module.enabled
    }
    targets = {op.module: editor.add(grids[op.module], op.path) for op in found if op.module in grids}
    written = analysis.written_bases(graph)
    on_grid: dict[fx.Node, str] = {}
    for op in found:
        node = op.node
        is_stable = written.isdisjoint(node.meta.get("bases", ()))
        if op.spelling == "view" and is_stable and op.node.meta.get("dtype") == op.operands[0].meta.get("dtype"):
            node.target = "reshape"  # an exporter may lay memory out otherwise than eager mode did
        if op.module in grids:
            node.target = targets[op.module]
            on_grid.update({node: targets[op.module]} if is_stable else {})
            _drop_implied_clip(op, grids[op.module])
        elif isinstance(op.module, QuantLayer) and op.module.weight_quantizer.enabled:
            source, sink = (*analysis.constant_value(graph, node.args[1:]), None, None)[:2]
            layer = IntegerLayer(op.module.geometry, op.module.integers(source, sink), grids.get(source), primitives)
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
