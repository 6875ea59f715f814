"""Swaps embeddings and recurrent layers for their 8-bit forms. These need no quantizer beside them, and so no graph."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from fxquant.formats import IntFormat, Precision
from fxquant.graph.editing import Editor, swap_modules
from fxquant.graph.module import Captured, fetch, join, outside_graphs, regions
from fxquant.graph.ops import Op, all_ops, lies_under, ops
from fxquant.nn import QuantEmbedding, QuantLayer, QuantRecurrent, TiedEmbedding
from fxquant.runtimes.onnxruntime.table import PAIR_LIMIT

_TYPES = (nn.Embedding, nn.EmbeddingBag, nn.LSTM, nn.GRU)
_ASKED = "_fxquant_asked"
_OPTIONS = ("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse")
_FEWEST_VALUES = 4096
_NARROWEST = 8
_MOST_UNEVEN = 40.0  # a row's peak over its typical value, which then still has three steps


class Stored(NamedTuple):
    name: str
    module: Any
    calls: list[Op]
    """Empty if only an opaque module's own Python calls it."""

    def lies_under(self, glob: str) -> bool:
        return lies_under(self.name, glob)

    def ask(self, precision: Precision | None) -> None:
        vars(self.module)[_ASKED] = "float" if precision is None else "both" if precision.activations else "weights"


def find_stored(model: Captured) -> list[Stored]:
    found: dict[nn.Module, Stored] = {}
    for op in (op for op in all_ops(model) if op.spelling in _TYPES):
        found.setdefault(op.module, Stored(op.name, op.module, [])).calls.append(op)
    done = {each.recurrent for each in model.modules() if isinstance(each, QuantRecurrent)}
    for path, name, module in outside_graphs(model):
        if type(module) in _TYPES and module not in done:
            found.setdefault(module, Stored(join(path, name), module, []))
    return list(found.values())


def lift_tables(model: Captured) -> None:
    """A subclass of `nn.Embedding` has been traced through. Its call of the function becomes a module again."""
    for _, graph in regions(model):
        editor, targets = Editor(graph), dict[Any, str]()
        for op in (op for op in ops(graph) if op.spelling is F.embedding):
            source = op.option("weight", 1)
            options: Any = dict(zip(_OPTIONS, op.node.args[2:], strict=False))
            options |= {name: value for name, value in op.node.kwargs.items() if name in _OPTIONS}
            weight = fetch(graph, source.target) if source.op == "get_attr" else None
            if isinstance(weight, nn.Parameter) and len(op.node.all_input_nodes) == 2:
                if (key := (owner := op.node.meta.get("owner", ""), source.target, repr(options))) not in targets:
                    table = nn.Embedding(len(weight), weight.shape[1], device="meta", **options)
                    table.weight = weight
                    targets[key] = editor.add(table, join(owner, "table"))
                op.node.replace_all_uses_with(editor.call(targets[key], (op.operands[0],), op.node, op.node))
        if targets:
            editor.finish()


def quantize_stored(model: Captured) -> None:
    made: dict[Any, nn.Module] = {}
    for _, module, calls in find_stored(model):
        if reason := _why_float(module, calls):
            for op in calls:
                op.node.meta["declined"] = op.node.meta.get("declined", {}) | {"stored": reason}
        elif isinstance(module, nn.LSTM | nn.GRU):
            has_kernel = isinstance(module, nn.LSTM) and vars(module).get(_ASKED) != "weights"
            made[module] = QuantRecurrent(module, PAIR_LIMIT if has_kernel else None)
        else:
            head = _head_of(module, model)
            made[module] = TiedEmbedding(module, head) if head else QuantEmbedding(module)
    swap_modules(model, {old: new.train(old.training) for old, new in made.items()})


def _why_float(module: Any, calls: list[Op]) -> str | None:
    matrices = [x.detach() for x in module.parameters() if x.dim() == 2]
    count = sum(x.numel() for x in matrices)
    if vars(module).get(_ASKED) == "float":
        return "an override keeps it float"
    if module._forward_hooks or module._forward_pre_hooks:
        return "it has hooks"
    if getattr(module, "max_norm", None) is not None:
        return "with max_norm, it changes its rows as it is called"
    if getattr(module, "proj_size", 0):
        return "no kernel takes an LSTM with proj_size"
    is_barely_read = calls and all(op.is_constant and 4 * math.prod(op.shape or ()) < count for op in calls)
    if is_barely_read or count < _FEWEST_VALUES or max(x.shape[1] for x in matrices) < _NARROWEST:
        return "it is too small, or too little of it is read, for integers to save anything"
    samples = (x[:: len(x) // 1000 or 1].float().abs() for x in matrices)
    if any((x.amax(1) > _MOST_UNEVEN * x.median(1).values).float().mean() > 0.5 for x in samples):
        return "in most of its rows a few values would leave the others no steps"
    return None


def _head_of(table: Any, model: Captured) -> QuantLayer | None:
    """An 8-bit Linear with the same weights."""
    for layer in (op.module for op in all_ops(model) if isinstance(op.module, QuantLayer)):
        is_plain = layer.norm is None and layer.precision.weight_scheme.format == IntFormat(8, signed=True)
        if is_plain and type(table) is nn.Embedding and torch.equal(layer.weight, table.weight):
            return layer
    return None
