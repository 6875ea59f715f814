"""Edits that leave a transformer's numbers as they are, and spare its runtime passes over memory."""

import copy
import operator
from collections import Counter
from typing import Any

import torch
from torch import fx, nn

from fxquant.graph.dataflow import overwritten_nodes, readers
from fxquant.graph.editing import Editor
from fxquant.graph.module import Captured
from fxquant.graph.op_table import Trait
from fxquant.graph.ops import Op, ops
from fxquant.nn import ChannelScale

_MOST_JOINED = 3
"""The results of more layers would leave the cache before they are split."""


def fold_smoothing(graph: Captured) -> None:
    """Move each `ChannelScale` into the gain of the norm before it, if nothing else reads that norm."""
    editor = Editor(graph)
    found = ops(graph)
    overwritten = overwritten_nodes(graph)
    calls = Counter(op.module for op in found)

    def is_unshared(op: Op) -> bool:
        return len(readers(op.node)) == 1 and op.node not in overwritten

    for scale in found:
        if not isinstance(scale.module, ChannelScale) or scale.module.factors.dim() != 1:
            continue
        factors = scale.module.factors
        source = scale.at(scale.operands[0])
        while source.has(Trait.IDENTITY | Trait.CAST) and is_unshared(source):
            source = source.at(source.operands[0])
        if not is_unshared(source) or not source.is_float:
            continue
        if isinstance(source.module, (nn.LayerNorm, nn.RMSNorm)) and source.module.weight is not None:
            if calls[source.module] > 1 or source.has_hooks or not source.spelling.__module__.startswith("torch."):
                continue
            source.node.target = editor.add(_divided(source.module, factors), source.path)
        elif constants := _constants_to_divide(source, factors.shape):
            for constant in constants:
                _divide_constant(source, constant, factors)
        else:
            continue
        scale.node.replace_all_uses_with(scale.operands[0])
    editor.finish(annotate=False)


def _divided(norm: Any, factors: torch.Tensor) -> nn.Module:
    result = copy.deepcopy(norm)
    for name, value in norm.named_parameters():
        setattr(result, name, nn.Parameter(value / factors))
    return result


def _constants_to_divide(op: Op, shape: torch.Size) -> list[Op]:
    """The gain and bias of a norm that is no module: a product with its gain, or a call of `F.layer_norm`."""

    def is_vector(node: fx.Node) -> bool:
        return op.at(node).is_constant and op.at(node).shape == shape

    if op.module is not None:
        return []
    if op.kind == "mul":
        gains = [node for node in op.operands if isinstance(node, fx.Node) and is_vector(node)]
        return [op.at(gains[0])] if len(gains) == 1 else []
    if op.kind == "layer_norm" and op.option("weight") is not None:
        given = [node for node in (op.option("weight"), op.option("bias")) if isinstance(node, fx.Node)]
        return [op.at(node) for node in given] if all(map(is_vector, given)) else []
    return []


def _divide_constant(op: Op, constant: Op, factors: torch.Tensor) -> None:
    name = f"_smoothed_{op.node.name}_{constant.node.name}"
    op.graph.register_buffer(name, constant.constant / factors)
    with op.graph.graph.inserting_before(op.node):
        op.node.replace_input_with(constant.node, op.graph.graph.get_attr(name))


def join_siblings(graph: Captured, layer_type: Any) -> None:
    """Make one product of Linear layers that read one tensor alike, as Q, K and V do."""
    editor = Editor(graph)
    for siblings in _sibling_groups(graph, layer_type):
        first = siblings[0]
        layers = [op.module for op in siblings]
        target = editor.add(layer_type.joined(layers), f"{first.path}_joined")
        sizes = [layer.geometry.out_channels for layer in layers]
        with graph.graph.inserting_before(first.node):
            parts = graph.graph.call_method("split", (graph.graph.call_module(target, first.node.args), sizes, -1))
            results = [graph.graph.call_function(operator.getitem, (parts, index)) for index in range(len(sizes))]
        for op, result in zip(siblings, results, strict=True):
            result.meta = op.node.meta
            op.node.replace_all_uses_with(result)
    editor.finish(annotate=False)


def _sibling_groups(graph: Captured, layer_type: Any) -> list[list[Op]]:
    found = ops(graph)
    overwritten = overwritten_nodes(graph)
    calls = Counter(op.module for op in found)
    groups: dict[Any, list[Op]] = {}
    for op in found:
        if not isinstance(op.module, layer_type) or calls[op.module] != 1:
            continue
        kind = op.module.sibling_kind
        if kind and overwritten.isdisjoint((op.node, *op.node.all_input_nodes)):
            groups.setdefault((op.node.args, kind), []).append(op)
    return [group for group in groups.values() if 1 < len(group) <= _MOST_JOINED]
