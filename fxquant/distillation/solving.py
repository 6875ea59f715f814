"""Gives a solver each layer in turn, with the moments of what the layers before it, already solved, feed it."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from fxquant.algorithms.solvers import WeightSolver
from fxquant.distillation.problem import BiasProblem, Budget, LayerProblem
from fxquant.distillation.recurrent import RecurrentProblem
from fxquant.distillation.resume import ResumeFolder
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
    most=Portion(positions=3_000, samples=56, sequences=8, batches=_FEWEST_BATCHES, share=0.25),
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
            _add_patches(problem, sweep, op, positions[op.node], order, budget, call_counts[op.module] == 1)

    def gather_and_solve(op: Op) -> None:
        gather(op)
        problems.pop(op.module).finish(op.name, resume.ranks)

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


def _add_patches(
    problem: LayerProblem, sweep: Sweep, op: Op, position: int, order: list[int], budget: Budget, with_teacher: bool
) -> None:
    """Takes no more batches than it needs, so that the others need not stop at a layer with large inputs."""
    inputs = map(partial(_input_of, op), sweep.student.peek(position, order))
    first = next(inputs)
    batches_for_samples = budget.samples / max(1, len(first))
    positions_per_patch = budget.positions_per_patch if op.module.geometry.kernel else 1
    batches_for_patches = positions_per_patch * problem.patches / max(1, problem.moments.positions_in(first))
    used = order[: math.ceil(max(_FEWEST_BATCHES, batches_for_samples, batches_for_patches))]

    teacher_outputs: Iterable[Tensor | None] = itertools.repeat(None, len(used))
    if with_teacher:
        teacher_outputs = (values.get(op.node.name) for values in sweep.teacher.peek(position + 1, used))
    # The teacher's outputs come first in the zip, so that the student runs no batch beyond those used.
    for teacher_output, x in zip(teacher_outputs, itertools.chain([first], inputs), strict=False):
        problem.add(x, teacher_output, len(used))
