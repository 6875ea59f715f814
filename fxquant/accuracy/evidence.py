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
_VOCABULARY_FACTOR = 2  # A head that nothing names must have more than this many outputs for each of its inputs.
_SUM_TOLERANCE = 1e-4  # In float32, the probabilities of a softmax add up to one within this.


def check_output_kinds(asked: OutputKinds) -> OutputKinds:
    if asked is None:
        return None
    if not isinstance(asked, str | Mapping):
        raise ConfigError(f"output_kinds must be a word, or a dict such as {{'logits': 'classes'}}, not {asked!r}")
    words = asked.values() if isinstance(asked, Mapping) else [asked]
    for word in words:
        if not isinstance(word, str) or word not in KINDS:
            raise ConfigError(f"unknown output kind {word!r}: choose one of {list(KINDS)}")
    return asked


def decide_output_kinds(model: Captured, asked: OutputKinds = None) -> None:
    """Store the kinds with each graph. A kind that is stored already stays, unless the user asks for another."""
    graphs = dict(regions(model)) | {"": model}
    if asked is None and all(info_of(graph).output_kinds is not None for graph in graphs.values()):
        return
    evidence = _Evidence(model)
    outputs = {prefix: _float_outputs(graph) for prefix, graph in graphs.items()}
    chosen = _chosen_by_name(check_output_kinds(asked), outputs[""])
    for name in chosen:
        _require_suitable(name, outputs[""][name], KINDS[chosen[name]])

    def chosen_for(prefix: str, name: str) -> str | None:
        if not prefix:
            return chosen.get(name)
        # Below the model's own Python, a graph may give the very tensor that the model returns.
        for returned, word in chosen.items():
            if _is_same(outputs[""][returned], outputs[prefix][name]):
                return word
        return None

    for prefix, graph in graphs.items():
        nodes = {} if graph.is_opaque else returned_nodes(graph)
        stored = info_of(graph).output_kinds or {}
        kinds = {}
        for name, x in outputs[prefix].items():
            word = chosen_for(prefix, name) or stored.get(name)
            if word is None:
                last = _computing(Op(graph, nodes[name], prefix)) if name in nodes else None
                word = evidence.kind_of(name, x, last, is_inner=bool(prefix)).name
            kinds[name] = word
        info_of(graph).output_kinds = kinds


def _float_outputs(graph: Captured) -> dict[str, Tensor]:
    example = graph.example
    if example is None:
        return {}
    outputs = named_tensors(without_caches(example.dry_run(graph)), "output")
    return {name: x for name, x in outputs.items() if x.is_floating_point()}


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a is b or (a.shape == b.shape and a.allclose(b.to(a.dtype), equal_nan=True))


def _chosen_by_name(asked: OutputKinds, outputs: dict[str, Tensor]) -> dict[str, str]:
    """The user's word for each output that has one. A key also selects all the outputs that are nested below it."""
    if asked is None:
        return {}
    if isinstance(asked, str):
        return dict.fromkeys(outputs, asked)
    chosen: dict[str, str] = {}
    for key, word in asked.items():
        names = [name for name in outputs if f"{name}.".startswith((f"{key}.", f"output.{key}."))]
        if not names:
            raise ConfigError(f"output_kinds names {key!r}, which is not a float output; {nearest(key, outputs)}")
        chosen |= dict.fromkeys(names, word)
    return chosen


def _require_suitable(name: str, x: Tensor, kind: Kind) -> None:
    if not kind.are_logits:
        return
    if not x.dim() or x.shape[kind.class_axis(x)] < 2:
        raise ConfigError(f"`{name}` has the shape {list(x.shape)}, with no axis of {kind.name}; its kind is 'values'")
    if (x >= 0).all() and ((kind.as_rows(x).sum(1) - 1).abs() < _SUM_TOLERANCE).all():
        raise ConfigError(f"`{name}` holds probabilities, which are of the kind 'values'; {kind.name!r} is for logits")


class _Evidence:
    """What a model's names, classes and embeddings say of its outputs."""

    def __init__(self, model: Captured) -> None:
        self._by_path = dict(model.named_modules())
        self._vocabulary_sizes = _vocabulary_sizes(model)

    def kind_of(self, name: str, x: Tensor, last: Op | None, is_inner: bool) -> Kind:
        """`last` is the op that computes the output `x`, if a graph holds that op."""
        if _EMBEDDING_NAME.search(name) or (last is not None and last.spelling is F.normalize):
            return EMBEDDING
        is_head = last is not None and (last.is_layer or isinstance(last.module, QuantLayer))
        is_named = "logits" in name or (last is not None and last.kind in ("log_softmax", "LogSoftmax"))
        if x.dim() < 2 or x.shape[CLASSES.class_axis(x)] < 2 or not (is_head or is_named):
            return VALUES
        width = x.shape[-1]
        if width in self._vocabulary_sizes and (is_named or width > _VOCABULARY_FACTOR * _input_count(last)):
            return TOKENS
        path = last.name if last else ""
        settings = self._settings_around(path)
        if any(_setting(holder, "problem_type") in _NO_SOFTMAX for holder in settings):
            return VALUES
        if is_named or _CLASSIFIER_NAME.search(path):
            return CLASSES
        if not is_inner and _declare_a_classifier(settings, x.shape[CLASSES.class_axis(x)]):
            return CLASSES
        return VALUES

    def _settings_around(self, path: str) -> list[Any]:
        """The attributes of each module that `path` lies in, and the configs among those attributes."""
        parts = path.split(".")
        parents = (self._by_path.get(".".join(parts[:depth])) for depth in range(len(parts)))
        attributes = [vars(module) for module in parents if module is not None]
        return [*attributes, *(each["config"] for each in attributes if "config" in each)]


def _vocabulary_sizes(model: Captured) -> set[int]:
    """The lengths of the embeddings that the input indexes. An embedding of positions depends on sizes alone."""
    fixed = {node for _, graph in regions(model) for node in fixed_by_sizes(ops(graph))}
    of_positions = {op.module for op in all_ops(model) if op.module and fixed.issuperset(op.node.all_input_nodes)}
    embeddings: list[Any] = [module for module in model.modules() if _is_embedding(module)]
    return {len(embedding.weight) for embedding in embeddings if embedding not in of_positions}


def _declare_a_classifier(settings: list[Any], classes: int) -> bool:
    for holder in settings:
        counts = (_setting(holder, key) for key in _CLASS_COUNTS)
        if any(isinstance(count, int) and count == classes for count in counts):
            return True
        origin = _setting(holder, ORIGIN)
        if origin and _CLASSIFIER_CLASS.search(origin.class_name):
            return True
    return False


def _computing(op: Op) -> Op:
    """The op whose values `op` hands on, moved, resized or rounded."""
    while op.operands and _hands_on(op):
        op = op.at(op.operands[0])
    return op


def _hands_on(op: Op) -> bool:
    if isinstance(op.module, ADDED_AFTER_AN_OP) or op.kind in ("resize", "adaptive_avg_pool"):
        return True
    return keeps_grid(op) and op.kind != "relu"


def _input_count(head: Op | None) -> int:
    if head is None or head.module is None:
        return 0
    return int(head.module.weight.shape[1])


def _is_embedding(module: nn.Module) -> bool:
    return isinstance(getattr(module, "num_embeddings", None), int) and hasattr(module, "weight")


def _setting(holder: Any, key: str) -> Any:
    return holder.get(key) if isinstance(holder, Mapping) else getattr(holder, key, None)
