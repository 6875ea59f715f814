"""Folds BatchNorm, and swaps a student's quantizers and layers for those that a file holds."""

from typing import Any

import torch
from torch import fx, nn

from fxquant.errors import ExportError
from fxquant.export.embeddings import IntegerTable, TiedTable
from fxquant.export.fusion import fold_smoothing, join_siblings
from fxquant.export.lowering import DynamicGrid, FixedGrid, IntegerLayer, Primitives
from fxquant.graph import analysis
from fxquant.graph.editing import Editor, swap_modules
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured, Scope, is_plain_name, join, regions
from fxquant.graph.neighbors import output_of
from fxquant.graph.nodes import Leaf, Observer
from fxquant.graph.ops import Op, ops
from fxquant.nn import (
    ActivationQuantizer,
    ChannelClip,
    DynamicQuantizer,
    QuantEmbedding,
    QuantLayer,
    QuantRecurrent,
    TiedEmbedding,
)
from fxquant.nn.recurrent import IntegerRecurrent
from fxquant.passes import FoldBatchNorm
from fxquant.placement import grids_of, quantizers_of


@torch.no_grad()
def lower(model: Captured, primitives: Primitives) -> None:
    """Lower a float32 copy of a student in place. Afterwards it runs only where `primitives` do."""
    for name, tensor in model.named_parameters():
        if not tensor.isfinite().all():
            raise ExportError(f"`{name}` holds NaN or Inf; training may have diverged")
    for _, graph in regions(model):
        _strip(graph)
    FoldBatchNorm().apply(model)
    heads: dict[Any, IntegerLayer] = {}
    for prefix, graph in regions(model):
        fold_smoothing(graph)
        _lower_graph(graph, prefix, primitives, heads)
        if primitives.joins_siblings:
            join_siblings(graph, IntegerLayer)
    swap_modules(model, {module: made for module in model.modules() if (made := _stored(module, heads, primitives))})
    for _, graph in regions(model):
        _rename_odd_members(graph)


def _stored(module: nn.Module, heads: dict[Any, IntegerLayer], primitives: Primitives) -> Leaf | None:
    """An embedding or a recurrent layer as a file holds it."""
    if isinstance(module, QuantRecurrent):
        return IntegerRecurrent(module, primitives.rounds_more)
    if not isinstance(module, QuantEmbedding) or not module.weight_quantizer.enabled:
        return None
    if not isinstance(module, TiedEmbedding):
        return IntegerTable(module)
    return TiedTable(module, head) if (head := heads.get(module.head.weight_quantizer)) else None


def _rename_odd_members(graph: Captured) -> None:
    """torch's exporters write names into source as they are. A parent's own Python may need them, though."""
    pending: list[tuple[nn.Module, str]] = [] if info_of(graph).stands_for is not None else [(graph, "")]
    uses = [(node, node.target.split(".")) for node in graph.graph.nodes if node.op in ("call_module", "get_attr")]
    for module, prefix in pending:
        outer = prefix.split(".") if prefix else []
        for members in (module._modules, module._parameters, module._buffers):
            for name in [name for name in members if not (name.isdigit() or is_plain_name(name)) or name == "torch"]:
                members[new := f"renamed_{name.encode().hex()}"] = members.pop(name)  # type: ignore[assignment]
                for _, parts in (use for use in uses if use[1][: len(outer) + 1] == [*outer, name]):
                    parts[len(outer)] = new
        pending += [
            (child, join(prefix, name))
            for name, child in module._modules.items()
            if isinstance(child, (Scope, IntegerLayer))
        ]
    for node, parts in uses:
        node.target = ".".join(parts)
    graph.recompile()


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


def _lower_graph(graph: Captured, prefix: str, primitives: Primitives, heads: dict[Any, IntegerLayer]) -> None:
    """`heads` gets each layer, by the quantizer of its weights."""
    editor, found = Editor(graph), ops(graph, prefix)
    quantizers = {
        op.module: op for op in found[::-1] if isinstance(op.module, ActivationQuantizer) and op.module.enabled
    }
    grids: dict[Any, Any] = {q: _final(q, primitives) for q in quantizers}
    targets = {q: editor.add(grids[q], f"grids.{op.node.name}") for q, op in quantizers.items()}
    on_grid = {
        node: op.module for node, op in grids_of(found).items() if op.module in grids and op.module.grid.is_uniform
    }
    overwritten = analysis.overwritten_nodes(graph)
    for op in found:
        node = op.node
        if (
            op.spelling == "view"
            and node not in overwritten
            and node.meta.get("dtype") == op.operands[0].meta.get("dtype")
        ):
            node.target = "reshape"  # an exporter may lay memory out otherwise than eager mode did
        if op.module in grids:
            node.target = targets[op.module]
            is_narrow = op.module.scheme.is_one_grid and op.module.grid.bits <= primitives.widest_clipping_grid
            if primitives.drops_implied_clips and is_narrow:
                _drop_implied_clip(op, grids[op.module], editor)
        elif isinstance(op.module, QuantLayer) and op.module.weight_quantizer.enabled:
            source, sink = quantizers_of(op)
            is_sole = [op.at(reader).module for reader in analysis.readers(output_of(op).node)] == [sink]
            ends = grids.get(source), grids.get(sink) if is_sole else None
            layer = IntegerLayer(op, op.module.integers(source, sink), *ends, primitives)
            heads[op.module.weight_quantizer] = layer
            given = op.operands[0].args if primitives.rounds_own_input(layer) else node.args
            node.target, node.args = editor.add(layer, op.path), given[:1]
        elif node in on_grid and analysis.readers(node):
            # A runtime moves integers through an op only if it finds the same grid on both sides.
            if op.kind in ("identity", "dropout"):
                node.replace_all_uses_with(op.operands[0])
            else:
                editor.insert_after(node, targets[on_grid[node]], analysis.readers(node))
    editor.finish(annotate=False)


def _final(quantizer: ActivationQuantizer, primitives: Primitives) -> Leaf:
    is_dynamic = isinstance(quantizer, DynamicQuantizer)
    return (DynamicGrid if is_dynamic else FixedGrid)(quantizer, primitives)  # type: ignore[arg-type]


def _drop_implied_clip(quantizer: Op, grid: FixedGrid, editor: Editor) -> None:
    clip = quantizer.at(quantizer.operands[0])
    if not clip.bounds or clip.node.meta.get("writes"):
        return
    has_low, has_high = grid.clips_within(clip.bounds)
    if has_high and (has_low or (isinstance(clip.module, ChannelClip) and not clip.bounds[0])):
        quantizer.node.replace_input_with(clip.node, clip.operands[0])
        if not has_low:  # a symmetric range reaches below zero
            editor.insert_after(clip.operands[0], editor.add(nn.ReLU(), f"{clip.path}_floor"), [quantizer.node])
