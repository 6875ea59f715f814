"""Ways to round one layer's weights."""

import copy
from collections.abc import Collection
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from fxquant.algorithms.block_scales import standard_codes
from fxquant.algorithms.lookup import looked_up
from fxquant.algorithms.moments import Moments
from fxquant.algorithms.positions import Sampling
from fxquant.algorithms.rounding import Codes, Rounder, cholesky
from fxquant.algorithms.scales import fit_scales
from fxquant.errors import ConfigError
from fxquant.formats import PairLimit, Precision, Rounded, Scheme
from fxquant.formats.blocks import split_scales

LEFT_BY_DISTILLATION = 0.3
"""About the share of the noise of rounding weights to nearest that a solver leaves."""
# The ridge is this times K / n, for n patches of K inputs. The patches of one sample are alike, so n overstates what
# they tell. With a weaker ridge, the last layers learn the calibration samples by heart.
_RIDGE = 20.0
_ENOUGH_PATCHES = 200  # With fewer, a ratio of variances is mostly chance.
_GAIN_EXPONENT = 0.75  # An exponent of 0.5 would give an output the teacher's variance, and 1 the teacher's slope.
# Channels that the data leaves quiet wake up on other data. With half of this, errors there are a twentieth larger.
_DAMPING_FOR_OTHER_DATA = 1.0
_SHRINKAGE = 0.1  # `Robust` takes this share off each covariance between two inputs.
_LEAST_DAMPING = 1e-4  # This only keeps a covariance of mostly zeros invertible.


class WeightSolver(Protocol):
    """Rounds the weights of one layer. Pass an object with these two members as `solver=`."""

    needs: Literal["nothing", "variances", "covariance"]
    """Which statistics of the layer's input the solver reads. With `"nothing"`, `moments` is None."""

    def __call__(
        self, weight: Tensor, bias: Tensor, moments: Any, scheme: Scheme, pair_limit: PairLimit | None
    ) -> Rounded:
        """Return the layer's codes, scales, zero points and bias.

        Args:
            weight: the float weights as `[groups, rows, K]`, for K inputs to each output. A Linear has one group.
            bias: the float bias as `[groups, rows]`.
            moments: the `Moments` of the layer's input, or None.
            scheme: the format and the layout of scales that the result must keep to.
            pair_limit: a bound on the sum of two neighbouring codes, if the target's kernel has one.
        """


class Nearest:
    """Rounds each weight on its own, with the scales of least squared error, or those of a block format's standard."""

    needs: Any = "nothing"
    shares: tuple[float, ...] = ()

    def __call__(
        self, weight: Tensor, bias: Tensor, moments: Any, scheme: Scheme, pair_limit: PairLimit | None
    ) -> Rounded:
        scales, zero_points = fit_scales(weight, scheme, pair_limit, shares=self.shares)
        if scheme.scale_format:
            return Rounded(standard_codes(weight, scheme), scales, zero_points, bias)
        return Rounded(scheme.format.snap_(weight / scales, zero_points), scales, zero_points, bias)


class Arq(Nearest):
    """AMCT's ARQ: rounds to nearest, with scales that just cover the weights."""

    shares = (1.0,)


class Gptq:
    """GPTQ: the weights that are not yet rounded make up for each rounding error, and the bias for the mean error."""

    needs: Any = "covariance"
    damping = 0.01
    """A share of the inputs' mean variance, to which K / n is added."""

    def __call__(
        self, weight: Tensor, bias: Tensor, moments: Any, scheme: Scheme, pair_limit: PairLimit | None
    ) -> Rounded:
        typical = moments.variances.mean(2, keepdim=True)
        typical = typical.where(typical > 0, 1)  # An input that never varies leaves nothing to fit.
        damping = self.damping_for(moments)
        is_one_block = len(moments.blocks) == 1
        tunes_scales = is_one_block and scheme.per == "channel" and scheme.takes_any_scale
        wanted = self.aim(weight, moments, typical) if is_one_block else weight
        scales, zero_points = fit_scales(wanted, scheme, pair_limit, moments.variances / typical + damping)
        codes = torch.empty_like(weight)
        for columns, covariance in moments.blocks:
            limit = pair_limit
            if pair_limit and not is_one_block:
                limit = pair_limit._replace(run=covariance.shape[1])
            pruned = None if moments.pruned is None else moments.pruned[:, :, columns].mT
            rounder = Rounder(covariance / typical, damping, scheme, limit, tunes_scales, pruned)
            found = self.round(rounder, *(_for_rounder(x, columns) for x in (wanted, scales, zero_points)))
            del rounder  # It holds several matrices of the size of the covariance.
            codes[:, :, columns] = found.codes.mT
        if pair_limit:
            pair_limit.enforce(codes)
        if tunes_scales:
            scales = found.scales.mT * self.gain(codes * found.scales.mT, weight, moments)
            zero_points = found.zero_points.mT
        misses = torch.addcmul(weight, codes, scales, value=-1)
        mean_error = self.drift(moments) + moments.input_mean @ misses.mT
        return Rounded(codes, scales, zero_points, bias + mean_error[:, 0])

    def damping_for(self, moments: Moments) -> float:
        return self.damping + moments.variances.shape[2] / moments.count

    def aim(self, weight: Tensor, moments: Moments, typical: Tensor) -> Tensor:
        """The real weights that the codes should come near. `typical` is the inputs' mean variance."""
        return weight

    def round(self, rounder: Rounder, *problem: Tensor) -> Codes:
        """The codes of one block. `problem` is the wanted weights, their scales and their zero points."""
        return rounder.with_feedback(*problem)

    def gain(self, rounded: Tensor, weight: Tensor, moments: Moments) -> Tensor | float:
        """What each row's scale is multiplied by, after rounding."""
        return 1.0

    def drift(self, moments: Moments) -> Tensor | float:
        """What is added to the bias, besides the mean of the layer's own rounding error."""
        return 0.0


def _for_rounder(x: Tensor, columns: slice) -> Tensor:
    """Some columns of `x`, with the inputs on axis 1. A single column broadcasts over all of them."""
    return x[:, :, columns].mT if x.shape[2] > 1 else x.mT


class Robust(Gptq):
    """GPTQ for a model that will meet inputs unlike the data, as a language model does.

    It damps the inputs' covariance strongly. It leaves the bias alone, since other inputs will have another mean.
    """

    def __call__(
        self, weight: Tensor, bias: Tensor, moments: Any, scheme: Scheme, pair_limit: PairLimit | None
    ) -> Rounded:
        return super().__call__(weight, bias, _for_other_data(moments), scheme, pair_limit)

    def damping_for(self, moments: Moments) -> float:
        """The moments are damped already. This only covers a layer whose inputs are mostly zero."""
        return _LEAST_DAMPING


def _for_other_data(moments: Moments) -> Moments:
    """Moments about zero, shrunk toward their diagonal, and damped by its median, which outliers do not inflate."""
    mean = moments.input_mean
    squares = moments.variances + mean.square()
    damping = (_DAMPING_FOR_OTHER_DATA + 2 * squares.shape[2] / moments.count) * squares.median(2, keepdim=True).values
    result = copy.copy(moments)
    result.input_mean = torch.zeros_like(mean)
    result.variances = squares + damping
    result.blocks = []
    for columns, covariance in moments.blocks:
        part = mean[:, :, columns]
        block = torch.baddbmm(covariance, part.mT, part).mul_(1 - _SHRINKAGE)
        block.diagonal(dim1=1, dim2=2).copy_(result.variances[:, 0, columns])
        result.blocks.append((columns, block))
    return result


class Ridge(Gptq):
    """GPTQ on weights that ridge regression has first made to correct the errors of earlier layers."""

    def aim(self, weight: Tensor, moments: Moments, typical: Tensor) -> Tensor:
        factor = cholesky(moments.covariance / typical, 2 * self.damping + _RIDGE * weight.shape[2] / moments.count)
        return torch.cholesky_solve(moments.with_errors / typical, factor).mT + weight

    def round(self, rounder: Rounder, *problem: Tensor) -> Codes:
        return rounder.quickly(*problem)

    def gain(self, rounded: Tensor, weight: Tensor, moments: Moments) -> Tensor | float:
        """Clipping and least squares both shrink an output. Noise cancels in later layers, but shrinking compounds."""
        wanted = (weight @ moments.covariance + 2 * moments.with_errors.mT).mul_(weight).sum(2, keepdim=True)
        found = (rounded @ moments.covariance).mul_(rounded).sum(2, keepdim=True)
        ratio = ((wanted + moments.error_variances.mT) / found).nan_to_num(1, 1, 1).clamp(1, 2)
        return ratio ** (_GAIN_EXPONENT * min(1, moments.count / _ENOUGH_PATCHES) ** 2)

    def drift(self, moments: Moments) -> Tensor | float:
        """The mean error that earlier layers cause, less the share of it that chance explains."""
        chance = moments.error_variances.sum() / moments.count / moments.error_mean.square().sum()
        return moments.error_mean * (1 - chance).nan_to_num(0).clamp(min=0)


class Annealing(Ridge):
    """`Ridge` with a search of scales and zero points, and simulated annealing of the codes. It is far slower."""

    damping = 0.0025

    def round(self, rounder: Rounder, *problem: Tensor) -> Codes:
        return rounder.thoroughly(*problem)


class ByScheme:
    """The stock solver: `usual`, which is `Ridge` or a search that begins as it does, with two exceptions.

    A block format gets `Gptq`, since the regression does harm there: DeiT-Tiny in NVFP4 has twice the KL divergence
    with it. With `for_any_text`, which is for a language model with weights in groups, layers get `Robust`.
    """

    needs: Any = "covariance"

    def __init__(self, usual: type[Ridge] = Ridge, for_any_text: bool = False) -> None:
        self._usual = usual
        self.for_any_text = for_any_text

    @staticmethod
    def for_layers(precisions: Collection[Precision], predicts_tokens: bool) -> "ByScheme":
        """The closed-form solver for a model whose layers have these precisions."""
        is_weight_only = not any(precision.activations for precision in precisions)
        has_groups = any(precision.is_weight_only_in_groups for precision in precisions)
        return ByScheme(for_any_text=predicts_tokens and is_weight_only and has_groups)

    def solver_for(self, scheme: Scheme) -> Gptq:
        if self.for_any_text:
            return Robust()
        return Gptq() if scheme.scale_format else self._usual()

    def __call__(
        self, weight: Tensor, bias: Tensor, moments: Any, scheme: Scheme, pair_limit: PairLimit | None
    ) -> Rounded:
        return self.solver_for(scheme)(weight, bias, moments, scheme, pair_limit)


SOLVERS = {"ridge": Ridge, "annealing": Annealing, "gptq": Gptq, "robust": Robust, "nearest": Nearest, "arq": Arq}


def as_solver(solver: Any) -> WeightSolver:
    found = looked_up("solver", solver, SOLVERS, ("needs", "__call__"))
    if found.needs not in ("nothing", "variances", "covariance"):
        raise ConfigError(f"a solver's `needs` must be 'nothing', 'variances' or 'covariance', not {found.needs!r}")
    return found


def _chosen(solver: WeightSolver, scheme: Scheme) -> WeightSolver:
    return solver.solver_for(scheme) if isinstance(solver, ByScheme) else solver


def reads_errors(solver: WeightSolver, scheme: Scheme) -> bool:
    """Whether it may look at the errors of earlier layers, for which the teacher must run."""
    return type(_chosen(solver, scheme)) not in (Gptq, Robust)


def sampling_for(solver: WeightSolver, scheme: Scheme) -> Sampling:
    """`Gptq` gains much by weighing first tokens. `Ridge` loses: SmolLM2 at w4g32 then has a fifth more divergence."""
    keeps_outliers = type(_chosen(solver, scheme)) is Robust
    return Sampling(weighs_first_tokens=not reads_errors(solver, scheme), keeps_outliers=keeps_outliers)


def why_invalid(result: Any, weight: Tensor, scheme: Scheme) -> str | None:
    """Why `scheme` cannot hold what a solver returned for `weight`."""
    if not isinstance(result, Rounded):
        return f"a {type(result).__name__}, and not Rounded(codes, scales, zero_points, bias)"
    return _why_misshapen(result, weight) or _why_outside_scheme(result, weight, scheme)


def _why_misshapen(result: Rounded, weight: Tensor) -> str | None:
    for name, part in result._asdict().items():
        wanted = weight.shape[:2] if name == "bias" else weight.shape
        if not isinstance(part, Tensor):
            return f"{name} of type {type(part).__name__}, and not a tensor"
        sizes = zip(part.shape[::-1], wanted[::-1], strict=False)
        broadcasts = name in ("scales", "zero_points") and part.dim() <= 3 and all(n in (1, full) for n, full in sizes)
        if part.shape != wanted and not broadcasts:
            return f"{name} of {list(part.shape)} where {list(wanted)} is wanted"
    return None


def _why_outside_scheme(result: Rounded, weight: Tensor, scheme: Scheme) -> str | None:
    grid = scheme.format
    scales, zero_points = result.scales.expand_as(weight), result.zero_points.expand_as(weight)
    if not all(part.isfinite().all() for part in result) or not (scales > 0).all():
        return "NaN, Inf, or a scale that is not above zero"
    for x in (scales, zero_points):
        firsts = x[:1, :1, :1] if scheme.per == "tensor" else x[..., :: scheme.group_size or x.shape[2]]
        if (x != scheme.by_column(firsts, x.shape[2])).any():
            return f"more scales or zero points than {scheme} has"
    if scheme.power_of_two and (torch.frexp(scales).mantissa != 0.5).any():
        return "a scale that is no power of two"
    if scheme.scale_format and split_scales(scales, scheme.scale_format) is None:
        return f"scales that {scheme.scale_format.name} cannot hold; `scheme.fit` gives some that it can"
    allowed = zero_points.round() if scheme.has_zero_points else scheme.fit(-scales, scales)[1]
    if (zero_points != allowed.clamp(grid.lowest, grid.highest)).any():
        return f"zero points that {scheme} does not allow"
    if not torch.equal(grid.snap(result.codes.to(weight.dtype), zero_points), result.codes):
        return f"codes that are not on the grid of {grid.name}, counted from the zero point"
    return None
