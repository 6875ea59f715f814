"""Decides each output's kind, from what the user says or from what the model shows. A shape alone is no evidence."""

import re
from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.algorithms.kinds import CLASSES, EMBEDDING, KINDS, TOKENS, VALUES, Kind
from fxquant.errors import ConfigError, nearest
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured, regions
from fxquant.graph.ops import Op, all_ops, ops
from fxquant.graph.state import ORIGIN
from fxquant.graph.trees import named_tensors, without_caches
from fxquant.nn import ADDED_AFTER_AN_OP, QuantLayer
from fxquant.placement.grids import fixed_by_sizes, keeps_grid
from fxquant.running.outputs import returned_nodes

OutputKinds = str | Mapping[str | int, str] | None
"""One word for all outputs, or a word for each of some, by name or by place in a tuple."""

_EMBEDDING_NAME = re.compile("embed|pooler_output|hidden_state")
_CLASSIFIER_NAME = re.compile(r"(^|\.)(classifier|cls)(\.|$)")
_CLASSIFIER_CLASS = re.compile(r"Classif|^torchvision\.models\.(?!detection|optical_flow|feature_extraction)")
_CLASS_COUNTS = ("num_classes", "n_classes", "num_labels")
_NO_SOFTMAX = ("regression", "multi_label_classification")  # These are problem types of `transformers`.


def check_output_kinds(asked: OutputKinds) -> OutputKinds:
    if not isinstance(asked, str | Mapping | None):
        raise ConfigError(f"output_kinds must be a word, or a dict such as {{'logits': 'classes'}}, not {asked!r}")
    for word in asked.values() if isinstance(asked, Mapping) else [asked] if asked is not None else []:
        if not isinstance(word, str) or word not in KINDS:
            raise ConfigError(f"unknown output kind {word!r}: choose one of {list(KINDS)}")
    return asked


def decide_output_kinds(model: Captured, asked: OutputKinds = None) -> None:
    """Store them with each graph. What is stored already stays, unless the user asks for another kind."""
    graphs = dict(regions(model)) | {"": model}
    if asked is None and all(info_of(graph).output_kinds is not None for graph in graphs.values()):
        return
    evidence, outputs = _Evidence(model), {prefix: _float_outputs(graph) for prefix, graph in graphs.items()}
    chosen = _chosen(check_output_kinds(asked), outputs[""])
    for prefix, graph in graphs.items():
        nodes = {} if graph.is_opaque else returned_nodes(graph)
        kinds = {}
        for name, x in outputs[prefix].items():
            end = Op(graph, nodes[name], prefix) if name in nodes else None
            # Below the model's own Python, a graph may give the very tensor that the model returns.
            same = (word for own, word in chosen.items() if _is_same(outputs[""][own], x) and (prefix or own == name))
            stored = (info_of(graph).output_kinds or {}).get(name)
            kinds[name] = next(same, None) or stored or evidence.kind_of(name, x, end, is_inner=bool(prefix)).name
        info_of(graph).output_kinds = kinds


def _float_outputs(graph: Captured) -> dict[str, Tensor]:
    result = graph.example and graph.example.dry_run(graph)
    return {name: x for name, x in named_tensors(without_caches(result), "output").items() if x.is_floating_point()}


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a is b or (a.shape == b.shape and a.allclose(b.to(a.dtype), equal_nan=True))


def _chosen(asked: OutputKinds, outputs: dict[str, Tensor]) -> dict[str, str]:
    if not isinstance(asked, Mapping):
        chosen = dict.fromkeys(outputs, asked) if asked else {}
    else:
        chosen = {}
        for key, word in asked.items():
            names = [name for name in outputs for own in (key, f"output.{key}") if f"{name}.".startswith(f"{own}.")]
            if not names:
                raise ConfigError(f"output_kinds names {key!r}, which is no float output; {nearest(key, outputs)}")
            chosen |= dict.fromkeys(names, word)
    for name, word in chosen.items():
        x = outputs[name]
        if KINDS[word].are_logits and (not x.dim() or x.shape[KINDS[word].class_axis(x)] < 2):
            raise ConfigError(f"`{name}` has the shape {list(x.shape)}, and so holds no {word} to choose among")
        if KINDS[word].are_logits and (x >= 0).all() and ((KINDS[word].as_rows(x).sum(1) - 1).abs() < 1e-4).all():
            raise ConfigError(f"`{name}` holds probabilities, which are of the kind 'values'; {word!r} is for logits")
    return chosen


class _Evidence:
    def __init__(self, model: Captured) -> None:
        self._modules = dict(model.named_modules())
        fixed = {node for _, graph in regions(model) for node in fixed_by_sizes(ops(graph))}
        of_positions = {op.module for op in all_ops(model) if op.module and fixed.issuperset(op.node.all_input_nodes)}
        tables = (module for module in model.modules() if module not in of_positions and _is_embedding(module))
        self._vocabularies = {len(table.weight) for table in tables}  # type: ignore[arg-type]

    def kind_of(self, name: str, x: Tensor, end: Op | None, is_inner: bool) -> Kind:
        """`end` is the op that computes the output, if a graph holds it."""
        end = end and _computing(end)
        if _EMBEDDING_NAME.search(name) or (end and end.spelling is F.normalize):
            return EMBEDDING
        is_head = end is not None and (end.is_layer or isinstance(end.module, QuantLayer))
        is_named = "logits" in name or (end is not None and end.kind in ("log_softmax", "LogSoftmax"))
        if x.dim() < 2 or x.shape[CLASSES.class_axis(x)] < 2 or not (is_head or is_named):
            return VALUES
        if x.shape[-1] in self._vocabularies and (is_named or x.shape[-1] > 2 * _inputs_of(end)):
            return TOKENS
        path = end.name.split(".") if end else [""]
        around = [self._modules.get(".".join(path[:depth])) for depth in range(len(path))]
        settings = [vars(module) for module in around if module is not None]
        settings += [each["config"] for each in settings if "config" in each]
        if any(_setting(each, "problem_type") in _NO_SOFTMAX for each in settings):
            return VALUES
        counts = [_setting(each, key) for each in settings for key in _CLASS_COUNTS]
        is_counted = x.shape[CLASSES.class_axis(x)] in (count for count in counts if isinstance(count, int))
        classes = [origin.class_name for each in settings if (origin := _setting(each, ORIGIN))]
        is_declared = is_counted or any(map(_CLASSIFIER_CLASS.search, classes))
        if is_named or _CLASSIFIER_NAME.search(".".join(path)) or (is_declared and not is_inner):
            return CLASSES
        return VALUES


def _computing(op: Op) -> Op:
    """The op whose values this one hands on, moved, resized or rounded."""
    while op.operands and (
        isinstance(op.module, ADDED_AFTER_AN_OP)
        or op.kind in ("resize", "adaptive_avg_pool")
        or (keeps_grid(op) and op.kind != "relu")
    ):
        op = op.at(op.operands[0])
    return op


def _inputs_of(head: Any) -> int:
    return int(head.module.weight.shape[1]) if head.module is not None else 0


def _is_embedding(module: nn.Module) -> bool:
    return isinstance(getattr(module, "num_embeddings", None), int) and hasattr(module, "weight")


def _setting(holder: Any, key: str) -> Any:
    return holder.get(key) if isinstance(holder, Mapping) else getattr(holder, key, None)
