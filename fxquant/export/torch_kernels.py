"""Moves a lowered graph onto torch's integer CPU kernels. Nothing else touches torch's deprecated quantized tensors."""

from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.export.lowering import FixedGrid, IntegerLayer
from fxquant.formats import IntFormat
from fxquant.graph.analysis import overwritten_nodes, readers
from fxquant.graph.editing import Editor
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, ops


class _Kernel(nn.Module):
    """A conv or Linear on a quantized tensor. Without a `sink`, a Linear gives floats."""

    def __init__(self, layer: IntegerLayer, sink: FixedGrid | None) -> None:
        super().__init__()
        geometry, scales = layer.geometry, layer.weight_scale.double()
        weight = torch._make_per_channel_quantized_tensor(layer.weight, scales, torch.zeros_like(scales).long(), 0)
        self.kind = f"conv{len(geometry.kernel)}d" if geometry.kernel else "linear"
        options = geometry.conv_options if geometry.kernel else ()
        self.packed = getattr(torch.ops.quantized, f"{self.kind}_prepack")(weight, layer.float_bias(), *options)
        self.grids = [(grid.step, grid.offset) if grid else None for grid in (layer.input_grid, sink)]

    def forward(self, x: Tensor) -> Tensor:
        source, sink = self.grids
        if sink:
            return getattr(torch.ops.quantized, self.kind)(x, self.packed, *sink)
        return torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32(x, *source or (), self.packed)


def _takes_kernel(op: Op) -> bool:
    if not isinstance(op.module, IntegerLayer) or op.module.geometry.pads_first:
        return False
    is_batched = len(op.shape or ()) >= len(op.module.geometry.kernel) + 2
    return is_batched and op.module.suits_torch_kernels(op.module.weight[0].numel())


def use_integer_kernels(graph: Captured) -> None:
    """Give each 8-bit grid a quantized twin, computed from other twins where torch has a kernel for that."""
    if not hasattr(torch.ops.quantized, "conv2d_prepack") or torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return
    editor, overwritten = Editor(graph), overwritten_nodes(graph)
    twins: dict[fx.Node, fx.Node] = {}
    for op in ops(graph):
        grid = op.module
        if not isinstance(grid, FixedGrid) or not isinstance(grid.grid, IntFormat) or grid.grid.bits > 8:
            continue
        source = op.at(op.operands[0])
        if op.node in overwritten or source.node in overwritten:
            continue
        with graph.graph.inserting_before(op.node):
            twin = _twin(source, grid, twins, editor)
            if grid.grid.bits < 8:
                twin = graph.graph.call_method("clamp", (twin, None, (grid.grid.highest - grid.offset) * grid.step))
            floats = graph.graph.call_method("dequantize", (twin,))
        floats.meta, twin.meta["grid"] = op.node.meta, grid
        op.node.replace_all_uses_with(floats)
        twins[floats] = twin
    for op in ops(graph):
        if op.node.users and _takes_kernel(op) and not op.module.geometry.kernel:
            op.node.target = editor.add(_Kernel(op.module, None), op.path)
    editor.finish(annotate=False)


def _twin(source: Op, grid: FixedGrid, twins: dict[fx.Node, fx.Node], editor: Editor) -> fx.Node:
    graph = editor.graph.graph
    inputs: list[Any] = [twins.get(node) if isinstance(node, fx.Node) else None for node in source.operands]
    if inputs and all(inputs) and len(readers(source.node)) == 1 and not source.node.kwargs.keys() & {"alpha", "input"}:
        if _takes_kernel(source):
            kernel = editor.add(_Kernel(source.module, grid), source.path)
            return graph.create_node("call_module", kernel, tuple(inputs))
        if source.kind in ("add", "mul") and len({source.at(node).shape for node in source.operands}) == 1:
            return graph.call_function(getattr(torch.ops.quantized, source.kind), (*inputs, grid.step, grid.offset))
        is_pool2d = source.kind == "max_pool" and len(source.shape or ()) == 4 and "2d" in source.spelling.__name__
        if is_pool2d and inputs[0].meta.get("grid") is grid:
            return graph.node_copy(source.node, lambda node: twins.get(node, node))
    return graph.call_function(torch.quantize_per_tensor, (source.node, grid.step, grid.offset, torch.quint8))
