"""Takes the data through a graph of the student and through the same graph of its teacher, a stretch at a time."""

import functools
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from torch import fx

from fxquant.graph.analysis import Segment, Values, bind
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured
from fxquant.graph.nodes import Assemble
from fxquant.graph.ops import Op
from fxquant.running.cache import Cache, Cached
from fxquant.running.evaluator import Evaluator
from fxquant.running.heap import trimming
from fxquant.running.outputs import Outputs

Calls = Callable[[int], Call]


class Stream:
    """The values that are alive in one graph, for each batch. A batch goes only as far as it has been asked to.

    So each node runs at most once on each, and one that early layers do not need passes them all in one go.
    A position counts the nodes that have run. Those in `in_float` run with their quantizers off.
    """

    def __init__(
        self,
        graph: Captured,
        cache: Cache,
        start: Callable[[int], Values],
        first: int,
        in_float: Collection[fx.Node],
        outputs: Outputs | None = None,
    ) -> None:
        self.graph, self.cache, self.in_float = graph, cache, in_float
        self._nodes, self._start, self._first = list(graph.graph.nodes), start, first
        self._outputs = outputs or Outputs(graph, trusts_python=True)
        self._held: dict[int, tuple[int, Cached]] = {}
        self.unfinished: Collection[int] = ()
        """Batches whose outputs nobody will ask for. They drop what only waits to be returned, such as a cache."""

    @functools.cached_property
    def _last_uses(self) -> dict[str, int]:
        """For each value, the last position at which a node makes it or computes with it."""
        result: dict[str, int] = {}
        for position, node in enumerate(self._nodes):
            is_packing = isinstance(Op(self.graph, node).module, Assemble) and node.next.op == "output"
            if node.op != "output" and not is_packing:
                result |= dict.fromkeys((each.name for each in (node, *node.all_input_nodes)), position)
        return result

    def at(self, position: int, batches: Iterable[int]) -> Iterator[Values]:
        evaluator, segments = Evaluator(in_float=self.in_float), dict[int, Segment]()
        idle = {name for name, last_use in self._last_uses.items() if last_use < position} if self.unfinished else ()
        for batch in trimming(batches):
            reached, cached = self._held.get(batch, (self._first, None))
            if cached and reached == position:
                yield self.cache.get(cached)
                continue
            segments[reached] = segments.get(reached) or Segment(self._nodes[reached:position], self._outputs.nodes)
            values = self.cache.take(cached) if cached else self._start(batch)
            values = segments[reached].run(self.graph, values, evaluate=evaluator.on(batch))
            needed = {name: x for name, x in values.items() if name not in idle} if batch in self.unfinished else values
            self._held[batch] = (position, self.cache.put(needed))
            yield values

    def advance(self, position: int, batches: Iterable[int]) -> None:
        deque(self.at(position, [batch for batch in batches if self._held.get(batch, [None])[0] != position]), 0)

    def one(self, position: int, batch: int) -> Values:
        return next(self.at(position, [batch]))

    def outputs(self, batches: Iterable[int]) -> Iterator[Any]:
        return map(self._outputs.among, self.at(len(self._nodes), batches))

    def fork(self, position: int) -> "Stream":
        """One that goes on from `position`, while this one waits there."""
        return Stream(
            self.graph, self.cache, lambda batch: self.one(position, batch), position, self.in_float, self._outputs
        )

    def close(self) -> None:
        while self._held:
            self.cache.release(self._held.popitem()[1][1])


class Sweep(NamedTuple):
    """The teacher has the student's graph, and may be the student itself: it computes in float."""

    student: Stream
    teacher: Stream

    @staticmethod
    def over(students: Calls, teachers: Calls, student: Captured, teacher: Captured, cache: Cache) -> "Sweep":
        return Sweep(
            Stream(student, cache, lambda batch: bind(student, students(batch)), 0, ()),
            Stream(teacher, cache, lambda batch: bind(student, teachers(batch)), 0, set(teacher.graph.nodes)),
        )

    def fork(self, position: int) -> "Sweep":
        return Sweep(self.student.fork(position), self.teacher.fork(position))

    def close(self) -> None:
        self.student.close()
        self.teacher.close()
