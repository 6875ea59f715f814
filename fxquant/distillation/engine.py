"""The order of work in a distillation, and the checks that it never ends worse than it began."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.distillation.augment import augmented, holds_images
from fxquant.distillation.blocks import after_layers, chosen_blocks, find_blocks, is_model_layer
from fxquant.distillation.cache import Cache, Shelf
from fxquant.distillation.data import Batches
from fxquant.distillation.journal import Journal
from fxquant.distillation.losses import error_at_own_gain, output_error, output_loss, summed
from fxquant.distillation.pair import Pair, Run
from fxquant.distillation.plan import Loss, Plan
from fxquant.distillation.streams import FixedWeights, calls_by_graph, progress, stateless
from fxquant.distillation.trainer import Snapshot, Trainer
from fxquant.errors import DataError
from fxquant.graph import analysis
from fxquant.graph.module import Captured, fetch
from fxquant.graph.ops import Op, all_ops, ops
from fxquant.graph.state import own_attributes
from fxquant.graph.trees import describe, fingerprint
from fxquant.nn import Quantizer

_JUDGED_BATCHES = 4
_HELD_OUT_VARIATIONS = 3  # a few uncertain samples decide a KL divergence, so it needs many draws of the noise


def distill_in_place(student: Captured, teacher: Captured, data: Batches, plan: Plan) -> None:
    """`teacher` has the student's graph, with its quantizers off."""
    chosen = chosen_blocks(student, plan.blocks)
    journal = Journal(plan.checkpoint, data.team, lambda: _settings(student, teacher, data, plan, chosen))
    with closing(Cache(plan.memory)) as cache, torch.no_grad(), stateless(student), stateless(teacher):
        for number, (path, graph, calls) in enumerate(calls_by_graph(teacher, data, cache)):
            pair = Pair(fetch(student, path), graph, cache, journal)
            if data.team.total(len(calls)) and pair.layer_calls:
                job = _Job(f"graph{number}", pair, calls, plan, chosen)
                (job.only_blocks if plan.only_blocks else job.fast if plan.effort == "fast" else job.thorough)()
        data.team.follow_first(
            *(x for module in _quantizers(student) for x in (*module.parameters(), *module.buffers()))
        )


def _settings(
    student: Captured, teacher: Captured, data: Batches, plan: Plan, chosen: dict[fx.Node, int]
) -> dict[str, Any]:
    """All that the stages are computed from. Results on one batch stand for the code of leaves, hooks and formats."""

    def behaviour(model: Captured) -> list[str]:
        results = [call.rehearse(model) for call in itertools.islice(data.calls(student), 1)]
        return data.team.gather(fingerprint([*model.parameters(), *model.buffers(), results]))

    return {
        "data": data.team.gather(fingerprint(data.calls(student))),
        "model": behaviour(teacher),
        "student": [behaviour(student), [describe(own_attributes(quantizer)) for quantizer in _quantizers(student)]],
        "graph": [f"{op} {op.node.all_input_nodes}" for op in all_ops(student)],
        "effort": plan.effort,
        "blocks": [[node.name, number] for node, number in chosen.items()],
        "loss": _code_of(plan.loss),
        "steps": plan.steps,
    }


def _code_of(loss: Any) -> Any:
    """What a function, a partial, a method or a module runs, with the plain settings that it holds."""
    if isinstance(loss, CodeType):
        return [loss.co_code.hex(), loss.co_names, [_code_of(constant) for constant in loss.co_consts]]
    if isinstance(loss, partial):
        return [_code_of(loss.func), describe((loss.args, loss.keywords))]
    if isinstance(loss, torch.nn.Module):
        return [_code_of(loss.forward), repr(loss)]
    if code := getattr(loss, "__code__", None) or getattr(type(loss).__call__, "__code__", None):
        return _code_of(code)
    return getattr(loss, "__qualname__", None) or describe(loss)


def _quantizers(student: Captured) -> list[Quantizer]:
    return [module for module in student.modules() if isinstance(module, Quantizer)]


class _Job:
    """The distillation of one graph on the calls that it receives. Each public method is one order of work."""

    def __init__(self, name: str, pair: Pair, calls: Shelf, plan: Plan, chosen: dict[fx.Node, int]) -> None:
        self.name, self.pair, self.calls, self.plan, self.chosen = name, pair, calls, plan, chosen
        self.student, self.journal, self.team = pair.student, pair.journal, pair.journal.team
        self.layers = [op for op in ops(self.student) if is_model_layer(op)]
        counts = self.team.gather(len(calls))
        self.count, first = sum(counts), sum(counts[: self.team.rank])
        self.everything = range(len(calls))
        self.held_out = [index for index in self.everything if (first + index) % 8 == min(self.count // 16, 7)]
        self.training = [index for index in self.everything if index not in self.held_out or self.count == 1]

    def fast(self) -> None:
        stride = math.ceil(self.count / (_JUDGED_BATCHES if self.count >= 32 else 2))
        with _undone_unless_better(_quantizers(self.student), self._judge(self.calls, self.everything[::stride])):
            self._solve("fast", self.layers, self.everything)

    def thorough(self) -> None:
        if self.count < 2:
            raise DataError("effort='thorough' holds data out, so it needs at least two samples or batches")
        pool = Shelf(self.pair.cache, self.calls)
        training = self._varied(pool, self.training, 1)
        held_out = self._varied(pool, self.held_out, _HELD_OUT_VARIATIONS)
        error, trainer = self._judge(pool, held_out), Trainer(training, held_out, self.plan, self.team)
        start, rival = Snapshot([self.student]), error()
        # The closed form on all the data would have seen the held-out batches; this one is a fair rival.
        self._solve("start", self.layers, self.training)
        rival, ours, theirs = min(rival, error()), self._bound(pool), self._bound(pool)
        for stage, block in self._blocks():
            own = [op for op in block if self.pair.layer_calls[op.module] == 1]
            self.pair.solve(stage, block, own, ((ours[i], theirs[i]) for i in training), thoroughly=True)
            self._cross(stage, block, ours, theirs, trainer)
        self._end_to_end(pool, theirs, trainer)
        is_better = error() < rival
        for shelf in (pool, ours, theirs):
            shelf.clear()
        if not is_better:
            start.restore()
            self.fast()

    def only_blocks(self) -> None:
        error = self._judge(self.calls, self.held_out)
        with _undone_unless_better(_quantizers(self.student), error):
            self._solve("start", [op for op in self.layers if op.node in self.chosen], self.training)
        trainer = Trainer(self.training, self.held_out, self.plan, self.team)
        ours, theirs = self._bound(self.calls), self._bound(self.calls)
        with _undone_unless_better([self.student], error):
            for stage, block in self._blocks():
                is_chosen = any(op.node in self.chosen for op in block)
                self._cross(stage, block, ours, theirs, trainer if is_chosen else None)
        for shelf in (ours, theirs):
            shelf.clear()

    def _judge(self, calls: Shelf, indices: Sequence[int]) -> Callable[[], float]:
        """A function that gives the student's present error on these batches."""
        teacher = FixedWeights().running(self.pair.teacher)
        answers = Shelf(self.pair.cache, (calls[index].on(teacher) for index in indices))

        def error() -> float:
            student = FixedWeights().running(self.student)
            pairs = zip((calls[index].on(student) for index in indices), answers, strict=True)
            return self.team.total(output_error(pairs, self.plan.loss))

        return error

    def _solve(self, stage: str, layers: list[Op], used: Sequence[int]) -> None:
        bound = (analysis.bind(self.student, self.calls[index]) for index in used)
        self.pair.solve(f"{self.name}-{stage}", ops(self.student), layers, ((values, values) for values in bound))

    def _varied(self, pool: Shelf, indices: Sequence[int], times: int) -> list[int]:
        """Add variations of these batches to the pool, if they are images. Returns the indices of both."""
        first = len(pool)
        if "stands_for" not in self.student.meta and len(self.layers[0].module.geometry.kernel) == 2:
            with self.journal.seeded(f"{self.name}-pool{times}"):
                for call in filter(holds_images, (pool[index] for index in indices for _ in range(times))):
                    pool.append(augmented(call))
        return [*indices, *range(first, len(pool))]

    def _bound(self, calls: Shelf) -> Shelf:
        return Shelf(self.pair.cache, (analysis.bind(self.student, call) for call in calls))

    def _blocks(self) -> Iterator[tuple[str, list[Op]]]:
        found = progress(find_blocks(self.student, self.chosen), "distilling blocks")
        return ((f"{self.name}-block{number}", block) for number, block in enumerate(found))

    def _cross(self, stage: str, block: list[Op], ours: Shelf, theirs: Shelf, trainer: Trainer | None) -> None:
        """Take the teacher's values through the block, train it on them, and take the student's through."""
        names, run = [node.name for node in sorted(after_layers(block))], Run(block)
        modules = _modules(op for op in block if self.pair.layer_calls[op.module] <= 1)  # a shared one serves others
        loss = self.plan.loss or (output_loss if block[-1].node.op == "output" else error_at_own_gain)

        def loss_on(loss: Loss, index: int, step: FixedWeights) -> Tensor:
            sides = run(self.student, ours[index], step), theirs[index]
            return summed(loss, *([values[name] for name in names if name in values] for values in sides))

        run.advance(self.pair.teacher, theirs)
        if trainer:
            self._train(f"{stage}-trained", trainer, modules, loss, loss_on, rounding=True)
        run.advance(self.student, ours)

    def _end_to_end(self, pool: Shelf, theirs: Shelf, trainer: Trainer) -> None:
        def loss_on(loss: Loss, index: int, step: FixedWeights) -> Tensor:
            ours = analysis.run(self.student, pool[index].copy(), step=step)
            return summed(loss, ours, theirs[index][self.student.graph.output_node().name])

        modules = _modules(ops(self.student))
        self._train(f"{self.name}-whole", trainer, modules, self.plan.loss or output_loss, loss_on, rounding=False)

    def _train(
        self, stage: str, trainer: Trainer, modules: list[torch.nn.Module], loss: Loss, loss_on: Any, rounding: bool
    ) -> None:
        def starting_losses() -> list[float]:
            weights, marked = FixedWeights(), partial(_value_and_slope, loss)
            return [float(loss_on(marked, index, weights)) for index in (*trainer.training[:1], *trainer.held_out)]

        steps = self.plan.steps if rounding else math.ceil(self.plan.steps / 4)
        work = partial(trainer.train, modules, partial(loss_on, loss), steps, rounding)
        self.journal.stage(stage, modules, work, starting_losses)


@torch.enable_grad()
def _value_and_slope(loss: Loss, ours: Tensor, theirs: Tensor) -> Tensor:
    """One number that changes with either."""
    value = loss(ours := ours.detach().requires_grad_(), theirs)
    slopes = torch.autograd.grad(value, ours, materialize_grads=True) if value.requires_grad else ()
    return value.detach() + sum(slope.norm() for slope in slopes)


@contextmanager
def _undone_unless_better(modules: Iterable[torch.nn.Module], error: Callable[[], float]) -> Iterator[None]:
    start, before = Snapshot(modules), error()
    yield
    if not error() <= before:
        start.restore()


def _modules(found: Iterable[Op]) -> list[torch.nn.Module]:
    return list(dict.fromkeys(op.module for op in found if op.module is not None))
