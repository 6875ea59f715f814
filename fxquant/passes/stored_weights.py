"""Swaps embeddings and recurrent layers for 8-bit modules. These need no quantizer beside them, and so no graph."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.formats import IntFormat, Precision
from fxquant.graph.editing import Editor, swap_modules
from fxquant.graph.module import Captured, fetch, join, outside_graphs, regions
from fxquant.graph.ops import Op, all_ops, lies_under, ops
from fxquant.internals.torch import has_hooks
from fxquant.nn import QuantEmbedding, QuantLayer, QuantRecurrent, TiedEmbedding
from fxquant.targets.kernel import X86_PAIR_LIMIT

_TYPES = (nn.Embedding, nn.EmbeddingBag, nn.LSTM, nn.GRU)
_ASKED = "_fxquant_asked"
"""The attribute in which a module remembers what the user asked for: `"float"`, `"weights"` or `"both"`."""
_EMBEDDING_OPTIONS = ("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse")
_FEWEST_WEIGHTS = 4096  # Fewer take under 16 KB in float, so integers would save little.
_FEWEST_COLUMNS = 8  # In a shorter row, the scale takes back much of what integers save.
_FLOAT_BYTES = 4
_MOST_UNEVEN = 40.0  # A row's peak may be this many times its median, which then still has three steps.
_SAMPLED_ROWS = 1000  # So many rows are enough to tell whether most are uneven.


class Stored(NamedTuple):
    """An embedding or a recurrent layer that is still in float."""

    name: str
    module: Any
    calls: list[Op]
    """Empty if only an opaque module's own Python calls it."""

    def lies_under(self, glob: str) -> bool:
        return lies_under(self.name, glob)

    def ask(self, precision: Precision | None) -> None:
        """Note the precision that `quantize_stored` is to follow. None keeps the module in float."""
        if precision is None:
            asked = "float"
        elif precision.activations:
            asked = "both"
        else:
            asked = "weights"
        vars(self.module)[_ASKED] = asked


def find_stored(model: Captured) -> list[Stored]:
    found: dict[nn.Module, Stored] = {}
    for op in all_ops(model):
        if op.spelling in _TYPES:
            found.setdefault(op.module, Stored(op.name, op.module, [])).calls.append(op)
    done = {each.recurrent for each in model.modules() if isinstance(each, QuantRecurrent)}
    for path, name, module in outside_graphs(model):
        if type(module) in _TYPES and module not in done:
            found.setdefault(module, Stored(join(path, name), module, []))
    return list(found.values())


def lift_tables(model: Captured) -> None:
    """Turn calls of `F.embedding` into modules. Tracing through a subclass of `nn.Embedding` leaves such calls."""
    for _, graph in regions(model):
        _lift_embeddings(graph)


def _lift_embeddings(graph: Captured) -> None:
    editor = Editor(graph)
    targets: dict[Any, str] = {}
    for op in ops(graph):
        if op.spelling is not F.embedding:
            continue
        source = op.option("weight")
        weight = fetch(graph, source.target) if source.op == "get_attr" else None
        has_literal_options = len(op.node.all_input_nodes) == 2
        if not (isinstance(weight, nn.Parameter) and has_literal_options):
            continue
        options: Any = dict(zip(_EMBEDDING_OPTIONS, op.node.args[2:], strict=False))
        options |= {name: value for name, value in op.node.kwargs.items() if name in _EMBEDDING_OPTIONS}
        owner = op.node.meta.get("owner", "")
        key = (owner, source.target, repr(options))
        if key not in targets:
            embedding = nn.Embedding(len(weight), weight.shape[1], device="meta", **options)
            embedding.weight = weight
            targets[key] = editor.add(embedding, join(owner, "table"))
        op.node.replace_all_uses_with(editor.call(targets[key], (op.operands[0],), op.node, op.node))
    if targets:
        editor.finish()


def quantize_stored(model: Captured) -> None:
    replacements: dict[nn.Module, nn.Module] = {}
    for _, module, calls in find_stored(model):
        if reason := _why_float(module, calls):
            for op in calls:
                op.decline("stored", reason)
        else:
            replacements[module] = _in_8_bits(module, model).train(module.training)
    swap_modules(model, replacements)


def _in_8_bits(module: Any, model: Captured) -> nn.Module:
    if isinstance(module, nn.LSTM | nn.GRU):
        has_integer_kernel = isinstance(module, nn.LSTM) and vars(module).get(_ASKED) != "weights"
        return QuantRecurrent(module, X86_PAIR_LIMIT if has_integer_kernel else None)
    head = _tied_head(module, model)
    return TiedEmbedding(module, head) if head else QuantEmbedding(module)


def _why_float(module: Any, calls: list[Op]) -> str | None:
    if vars(module).get(_ASKED) == "float":
        return "an override keeps it float"
    if has_hooks(module):
        return "it has hooks"
    if getattr(module, "max_norm", None) is not None:
        return "with max_norm, it changes its rows as it is called"
    if getattr(module, "proj_size", 0):
        return "no kernel takes an LSTM with proj_size"
    matrices = [x.detach() for x in module.parameters() if x.dim() == 2]
    count = sum(x.numel() for x in matrices)
    # A file holds a constant result in place of the weights, and that result may be smaller than their codes.
    is_barely_read = calls and all(op.is_constant and _FLOAT_BYTES * math.prod(op.shape or ()) < count for op in calls)
    if is_barely_read or count < _FEWEST_WEIGHTS or max(x.shape[1] for x in matrices) < _FEWEST_COLUMNS:
        return "it is too small, or too little of it is read, for integers to save anything"
    if any(map(_most_rows_have_outliers, matrices)):
        return "in most of its rows a few values would leave the others no steps"
    return None


def _most_rows_have_outliers(matrix: Tensor) -> bool:
    step = max(1, len(matrix) // _SAMPLED_ROWS)
    rows = matrix[::step].float().abs()
    medians = rows.where(rows > 0, math.nan).nanmedian(1).values  # A pruned weight needs no steps.
    has_outlier = rows.amax(1) > _MOST_UNEVEN * medians
    return bool(has_outlier.float().mean() > 0.5)


def _tied_head(embedding: Any, model: Captured) -> QuantLayer | None:
    """An 8-bit Linear with the same weights as the embedding."""
    if type(embedding) is not nn.Embedding:
        return None
    layers = [op.module for op in all_ops(model) if isinstance(op.module, QuantLayer)]
    for layer in layers:
        scheme = layer.precision.weight_scheme
        has_8_bits = scheme.bits == 8 if scheme.scale_format else scheme.format == IntFormat(8, signed=True)
        is_plain = layer.norm is None and has_8_bits and scheme.quantizer is None
        if is_plain and layer.pruned() is None and torch.equal(layer.weight, embedding.weight):
            return layer
    return None
