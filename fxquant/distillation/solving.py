"""Gives a solver each layer in turn, with the moments of what the layers before it, already solved, feed it."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn

from fxquant.algorithms.solvers import WeightSolver
from fxquant.distillation.problem import BiasProblem, Budget, LayerProblem
from fxquant.distillation.recurrent import RecurrentProblem
from fxquant.distillation.resume import ResumeFolder
from fxquant.graph.analysis import arguments
from fxquant.graph.module import fetch
from fxquant.graph.ops import Op
from fxquant.nn import QuantRecurrent
from fxquant.running.batches import share_of
from fxquant.running.evaluator import progress
from fxquant.running.sweep import Sweep

_FEWEST_SAMPLES = 64
_FEWEST_BATCHES = 8
_POSITIONS_PER_PATCH = 2  # neighbouring patches say nearly the same

USUAL = Budget()
LAVISH = Budget(480, 80_000, 32_000)
FRUGAL = Budget(8, 5_000, 2_000, 1600, 0.5)
"""Enough at 8 bits, where the rounding of weights is the smaller error."""


def solve_layers(
    stage: str,
    sweep: Sweep,
    layers: Sequence[Op],
    batches: Sequence[int],
    solver: WeightSolver,
    budget: Budget,
    resume: ResumeFolder,
) -> None:
    """A layer that is called more than once is solved at its last call, on all of them."""
    calls, last = Counter(op.module for op in layers), {op.module: op for op in layers}
    # Later layers must not learn an error that is about to change.
    sweep.student.in_float = {op.node for op in layers if op is not last[op.module]}
    positions = {node: position for position, node in enumerate(sweep.student.graph.graph.nodes)}
    order = share_of(batches, budget.share)
    problems: dict[nn.Module, LayerProblem | RecurrentProblem] = {}

    def problem_of(op: Op) -> LayerProblem | RecurrentProblem:
        settings = solver, budget, resume.ranks.size * calls[op.module]
        if isinstance(op.module, QuantRecurrent):
            return RecurrentProblem(op.module, *settings)
        kind = BiasProblem if op.module.is_tied else LayerProblem
        return kind(op.module, fetch(sweep.teacher.graph, op.path), *settings)

    def work(op: Op) -> None:
        problem = problems[op.module] = problems.get(op.module) or problem_of(op)
        if isinstance(problem, RecurrentProblem):
            for values in sweep.student.at(positions[op.node], order):
                problem.add(_input_of(op, values), len(order))
        elif order and solver.needs != "nothing":
            _gather(problem, sweep, op, positions[op.node], order, calls[op.module] == 1)
        if op is last[op.module]:
            problems.pop(op.module).finish(op.name, resume.ranks)

    for op in progress(layers, "solving layers"):
        if op is last[op.module]:
            changed = op.module if isinstance(op.module, QuantRecurrent) else op.module.weight_quantizer
            resume.stage(f"{stage}-{op.node.name}", [changed], partial(work, op))
        else:
            with resume.seeded(f"{stage}-{op.node.name}"):
                work(op)


def _input_of(op: Op, values: dict[str, Any]) -> Any:
    args, kwargs = arguments(op.graph, op.node, values)
    return args[0] if args else kwargs["input"]


def _gather(problem: LayerProblem, sweep: Sweep, op: Op, position: int, order: list[int], with_teacher: bool) -> None:
    """From no more batches than it takes, so that the others need not stop at a layer with large inputs."""
    inputs = map(partial(_input_of, op), sweep.student.at(position, order))
    first = next(inputs)
    positions = max(1, problem.moments.positions_in(first))
    needed = max(
        _FEWEST_BATCHES, _FEWEST_SAMPLES / max(1, len(first)), _POSITIONS_PER_PATCH * problem.patches / positions
    )
    used = order[: math.ceil(needed)]
    outputs = sweep.teacher.at(position + 1, used) if with_teacher else ({} for _ in used)
    for teacher_values, x in zip(outputs, itertools.chain([first], inputs), strict=False):
        problem.add(x, teacher_values.get(op.node.name), len(used))
