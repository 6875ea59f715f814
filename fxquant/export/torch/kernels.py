"""Moves a lowered graph onto torch's integer CPU kernels. Nothing else touches torch's deprecated quantized tensors."""

from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.export.lowering import FixedGrid, IntegerLayer
from fxquant.graph.dataflow import overwritten_nodes, readers
from fxquant.graph.editing import Editor
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, ops
from fxquant.internals.torch import per_channel_quantized

_FINEST_DYNAMIC_STEP = 1e-4  # torch's engines choose no dynamic scale below 6.1e-5, so a finer input is amplified.


def _codes(layer: IntegerLayer) -> Tensor:
    """FBGEMM pairs codes across kernel positions, and oneDNN within one. With an even number of channels they agree.

    So a conv on three channels reads the middle one twice, and gives the fourth what would saturate the first pair.
    """
    if not layer.geometry.kernel or (layer.geometry.in_channels, layer.geometry.groups) != (3, 1):
        return layer.weight
    first, middle, last = layer.weight.int().unbind(1)
    excess = first + middle - (first + middle).clamp(-128, 128)
    return torch.stack([first, middle - excess, last, excess], 1).to(layer.weight.dtype)


def _packed(layer: IntegerLayer, kind: str, scales: Tensor) -> Any:
    weight = per_channel_quantized(_codes(layer), scales, torch.zeros_like(scales).long(), 0)
    options = layer.geometry.conv_options if layer.geometry.kernel else ()
    return getattr(torch.ops.quantized, f"{kind}_prepack")(weight, layer.float_bias(), *options)


class _Kernel(nn.Module):
    """A conv or Linear from one quantized tensor to another."""

    def __init__(self, layer: IntegerLayer, sink: FixedGrid) -> None:
        super().__init__()
        self.kind = f"conv{len(layer.geometry.kernel)}d" if layer.geometry.kernel else "linear"
        self.packed = _packed(layer, self.kind, layer.row_scales().double())
        self.sink = (sink.scale_value, sink.zero_point_value)
        self.repeats_middle = _codes(layer).shape != layer.weight.shape

    def forward(self, x: Tensor) -> Tensor:
        if self.repeats_middle:
            x = x.index_select(1, torch.tensor([0, 1, 2, 1]))
        return getattr(torch.ops.quantized, self.kind)(x, self.packed, *self.sink)


class _LinearToFloat(nn.Module):
    """A Linear with integer inputs and float outputs.

    Only the dynamic kernel does that in every engine. It finds the input's grid from the input's extremes, so two
    further rows show it the ends of the student's grid.
    """

    ends: Tensor

    def __init__(self, layer: IntegerLayer) -> None:
        super().__init__()
        grid: Any = layer.input_grid
        self.gain = 1 / grid.scale_value if grid.scale_value < _FINEST_DYNAMIC_STEP else 1.0
        self.packed = _packed(layer, "linear", layer.row_scales().double() / self.gain)
        self.sizes = layer.geometry.in_channels, layer.geometry.out_channels
        self.register_buffer(
            "ends", (torch.tensor([0.0, 255.0]) - grid.zero_point_value) * (grid.scale_value * self.gain)
        )

    def forward(self, x: Tensor) -> Tensor:
        inputs, outputs = self.sizes
        amplified = x if self.gain == 1 else x * self.gain
        rows = amplified.reshape(-1, inputs)
        shown = torch.cat([rows, self.ends[:, None].expand(2, inputs)])
        return torch.ops.quantized.linear_dynamic(shown, self.packed, False)[:-2].view(*x.shape[:-1], outputs)


def _takes_kernel(op: Op) -> bool:
    if not isinstance(op.module, IntegerLayer) or op.module.geometry.pads_first:
        return False
    rank = len(op.module.geometry.kernel)
    is_batched = len(op.shape or ()) >= rank + 2
    if not is_batched or rank == 3 or not op.module.is_plain_int8:  # QNNPACK has no 3-D conv.
        return False
    codes = _codes(op.module)
    return all(op.module.suits_torch_kernels(codes, run) for run in (codes[0].numel(), codes.shape[1]))


def use_integer_kernels(graph: Captured) -> None:
    """Give each 8-bit grid a quantized twin, computed from other twins where torch has a kernel for that."""
    if not hasattr(torch.ops.quantized, "conv2d_prepack") or torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return
    editor = Editor(graph)
    overwritten = overwritten_nodes(graph)
    twins: dict[fx.Node, fx.Node] = {}  # From each dequantized tensor to its quantized twin.
    for op in ops(graph):
        grid = op.module
        if not isinstance(grid, FixedGrid) or not grid.is_uint8:
            continue
        source = op.at(op.operands[0])
        if op.node in overwritten or source.node in overwritten:
            continue
        with graph.graph.inserting_before(op.node):
            twin = _twin(source, grid, twins, editor)
            if grid.grid.bits < 8:
                highest = (grid.grid.highest - grid.zero_point_value) * grid.scale_value
                twin = graph.graph.call_method("clamp", (twin, None, highest))
            floats = graph.graph.call_method("dequantize", (twin,))
        floats.meta = op.node.meta
        twin.meta["grid"] = grid
        op.node.replace_all_uses_with(floats)
        twins[floats] = twin
    for op in ops(graph):
        if op.node.users and _takes_kernel(op) and not op.module.geometry.kernel:
            op.node.target = editor.add(_LinearToFloat(op.module), op.path)
    editor.finish(annotate=False)


def _twin(source: Op, grid: FixedGrid, twins: dict[fx.Node, fx.Node], editor: Editor) -> fx.Node:
    """The result of `source` as a quantized tensor on `grid`: from an integer kernel, or else from its floats."""
    graph = editor.graph.graph
    output_grid = (grid.scale_value, grid.zero_point_value)
    inputs: list[Any] = [twins.get(node) if isinstance(node, fx.Node) else None for node in source.operands]
    has_quantized_inputs = bool(inputs) and all(inputs) and not source.node.kwargs.keys() & {"alpha", "input"}
    if has_quantized_inputs and len(readers(source.node)) == 1:
        if _takes_kernel(source):
            kernel = editor.add(_Kernel(source.module, grid), source.path)
            return graph.create_node("call_module", kernel, tuple(inputs))
        if source.kind in ("add", "mul") and len({source.at(node).shape for node in source.operands}) == 1:
            return graph.call_function(getattr(torch.ops.quantized, source.kind), (*inputs, *output_grid))
        is_pool2d = source.kind == "max_pool" and len(source.shape or ()) == 4 and "2d" in source.spelling.__name__
        if is_pool2d and inputs[0].meta.get("grid") is grid:
            return graph.node_copy(source.node, lambda node: twins.get(node, node))
    return graph.call_function(torch.quantize_per_tensor, (source.node, *output_grid, torch.quint8))
