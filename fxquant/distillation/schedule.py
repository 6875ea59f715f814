"""The order of work in a distillation, and the checks that it never ends worse than it began."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.algorithms import Annealing, Ridge, WeightSolver
from fxquant.algorithms.metrics import Loss, error_at_own_gain, summed
from fxquant.distillation.augment import augmented, holds_images
from fxquant.distillation.blocks import after_layers, chosen_blocks, find_blocks, is_model_layer
from fxquant.distillation.options import DistillOptions
from fxquant.distillation.problem import Budget
from fxquant.distillation.resume import ResumeFolder
from fxquant.distillation.solving import FRUGAL, LAVISH, USUAL, solve_layers
from fxquant.distillation.sources import sources_of, value_and_slope
from fxquant.distillation.trainer import Snapshot, Trainer
from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured, fetch
from fxquant.graph.ops import Op, ops
from fxquant.nn import QuantLayer, QuantRecurrent
from fxquant.nn.quantizers import quantizers_in
from fxquant.running.batches import Batches
from fxquant.running.cache import Cache, SpillList
from fxquant.running.evaluator import Evaluator, progress, stateless
from fxquant.running.heap import trimming
from fxquant.running.outputs import Outputs
from fxquant.running.replay import Fed, fed_graphs
from fxquant.running.sweep import Sweep

_JUDGED_BATCHES = 16


def distill_in_place(
    student: Captured,
    teacher: Captured,
    data: Batches,
    options: DistillOptions,
    schedule: Callable[["Distillation"], None],
) -> None:
    """`teacher` has the student's graph, and computes in float. `schedule` is the work on each graph."""
    chosen = chosen_blocks(student, options.blocks)
    resume = ResumeFolder(options.checkpoint, data.ranks, lambda: sources_of(student, teacher, data, options, chosen))
    # A snapshot of the roundings goes into the cache first. If that alone would not fit, memory is never filled.
    rounded = sum(x.nbytes for each in quantizers_in(student) for x in each.buffers())
    with (
        closing(Cache(options.memory * (rounded < options.memory))) as cache,
        torch.no_grad(),
        stateless(student),
        stateless(teacher),
    ):
        for number, fed in enumerate(fed_graphs(student, teacher, data, cache)):
            sides = fetch(student, fed.path), fetch(teacher, fed.path)
            job = Distillation(f"graph{number}", *sides, fed, cache, options, resume, chosen)
            if job.count and job.solvable:
                (schedule if job.layers else fast)(job)
        data.ranks.follow_first(*(x for each in quantizers_in(student) for x in (*each.parameters(), *each.buffers())))
    info_of(student).is_distilled = True


def fast(job: "Distillation") -> None:
    """A solver that the user chose is taken at its word, so that its result can be compared with others."""
    judged = [] if job.options.solver else job.held_out[:_JUDGED_BATCHES]
    before = SpillList(job.cache, job.outputs(job.calls, judged))
    start, sweep = Snapshot(quantizers_in(job.student), job.cache), job.sweep(job.calls)
    for stream in sweep:
        stream.unfinished = set(job.training) - set(judged)
    is_narrow = any(op.module.precision.is_narrow for op in job.layers)
    job.solve("fast", sweep, job.solvable, job.training, Ridge(), USUAL if is_narrow else FRUGAL)
    after = (job.sweep(job.calls) if sweep.student.in_float else sweep).student
    errors = [job.error(outputs, sweep.teacher.outputs(judged)) for outputs in (before.drain(), after.outputs(judged))]
    start.finish(keep=errors[1] <= errors[0])
    sweep.close()


class Distillation:
    """One graph, the calls that it receives, and the steps that a schedule is made of."""

    def __init__(
        self,
        name: str,
        student: Captured,
        teacher: Captured,
        fed: Fed,
        cache: Cache,
        options: DistillOptions,
        resume: ResumeFolder,
        chosen: dict[fx.Node, int],
    ) -> None:
        calls, self.carried = fed.teachers, fed.students or ()
        """The calls with the errors of the graphs before this one in them."""
        self.name, self.student, self.teacher, self.calls, self.cache = name, student, teacher, calls, cache
        self.options, self.resume, self.ranks, self.chosen = options, resume, resume.ranks, chosen
        self.layers = [op for op in ops(student) if is_model_layer(op)]
        recurrent = [op for op in ops(student) if isinstance(op.module, QuantRecurrent) and op.module.is_rounded]
        self.solvable = sorted(self.layers + recurrent, key=lambda op: op.node)
        self.layer_calls = Counter(op.module for op in self.layers)
        self.count, self.everything = int(self.ranks.total(len(calls))), range(len(calls))
        self.judged_by = Outputs(student, trusts_python=True)
        self.held_out, self.training = fed.held_out, sorted(set(self.everything) - set(fed.held_out))
        if not self.ranks.total(len(self.held_out)) or not self.ranks.total(len(self.training)):
            self.held_out = self.training = list(self.everything)  # The data reaches this graph on one side only.

    def sweep(self, calls: SpillList) -> Sweep:
        return Sweep.over(
            partial(self._students_call, calls), calls.__getitem__, self.student, self.teacher, self.cache
        )

    def _students_call(self, calls: SpillList, index: int) -> Call:
        """`calls` begin with this graph's own, and may go on with variations."""
        return self.carried[index] if index < len(self.carried) else calls[index]

    def outputs(self, calls: SpillList, batches: Sequence[int]) -> Iterator[Any]:
        evaluator = Evaluator()
        return (
            self.judged_by.run(self.student, self._students_call(calls, index), evaluator.on(index))
            for index in trimming(batches)
        )

    def error(self, outputs: Iterable[Any], answers: Iterable[Any]) -> float:
        pairs = zip(outputs, answers, strict=True)
        return self.ranks.total(sum(float(self.judged_by.loss(*pair, self.options.loss)) for pair in pairs))

    def judge(self, calls: SpillList, batches: Sequence[int]) -> Callable[[], float]:
        """A function that gives the student's present error on these batches."""
        with closing(self.sweep(calls)) as sweep:
            answers = SpillList(self.cache, sweep.teacher.outputs(batches))
        return lambda: self.error(self.outputs(calls, batches), answers)

    @contextmanager
    def undone_unless_better(self, modules: Iterable[nn.Module], error: Callable[[], float]) -> Iterator[None]:
        start, before = Snapshot(modules, self.cache), error()
        yield
        start.finish(keep=error() <= before)

    def solve(
        self, stage: str, sweep: Sweep, layers: list[Op], batches: Sequence[int], usual: WeightSolver, budget: Budget
    ) -> None:
        """`usual` and `budget` hold unless the user chose a solver."""
        solver = self.options.solver or usual
        layers = layers if self.options.solver else [op for op in layers if _gains_by_solving(op.module)]
        budget = LAVISH if isinstance(solver, Annealing) else USUAL if self.options.solver else budget
        solve_layers(f"{self.name}-{stage}", sweep, layers, batches, solver, budget, self.resume)

    def varied(self, pool: SpillList, batches: Sequence[int], times: int) -> list[int]:
        """Add variations of these batches to the pool. Returns the indices of both."""
        first, augment = len(pool), self.options.augment
        may_be_images = info_of(self.student).stands_for is None and len(self.layers[0].module.geometry.kernel) == 2
        with self.resume.seeded(f"{self.name}-pool{times}"):
            for call in (pool[index] for index in batches for _ in range(times if augment else 0)):
                if callable(augment):
                    pool.append(Call.of(call.on(augment)))
                elif may_be_images and holds_images(call):
                    pool.append(augmented(call))
        return [*batches, *range(first, len(pool))]

    def blocks(self, sweep: Sweep, batches: Sequence[int]) -> Iterator[tuple[str, int, list[Op]]]:
        """Each with its name and its position, once the batches have arrived there."""
        first = 0
        for number, block in enumerate(progress(find_blocks(self.student, self.chosen), "distilling blocks")):
            for stream in sweep:
                stream.advance(first, batches)
            yield f"block{number}", first, block
            first += len(block)

    def train_block(self, stage: str, sweep: Sweep, first: int, block: list[Op], trainer: Trainer) -> None:
        names, segment = (
            [node.name for node in sorted(after_layers(block))],
            analysis.Segment((op.node for op in block), self.judged_by.nodes),
        )
        own = (op.module for op in block if self.layer_calls[op.module] <= 1)  # a shared one serves others
        modules = list(dict.fromkeys(module for module in own if module is not None))
        is_last = block[-1].node.op == "output"
        loss = self.options.loss or (None if is_last else error_at_own_gain)

        def loss_on(loss: Loss | None, index: int, evaluator: Evaluator) -> Tensor:
            inputs, answers = sweep.student.one(first, index), sweep.teacher.one(first + len(block), index)
            sides = segment.run(self.student, inputs, evaluate=evaluator.on(index)), answers
            if loss is None:
                return self.judged_by.loss(self.judged_by.among(sides[0]), self.judged_by.among(sides[1]))
            return summed(loss, *([values[name] for name in names if name in values] for values in sides))

        sweep.teacher.advance(first + len(block), {*trainer.training, *trainer.held_out})
        self.train(f"{stage}-trained", trainer, modules, loss, loss_on)

    def train(self, stage: str, trainer: Trainer, modules: list[nn.Module], loss: Loss | None, loss_on: Any) -> None:
        def starting_losses() -> list[float]:
            evaluator, marked = Evaluator(), loss and partial(value_and_slope, loss)
            return [float(loss_on(marked, index, evaluator)) for index in (*trainer.training[:1], *trainer.held_out)]

        work = partial(trainer.train, modules, partial(loss_on, loss))
        self.resume.stage(f"{self.name}-{stage}", modules, work, starting_losses)


def _gains_by_solving(layer: QuantLayer | QuantRecurrent) -> bool:
    """Wide weights are all but exact. A filter bank must stay above zero, since a log or a root may follow."""
    if isinstance(layer, QuantRecurrent):
        return True
    rows, bias = layer.float_rows()
    return layer.precision.weights.bits < 16 and not (rows.min() >= 0 and not bias.any())
