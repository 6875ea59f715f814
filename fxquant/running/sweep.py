"""Takes the data through a graph of the student and through the same graph of its teacher, a stretch at a time."""

import functools
import itertools
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from typing import NamedTuple

from torch import Tensor, fx

from fxquant.graph.analysis import Segment, Values, bind
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured
from fxquant.graph.nodes import Assemble
from fxquant.graph.ops import Op
from fxquant.running.cache import Cache, Cached
from fxquant.running.heap import trimming
from fxquant.running.outputs import Outputs
from fxquant.running.paired import PairedRun, Side, may_draw, seeded

Calls = Callable[[int], Call]
"""Gives the call of a batch, by its number."""


class _Waiting(NamedTuple):
    """Where a batch has stopped, and the values that are alive there."""

    position: int
    values: Cached


class Stream:
    """The values that are alive in one side's graph, for each batch. A position counts the nodes that have run.

    A batch goes only as far as it has been asked to. So each node runs at most once on each batch, and a batch that
    early layers do not need passes them all in one go. `start` gives a batch's values at the position `first`.
    """

    def __init__(
        self,
        side: Side[Captured],
        cache: Cache,
        start: Callable[[int], Values],
        first: int = 0,
        outputs: Outputs | None = None,
    ) -> None:
        self.graph = side.model
        self.is_tied = bool(side.ties)
        self.in_float: Container[fx.Node] = ()
        """Nodes of a student that run with their quantizers off."""
        self.unfinished: Collection[int] = ()
        """Batches whose outputs nobody will ask for. They drop what only waits to be returned, such as a KV cache."""
        self._side, self._cache = side, cache
        self._start, self._first = start, first
        self._nodes = list(self.graph.graph.nodes)
        self._outputs = outputs or Outputs(self.graph, trusts_python=True)
        self._may_draw = any(may_draw(self.graph, node) for node in self._nodes)
        self._waiting: dict[int, _Waiting] = {}

    def at(self, position: int, batches: Iterable[int]) -> Iterator[Values]:
        """Take each batch as far as `position`, and give a copy of its values there."""
        return self._at(position, batches, self._cache.put, self._cache.get)

    def peek(self, position: int, batches: Iterable[int]) -> Iterator[Values]:
        """As `at`, without the copy. The caller must not write to the values, nor keep them once the batch goes on."""
        return self._at(position, batches, self._cache.adopt, self._cache.peek)

    def _at(
        self, position: int, batches: Iterable[int], store: Callable[[Values], Cached], load: Callable[[Cached], Values]
    ) -> Iterator[Values]:
        evaluator = self._side.evaluator(self.in_float, kept={*self._outputs.nodes, *self._alive_at(position)})
        only_returned = self._only_returned(position) if self.unfinished else set()

        @functools.cache
        def segment_from(reached: int) -> Segment:
            return Segment(self._nodes[reached:position], self._outputs.nodes)

        for batch in trimming(batches):
            if self._waits_at(position, batch):
                yield load(self._waiting[batch].values)
                continue
            reached, values = self._take(batch)
            evaluate = seeded(evaluator, batch) if self._may_draw else evaluator
            values = segment_from(reached).run(self.graph, values, evaluate=evaluate)
            needed = values
            if batch in self.unfinished:
                needed = {name: x for name, x in values.items() if name not in only_returned}
            self._waiting[batch] = _Waiting(position, store(needed))
            yield values

    def advance(self, position: int, batches: Iterable[int]) -> None:
        for _ in self.peek(position, [batch for batch in batches if not self._waits_at(position, batch)]):
            pass

    def one(self, position: int, batch: int) -> Values:
        return next(self.at(position, [batch]))

    def outputs(self, batches: Iterable[int]) -> Iterator[dict[str, Tensor]]:
        return map(self._outputs.among, self.at(len(self._nodes), batches))

    def fork(self, position: int) -> "Stream":
        """A stream that goes on from `position`, while this stream waits there."""
        fork = Stream(self._side, self._cache, functools.partial(self.one, position), position, self._outputs)
        fork.in_float = self.in_float
        return fork

    def close(self) -> None:
        while self._waiting:
            _, waiting = self._waiting.popitem()
            self._cache.release(waiting.values)

    def _waits_at(self, position: int, batch: int) -> bool:
        return batch in self._waiting and self._waiting[batch].position == position

    def _take(self, batch: int) -> tuple[int, Values]:
        """The position that a batch has reached and its values there, which leave the cache."""
        if batch not in self._waiting:
            return self._first, self._start(batch)
        position, values = self._waiting.pop(batch)
        return position, self._cache.take(values)

    def _alive_at(self, position: int) -> Iterator[fx.Node]:
        """The nodes that have run, and whose values a later node will read."""
        return itertools.compress(self._nodes, map(position.__le__, self._last_reads[:position]))

    @functools.cached_property
    def _last_reads(self) -> list[int]:
        positions = {node: position for position, node in enumerate(self._nodes)}
        return [max(map(positions.__getitem__, node.users), default=0) for node in self._nodes]

    def _only_returned(self, position: int) -> set[str]:
        """The names of the values that no node from `position` on computes with."""
        return {name for name, last_use in self._last_uses.items() if last_use < position}

    @functools.cached_property
    def _last_uses(self) -> dict[str, int]:
        """For each value, the last position at which a node makes it or computes with it."""
        result: dict[str, int] = {}
        for position, node in enumerate(self._nodes):
            packs_outputs = isinstance(Op(self.graph, node).module, Assemble) and node.next.op == "output"
            if node.op != "output" and not packs_outputs:
                for value in (node, *node.all_input_nodes):
                    result[value.name] = position
        return result


class Sweep(NamedTuple):
    """A stream for each side of a paired run."""

    student: Stream
    teacher: Stream

    @staticmethod
    def over(run: PairedRun, student_calls: Calls, teacher_calls: Calls, cache: Cache) -> "Sweep":
        graph = run.student.model
        return Sweep(
            Stream(run.student, cache, lambda batch: bind(graph, student_calls(batch))),
            Stream(run.teacher, cache, lambda batch: bind(graph, teacher_calls(batch))),
        )

    def fork(self, position: int) -> "Sweep":
        return Sweep(self.student.fork(position), self.teacher.fork(position))

    def close(self) -> None:
        self.student.close()
        self.teacher.close()
