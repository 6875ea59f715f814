"""Folds BatchNorm, and swaps a student's quantizers and layers for those that a file holds."""

from collections import defaultdict
from typing import Any

import torch
from torch import fx, nn

from fxquant.errors import ExportError
from fxquant.export.embeddings import IntegerEmbedding, TiedIntegerEmbedding
from fxquant.export.fusion import fold_smoothing, join_siblings
from fxquant.export.lowering import BlockGrid, DynamicGrid, FixedGrid, IntegerLayer, Primitives, require_held
from fxquant.graph import analysis, dataflow
from fxquant.graph.editing import Editor, swap_modules
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured, Scope, is_plain_name, regions
from fxquant.graph.neighbors import output_of
from fxquant.graph.nodes import Leaf, Observer
from fxquant.graph.ops import Op, ops
from fxquant.internals.torch import child_dict, member_dicts
from fxquant.nn import (
    ActivationQuantizer,
    BlockQuantizer,
    ChannelClip,
    DynamicQuantizer,
    QuantEmbedding,
    QuantLayer,
    QuantRecurrent,
    TiedEmbedding,
    WeightQuantizer,
)
from fxquant.nn.recurrent import IntegerRecurrent
from fxquant.passes import FoldBatchNorm
from fxquant.placement import grids_of, quantizers_of

_LoweredLayers = dict[WeightQuantizer, IntegerLayer]
"""Each lowered layer, by the quantizer of its weights. A tied embedding finds its head here."""


@torch.no_grad()
def lower(model: Captured, primitives: Primitives) -> None:
    """Lower a float32 copy of a student in place. Afterwards it runs only where `primitives` do."""
    for name, tensor in model.named_parameters():
        if not tensor.isfinite().all():
            raise ExportError(f"`{name}` holds NaN or Inf; training may have diverged")
    for _, graph in regions(model):
        _strip(graph)
    FoldBatchNorm().apply(model)

    layers: _LoweredLayers = {}
    for prefix, graph in regions(model):
        fold_smoothing(graph)
        layers |= _lower_graph(graph, prefix, primitives)
        if primitives.joins_siblings:
            join_siblings(graph, IntegerLayer)

    replacements: dict[nn.Module, nn.Module] = {}
    for module in model.modules():
        lowered = _lowered_module(module, layers, primitives)
        if lowered is not None:
            replacements[module] = lowered
    swap_modules(model, replacements)
    for _, graph in regions(model):
        _rename_odd_members(graph)


def _strip(graph: Captured) -> None:
    """Remove hooks that only watch, and write out the numbers that Python read from constant tensors."""
    static: dict[fx.Node, Any] = {node: None for node in graph.graph.nodes if node.meta.get("is_static")}

    def record(node: fx.Node, value: Any) -> None:
        if node in static:
            static[node] = value

    example = graph.example if static else None
    if example:
        analysis.run(graph, example.copy(), record)
    for op in reversed(ops(graph)):
        if isinstance(op.module, Observer) or op.node in static:
            for user in list(op.node.users):
                user.args, user.kwargs = fx.node.map_arg((user.args, user.kwargs), lambda node: static.get(node, node))
            graph.graph.erase_node(op.node)
    graph.recompile()


def _lower_graph(graph: Captured, prefix: str, primitives: Primitives) -> _LoweredLayers:
    editor = Editor(graph)
    found = ops(graph, prefix)
    first_calls = {
        op.module: op for op in reversed(found) if isinstance(op.module, ActivationQuantizer) and op.module.enabled
    }
    grids: dict[Any, Any] = {quantizer: _lowered_quantizer(quantizer, primitives) for quantizer in first_calls}
    grid_paths = {
        quantizer: editor.add(grids[quantizer], f"grids.{op.node.name}") for quantizer, op in first_calls.items()
    }
    on_uniform_grid = {
        node: op.module for node, op in grids_of(found).items() if op.module in grids and op.module.grid.is_uniform
    }
    overwritten = dataflow.overwritten_nodes(graph)

    layers: _LoweredLayers = {}
    for op in found:
        node = op.node
        if _is_view_of_same_type(op) and node not in overwritten:
            node.target = "reshape"  # An exporter may lay memory out otherwise than eager mode did.
        if op.module in grids:
            node.target = grid_paths[op.module]
            scheme = op.module.scheme
            can_clip = scheme.is_one_grid and op.module.grid.bits <= primitives.widest_clipping_grid
            if primitives.drops_implied_clips and can_clip:
                _drop_implied_clip(op, grids[op.module], editor)
        elif isinstance(op.module, QuantLayer) and op.module.weight_quantizer.enabled:
            weight_quantizer = op.module.weight_quantizer
            layers[weight_quantizer] = _lower_layer(op, grids, editor, primitives)
        elif node in on_uniform_grid and dataflow.readers(node):
            # A runtime moves integers through an op only if it finds the same grid on both sides.
            if op.kind in ("identity", "dropout"):
                node.replace_all_uses_with(op.operands[0])
            else:
                editor.insert_after(node, grid_paths[on_uniform_grid[node]], dataflow.readers(node))
    editor.finish(annotate=False)
    return layers


def _is_view_of_same_type(op: Op) -> bool:
    return op.spelling == "view" and op.dtype == op.at(op.operands[0]).dtype


def _lowered_quantizer(quantizer: ActivationQuantizer, primitives: Primitives) -> Leaf:
    if isinstance(quantizer, BlockQuantizer):
        return BlockGrid(quantizer)
    if isinstance(quantizer, DynamicQuantizer):
        return DynamicGrid(quantizer, primitives)
    return FixedGrid(quantizer, primitives)


def _lower_layer(op: Op, grids: dict[Any, Any], editor: Editor, primitives: Primitives) -> IntegerLayer:
    """Make the op call an `IntegerLayer`. `grids` has the lowered form of each activation quantizer."""
    require_held(op, primitives)
    source, sink = quantizers_of(op)
    output_readers = [op.at(reader).module for reader in dataflow.readers(output_of(op).node)]
    output_grid = grids.get(sink) if output_readers == [sink] else None
    layer = IntegerLayer(op, op.module.integers(source, sink), grids.get(source), output_grid, primitives)
    inputs = op.node.args[:1]
    if primitives.rounds_own_input(layer):
        inputs = op.operands[0].args[:1]  # The kernel does the work of the quantizer before the layer.
    op.node.target = editor.add(layer, op.path)
    op.node.args = inputs
    return layer


def _drop_implied_clip(quantizer: Op, grid: FixedGrid, editor: Editor) -> None:
    """Bypass the clip before a quantizer, where the ends of the grid clip just as much."""
    clip = quantizer.at(quantizer.operands[0])
    if not clip.bounds or clip.writes_in_place:
        return
    implies_low, implies_high = grid.clips_within(clip.bounds)
    if not implies_high:
        return
    if implies_low:
        quantizer.node.replace_input_with(clip.node, clip.operands[0])
    elif isinstance(clip.module, ChannelClip) and not clip.bounds[0]:
        # A symmetric grid reaches below zero, so a ReLU still has to do the lower half of the work.
        quantizer.node.replace_input_with(clip.node, clip.operands[0])
        editor.insert_after(clip.operands[0], editor.add(nn.ReLU(), f"{clip.path}_floor"), [quantizer.node])


def _lowered_module(module: nn.Module, layers: _LoweredLayers, primitives: Primitives) -> Leaf | None:
    """An embedding or a recurrent layer as a file holds it. None for a module that stays as it is."""
    if isinstance(module, QuantRecurrent):
        return IntegerRecurrent(module, primitives.may_round_float_inputs)
    if not isinstance(module, QuantEmbedding) or not module.weight_quantizer.enabled:
        return None
    if not isinstance(module, TiedEmbedding):
        return IntegerEmbedding(module)
    if not module.head.weight_quantizer.enabled:
        return None
    return TiedIntegerEmbedding(module, layers.get(module.head.weight_quantizer) or _lowered_alone(module.head))


def _lowered_alone(head: QuantLayer) -> IntegerLayer:
    """The codes of a head that the graph does not call, as in the encoder of an encoder-decoder."""
    graph = fx.Graph()
    graph.output(graph.call_module("head", (graph.placeholder("x"),)))
    _, call, _ = ops(fx.GraphModule({"head": head}, graph))
    return IntegerLayer(call, head.integers(None, None), None, None, Primitives())


def _rename_odd_members(graph: Captured) -> None:
    """torch's exporters write the names of modules and tensors into source code, so each must be a plain name."""
    # A graph that replaces a submodule keeps its names, since the Python of its parent may use them.
    if info_of(graph).stands_for is None:
        paths = {node: node.target.split(".") for node in graph.graph.nodes if node.op in ("call_module", "get_attr")}
        _rename_below(graph, 0, list(paths.values()))
        for node, parts in paths.items():
            node.target = ".".join(parts)
    graph.recompile()


def _rename_below(module: nn.Module, depth: int, paths: list[list[str]]) -> None:
    """`paths` are the targets that lead through `module`, split at their dots. They are edited in place."""
    paths_through: dict[str, list[list[str]]] = defaultdict(list)
    for parts in paths:
        if depth < len(parts):
            paths_through[parts[depth]].append(parts)
    for members in member_dicts(module):
        for name in list(filter(_is_odd, members)):
            new_name = f"renamed_{name.encode().hex()}"
            members[new_name] = members.pop(name)
            paths_through[new_name] = paths_through[name]
            for parts in paths_through[name]:
                parts[depth] = new_name
    for name, child in child_dict(module).items():
        if isinstance(child, (Scope, IntegerLayer)):
            _rename_below(child, depth + 1, paths_through[name])


def _is_odd(name: str) -> bool:
    return name == "torch" or not (name.isdigit() or is_plain_name(name))
