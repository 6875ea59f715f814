"""What the graphs below an opaque module are given once those before them are solved, so that errors carry."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxquant.algorithms.metrics import by_sample
from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.module import OPAQUE, Captured, regions
from fxquant.graph.ops import ops
from fxquant.graph.trees import describe, tensors_in, with_tensors
from fxquant.nn import QuantLayer
from fxquant.running.batches import Batches
from fxquant.running.cache import Cache, Cached, SpillList
from fxquant.running.evaluator import Evaluator, redirected, run_float
from fxquant.tracing.tracer import Stop

_MOST_REPLAYS = 64
_MOST_COSTLY_REPLAYS = 4  # where layers of the model's own graph run again each time
_MOST_ERROR = 0.3  # of a sample's energy. Past it, Python has probably chosen other boxes or tokens


class Fed(NamedTuple):
    path: str
    teachers: SpillList
    held_out: list[int]
    """The places of the calls that come from held-out samples."""
    students: SpillList | None = None
    """The same calls as the student makes them, if they differ."""


def fed_graphs(student: Captured, teacher: Captured, data: Batches, cache: Cache) -> Iterator[Fed]:
    """In the order in which they finish. The caller solves each before it asks for the next."""
    replay = _Replay(student, teacher, data, cache)
    size = max(1, math.ceil(len(replay.order) / (_MOST_COSTLY_REPLAYS if _leads(student) else _MOST_REPLAYS)))
    for paths in (replay.order[start : start + size] for start in range(0, len(replay.order), size)):
        given = replay.students_calls(paths) if replay.solved else {}
        for path in paths:
            yield Fed(path, replay.teachers[path], replay.held_out(path), given.get(path))
            replay.solved.add(path)
    yield from [] if student.is_opaque else [Fed("", data.calls(student), data.held_out(student))]


def _leads(model: Captured) -> bool:
    """Whether a layer of its own graph comes before an opaque module."""
    modules = [op.module for op in ops(model) if op.module is not None]
    last = max((index for index, module in enumerate(modules) if OPAQUE in vars(module)), default=0)
    return any(isinstance(module, QuantLayer) for module in modules[:last])


class _Replay:
    def __init__(self, student: Captured, teacher: Captured, data: Batches, cache: Cache) -> None:
        self.student, self.data, self.cache, self.solved = student, data, cache, set[str]()
        self._paths = {graph: path for model in (student, teacher) for path, graph in regions(model)}
        self.teachers = {path: SpillList(cache) for path, _ in regions(teacher) if path}
        self._places: dict[str, dict[int, list[int]]] = {path: defaultdict(list) for path in self.teachers}
        """For each graph and batch: where its calls lie among the teacher's."""
        self._results: dict[Any, Cached] = {}
        self._writers = {path for path, graph in regions(student) if any(map(_writes_to_input, graph.graph.nodes))}
        finished, evaluator = dict[str, None](), Evaluator()

        def record(batch: int, graph: Captured, call: Call) -> Any:
            if path := self._paths[graph]:
                self._places[path][batch].append(len(self.teachers[path]))
                self.teachers[path].append(call)
            result = analysis.run(graph, call, evaluate=evaluator)
            finished.setdefault(path)
            return result

        if self.teachers:
            run_float(teacher, data, record, "recording calls")
        self.order = [path for path in dict.fromkeys(x for each in data.ranks.gather(finished) for x in each) if path]

    def held_out(self, path: str) -> list[int]:
        return [place for batch in self.data.held_out(self.student) for place in self._places[path][batch]]

    def students_calls(self, paths: list[str]) -> dict[str, SpillList]:
        """The model's Python runs as far as these graphs. Solved ones give their results from memory."""
        unsolved = (op for path, graph in regions(self.student) if path not in self.solved for op in ops(graph))
        evaluator = Evaluator(in_float={op.node for op in unsolved if OPAQUE not in getattr(op.module, "__dict__", ())})
        result = {path: SpillList(self.cache) for path in paths}
        for batch, call in enumerate(self.data.calls(self.student)):
            wanted = {path: self._places[path][batch] for path in paths}
            given = self._given(batch, call, wanted, evaluator) if any(wanted.values()) else {}
            for path, places in wanted.items():
                for number, teachers in enumerate(self.teachers[path][place] for place in places):
                    result[path].append(_where_alike(given.get((path, number)), teachers))
        return result

    def _given(self, batch: int, call: Call, wanted: dict[str, list[int]], evaluator: Evaluator) -> dict[Any, Call]:
        given, counts = dict[Any, Call](), Counter[str]()

        def handle(graph: Captured, call: Call) -> Any:
            number = counts[path := self._paths[graph]]
            counts[path] += 1
            if number < len(wanted.get(path, ())):
                given[path, number] = call.copy()
                if len(given) == sum(map(len, wanted.values())):
                    raise Stop
            if path not in self.solved or path in self._writers:
                return analysis.run(graph, call, evaluate=evaluator)
            if (key := (path, batch, number, *(x.shape for x in tensors_in(call)))) not in self._results:
                self._results[key] = self.cache.put(analysis.run(graph, call, evaluate=evaluator))
            return self.cache.get(self._results[key])

        with redirected(self.student, handle), suppress(Stop):
            call.on(self.student)
        return given


def _writes_to_input(node: Any) -> bool:
    writes = node.meta.get("writes")
    return bool(writes) and any(each.name in writes for each in node.graph.find_nodes(op="placeholder"))


def _where_alike(students: Call | None, teachers: Call) -> Call:
    """After a decision the two sides' tensors need not correspond, and then the teacher's stand for the student's."""
    if students is None or describe(students) != describe(teachers):
        return teachers
    pairs = list(zip(tensors_in(students), tensors_in(teachers), strict=True))
    if not all(a.shape == b.shape and (a.is_floating_point() or torch.equal(a, b)) for a, b in pairs):
        return teachers
    return with_tensors(
        teachers, [_near_samples(a, b) if a.is_floating_point() and a.dim() and a.numel() else b for a, b in pairs]
    )


def _near_samples(student: Tensor, teacher: Tensor) -> Tensor:
    noise, signal = (by_sample(x).square().sum(1) for x in (student - teacher, teacher))
    return torch.where((noise <= _MOST_ERROR * signal).view(-1, *[1] * (student.dim() - 1)), student, teacher)
