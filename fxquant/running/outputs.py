"""The tensors by which a graph is judged: its float outputs, or the last float tensors before a decision."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.algorithms.kinds import CLASSES, KINDS, TOKENS, Kind
from fxquant.algorithms.metrics import Loss
from fxquant.graph import analysis, dataflow
from fxquant.graph.calls import Call
from fxquant.graph.info import info_of
from fxquant.graph.module import OPAQUE, Captured
from fxquant.graph.nodes import Assemble
from fxquant.graph.ops import Op, ops
from fxquant.graph.trees import named_tensors, parts_of, without_caches
from fxquant.nn import ADDED_AFTER_AN_OP, QuantLayer
from fxquant.running.evaluation import Evaluate

_STEP_FUNCTIONS = ("round", "floor", "ceil", "trunc", "sign", "heaviside", "bernoulli")
SORTING_OPS = {"argsort": 1, "sort": 1, "topk": 2}
"""Ops that sort along an axis, each with the position of that argument."""
_CHOICES = ("argmax", "argmin", "max", "min", *SORTING_OPS)


class Outputs:
    """A small error can change an argmax, a threshold or NMS altogether, so what follows them has no gradient.

    With `trusts_python` false, an opaque module after the last layer counts as such a decision.
    """

    def __init__(self, graph: Captured, trusts_python: bool = False) -> None:
        output = graph.graph.output_node()
        noisy = _noisy_nodes(graph)
        decided = _decided_nodes(graph, noisy, trusts_python)
        returned = {output: "output"} | {node: name for name, node in returned_nodes(graph).items()}
        undecided = {node: name for node, name in returned.items() if node not in decided}
        self._graph = graph

        self.is_direct = output not in decided
        """Whether the graph is judged by what it returns."""
        self.nodes = [output] if self.is_direct else _last_before_decisions(decided, noisy)
        """The nodes whose values are judged."""
        self._names = [returned.get(node) or _models_own(Op(graph, node)).path for node in self.nodes]
        self.undecided = set(undecided.values())
        """The names of the outputs that no decision has a part in."""

        self._chosen_from: dict[str, Kind] = {}
        """A tensor that is only chosen from holds logits, whatever kind was stored."""
        for name, node in zip(self._names, self.nodes, strict=True):
            if (axis := _axis_of_choice(Op(graph, node))) is not None:
                self._chosen_from[name] = CLASSES.along(axis)

        self.skips: dict[str, fx.Node] = {}
        """By the name of an output that is a sum: its term that comes from the input by way of no layer."""
        for node, name in undecided.items():
            if (skip := _skip_into(Op(graph, node), noisy)) is not None:
                self.skips[name] = skip

        self._whole = analysis.Segment(graph.graph.nodes, [*self.nodes, *self.skips.values()])

    def kind(self, name: str) -> Kind:
        return self._chosen_from.get(name) or stored_kind(self._graph, name)

    def loss(self, actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], own: Loss | None = None) -> Tensor:
        """The sum of `losses_by_kind` over what `among` gives."""
        return sum(losses_by_kind(actual, expected, self.kind, own), torch.zeros(()))

    def among(self, values: analysis.Values, in_full: bool = False) -> dict[str, Tensor]:
        """The judged tensors by name, from a run that has kept `nodes`. Unless `in_full`, long texts are sampled."""
        found: dict[str, Tensor] = {}
        for name, node in zip(self._names, self.nodes, strict=True):
            found |= named_tensors(without_caches(values[node.name]), name)
        floats = {name: x for name, x in found.items() if x.is_floating_point() or x.is_complex()}
        if in_full:
            return floats
        return {name: self.kind(name).sampled(x) for name, x in floats.items()}

    def values(self, graph: Captured, call: Call, evaluate: Evaluate) -> analysis.Values:
        """Run the graph, and keep the values of its output, of `nodes` and of `skips`."""
        return self._whole.run(graph, analysis.bind(graph, call), evaluate=evaluate)

    def run(self, graph: Captured, call: Call, evaluate: Evaluate) -> dict[str, Tensor]:
        return self.among(self.values(graph, call, evaluate))


def losses_by_kind(
    actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], kind_of: Callable[[str], Kind], own: Loss | None
) -> Iterator[Tensor]:
    """The loss of each float output that both sides have in one shape. It is the user's `own`, or that of its kind."""
    for name, x in actual.items():
        if name in expected and x.is_floating_point() and x.shape == expected[name].shape:
            loss = own or kind_of(name).loss
            yield loss(x, expected[name])


def stored_kind(graph: Captured, name: str) -> Kind:
    kinds = info_of(graph).output_kinds or {}
    return KINDS[kinds.get(name, "values")]


def predicts_tokens(graph: Captured) -> bool:
    return TOKENS.name in (info_of(graph).output_kinds or {}).values()


def returned_nodes(graph: Captured) -> dict[str, fx.Node]:
    """By the name of an output, the node that computes it."""

    def below(value: Any, name: str) -> dict[str, fx.Node]:
        if not isinstance(value, fx.Node):
            parts = (parts_of(value) or {}).items()
            return {label: node for key, part in parts for label, node in below(part, f"{name}.{key}").items()}
        module = Op(graph, value).module
        if isinstance(module, Assemble):
            pairs = zip(named_tensors(module.template[0], name), value.args, strict=False)
            return {label: node for label, node in pairs if isinstance(node, fx.Node)}
        return {name: value}

    return below(graph.graph.output_node().args[0], "output")


def kv_cache_nodes(graph: Captured) -> set[fx.Node]:
    """The nodes whose values the graph returns as its KV cache."""
    found: set[fx.Node] = set()
    for op in ops(graph):
        if isinstance(op.module, Assemble):
            (result,) = op.module.template
            answer = named_tensors(without_caches(result), "output")
            pairs = zip(named_tensors(result, "output"), op.node.args, strict=False)
            found.update(node for name, node in pairs if name not in answer and isinstance(node, fx.Node))
    return found


def _has_layers(op: Op) -> bool:
    return op.module is not None and any(isinstance(inner, QuantLayer) for inner in op.module.modules())


def _value_sources(node: fx.Node) -> list[fx.Node]:
    return [] if dataflow.reads_only_size(node) else node.all_input_nodes


def _noisy_nodes(graph: Captured) -> set[fx.Node]:
    """The layers, and all that is computed from their values."""
    noisy: set[fx.Node] = set()
    for op in ops(graph):
        if _has_layers(op) or not noisy.isdisjoint(_value_sources(op.node)):
            noisy.add(op.node)
    return noisy


def _nodes_before_layers(graph: Captured) -> set[fx.Node]:
    before: set[fx.Node] = set()
    for op in reversed(ops(graph)):
        if any(reader in before or _has_layers(op.at(reader)) for reader in dataflow.readers(op.node)):
            before.add(op.node)
    return before


def _decided_nodes(graph: Captured, noisy: set[fx.Node], trusts_python: bool) -> set[fx.Node]:
    """The decisions that come after the last layers, and all that is computed from their values."""
    after_last_layers = noisy - _nodes_before_layers(graph)
    decided: set[fx.Node] = set()
    for op in ops(graph):
        if op.node not in after_last_layers or isinstance(op.module, QuantLayer):
            continue
        is_untrusted = not trusts_python and op.module is not None and OPAQUE in vars(op.module)
        if is_untrusted or _has_discrete_result(op) or not decided.isdisjoint(_value_sources(op.node)):
            decided.add(op.node)
    return decided


def _last_before_decisions(decided: set[fx.Node], noisy: set[fx.Node]) -> list[fx.Node]:
    sources = {source for node in decided for source in node.all_input_nodes}
    return sorted((sources & noisy) - decided)


def _has_discrete_result(op: Op) -> bool:
    if _is_discrete(op):
        return True
    # An op that returns a tuple, as `max` and `topk` do, has no dtype. The users that take its parts have.
    return op.shape is None and any(_is_discrete(op.at(user)) for user in op.node.users if user.op != "output")


def _is_discrete(op: Op) -> bool:
    is_integral = op.dtype is not None and not op.is_float and not op.dtype.is_complex
    return is_integral or op.kind in _STEP_FUNCTIONS


def _axis_of_choice(op: Op) -> int | None:
    """The axis along which the tensor's readers only choose, if that is all that they do."""
    axes = set()
    for reader in map(op.at, dataflow.readers(op.node)):
        if reader.kind not in _CHOICES or not op.shape:
            return None
        axis = reader.option("dim")
        if not isinstance(axis, int):
            return None
        axes.add(axis % len(op.shape))
    return axes.pop() if len(axes) == 1 else None


def _models_own(op: Op) -> Op:
    """The model's op, whatever quantizers and factors follow it."""
    while isinstance(op.module, ADDED_AFTER_AN_OP):
        op = op.at(op.operands[0])
    return op


def _skip_into(output: Op, noisy: set[fx.Node]) -> fx.Node | None:
    """If `output` is a plain sum, its first term that depends on the input but on no layer."""
    total = _models_own(output)
    is_plain_sum = total.kind in ("add", "sub") and not total.node.kwargs and not total.writes_in_place
    if not is_plain_sum or total.node not in noisy:
        return None
    added_terms = total.operands[:2] if total.kind == "add" else total.operands[:1]
    for term in added_terms:
        if isinstance(term, fx.Node) and term not in noisy:
            skip = total.at(term)
            if skip.is_float and not skip.is_constant:
                return term
    return None
