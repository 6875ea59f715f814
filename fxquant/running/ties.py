"""Gives a student's float form the model's own tensors, wherever the two are tied.

A tensor of the student is tied to a tensor of the model if it is that tensor, or that tensor plus an error that a lossy
pass left. `accuracy/tying.py` finds the ties, and `StudentInfo.ties` holds them.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fxquant.graph import analysis
from fxquant.graph.dataflow import reads_only_size
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured, regions
from fxquant.graph.op_table import Trait
from fxquant.graph.ops import Op, ops
from fxquant.graph.trees import map_tensors
from fxquant.nn import ADDED_AFTER_AN_OP, ChannelClip, ChannelScale, ChannelShift, QuantLayer
from fxquant.running.evaluation import EVERY_NODE, Evaluator

_MODEL_STATE = "the model"
"""The key among a teacher's values that holds how far the model has run. No node can have this name."""


class Scaling(NamedTuple):
    """What equalization has done to a tensor: the student holds `(x + shift) / factors` in place of the model's `x`."""

    factors: Tensor | None = None
    shift: Tensor | float = 0.0

    @staticmethod
    def of(factors: Tensor, shift: Tensor | float) -> "Scaling":
        if not torch.as_tensor(shift).any() and torch.allclose(factors, torch.ones_like(factors)):
            return Scaling()
        return Scaling(factors, shift)

    def apply(self, x: Any) -> Any:
        return x if self.factors is None else ((x + self.shift) / self.factors).to(x.dtype)


def scalings_of(graph: Captured) -> dict[fx.Node, Scaling]:
    """A node is left out if its channels have factors, and have moved to another axis."""
    found: dict[fx.Node, Scaling] = {}
    for op in ops(graph):
        if (scaling := _scaling_at(op, found)) is not None:
            found[op.node] = scaling
    return found


def _scaling_at(op: Op, earlier: dict[fx.Node, Scaling]) -> Scaling | None:
    module = op.module
    if isinstance(module, QuantLayer):
        shift = module.geometry.per_channel(torch.as_tensor(module.output_shift).to(module.output_factors))
        return Scaling.of(module.geometry.per_channel(module.output_factors), shift)
    if op.node.op == "output" or isinstance(module, ChannelShift) or reads_only_size(op.node):
        return Scaling()
    if not all(node in earlier for node in op.node.all_input_nodes):
        return None
    if isinstance(module, ChannelScale):
        given = earlier[op.operands[0]]
        return Scaling.of(module.factors if given.factors is None else given.factors * module.factors, given.shift)
    scaled = [node for node in op.node.all_input_nodes if earlier[node].factors is not None]
    if not scaled:
        return Scaling()
    # Equalization lets factors pass only through ops that commute with them.
    keeps_axes = op.shape and len(op.shape) == len(op.at(scaled[0]).shape or ()) and not op.has(Trait.TRANSPOSE)
    return earlier[scaled[0]] if keeps_axes else None


def is_added(op: Op) -> bool:
    """Whether quantization put the op in. It is never tied itself, and passes on the tensor that it reads."""
    if isinstance(op.module, QuantLayer):
        return not op.module.is_from_model
    return isinstance(op.module, (*ADDED_AFTER_AN_OP, ChannelClip))


def labels_of(graph: Captured) -> dict[fx.Node, str]:
    """The names by which ties know the model's nodes.

    The model is captured anew for each job. A node's own name counts all like nodes before it, and so would change with
    the tracing of any earlier module.
    """
    counts: Counter[str] = Counter()
    labels = {}
    for op in ops(graph):
        stem = op.path if op.module is not None else f"{op.node.meta.get('owner', '')}:{op.kind}"
        labels[op.node] = f"{stem}#{counts[stem]}"
        counts[stem] += 1
    return labels


def tied_nodes(graph: Captured) -> set[fx.Node] | None:
    """The nodes at which a teacher gives the model's tensor. None stands for all, in a student that records no ties."""
    ties = info_of(graph).ties
    if ties is None:
        return None
    scalings = scalings_of(graph)
    tied: set[fx.Node] = set()
    for op in ops(graph):
        only_follows = is_added(op) or op.node not in scalings
        if only_follows:
            if tied.issuperset(node for node in op.main_operands if isinstance(node, fx.Node)):
                tied.add(op.node)
        elif op.node.name in ties or op.node.op == "placeholder":
            tied.add(op.node)
    return tied


class _ModelState(NamedTuple):
    position: int
    """The number of the model's nodes that have run."""
    values: analysis.Values
    waiting: analysis.Values
    """By the name of a student's node that is yet to run, the tensor that it is tied to."""


class GraphTies:
    """Runs a graph of the model in step with the same graph of the student, as far as each tie asks."""

    def __init__(self, student: Captured, model: Captured) -> None:
        self._model = model
        self._nodes = list(model.graph.nodes)
        self._scalings = {node.name: scaling for node, scaling in scalings_of(student).items()}
        self._segments: dict[tuple[int, int], analysis.Segment] = {}
        self._inputs = list(zip(_placeholders(model), _placeholders(student), strict=False))
        self._first = next(iter(student.graph.nodes)).name

        positions = {label: position for position, label in enumerate(labels_of(model).values())}
        ties = info_of(student).ties or {}
        self.positions: dict[str, int] = {}
        """By the name of a tied node, the position of the model's node. Names also serve copies of the student."""
        self._tied_to: dict[fx.Node, list[str]] = defaultdict(list)
        for op in ops(student):
            # The model may have been captured with other leaves, and later passes may have edited the student.
            position = positions.get(ties.get(op.node.name, ""))
            if position is not None and op.node.name in self._scalings and not is_added(op):
                self.positions[op.node.name] = position
                self._tied_to[self._nodes[position]].append(op.node.name)

    def start_at(self, node: fx.Node, values: analysis.Values) -> None:
        """At the student's first node, hand the model a copy of the inputs."""
        if node.name == self._first:
            inputs = {theirs.name: map_tensors(torch.clone, values[ours.name]) for theirs, ours in self._inputs}
            values[_MODEL_STATE] = _ModelState(0, inputs, {})

    def value_at(self, node: fx.Node, values: analysis.Values) -> Any:
        """The model's tensor for a tied node. The model's own values lie in `values`, and so are cached with them."""
        start, model_values, waiting = values[_MODEL_STATE]
        end = max(start, self.positions[node.name] + 1)
        waiting = dict(waiting)

        def keep(model_node: fx.Node, value: Any) -> None:
            for name in self._tied_to.get(model_node, ()):
                waiting[name] = map_tensors(torch.clone, value)  # The model may go on to write to it.

        if (start, end) not in self._segments:
            self._segments[start, end] = analysis.Segment(self._nodes[start:end])
        model_values = self._segments[start, end].run(self._model, model_values, keep)
        value = waiting.pop(node.name)
        values[_MODEL_STATE] = _ModelState(end, model_values, waiting)
        return self._scalings[node.name].apply(value)


def _placeholders(graph: Captured) -> list[fx.Node]:
    return list(graph.graph.find_nodes(op="placeholder"))


def ties_by_graph(student: Captured, model: Captured) -> dict[Captured, GraphTies]:
    """For each graph of `student` that has ties."""
    originals = dict(regions(model))
    tied = [(prefix, graph) for prefix, graph in regions(student) if info_of(graph).ties and prefix in originals]
    return {graph: GraphTies(graph, originals[prefix]) for prefix, graph in tied}


class TiedEvaluator(Evaluator):
    """Gives the model's tensor at a tied node. Any other node computes in float, from the values before it."""

    def __init__(self, ties: Mapping[Captured, GraphTies], in_float: Any = EVERY_NODE) -> None:
        super().__init__(in_float=in_float)
        self._ties = ties

    def __call__(self, graph: Captured, node: fx.Node, values: analysis.Values) -> Any:
        if ties := self._ties.get(graph):
            ties.start_at(node, values)
            if node.name in ties.positions:
                return ties.value_at(node, values)
        return super().__call__(graph, node, values)
