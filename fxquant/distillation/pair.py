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
from fxquant.graph.analysis import Segment, Values, bind, evaluate
from fxquant.graph.calls import Call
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


class Pair:
    """A shelf holds, for each batch, the live values of the student and those of the teacher."""

    def __init__(self, student: Captured, teacher: Captured, cache: Cache, journal: Journal) -> None:
        self.student, self.teacher, self.cache, self.journal = student, teacher, cache, journal
        self.layer_calls = Counter(op.module for op in ops(student) if is_model_layer(op))
        self._pending: dict[QuantLayer, tuple[Moments, int]] = {}

    def inputs(self, calls: Iterable[Call]) -> Shelf:
        bound = (bind(self.student, call) for call in calls)
        return Shelf(self.cache, ((values, values) for values in bound))

    def advance(self, nodes: Sequence[Op], batches: Iterable[tuple[Values, Values]]) -> Shelf:
        run, step = Run(nodes), FixedWeights()
        return Shelf(
            self.cache, ((run(self.student, ours, step), run(self.teacher, theirs, step)) for ours, theirs in batches)
        )

    def solve(self, stage: str, nodes: Sequence[Op], layers: Iterable[Op], shelf: Shelf, used: Sequence[int]) -> None:
        """Solve `layers` in turn, each on what those before it give for the batches `used`. `shelf` is left as it is."""
        starts = {op.node for op in layers}
        runs, own = split_before(nodes, starts), Shelf(self.cache)
        for run in progress(runs, "solving layers"):
            is_first = run is runs[0]
            batches = (shelf[index] for index in used) if is_first else own
            is_waiting = run[0].node in starts and not self._solve_layer(stage, run[0], batches, len(used))
            if run is not runs[-1]:
                # A shared layer is solved at its last call. Until then, later layers must not learn its present error.
                with quantizers_off(run[0].module.weight_quantizer if is_waiting else nn.Module()):
                    own = self.advance(run, (shelf[index] for index in used) if is_first else own.drain())
        own.clear()

    def _solve_layer(self, stage: str, op: Op, batches: Iterable[tuple[Values, Values]], count: int) -> bool:
        layer, source, team = op.module, op.operands[0], self.journal.team
        rows, bias = fetch(self.teacher, op.path).float_rows()
        calls = self.layer_calls[layer]
        moments, seen = self._pending.pop(layer, None) or (Moments(layer.geometry, rows, team.total(count) * calls), 0)
        is_last = seen + 1 == calls

        def work() -> None:
            for ours, theirs in batches:
                x = evaluate(self.student, source, ours) if source.op == "get_attr" else ours[source.name]
                moments.add(x, theirs.get(source.name) if calls == 1 else None)
            if is_last:
                moments.finish(team)
                solve(layer, moments, bias)

        name = f"{stage}-{op.node.name}"
        if is_last:
            self.journal.stage(name, [layer.weight_quantizer], work)
        else:
            with self.journal.seeded(name):
                work()
            self._pending[layer] = (moments, seen + 1)
        return is_last
