"""Gives a solver each layer in turn, with the moments of what the layers before it, already solved, feed it."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from fxquant.algorithms.moments import Moments
from fxquant.algorithms.solvers import SOLVERS, WeightSolver, why_invalid
from fxquant.distillation.data import share_of
from fxquant.distillation.evaluation import progress
from fxquant.distillation.resume import ResumeFolder
from fxquant.distillation.sweep import Sweep
from fxquant.errors import PassError
from fxquant.formats import Rounded
from fxquant.graph.analysis import arguments
from fxquant.graph.module import fetch
from fxquant.graph.ops import Op
from fxquant.nn import QuantLayer

_FEWEST_SAMPLES = 64
_FEWEST_BATCHES = 8
_POSITIONS_PER_PATCH = 2  # neighbouring patches say nearly the same


class Budget(NamedTuple):
    """What a solve may spend on a layer."""

    patches_per_input: int = 60
    patches: int = 10_000
    depthwise_patches: int = 4_000
    widest: int = 8192
    """Past this many inputs to an output, the covariance is kept in blocks."""
    share: float = 1.0
    """Of the batches."""


USUAL = Budget()
LAVISH = Budget(480, 80_000, 32_000)
FRUGAL = Budget(8, 5_000, 2_000, 1600, 0.5)
"""Enough at 8 bits, where the rounding of weights is the smaller error."""


class LayerProblem:
    """To make `layer` compute as `teacher` does in float. `parts` is the number of ranks and calls that add patches."""

    def __init__(
        self, layer: QuantLayer, teacher: QuantLayer, solver: WeightSolver, budget: Budget, parts: int
    ) -> None:
        self.layer, self.solver, self.gains, geometry = layer, solver, layer.gains(), layer.geometry
        rows, bias = teacher.float_rows()
        self.weight = rows.div_(self.gains[:, None]).reshape(geometry.groups, -1, rows.shape[1])
        self.bias = (bias / self.gains).view(geometry.groups, -1)
        self.moments = Moments(geometry, self.weight, self.bias, solver.needs, budget.widest)
        least = budget.depthwise_patches if geometry.is_depthwise else budget.patches
        self.patches = math.ceil(max(least, budget.patches_per_input * min(rows.shape[1], budget.widest)) / parts)

    def add(self, x: Tensor, teacher_output: Tensor | None, batches: int) -> None:
        if teacher_output is not None and self.layer.scales_before_norm:
            teacher_output = teacher_output / self.layer.geometry.per_channel(self.gains)
        self.moments.add(x, teacher_output, math.ceil(self.patches / batches))

    def solve(self, name: str) -> None:
        quantizer, moments = self.layer.weight_quantizer, None if self.solver.needs == "nothing" else self.moments
        if moments and not moments.count:
            return
        result = self.solver(self.weight, self.bias, moments, quantizer.scheme, quantizer.binding_pair_limit)
        is_stock = type(self.solver) in SOLVERS.values()
        if problem := not is_stock and why_invalid(result, self.weight, quantizer.scheme):
            raise PassError(f"for `{name}`, the solver {type(self.solver).__name__} returned {problem}")
        rows, gains = self.weight.shape[:2], self.gains[:, None]
        del self.weight, self.moments, moments  # storing takes as much memory again
        codes, scales, zero_points = (
            x.to(gains).expand(*rows, x.shape[-1] if x.dim() else 1).flatten(0, 1) for x in result[:3]
        )
        self.layer.store(Rounded(codes, scales * gains, zero_points, result.bias.flatten() * self.gains))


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
            problems[op.module] = LayerProblem(op.module, teacher, solver, budget, resume.ranks.size * calls[op.module])
        if order and solver.needs != "nothing":
            _gather(problems[op.module], sweep, op, positions[op.node], order, calls[op.module] == 1)
        if op is last[op.module]:
            problems[op.module].moments.finish(resume.ranks.add_up)
            problems.pop(op.module).solve(op.name)

    for op in progress(layers, "solving layers"):
        if op is last[op.module]:
            resume.stage(f"{stage}-{op.node.name}", [op.module.weight_quantizer], partial(work, op))
        else:
            with resume.seeded(f"{stage}-{op.node.name}"):
                work(op)


def _gather(problem: LayerProblem, sweep: Sweep, op: Op, position: int, order: list[int], with_teacher: bool) -> None:
    """From no more batches than it takes, so that the others need not stop at a layer with large inputs."""

    def input_in(values: dict[str, Tensor]) -> Tensor:
        return arguments(op.graph, op.node, values)[0][0]

    inputs = map(input_in, sweep.student.at(position, order))
    first = next(inputs)
    positions = max(1, problem.moments.positions_in(first))
    needed = max(
        _FEWEST_BATCHES, _FEWEST_SAMPLES / max(1, len(first)), _POSITIONS_PER_PATCH * problem.patches / positions
    )
    used = order[: math.ceil(needed)]
    outputs = sweep.teacher.at(position + 1, used) if with_teacher else ({} for _ in used)
    for teacher_values, x in zip(outputs, itertools.chain([first], inputs), strict=False):
        problem.add(x, teacher_values.get(op.node.name), len(used))
