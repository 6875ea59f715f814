"""Finds which of a student's tensors are still the model's, by comparing values.

A tensor that equals one of the model's is tied to it. A tensor that only resembles one of the model's may hold an error
that a lossy pass left, or may lie in a slightly different basis, which later ops undo. A trial tells the two apart: the
model's tensor is put in its place. That brings the next tied tensors nearer to the model's only if it removed an error.
"""

import math
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.accuracy.teacher import weight_signs
from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.comparing import Noise
from fxquant.graph.dataflow import overwritten_nodes, readers, reads_only_size
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured, regions
from fxquant.graph.ops import Op, all_ops, ops
from fxquant.graph.state import isolated, preserved
from fxquant.graph.trees import map_tensors, tensors_in, without_caches
from fxquant.nn import QuantLayer, quantizers_off
from fxquant.running.batches import Batches, share_of
from fxquant.running.float_runs import redirected
from fxquant.running.paired import seeded
from fxquant.running.ties import TiedEvaluator, is_added, labels_of, scalings_of, ties_by_graph

_EXACT_ERROR = 1e-6  # Float32 ops in another order leave less than this share of a tensor's energy.
_EXACT_EPSILONS = 8  # In half precision they leave an error of a few last digits.
_LEAST_CORRELATION = 0.3  # Tensors that are rotated, or have nothing to do with each other, stay far below this.
_NAMESAKES_SHARE = 0.1  # A node that has kept its name is taken for another only if that is far nearer.
_TIED_TENSORS_PER_TRIAL = 4  # A residual stream would take each trial to the end of the graph.
_MOST_HELD_VALUES = 1 << 26  # All of a graph's tensors are held at once, for the student and for the model.
_MOST_CALLS = 8  # A few calls show whether two tensors are equal, and each runs both graphs.
_COMPARED_VALUES = 1 << 12  # This many values of a tensor show what it resembles.


def tie(student: Captured, model: Captured, data: Batches | None) -> None:
    """Record the ties of `student`, whose passes began with the captured `model`. Without data, the example serves."""
    calls = _probing_calls(student, data)
    originals = dict(regions(model))
    with isolated(seed=0), torch.no_grad(), quantizers_off(student), preserved([*student.modules(), *model.modules()]):
        received = _calls_by_graph(student, calls)
        info_of(student).ties = {}
        for prefix, graph in regions(student):
            graph_calls = received.get(graph) or ([graph.example] if graph.example else [])
            info_of(graph).ties = {}
            if graph_calls and prefix in originals and _take_same_inputs(graph, originals[prefix]):
                info_of(graph).ties = _Finder(graph, originals[prefix], graph_calls).ties(is_whole_model=not prefix)
        has_inner_graphs = any(prefix for prefix, _ in regions(student))
        if has_inner_graphs and calls and not _ties_help(student, model, calls[0]):
            for _, graph in regions(student):
                info_of(graph).ties = {}
    if data is not None:  # Each rank has seen other samples.
        for _, graph in regions(student):
            info_of(graph).ties = data.ranks.gather(info_of(graph).ties)[0]
    info_of(student).weight_signs = weight_signs(model)


def _probing_calls(student: Captured, data: Batches | None) -> list[Call]:
    """As much of the data as memory allows. If not even one sample fits, the example serves."""
    example = student.example
    if example is None:
        return []
    calls = []
    if data is not None:
        held_for_example = sum(math.prod(op.shape) for op in all_ops(student) if op.shape)
        room = _MOST_HELD_VALUES * _size_of(example) / max(1, held_for_example)
        batches = share_of(range(len(data.calls(student))))[:_MOST_CALLS]
        for call in data.part(student, batches, room / 2).calls(student):
            room -= _size_of(call)
            if room >= 0:
                calls.append(call)
    if calls:
        return calls
    is_blank = any(x.is_floating_point() and not x.any() for x in tensors_in(example))
    with isolated(seed=0):
        return [example.perturbed() if is_blank else example]


def _size_of(call: Call) -> int:
    return sum(x.numel() for x in tensors_in(call))


def _calls_by_graph(student: Captured, calls: list[Call]) -> dict[Captured, list[Call]]:
    if not any(prefix for prefix, _ in regions(student)):
        return {student: calls}
    received: dict[Captured, list[Call]] = defaultdict(list)

    def record(graph: Captured, call: Call) -> Any:
        if len(received[graph]) < len(calls):
            received[graph].append(call.copy())
        return analysis.run(graph, call)

    with redirected(student, record):
        for call in calls:
            call.on(student)
    return received


def _take_same_inputs(graph: Captured, original: Captured) -> bool:
    """A pass may have pruned the channels that one graph hands to the next."""
    ours, theirs = ([op.shape for op in ops(each) if op.node.op == "placeholder"] for each in (graph, original))
    return len(ours) == len(theirs) and (graph.example is None or graph.example.is_accepted_by(original))


def _ties_help(student: Captured, model: Captured, call: Call) -> bool:
    """Each graph was tied on its own inputs, which is wrong if a pass changed the basis between two graphs."""
    expected = call.dry_run(model)
    evaluator = TiedEvaluator(ties_by_graph(student, model))
    with redirected(student, lambda graph, inputs: analysis.run(graph, inputs, evaluate=evaluator)):
        with_ties = call.dry_run(student)
    return _error(with_ties, expected) <= max(_error(call.dry_run(student), expected), _exact_error(expected))


class _Finder:
    """Ties one graph. Both sides' values are lists with one item for each call."""

    def __init__(self, student: Captured, model: Captured, calls: list[Call]) -> None:
        self._student, self._model, self._calls = student, model, calls
        self._ops = {op.node: op for op in ops(student)}
        self._scalings = scalings_of(student)
        self._ours = _all_values(student, calls)
        self._theirs = _all_values(model, calls)
        self._counterparts: dict[fx.Node, fx.Node] = {}
        self._errors: dict[fx.Node, float] = {}
        """How far each node that has a counterpart is from it."""
        self._replaced: set[fx.Node] = set()
        """The nodes that have the model's tensors in a trial: those that are tied, or are likely to be."""

    def ties(self, is_whole_model: bool) -> dict[str, str]:
        self._find_counterparts()
        output = self._student.graph.output_node()
        self._set_counterpart(output, self._model.graph.output_node())
        if is_whole_model or _correlation(self._ours[output][0], self._target(output, 0)) >= _LEAST_CORRELATION:
            self._replaced.add(output)

        tied = self._replaced & {output}
        for node in sorted(self._counterparts.keys() - {output}, reverse=True):
            if self._errors[node] <= _exact_error(self._ours[node]) or self._passes_trial(node, tied):
                tied.add(node)
                self._replaced.add(node)
            else:
                self._replaced.discard(node)
        labels = labels_of(self._model)
        return {node.name: labels[self._counterparts[node]] for node in sorted(tied)}

    def _target(self, node: fx.Node, number: int) -> Any:
        return self._scalings[node].apply(self._theirs[self._counterparts[node]][number])

    def _set_counterpart(self, node: fx.Node, counterpart: fx.Node) -> None:
        self._counterparts[node] = counterpart
        self._errors[node] = _error(self._ours[node], [self._target(node, each) for each in range(len(self._calls))])

    def _find_counterparts(self) -> None:
        """A node's counterpart has its name, or is the likest of the model's nodes that are gone.

        The student runs once more for this, and goes on from each counterpart that it resembles. Otherwise its errors
        would add up, until late tensors resemble nothing.
        """
        overwritten = overwritten_nodes(self._student)
        ours = [op for op in self._ops.values() if op.node in self._scalings and op.node not in overwritten]
        our_names = _names([op for op in ours if _may_be_tied(op, self._ours) and not is_added(op)])
        their_names = _names([op for op in ops(self._model) if _may_be_tied(op, self._theirs)], beside=self._student)
        namesakes = {name: node for node, name in their_names.items()}
        gone = sorted(their_names.keys() - {namesakes.get(name) for name in our_names.values()})

        def evaluate(graph: Captured, node: fx.Node, values: analysis.Values) -> Any:
            value = analysis.evaluate(graph, node, values)
            if node not in our_names or not isinstance(value, Tensor):
                return value
            namesake = namesakes.get(our_names[node])
            # If a tensor in another basis was replaced earlier, `value` is spoiled, and the student's own value is not.
            versions = [value, self._ours[node][0]]
            counterpart = self._likest(node, versions, namesake, gone)
            if counterpart is None:
                return value
            target = self._scalings[node].apply(self._theirs[counterpart][0])
            resembles = max(_correlation(version, target) for version in versions) >= _LEAST_CORRELATION
            if resembles or counterpart is namesake:
                self._set_counterpart(node, counterpart)
            if not resembles:
                return value
            self._replaced.add(node)
            return target.clone()

        analysis.run(self._student, self._calls[0].copy(), evaluate=seeded(evaluate, 0))

    def _likest(
        self, node: fx.Node, versions: list[Tensor], namesake: fx.Node | None, gone: list[fx.Node]
    ) -> fx.Node | None:
        """The model's node of the same shape that is nearest to any version of the node's first value."""
        options = gone if namesake is None else [namesake, *gone]
        shapes = _shapes(self._ours[node])
        alike = [each for each in options if _shapes(self._theirs[each]) == shapes]
        if not alike or any(version.shape != shapes[0] for version in versions):
            return None
        if len(alike) == 1:
            return alike[0]
        ours = torch.stack([_sample(version) for version in versions])
        theirs = torch.stack([_sample(self._scalings[node].apply(self._theirs[each][0])) for each in alike])
        distances = (theirs[:, None] - ours).nan_to_num(0).square().sum(2).amin(1)
        if alike[0] is namesake:
            distances[0] *= _NAMESAKES_SHARE
        return alike[int(distances.argmin())]

    def _passes_trial(self, node: fx.Node, tied: set[fx.Node]) -> bool:
        """Whether the next tied tensors come nearer to the model's when `node` has the model's tensor."""
        stretch = _stretch_after(node, tied)
        ends = [each for each in stretch if each in tied and _floats(self._ours[each])]
        if not ends:  # Only decisions follow, such as an argmax.
            return node in self._replaced
        numbers = range(len(self._calls))
        results = [self._run_stretch(node, stretch, tied, number) for number in numbers]
        after = sum(
            _error([values[end] for values in results], [self._target(end, number) for number in numbers])
            for end in ends
        )
        before = sum(self._errors[end] for end in ends)
        return after < before and before > _exact_error(self._ours[node])

    def _run_stretch(
        self, node: fx.Node, stretch: list[fx.Node], tied: set[fx.Node], number: int
    ) -> dict[fx.Node, Any]:
        computed = {node: self._target(node, number)}

        def value_of(source: fx.Node) -> Any:
            if source in computed and source not in tied:
                return computed[source]
            if source in self._replaced:
                return self._target(source, number)
            if is_added(self._ops[source]):
                return run(source)
            return self._ours[source][number]

        def run(each: fx.Node) -> Any:
            inputs = {source.name: value_of(source) for source in each.all_input_nodes if source.op != "get_attr"}
            if self._ops[each].writes_in_place:
                inputs = map_tensors(torch.clone, inputs)
            return seeded(analysis.evaluate, number)(self._student, each, inputs)

        for each in stretch:
            computed[each] = run(each)
        return computed


def _stretch_after(start: fx.Node, tied: set[fx.Node]) -> list[fx.Node]:
    """The nodes that are computed from `start`, up to the first few tied nodes."""
    passing_on = {start}
    stretch: list[fx.Node] = []
    node = start
    while node.op != "output" and len(stretch) - len(passing_on) + 1 < _TIED_TENSORS_PER_TRIAL:
        node = node.next
        if not passing_on.isdisjoint(node.all_input_nodes) and not reads_only_size(node):
            stretch.append(node)
            if node not in tied:
                passing_on.add(node)
    return stretch


def _all_values(graph: Captured, calls: list[Call]) -> dict[fx.Node, list[Any]]:
    """Each value as its node gave it, before any write in place."""
    values: dict[fx.Node, list[Any]] = defaultdict(list)
    overwritten = overwritten_nodes(graph)

    def keep(node: fx.Node, value: Any) -> None:
        values[node].append(map_tensors(torch.clone, value) if node in overwritten else value)

    for number, call in enumerate(calls):
        analysis.run(graph, call.copy(), keep, seeded(analysis.evaluate, number))
    return values


def _may_be_tied(op: Op, values: dict[fx.Node, list[Any]]) -> bool:
    value = values[op.node][0]
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return is_float and op.node.op.startswith("call_") and not op.is_constant


def _names(found: list[Op], beside: Captured | None = None) -> dict[fx.Node, str]:
    """Names that survive the passes that leave an op alone.

    If the student `beside` has taken a BatchNorm into its layer, the norm's result has the layer's name.
    """
    kept = {op.path for op in ops(beside) if not isinstance(op.module, QuantLayer)} if beside else set()
    counts: Counter[str] = Counter()
    names: dict[fx.Node, str] = {}
    for op in found:
        stem = op.node.name if op.module is None else op.path
        names[op.node] = f"{stem}#{counts[stem]}"
        counts[stem] += 1
        layer = op.source if beside is not None and op.kind == "batch_norm" and op.path not in kept else None
        if layer and layer.is_layer and layer.node in names and readers(layer.node) == [op.node]:
            names[op.node] = names.pop(layer.node)
    return names


def _shapes(values: list[Tensor]) -> list[torch.Size]:
    return [x.shape for x in values]


def _floats(value: Any) -> list[Tensor]:
    parts = value if isinstance(value, list) else [value]
    return [x for part in parts for x in tensors_in(without_caches(part)) if x.is_floating_point()]


def _sample(x: Tensor) -> Tensor:
    if x.numel() <= _COMPARED_VALUES:
        return x.flatten().float()
    picked = torch.randint(x.numel(), (_COMPARED_VALUES,), generator=torch.Generator().manual_seed(0), device="cpu")
    return x.take(picked.to(x.device)).float()


def _error(actual: Any, expected: Any) -> float:
    """The squared error, as a share of the energy of `expected`."""
    noise = Noise().add(_floats(expected), _floats(actual))
    if not noise.signal:
        return math.inf if noise.noise else 0.0
    return noise.noise / noise.signal


def _exact_error(value: Any) -> float:
    return max([_EXACT_ERROR, *((_EXACT_EPSILONS * torch.finfo(x.dtype).eps) ** 2 for x in _floats(value))])


def _correlation(actual: Any, expected: Any) -> float:
    """It is zero if the shapes differ, or if either side is constant."""
    ours, theirs = _floats(actual), _floats(expected)
    if not ours or _shapes(ours) != _shapes(theirs):
        return 0.0
    pair = torch.stack([torch.cat([_sample(x) for x in side]) for side in (ours, theirs)])
    pair = pair[:, pair.isfinite().all(0)]
    return float(pair.corrcoef()[0, 1].nan_to_num(0)) if pair.shape[1] > 1 else 0.0
