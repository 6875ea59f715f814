"""The tensors by which a graph is judged: its float outputs, or the last float tensors before a decision."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.algorithms.kinds import CLASSES, KINDS, Kind
from fxquant.algorithms.metrics import Loss
from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.info import info_of
from fxquant.graph.module import OPAQUE, Captured
from fxquant.graph.nodes import Assemble
from fxquant.graph.ops import Op, ops
from fxquant.graph.trees import named_tensors, parts_of, without_caches
from fxquant.nn import ADDED_AFTER_AN_OP, QuantLayer

_STEP_FUNCTIONS = ("round", "floor", "ceil", "trunc", "sign", "heaviside", "bernoulli")
RANKINGS = {"argsort": 1, "sort": 1, "topk": 2}
_CHOICES = {"argmax": 1, "argmin": 1, "max": 1, "min": 1, **RANKINGS}
"""Ops that choose along an axis, each with the position of that argument."""


def _is_discrete(op: Op) -> bool:
    return (
        op.node.meta.get("dtype") is not None and not (op.is_float or op.node.meta["dtype"].is_complex)
    ) or op.kind in _STEP_FUNCTIONS


def _has_layers(op: Op) -> bool:
    return op.module is not None and any(isinstance(inner, QuantLayer) for inner in op.module.modules())


def returned_nodes(graph: Captured) -> dict[str, fx.Node]:
    """By the name of an output, the node that computes it."""

    def below(value: Any, name: str) -> dict[str, fx.Node]:
        if not isinstance(value, fx.Node):
            parts = (parts_of(value) or {}).items()
            return {label: node for key, part in parts for label, node in below(part, f"{name}.{key}").items()}
        if isinstance(packer := Op(graph, value).module, Assemble):
            pairs = zip(named_tensors(packer.template[0], name), value.args, strict=False)
            return {label: node for label, node in pairs if isinstance(node, fx.Node)}
        return {name: value}

    return below(graph.graph.output_node().args[0], "output")


def stored_kind(graph: Captured, name: str) -> Kind:
    return KINDS[(info_of(graph).output_kinds or {}).get(name, "values")]


def _axis_of_choice(op: Op) -> int | None:
    """The axis along which the tensor's readers only choose, if that is all that they do."""
    axes = set()
    for reader in map(op.at, analysis.readers(op.node)):
        if reader.kind not in _CHOICES or not op.shape:
            return None
        axis = reader.option("dim", _CHOICES[reader.kind], -1 if reader.kind in RANKINGS else None)
        axes.add(axis % len(op.shape) if isinstance(axis, int) else None)
    return axes.pop() if len(axes) == 1 else None


def _models_own(op: Op) -> Op:
    """The model's op, whatever quantizers and factors follow it."""
    while isinstance(op.module, ADDED_AFTER_AN_OP):
        op = op.at(op.operands[0])
    return op


def _skip_into(end: Op, noisy: set[fx.Node]) -> fx.Node | None:
    total = _models_own(end)
    if (
        total.kind not in ("add", "sub")
        or total.node not in noisy
        or total.node.kwargs
        or total.node.meta.get("writes")
    ):
        return None
    terms = total.operands[: 2 if total.kind == "add" else 1]
    skips = (total.at(term) for term in terms if isinstance(term, fx.Node) and term not in noisy)
    return next((skip.node for skip in skips if skip.is_float and not skip.is_constant), None)


class Outputs:
    """A small error can change an argmax, a threshold or NMS altogether, so what follows them has no gradient.

    With `trusts_python` false, an opaque module after the last layer counts as such a decision.
    """

    def __init__(self, graph: Captured, trusts_python: bool = False) -> None:
        found, output = ops(graph), graph.graph.output_node()
        noisy, feeds_layer, decided = set[fx.Node](), set[fx.Node](), set[fx.Node]()
        for op in reversed(found):
            if any(user in feeds_layer or _has_layers(op.at(user)) for user in analysis.readers(op.node)):
                feeds_layer.add(op.node)
        for op in found:
            sources = [] if analysis.reads_only_size(op.node) else op.node.all_input_nodes
            if _has_layers(op) or not noisy.isdisjoint(sources):
                noisy.add(op.node)
            parts = [op, *(op.at(user) for user in op.node.users if op.shape is None and user.op != "output")]
            is_python = op.module is not None and OPAQUE in vars(op.module) and not trusts_python
            is_last = op.node in noisy and op.node not in feeds_layer and not isinstance(op.module, QuantLayer)
            if is_last and (is_python or any(map(_is_discrete, parts)) or not decided.isdisjoint(sources)):
                decided.add(op.node)
        self.is_direct = output not in decided
        before = {source for node in decided for source in node.all_input_nodes if source in noisy - decided}
        self.nodes = [output] if self.is_direct else sorted(before)
        returned = {output: "output"} | {node: name for name, node in returned_nodes(graph).items()}
        self.undecided = {name for node, name in returned.items() if node not in decided}
        """The names of the outputs that no decision has a part in."""
        self._graph, self._names = (
            graph,
            [returned.get(node) or _models_own(Op(graph, node)).path for node in self.nodes],
        )
        axes = {name: _axis_of_choice(Op(graph, node)) for name, node in zip(self._names, self.nodes, strict=True)}
        self._choices = {name: CLASSES.along(axis) for name, axis in axes.items() if axis is not None}
        skips = {name: _skip_into(Op(graph, node), noisy) for node, name in returned.items() if node not in decided}
        self.skips = {name: node for name, node in skips.items() if node is not None}
        """By the name of an output that is a sum: its term that comes from the input by way of no layer."""
        self._whole = analysis.Segment(graph.graph.nodes, [*self.nodes, *self.skips.values()])

    def kind(self, name: str) -> Kind:
        return self._choices.get(name) or stored_kind(self._graph, name)

    def loss(self, student: dict[str, Tensor], teacher: dict[str, Tensor], own: Loss | None = None) -> Tensor:
        """Summed over what `among` gives. Each has the loss of its kind, unless the user has their `own`."""
        names = [name for name, x in student.items() if x.is_floating_point() and x.shape == teacher[name].shape]
        return sum(((own or self.kind(name).loss)(student[name], teacher[name]) for name in names), torch.zeros(()))

    def among(self, values: analysis.Values, in_full: bool = False) -> dict[str, Tensor]:
        """By name, from what is left when a run has kept `nodes`. Unless `in_full`, long texts are sampled."""
        pairs = zip(self._names, self.nodes, strict=True)
        found = {
            label: x
            for name, node in pairs
            for label, x in named_tensors(without_caches(values[node.name]), name).items()
        }
        found = {label: x for label, x in found.items() if x.is_floating_point() or x.is_complex()}
        return found if in_full else {label: self.kind(label).sampled(x) for label, x in found.items()}

    def values(self, graph: Captured, call: Call, evaluate: Callable[..., Any]) -> analysis.Values:
        return self._whole.run(graph, analysis.bind(graph, call), evaluate=evaluate)

    def run(self, graph: Captured, call: Call, evaluate: Callable[..., Any]) -> dict[str, Tensor]:
        return self.among(self.values(graph, call, evaluate))
