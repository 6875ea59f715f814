"""Walks one graph of the student and the same graph of its teacher through the data, side by side."""

import copy
from collections import Counter
from collections.abc import Iterable, Sequence

from torch import nn

from fxquant.distillation.blocks import is_model_layer, split_before
from fxquant.distillation.cache import Cache, Shelf
from fxquant.distillation.journal import Journal
from fxquant.distillation.moments import Moments
from fxquant.distillation.solver import solve
from fxquant.distillation.streams import FixedWeights, progress
from fxquant.graph.analysis import Segment, Values, evaluate
from fxquant.graph.module import Captured, fetch
from fxquant.graph.ops import Op, ops
from fxquant.nn import QuantLayer, quantizers_off


class Run:
    """A run of nodes that student and teacher both compute, each from values of its own."""

    def __init__(self, run: Sequence[Op]) -> None:
        self._segment = Segment(op.node for op in run)
        self._writes = any(op.node.meta.get("writes") for op in run)

    def __call__(self, graph: Captured, values: Values, step: FixedWeights) -> Values:
        own = copy.deepcopy(values) if self._writes else values  # deepcopy keeps views
        return self._segment.run(graph, own, step=step)

    def advance(self, graph: Captured, shelf: Shelf) -> None:
        """Take each batch on the shelf through the run."""
        step = FixedWeights()
        shelf.update(lambda values: self(graph, values, step))


class Pair:
    """A shelf holds, for each batch, the live values of the student and those of the teacher."""

    def __init__(self, student: Captured, teacher: Captured, cache: Cache, journal: Journal) -> None:
        self.student, self.teacher, self.cache, self.journal = student, teacher, cache, journal
        self.layer_calls = Counter(op.module for op in ops(student) if is_model_layer(op))
        self._pending: dict[QuantLayer, tuple[Moments, int]] = {}

    def solve(
        self,
        stage: str,
        nodes: Sequence[Op],
        layers: Iterable[Op],
        batches: Iterable[tuple[Values, Values]],
        thoroughly: bool = False,
    ) -> None:
        """Solve the `layers` among `nodes` in turn, each on what the layers before it, already solved, give."""
        starts, shelf = {op.node for op in layers}, Shelf(self.cache, batches)
        runs = split_before(nodes, starts)
        for part in progress(runs, "solving layers"):
            is_waiting = part[0].node in starts and not self._solve_layer(stage, part[0], shelf, thoroughly)
            if part is runs[-1]:
                break
            run, step = Run(part), FixedWeights()
            pairs = ((run(self.student, ours, step), run(self.teacher, theirs, step)) for ours, theirs in shelf.drain())
            # A shared layer is solved at its last call. Until then, later layers must not learn its present error.
            with quantizers_off(part[0].module.weight_quantizer if is_waiting else nn.Module()):
                shelf = Shelf(self.cache, pairs)
        shelf.clear()

    def _solve_layer(self, stage: str, op: Op, shelf: Shelf, thoroughly: bool) -> bool:
        layer, source, team = op.module, op.operands[0], self.journal.team
        rows, bias = fetch(self.teacher, op.path).float_rows()
        calls = self.layer_calls[layer]
        waiting = self._pending.pop(layer, None)
        moments, seen = waiting or (Moments(layer.geometry, rows, team.total(len(shelf)) * calls, thoroughly), 0)
        is_last = seen + 1 == calls

        def work() -> None:
            for ours, theirs in shelf:
                x = evaluate(self.student, source, ours) if source.op == "get_attr" else ours[source.name]
                moments.add(x, theirs.get(source.name) if calls == 1 else None)
            if is_last:
                moments.finish(team)
                solve(layer, moments, bias, thoroughly)

        name = f"{stage}-{op.node.name}"
        if is_last:
            self.journal.stage(name, [layer.weight_quantizer], work)
        else:
            with self.journal.seeded(name):
                work()
            self._pending[layer] = (moments, seen + 1)
        return is_last
