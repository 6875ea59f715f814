"""One layer's rounding: what is gathered for a solver, and what is done with its answer."""

import math
from typing import NamedTuple

from torch import Tensor

from fxquant.algorithms.moments import Moments
from fxquant.algorithms.solvers import SOLVERS, Ridge, WeightSolver, why_invalid
from fxquant.errors import PassError
from fxquant.formats import Rounded
from fxquant.nn import QuantLayer
from fxquant.running.ranks import Ranks


class Budget(NamedTuple):
    """What a solve may spend on a layer."""

    patches_per_input: int = 60
    patches: int = 10_000
    depthwise_patches: int = 4_000
    widest: int = 8192
    """Past this many inputs to an output, the covariance is kept in blocks."""
    share: float = 1.0
    """Of the batches."""


class LayerProblem:
    """To make `layer` compute as `teacher` does in float. `parts` is the number of ranks and calls that add patches."""

    needs: str | None = None

    def __init__(
        self, layer: QuantLayer, teacher: QuantLayer, solver: WeightSolver, budget: Budget, parts: int
    ) -> None:
        self.layer, self.solver, self.gains, geometry = layer, solver, layer.gains(), layer.geometry
        rows, bias = teacher.float_rows()
        self.weight = rows.div_(self.gains[:, None]).reshape(geometry.groups, -1, rows.shape[1])
        self.bias = (bias / self.gains).view(geometry.groups, -1)
        self.moments = Moments(geometry, self.weight, self.bias, self.needs or solver.needs, budget.widest)
        least = budget.depthwise_patches if geometry.is_depthwise else budget.patches
        self.patches = math.ceil(max(least, budget.patches_per_input * min(rows.shape[1], budget.widest)) / parts)

    def add(self, x: Tensor, teacher_output: Tensor | None, batches: int) -> None:
        if teacher_output is not None and self.layer.scales_before_norm:
            teacher_output = teacher_output / self.layer.geometry.per_channel(self.gains)
        self.moments.add(x, teacher_output, math.ceil(self.patches / batches))

    def finish(self, name: str, ranks: Ranks) -> None:
        self.moments.finish(ranks.add_up)
        self.solve(name)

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


class BiasProblem(LayerProblem):
    """For a layer whose codes an embedding reads too. They stay the nearest, and only the mean error is made up for."""

    needs = "variances"

    def solve(self, name: str) -> None:
        if self.moments.count:
            misses = self.weight.sub_(self.layer.weights()[0])
            wanted = self.bias + (Ridge().drift(self.moments) + self.moments.input_mean @ misses.mT)[:, 0]
            self.layer.weight_quantizer.bias_corrections.copy_(wanted[0] - self.layer.float_rows()[1])
