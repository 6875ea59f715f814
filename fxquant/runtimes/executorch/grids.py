"""Edits an ATen graph so that its codes stay integers wherever ops only move them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fxquant.internals.torch import statically_known_true

aten = torch.ops.aten
_REARRANGES = (aten.view_copy.default, aten.permute_copy.default)
_MOVES_VALUES = (
    *_REARRANGES,
    aten.slice.Tensor,
    aten.cat.default,
    aten.max_pool2d.default,
    aten.constant_pad_nd.default,
    aten.relu.default,
)
_BROADCASTS = (aten.add, aten.sub, aten.mul, aten.div, aten.maximum, aten.minimum)

Grid = tuple[Any, ...]
"""The arguments of a quantize or a dequantize that follow the tensor."""


def put_on_integers(module: fx.GraphModule) -> None:
    """XNNPACK runs an op on integers if it has a dequantize of its own before each input, and a quantize after it."""
    _forget_layouts(module.graph)
    _infer_dynamic_sizes(module.graph)
    _round_before_moving(module.graph)
    grids = _drop_repeated_roundings(module.graph)
    _merge_views(module.graph)
    for node in list(module.graph.nodes):
        if getattr(node.target, "overloadpacket", None) in _BROADCASTS:
            _align_ranks(node, grids)
            if node.meta["val"].is_floating_point():  # An int would be converted outside the delegate.
                node.args = tuple(float(arg) if isinstance(arg, int) else arg for arg in node.args)
    for node, grid in grids.items():
        if node.users:
            _dequantize_for_each_reader(node, grid)
    module.graph.eliminate_dead_code()
    module.recompile()


def _call(target: Any, args: tuple[Any, ...], before: fx.Node, value: torch.Tensor) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args)
    node.meta["val"] = value
    return node


def _forget_layouts(graph: fx.Graph) -> None:
    """In a file every tensor is contiguous, so no op need make it so."""
    copies = {aten.view.default: aten.view_copy.default, aten.permute.default: aten.permute_copy.default}
    for node in list(graph.nodes):
        node.target = copies.get(node.target, node.target)
        node.kwargs = {name: value for name, value in node.kwargs.items() if name != "memory_format"}
        if node.target is aten.clone.default and node.all_input_nodes[0].op != "placeholder":
            node.replace_all_uses_with(node.all_input_nodes[0])
        elif node.target is aten.clone.default and (shape := _static_shape(node.meta["val"].shape)) is not None:
            # The copy of an input may be an output, and the input cannot.
            node.target = aten.view_copy.default
            node.args = (node.args[0], shape)


def _static_shape(sizes: Sequence[Any]) -> list[int] | None:
    """As XNNPACK's reshape takes it, with -1 for a dynamic size. None if there are several of those."""
    shape = [size if isinstance(size, int) else -1 for size in sizes]
    return shape if shape.count(-1) <= 1 else None


def _infer_dynamic_sizes(graph: fx.Graph) -> None:
    """A view that is told a dynamic size would run outside XNNPACK, and split the delegate in two."""
    for node in graph.find_nodes(op="call_function", target=aten.view_copy.default):
        if (shape := _static_shape(node.meta["val"].shape)) is not None:
            node.args = (node.args[0], shape)
    graph.eliminate_dead_code()


def _have_one_shape(first: fx.Node, second: fx.Node) -> bool:
    """Whether that holds at every size."""
    own, other = first.meta["val"].shape, second.meta["val"].shape
    return len(own) == len(other) and all(statically_known_true(a == b) for a, b in zip(own, other, strict=True))


def _tensor_inputs(node: fx.Node) -> list[fx.Node]:
    return [source for source in node.all_input_nodes if isinstance(source.meta.get("val"), torch.Tensor)]


def _round_before_moving(graph: fx.Graph) -> None:
    """A decomposition may end in views. Rounding ahead of them puts the quantizer right behind the op again."""
    quantized = torch.ops.quantized_decomposed
    for node in graph.find_nodes(op="call_function", target=quantized.quantize_per_tensor.default):
        reader, source = node, node.all_input_nodes[0]
        while source.target in _REARRANGES and len(source.users) == 1:
            reader, source = source, source.all_input_nodes[0]
        if reader is not node:
            grid = node.args[1:]
            value = source.meta["val"]
            codes = _call(quantized.quantize_per_tensor.default, (source, *grid), reader, value.to(torch.int8))
            rounded = _call(quantized.dequantize_per_tensor.default, (codes, *grid), reader, value)
            reader.replace_input_with(source, rounded)


def _drop_repeated_roundings(graph: fx.Graph) -> dict[fx.Node, Grid]:
    """Skip the rounding of a tensor to the grid that it lies on. Returns the grid of each tensor that lies on one."""
    grids: dict[fx.Node, Grid] = {}
    for node in list(graph.nodes):
        if node.target is torch.ops.quantized_decomposed.dequantize_per_tensor.default:
            source = node.args[0].args[0]
            if grids.get(source) == node.args[1:]:
                node.replace_all_uses_with(source)
            else:
                grids[node] = node.args[1:]
        elif _only_moves_values(node):
            first, *others = map(grids.get, node.all_input_nodes)
            if first and all(other == first for other in others):
                grids[node] = first
    return grids


def _only_moves_values(node: fx.Node) -> bool:
    pads_with_other_value = node.target is aten.constant_pad_nd.default and any(node.args[2:])
    return node.target in _MOVES_VALUES and not pads_with_other_value


def _merge_views(graph: fx.Graph) -> None:
    """Each view would cost two transposes, since XNNPACK holds images with their channels last."""
    for node in graph.find_nodes(op="call_function", target=aten.view_copy.default):
        source = node.all_input_nodes[0]
        if source.target is aten.view_copy.default:
            earlier_view, source = source, source.all_input_nodes[0]
            node.replace_input_with(earlier_view, source)
        is_output = any(user.op == "output" for user in node.users)
        if _have_one_shape(source, node) and not (is_output and source.op == "placeholder"):
            node.replace_all_uses_with(source)
    graph.eliminate_dead_code()


def _align_ranks(node: fx.Node, grids: dict[fx.Node, Grid]) -> None:
    """An operand of lower rank would make XNNPACK transpose the other operand back to channels first."""
    for operand in _tensor_inputs(node):
        value = operand.meta["val"]
        missing = node.meta["val"].dim() - value.dim()
        if missing and (shape := _static_shape([1] * missing + list(value.shape))):
            view = _call(aten.view_copy.default, (operand, shape), node, value[(None,) * missing])
            node.replace_input_with(operand, view)
            if operand in grids:
                grids[view] = grids[operand]


def _dequantize_for_each_reader(node: fx.Node, grid: Grid) -> None:
    quantized = torch.ops.quantized_decomposed
    value = node.meta["val"]
    readers = list(node.users)
    if node.target in _MOVES_VALUES:
        codes = _call(quantized.quantize_per_tensor.default, (node, *grid), node.next, value.to(torch.int8))
    else:
        codes = node.all_input_nodes[0]
    for reader in readers:
        reader.replace_input_with(node, _call(quantized.dequantize_per_tensor.default, (codes, *grid), reader, value))
