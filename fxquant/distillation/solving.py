"""Gives a solver each layer in turn, with the moments of what the layers before it, already solved, feed it."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from fxquant.algorithms.solvers import WeightSolver
from fxquant.distillation.data import share_of
from fxquant.distillation.evaluation import progress
from fxquant.distillation.problem import BiasProblem, Budget, LayerProblem
from fxquant.distillation.recurrent import solve_recurrent
from fxquant.distillation.resume import ResumeFolder
from fxquant.distillation.sweep import Sweep
from fxquant.graph.analysis import arguments
from fxquant.graph.module import fetch
from fxquant.graph.ops import Op
from fxquant.nn import QuantLayer, QuantRecurrent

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
    problems: dict[QuantLayer, LayerProblem] = {}

    def work(op: Op) -> None:
        if op.module not in problems:
            teacher = fetch(sweep.teacher.graph, op.path)
            kind = BiasProblem if op.module.is_tied else LayerProblem
            problems[op.module] = kind(op.module, teacher, solver, budget, resume.ranks.size * calls[op.module])
        if order and solver.needs != "nothing":
            _gather(problems[op.module], sweep, op, positions[op.node], order, calls[op.module] == 1)
        if op is last[op.module]:
            problems[op.module].moments.finish(resume.ranks.add_up)
            problems.pop(op.module).solve(op.name)

    def work_on_recurrent(op: Op) -> None:
        inputs = (_input_of(op, values) for values in sweep.student.at(positions[op.node], order))
        solve_recurrent(op.name, op.module, inputs, len(order), solver, budget, resume.ranks)

    for op in progress(layers, "solving layers"):
        if isinstance(op.module, QuantRecurrent):
            if op is last[op.module]:
                resume.stage(f"{stage}-{op.node.name}", [op.module], partial(work_on_recurrent, op))
        elif op is last[op.module]:
            resume.stage(f"{stage}-{op.node.name}", [op.module.weight_quantizer], partial(work, op))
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
