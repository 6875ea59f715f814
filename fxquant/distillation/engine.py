"""Walks the student and its teacher through the data side by side, one block at a time."""

import copy
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.distillation.blocks import after_layers, chosen_blocks, find_blocks, is_model_layer, split_before
from fxquant.distillation.cache import MEMORY_BUDGET, Cache, Shelf
from fxquant.distillation.data import Batches
from fxquant.distillation.moments import Moments
from fxquant.distillation.solver import solve
from fxquant.distillation.streams import FixedWeights, calls_by_graph, progress, stateless
from fxquant.distillation.trainer import Loss, Snapshot, train
from fxquant.errors import DataError
from fxquant.graph import analysis
from fxquant.graph.analysis import Segment, Values, bind, evaluate
from fxquant.graph.calls import Call
from fxquant.graph.layers import widened
from fxquant.graph.module import Captured, fetch, regions
from fxquant.graph.ops import Op, ops
from fxquant.graph.trees import Noise, tensors_in
from fxquant.nn import QuantLayer, quantizers_off

EFFORTS = ("fast", "thorough")
STEPS = 200
_JUDGED_BATCHES = 4


def distill_in_place(
    student: Captured,
    teacher: Captured,
    data: Batches,
    effort: str = "fast",
    blocks: Iterable[Any] = (),
    loss: Loss | None = None,
    steps: int = STEPS,
    memory: int = MEMORY_BUDGET,
) -> None:
    """`teacher` has the student's graph, with its quantizers off. Only the student's quantizers change."""
    chosen = chosen_blocks(student, blocks)
    paths = {graph: prefix for prefix, graph in regions(teacher)}
    with closing(Cache(memory)) as cache, torch.no_grad(), stateless(student), stateless(teacher):
        for graph, calls in calls_by_graph(teacher, data, cache).items():
            pair = _Pair(fetch(student, paths[graph]), graph, calls, cache)
            if len(calls) and any(map(is_model_layer, ops(pair.student))):
                pair.fast() if effort == "fast" else pair.thorough(chosen, loss, steps)


def output_error(student: Any, teacher: Any, calls: Iterable[Call], loss: Loss | None = None) -> float:
    results = ((call.on(student), call.on(teacher)) for call in calls)
    return sum(
        float(_summed(loss, ours, theirs)) if loss else Noise().add(theirs, ours).noise for ours, theirs in results
    )


class _Run:
    """A run of nodes that student and teacher both compute, each from values of its own."""

    def __init__(self, run: Sequence[Op]) -> None:
        self.ops = run
        self._segment = Segment(op.node for op in run)
        self._writes = any(op.node.meta.get("writes") for op in run)

    def __call__(self, graph: Captured, values: Values, step: FixedWeights) -> Values:
        own = copy.deepcopy(values) if self._writes else values  # deepcopy keeps views
        return self._segment.run(graph, own, step=step)


class _Pair:
    """One graph of the student and the same graph of the teacher. A shelf holds both's live values per batch."""

    def __init__(self, student: Captured, teacher: Captured, calls: Shelf, cache: Cache) -> None:
        self.student, self.teacher, self.calls, self.cache = student, teacher, calls, cache
        self.everything = range(len(calls))
        self.layer_calls = Counter(op.module for op in ops(student) if is_model_layer(op))
        self.pending: dict[QuantLayer, tuple[Moments, int]] = {}

    def fast(self) -> None:
        judged = self.everything[:: -(-len(self.calls) // _JUDGED_BATCHES)]
        before, error = Snapshot(self.student), self._error(judged)
        self._solve(ops(self.student), self._inputs(self.everything)).clear()
        if not self._error(judged) <= error:
            before.restore()

    def thorough(self, chosen: dict[fx.Node, int], loss: Loss | None, steps: int) -> None:
        if len(self.calls) < 2:
            raise DataError("effort='thorough' holds data out, so it needs at least two samples or batches")
        held_out = self.everything[len(self.calls) // 16 :: 8]
        training = [index for index in self.everything if index not in held_out]
        # The closed form on all the data has seen the held-out batches; the fair rival is the one that has not.
        start, start_error = Snapshot(self.student), self._error(held_out, loss)
        self._solve(ops(self.student), self._inputs(training)).clear()
        rival = min(start_error, self._error(held_out, loss))
        shelf = self._inputs(self.everything)
        for block in progress(find_blocks(self.student, chosen), "distilling blocks"):
            own = [op for op in block if self.layer_calls[op.module] <= 1]  # a shared layer serves other blocks too
            self._solve(block, Shelf(self.cache, (shelf[index] for index in training)), shared=False).clear()
            self._train_block(_Run(block), own, shelf, training, held_out, loss, steps)
            shelf = self._advance(_Run(block), shelf)
        outputs = Shelf(self.cache, (theirs[self.student.graph.output_node().name] for _, theirs in shelf.drain()))
        modules = list(dict.fromkeys(op.module for op in ops(self.student) if op.module is not None))

        def end_to_end(index: int, step: FixedWeights) -> Tensor:
            ours = analysis.run(self.student, self.calls[index].copy(), step=step)
            return _summed(loss or _squared_error, ours, outputs[index])

        train(modules, end_to_end, training, held_out, max(steps // 4, 1), rounding=False)
        outputs.clear()
        if not self._error(held_out, loss) < rival:
            start.restore()
            self.fast()

    def _inputs(self, indices: Iterable[int]) -> Shelf:
        bound = (bind(self.student, self.calls[index]) for index in indices)
        return Shelf(self.cache, ((values, values) for values in bound))

    def _advance(self, run: _Run, shelf: Shelf) -> Shelf:
        step = FixedWeights()
        pairs = ((run(self.student, ours, step), run(self.teacher, theirs, step)) for ours, theirs in shelf.drain())
        return Shelf(self.cache, pairs)

    def _solve(self, nodes: Sequence[Op], shelf: Shelf, shared: bool = True) -> Shelf:
        """Solve each layer in turn on what the layers before it, already solved, give."""
        layers = {op.node for op in nodes if is_model_layer(op) and (shared or self.layer_calls[op.module] == 1)}
        runs = split_before(nodes, layers)
        for run in progress(runs, "solving layers"):
            is_waiting = run[0].node in layers and not self._solve_layer(run[0], shelf)
            if run is runs[-1]:
                break
            # A shared layer is solved at its last call. Until then, later layers must not learn its present error.
            quantizer = run[0].module.weight_quantizer if is_waiting else None
            with quantizers_off(quantizer or nn.Module()):
                shelf = self._advance(_Run(run), shelf)
        return shelf

    def _solve_layer(self, op: Op, shelf: Shelf) -> bool:
        layer, source = op.module, op.operands[0]
        rows, bias = fetch(self.teacher, op.path).float_rows()
        calls = self.layer_calls[layer]
        is_first = layer not in self.pending
        moments, seen = (Moments(layer.geometry, rows, len(shelf) * calls), 0) if is_first else self.pending.pop(layer)
        for ours, theirs in shelf:
            x = evaluate(self.student, source, ours) if source.op == "get_attr" else ours[source.name]
            moments.add(x, theirs.get(source.name) if calls == 1 else None)
        if seen + 1 < calls:
            self.pending[layer] = (moments, seen + 1)
            return False
        solve(layer, moments, bias)
        return True

    def _train_block(
        self,
        run: _Run,
        own: list[Op],
        shelf: Shelf,
        training: Sequence[int],
        held_out: Sequence[int],
        loss: Loss | None,
        steps: int,
    ) -> None:
        names = [node.name for node in sorted(after_layers(run.ops))]
        fixed = FixedWeights()
        targets = Shelf(self.cache, (_pick(run(self.teacher, theirs, fixed), names) for _, theirs in shelf))

        def loss_on(index: int, step: FixedWeights) -> Tensor:
            ours = _pick(run(self.student, shelf[index][0], step), names)
            return _summed(loss or _squared_error, ours, targets[index])

        modules = list(dict.fromkeys(op.module for op in own if op.module is not None))
        train(modules, loss_on, training, held_out, steps, rounding=True)
        train(modules, loss_on, training, held_out, max(steps // 4, 1), rounding=False)
        targets.clear()

    def _error(self, indices: Iterable[int], loss: Loss | None = None) -> float:
        return output_error(self.student.forward, self.teacher.forward, (self.calls[index] for index in indices), loss)


def _pick(values: Values, names: list[str]) -> list[Any]:
    return [values[name] for name in names if name in values]


def _summed(loss: Loss, ours: Any, theirs: Any) -> Tensor:
    pairs = zip(tensors_in(ours), tensors_in(theirs), strict=False)
    return sum((loss(a, b) for a, b in pairs if a.is_floating_point() and a.shape == b.shape), torch.zeros(()))


def _squared_error(ours: Tensor, theirs: Tensor) -> Tensor:
    """Relative to the tensor's own energy, so that outputs of different magnitudes all count."""
    ours, theirs = widened(ours), widened(theirs)
    if not theirs.sum().isfinite():  # a masked score
        ours, theirs = ours.where(theirs.isfinite(), 0), theirs.where(theirs.isfinite(), 0)
    return nn.functional.mse_loss(ours, theirs, reduction="sum") / theirs.flatten().dot(theirs.flatten()).clamp(
        min=1e-20
    )
