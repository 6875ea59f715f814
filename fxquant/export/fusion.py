"""Edits that leave a transformer's numbers as they are, and spare its runtime passes over memory."""

import copy
import operator
from collections import Counter
from typing import Any

import torch
from torch import fx, nn

from fxquant.graph.analysis import overwritten_nodes, readers
from fxquant.graph.editing import Editor
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, ops
from fxquant.nn import ChannelScale

_CHANGE_NOTHING = ("to", "type_as", "float", "identity", "dropout")
_MOST_JOINED = 3  # the results of more would leave the cache before they are split


def fold_smoothing(graph: Captured) -> None:
    """A `ChannelScale` moves into the gain of the norm before it, if nothing else reads that norm."""
    editor, found, overwritten = Editor(graph), ops(graph), overwritten_nodes(graph)
    calls = Counter(op.module for op in found)
    for scale in (op for op in found if isinstance(op.module, ChannelScale) and op.module.factors.dim() == 1):
        source, factors = scale.at(scale.operands[0]), scale.module.factors
        while source.kind in _CHANGE_NOTHING and len(readers(source.node)) == 1 and source.node not in overwritten:
            source = source.at(source.operands[0])
        if len(readers(source.node)) > 1 or source.node in overwritten or not source.is_float:
            continue
        if isinstance(source.module, (nn.LayerNorm, nn.RMSNorm)) and source.module.weight is not None:
            if calls[source.module] > 1 or source.has_hooks or not source.spelling.__module__.startswith("torch."):
                continue
            source.node.target = editor.add(_divided(source.module, factors), source.path)
        elif not _divide_constant(source, factors, editor):
            continue
        scale.node.replace_all_uses_with(scale.operands[0])
    editor.finish(annotate=False)


def _divided(norm: Any, factors: torch.Tensor) -> nn.Module:
    result = copy.deepcopy(norm)
    for name, value in norm.named_parameters():
        setattr(result, name, nn.Parameter(value / factors))
    return result


def _divide_constant(op: Op, factors: torch.Tensor, editor: Editor) -> bool:
    """For a norm that is written out, as a product with its gain or as a call of the function."""
    given = {"mul": op.operands, "layer_norm": [op.option("weight", 2), op.option("bias", 3)]}.get(op.kind, [])
    given = [op.at(node) for node in given if isinstance(node, fx.Node)] if op.module is None else []
    constants = [each for each in given if each.is_constant and each.shape == factors.shape]
    is_whole = len(constants) == 1 if op.kind == "mul" else constants == given and op.option("weight", 2) is not None
    for each in constants if is_whole else ():
        name = f"_smoothed_{op.node.name}_{each.node.name}"
        op.graph.register_buffer(name, each.constant / factors)
        with op.graph.graph.inserting_before(op.node):
            op.node.replace_input_with(each.node, op.graph.graph.get_attr(name))
    return bool(is_whole and constants)


def join_siblings(graph: Captured, layer_type: Any) -> None:
    """Linear layers that read one tensor alike, as Q, K and V do, become one product."""
    editor, found, overwritten = Editor(graph), ops(graph), overwritten_nodes(graph)
    calls, groups = Counter(op.module for op in found), dict[Any, list[Op]]()
    for op in (op for op in found if isinstance(op.module, layer_type) and calls[op.module] == 1):
        if (kind := op.module.sibling_kind) and overwritten.isdisjoint((op.node, *op.node.all_input_nodes)):
            groups.setdefault((op.node.args, kind), []).append(op)
    for first, *others in (group for group in groups.values() if 1 < len(group) <= _MOST_JOINED):
        layers = [op.module for op in (first, *others)]
        target = editor.add(layer_type.joined(layers), f"{first.path}_joined")
        with graph.graph.inserting_before(first.node):
            sizes = [layer.geometry.out_channels for layer in layers]
            parts = graph.graph.call_method("split", (graph.graph.call_module(target, first.node.args), sizes, -1))
            results = [graph.graph.call_function(operator.getitem, (parts, index)) for index in range(len(sizes))]
        for op, result in zip((first, *others), results, strict=True):
            result.meta = op.node.meta
            op.node.replace_all_uses_with(result)
    editor.finish(annotate=False)
