"""One layer's rounding: what is gathered for a solver, and what is done with its answer."""

import math
from typing import NamedTuple

from torch import Tensor

from fxquant.algorithms.moments import Moments
from fxquant.algorithms.solvers import SOLVERS, ByScheme, Ridge, WeightSolver, reads_errors, sampling_for, why_invalid
from fxquant.errors import PassError
from fxquant.formats import Rounded
from fxquant.nn import QuantLayer
from fxquant.running.portions import Portion
from fxquant.running.ranks import Ranks


class Budget(NamedTuple):
    """What a solve may spend on a layer. More patches give better moments, and take longer to gather."""

    patches_per_input: int = 60
    patches: int = 10_000
    """The fewest patches, however few inputs the layer has."""
    depthwise_patches: int = 4_000
    """The same for a depthwise layer, whose covariances are small."""
    widest: int = 8192
    """Past this many inputs to an output, the inputs are cut into chunks, each with a covariance of its own."""
    samples: int = 64
    """The fewest samples. However many patches one sample has, they are alike."""
    positions_per_patch: int = 2
    """For a conv, whose neighbouring patches say nearly the same. A Linear takes every position that has run."""
    most: Portion | None = None
    """How much of the data may run at all. With None, all of it may."""


class LayerProblem:
    """The problem of making `layer` compute as `teacher` does in float.

    `parts` is the number of ranks and calls that add patches.
    """

    needs: str | None = None
    """The moments to gather, if they are not the moments that the solver asks for."""

    def __init__(
        self, layer: QuantLayer, teacher: QuantLayer, solver: WeightSolver, budget: Budget, parts: int
    ) -> None:
        self.layer, self.solver = layer, solver
        self.gains = layer.gains()
        geometry = layer.geometry
        rows, bias = teacher.float_rows()
        self.weight = rows.div_(self.gains[:, None]).reshape(geometry.groups, -1, rows.shape[1])
        self.bias = (bias / self.gains).view(geometry.groups, -1)
        widest = budget.widest
        if rows.shape[1] > widest:  # Each group has covariances of its own, and hardly any rows to pay for them.
            widest = max(2, widest // math.isqrt(geometry.groups))
        self.moments = Moments(geometry, self.weight, self.bias, self.needs or solver.needs, widest)
        self.moments.sampling = sampling_for(solver, layer.weight_quantizer.scheme)
        if (pruned := layer.pruned()) is not None:
            self.moments.pruned = pruned.reshape_as(self.weight)
        fewest = budget.depthwise_patches if geometry.is_depthwise else budget.patches
        inputs = min(rows.shape[1], widest)
        self.patches = math.ceil(max(fewest, budget.patches_per_input * inputs) / parts)

    @property
    def reads_errors(self) -> bool:
        """Whether the solution depends on the errors of earlier layers, for which the teacher must run."""
        return reads_errors(self.solver, self.layer.weight_quantizer.scheme)

    def add(self, x: Tensor, teacher_output: Tensor | None, batches: int) -> None:
        if teacher_output is not None:
            teacher_output = self.layer.output_without_gains(teacher_output)
        self.moments.add(x, teacher_output, math.ceil(self.patches / batches))

    def finish(self, name: str, ranks: Ranks) -> None:
        self.moments.finish(ranks.add_up)
        self.solve(name)

    def solve(self, name: str) -> None:
        quantizer = self.layer.weight_quantizer
        moments = None if self.solver.needs == "nothing" else self.moments
        if moments and not moments.count:
            return
        result = self.solver(self.weight, self.bias, moments, quantizer.scheme, quantizer.binding_pair_limit)
        self._require_valid(result, name)
        groups, rows_per_group = self.weight.shape[:2]
        del self.weight, self.moments, moments  # Storing takes as much memory again.
        gains = self.gains[:, None]

        def by_row(x: Tensor) -> Tensor:
            columns = x.shape[-1] if x.dim() else 1
            return x.to(gains).expand(groups, rows_per_group, columns).flatten(0, 1)

        bias = result.bias.flatten() * self.gains
        self.layer.store(Rounded(by_row(result.codes), by_row(result.scales) * gains, by_row(result.zero_points), bias))

    def _require_valid(self, result: Rounded, name: str) -> None:
        # The check makes several copies of the weights, and a property test already holds the built-in solvers to it.
        if type(self.solver) in (*SOLVERS.values(), ByScheme):
            return
        if problem := why_invalid(result, self.weight, self.layer.weight_quantizer.scheme):
            raise PassError(f"for `{name}`, the solver {type(self.solver).__name__} returned {problem}")


class BiasProblem(LayerProblem):
    """For a layer whose codes an embedding reads too, or the user's quantizer chooses. Only its mean error is fixed."""

    needs = "variances"

    def solve(self, name: str) -> None:
        if not self.moments.count:
            return
        filters, _ = self.layer.weights()
        rounded_rows = self.layer.without_gains(filters.movedim(1, -1).flatten(1))
        weight_errors = self.weight.sub_(rounded_rows.reshape_as(self.weight))
        mean_error = Ridge().drift(self.moments) + self.moments.input_mean @ weight_errors.mT
        wanted_bias = self.bias + mean_error[:, 0]
        _, float_bias, drift = self.layer.rows_to_round()
        corrections = wanted_bias.flatten() * self.gains - float_bias
        self.layer.weight_quantizer.bias_corrections.copy_(corrections if drift is None else corrections / drift)
