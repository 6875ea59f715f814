"""Gives a solver each layer in turn, with the moments of what the layers before it, already solved, feed it."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor, fx, nn

from fxquant.algorithms.input_moments import InputMoments
from fxquant.algorithms.solvers import WeightSolver, reads_errors
from fxquant.distillation.problem import BiasProblem, Budget, LayerProblem
from fxquant.distillation.recurrent import RecurrentProblem
from fxquant.distillation.resume import ResumeFolder
from fxquant.distillation.shared_inputs import readers_by_input
from fxquant.graph.analysis import Values, arguments
from fxquant.graph.module import fetch
from fxquant.graph.ops import Op
from fxquant.nn import QuantRecurrent
from fxquant.running.batches import share_of
from fxquant.running.portions import Portion
from fxquant.running.progress import progress
from fxquant.running.sweep import Sweep

_FEWEST_BATCHES = 4  # Each batch of sorted data may hold one kind of sample alone.

USUAL = Budget()
LAVISH = Budget(patches_per_input=480, patches=80_000, depthwise_patches=32_000)
"""A search fits its moments more closely than a closed form does, and so needs better moments."""
FRUGAL = Budget(
    patches_per_input=8,
    patches=5_000,
    depthwise_patches=2_000,
    widest=1600,
    samples=32,
    most=Portion(positions=3_000, samples=56, sequences=8, batches=_FEWEST_BATCHES, share=0.25, text_positions=4_000),
)
"""This is enough at 8 bits, where the rounding of weights is the smaller error."""


def solve_layers(
    stage: str,
    sweep: Sweep,
    layers: Sequence[Op],
    batches: Sequence[int],
    solver: WeightSolver,
    budget: Budget,
    resume: ResumeFolder,
) -> None:
    """A layer that is called more than once is solved at its last call, on the inputs of all its calls."""
    call_counts = Counter(op.module for op in layers)
    last_calls = {op.module: op for op in layers}
    # Later layers must not learn an error that is about to change.
    sweep.student.in_float = {op.node for op in layers if op is not last_calls[op.module]}
    positions = {node: position for position, node in enumerate(sweep.student.graph.graph.nodes)}
    order = share_of(batches)
    problems: dict[nn.Module, LayerProblem | RecurrentProblem] = {}
    # A tied teacher gives the model's own tensors, and so a layer's error is not all in its input.
    can_share = solver.needs != "nothing" and not sweep.teacher.is_tied
    readers = readers_by_input(layers) if can_share else {}
    sharing = {op for each in readers.values() for op in each}
    shared_moments: dict[fx.Node, InputMoments] = {}

    def new_problem(op: Op) -> LayerProblem | RecurrentProblem:
        parts = resume.ranks.size * call_counts[op.module]
        if isinstance(op.module, QuantRecurrent):
            return RecurrentProblem(op.module, solver, budget, parts)
        problem_type = LayerProblem if op.module.takes_solved_weights else BiasProblem
        return problem_type(op.module, fetch(sweep.teacher.graph, op.path), solver, budget, parts)

    def gather(op: Op) -> None:
        if op.module not in problems:
            problems[op.module] = new_problem(op)
        problem = problems[op.module]
        if isinstance(problem, RecurrentProblem):
            for values in sweep.student.at(positions[op.node], order):
                problem.add(_input_of(op, values), len(order))
        elif order and solver.needs != "nothing":
            with_teacher = problem.reads_errors and call_counts[op.module] == 1
            _add_patches(problem, sweep, op, positions[op.node], order, budget, with_teacher)

    def gather_and_solve(op: Op) -> None:
        if op in sharing:
            solve_from_input(op, op.operands[0])
        else:
            gather(op)
            problems.pop(op.module).finish(op.name, resume.ranks)

    def solve_from_input(op: Op, source: fx.Node) -> None:
        problem: Any = new_problem(op)
        if source not in shared_moments:
            # A resumed run may begin at any of the readers, and must pick the same patches.
            with resume.seeded(f"{stage}-{source.name}-shared"):
                schemes = (reader.module.weight_quantizer.scheme for reader in readers[source])
                with_teacher = any(reads_errors(solver, scheme) for scheme in schemes)
                position = positions[op.node]
                shared_moments[source] = _moments_of_input(problem, sweep, op, position, order, budget, with_teacher)
            shared_moments[source].finish(resume.ranks.add_up)
        shared_moments[source].fill(problem.moments, problem.weight)
        if op is readers[source][-1]:
            del shared_moments[source]
        problem.solve(op.name)

    for op in progress(layers, "solving layers"):
        name = f"{stage}-{op.node.name}"
        if op is last_calls[op.module]:
            changed = op.module if isinstance(op.module, QuantRecurrent) else op.module.weight_quantizer
            resume.stage(name, [changed], partial(gather_and_solve, op))
        else:
            with resume.seeded(name):
                gather(op)


def _input_of(op: Op, values: Values) -> Any:
    args, kwargs = arguments(op.graph, op.node, values)
    return args[0] if args else kwargs["input"]


def _student_inputs(
    problem: LayerProblem, sweep: Sweep, op: Op, position: int, order: list[int], budget: Budget
) -> tuple[list[int], Iterator[Tensor]]:
    """No more batches than the layer needs, so that the others need not stop here, and its input in each."""
    inputs = map(partial(_input_of, op), sweep.student.peek(position, order))
    first = next(inputs)
    batches_for_samples = budget.samples / max(1, len(first))
    positions_per_patch = budget.positions_per_patch if op.module.geometry.kernel else 1
    batches_for_patches = positions_per_patch * problem.patches / max(1, problem.moments.positions_in(first))
    used = order[: math.ceil(max(_FEWEST_BATCHES, batches_for_samples, batches_for_patches))]
    return used, itertools.islice(itertools.chain([first], inputs), len(used))


def _add_patches(
    problem: LayerProblem, sweep: Sweep, op: Op, position: int, order: list[int], budget: Budget, with_teacher: bool
) -> None:
    used, inputs = _student_inputs(problem, sweep, op, position, order, budget)
    teacher_outputs: Iterable[Tensor | None] = itertools.repeat(None, len(used))
    if with_teacher:
        teacher_outputs = (values.get(op.node.name) for values in sweep.teacher.peek(position + 1, used))
    for teacher_output, x in zip(teacher_outputs, inputs, strict=True):
        problem.add(x, teacher_output, len(used))


def _moments_of_input(
    problem: LayerProblem, sweep: Sweep, op: Op, position: int, order: list[int], budget: Budget, with_teacher: bool
) -> InputMoments:
    moments = InputMoments(problem.weight, with_teacher, problem.moments.sampling)
    if not order:
        return moments
    used, inputs = _student_inputs(problem, sweep, op, position, order, budget)
    teacher_inputs: Iterable[Tensor | None] = itertools.repeat(None, len(used))
    if with_teacher:
        teacher_inputs = (values.get(op.operands[0].name) for values in sweep.teacher.peek(position, used))
    for teacher_input, x in zip(teacher_inputs, inputs, strict=True):
        moments.add(x, teacher_input, math.ceil(problem.patches / len(used)))
    return moments
