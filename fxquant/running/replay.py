"""Finds what each graph below an opaque module receives once the graphs before it are solved, so that errors carry."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxquant.algorithms.metrics import by_sample
from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.module import OPAQUE, Captured, regions
from fxquant.graph.ops import Op, ops
from fxquant.graph.trees import describe, tensors_in, with_tensors
from fxquant.nn import QuantLayer
from fxquant.running.batches import Batches
from fxquant.running.cache import Cache, Cached, SpillList
from fxquant.running.evaluation import Evaluate
from fxquant.running.float_runs import record_calls, redirected
from fxquant.running.paired import PairedRun, seeded
from fxquant.tracing.tracer import Stop

# Each replay runs the model's Python on all the data. Past these numbers, several graphs share a replay.
_MOST_REPLAYS = 64
_MOST_COSTLY_REPLAYS = 4  # A replay is costly if layers of the model's own graph run again in it.

# If a sample's error has more than this share of its energy, Python has probably chosen other boxes or tokens.
_MOST_ERROR = 0.3


class GraphInputs(NamedTuple):
    """The calls that one graph receives."""

    path: str
    teacher_calls: SpillList
    held_out: list[int]
    """The places of the calls that come from held-out samples."""
    student_calls: SpillList | None = None
    """The same calls with the errors of earlier graphs in them. None if no graph comes earlier."""
    joined: tuple[int, ...] = ()
    """As in `GraphBatches`. It is known only for the whole model's graph."""


def inputs_by_graph(run: PairedRun, data: Batches, cache: Cache) -> Iterator[GraphInputs]:
    """In the order in which the graphs finish. The caller solves each graph before it asks for the next."""
    student = run.student.model
    replay = _Replay(run, data, cache)
    most_replays = _MOST_COSTLY_REPLAYS if _has_layer_before_opaque_module(student) else _MOST_REPLAYS
    graphs_per_replay = max(1, math.ceil(len(replay.order) / most_replays))
    for start in range(0, len(replay.order), graphs_per_replay):
        paths = replay.order[start : start + graphs_per_replay]
        student_calls = replay.student_calls(paths) if replay.solved else {}
        for path in paths:
            yield GraphInputs(path, replay.recording.calls[path], replay.held_out(path), student_calls.get(path))
            replay.solved.add(path)
    if not student.is_opaque:
        yield GraphInputs("", data.calls(student), data.held_out(student), joined=data.read_for(student).joined)


def _is_opaque(op: Op) -> bool:
    return op.module is not None and OPAQUE in vars(op.module)


def _has_layer_before_opaque_module(model: Captured) -> bool:
    own = ops(model)
    last_opaque = max((index for index, op in enumerate(own) if _is_opaque(op)), default=0)
    return any(isinstance(op.module, QuantLayer) for op in own[:last_opaque])


class _Replay:
    """Records the teacher's calls once, and runs the student again for each graph that is to be solved."""

    def __init__(self, run: PairedRun, data: Batches, cache: Cache) -> None:
        self.recording = record_calls(run.teacher, data, cache)
        self.order = list(dict.fromkeys(path for order in data.ranks.gather(self.recording.order) for path in order))
        self.solved: set[str] = set()
        self._student, self._data, self._cache = run.student, data, cache
        self._paths = {graph: path for path, graph in regions(run.student.model)}
        self._results: dict[Any, Cached] = {}
        """What solved graphs have returned."""
        self._writers = {path for graph, path in self._paths.items() if any(map(_writes_to_input, ops(graph)))}
        """These graphs must run each time, since their effect is not all in what they return."""

    def held_out(self, path: str) -> list[int]:
        places = self.recording.places[path]
        return [place for batch in self._data.held_out(self._student.model) for place in places[batch]]

    def student_calls(self, paths: list[str]) -> dict[str, SpillList]:
        """For each of the teacher's calls to these graphs, the student's call."""
        unsolved = [op for graph, path in self._paths.items() if path not in self.solved for op in ops(graph)]
        # An opaque module may hold solved graphs, so its quantizers stay on.
        evaluator = self._student.evaluator(in_float={op.node for op in unsolved if not _is_opaque(op)})
        result = {path: SpillList(self._cache) for path in paths}
        for batch, call in enumerate(self._data.calls(self._student.model)):
            places = {path: self.recording.places[path][batch] for path in paths}
            wanted = {(path, number) for path in paths for number in range(len(places[path]))}
            if not wanted:
                continue
            received = self._run_as_far_as(wanted, batch, call, seeded(evaluator, batch))
            for path in paths:
                for number, place in enumerate(places[path]):
                    result[path].append(_where_alike(received.get((path, number)), self.recording.calls[path][place]))
        return result

    def _run_as_far_as(
        self, wanted: set[tuple[str, int]], batch: int, call: Call, evaluate: Evaluate
    ) -> dict[tuple[str, int], Call]:
        """The wanted calls, each by its graph's path and its number among the batch's calls to that graph."""
        received = {}
        counts: Counter[str] = Counter()

        def handle(graph: Captured, call: Call) -> Any:
            path = self._paths[graph]
            number = counts[path]
            counts[path] += 1
            if (path, number) in wanted:
                received[path, number] = call.copy()
                if len(received) == len(wanted):
                    raise Stop
            if path not in self.solved or path in self._writers:
                return analysis.run(graph, call, evaluate=evaluate)
            key = (path, batch, number, *(x.shape for x in tensors_in(call)))
            if key not in self._results:
                self._results[key] = self._cache.put(analysis.run(graph, call, evaluate=evaluate))
            return self._cache.get(self._results[key])

        with redirected(self._student.model, handle), self._student.turn(batch), suppress(Stop):
            call.on(self._student.model)
        return received


def _writes_to_input(op: Op) -> bool:
    if not op.writes_in_place:
        return False
    return any(node.name in op.written_bases for node in op.node.graph.find_nodes(op="placeholder"))


def _where_alike(student_call: Call | None, teacher_call: Call) -> Call:
    """After a decision the two sides' tensors need not correspond, and then the student gets the teacher's."""
    if student_call is None or describe(student_call) != describe(teacher_call):
        return teacher_call
    tensors = []
    for actual, expected in zip(tensors_in(student_call), tensors_in(teacher_call), strict=True):
        if actual.shape != expected.shape or not (actual.is_floating_point() or torch.equal(actual, expected)):
            return teacher_call
        has_float_samples = actual.is_floating_point() and actual.dim() and actual.numel()
        tensors.append(_near_samples(actual, expected) if has_float_samples else expected)
    return with_tensors(teacher_call, tensors)


def _near_samples(actual: Tensor, expected: Tensor) -> Tensor:
    """The student's samples where they are near the teacher's, and the teacher's elsewhere."""
    noise = by_sample(actual - expected).square().sum(1)
    signal = by_sample(expected).square().sum(1)
    is_near = noise <= _MOST_ERROR * signal
    return torch.where(is_near.view(-1, *[1] * (actual.dim() - 1)), actual, expected)
