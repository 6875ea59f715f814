"""Ways to round one layer's weights."""

from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from fxquant.algorithms.lookup import looked_up
from fxquant.algorithms.moments import Moments
from fxquant.algorithms.rounding import Codes, Rounder, cholesky
from fxquant.algorithms.scales import fit_scales
from fxquant.errors import ConfigError
from fxquant.formats import PairLimit, Rounded, Scheme

_RIDGE = 20.0  # times K / n. The patches of one sample are alike, so n overstates what the data can tell
_ENOUGH_PATCHES = 200  # with fewer, a ratio of variances is mostly chance
_RESTORED = 0.75  # 0.5 would give an output the teacher's variance, and 1 the teacher's slope


class WeightSolver(Protocol):
    needs: Literal["nothing", "variances", "covariance"]
    """How much of `moments` it reads. With `"nothing"` they are None."""

    def __call__(
        self, weight: Tensor, bias: Tensor, moments: Any, scheme: Scheme, pair_limit: PairLimit | None
    ) -> Rounded:
        """Round `weight`, which is `[groups, rows, K]`. `bias` is `[groups, rows]`."""


class Nearest:
    """Each weight on its own, with the scales of least squared error."""

    needs: Any = "nothing"
    shares: tuple[float, ...] = ()

    def __call__(
        self, weight: Tensor, bias: Tensor, moments: Any, scheme: Scheme, pair_limit: PairLimit | None
    ) -> Rounded:
        scales, zero_points = fit_scales(weight, scheme, pair_limit, shares=self.shares)
        return Rounded(scheme.format.snap_(weight / scales, zero_points), scales, zero_points, bias)


class Arq(Nearest):
    """AMCT's ARQ: to nearest, with scales that just cover the weights."""

    shares = (1.0,)


class Gptq:
    """Each rounding error is made up for by the weights that are still open, and its mean by the bias."""

    needs: Any = "covariance"
    damping = 0.01
    """A share of the inputs' mean variance, to which K / n is added."""

    def __call__(
        self, weight: Tensor, bias: Tensor, moments: Any, scheme: Scheme, pair_limit: PairLimit | None
    ) -> Rounded:
        typical = moments.variances.mean(2, keepdim=True)
        typical = typical.where(typical > 0, 1)  # an input that never varies leaves nothing to fit
        damping, is_whole = self.damping + weight.shape[2] / moments.count, len(moments.blocks) == 1
        wanted = self.aim(weight, moments, typical) if is_whole else weight
        scales, zero_points = fit_scales(wanted, scheme, pair_limit, moments.variances / typical + damping)
        tunes_scales, codes = is_whole and scheme.per == "channel" and scheme.takes_any_scale, torch.empty_like(weight)
        for columns, covariance in moments.blocks:
            limit = pair_limit if is_whole else pair_limit and pair_limit._replace(run=covariance.shape[1])
            rounder = Rounder(covariance / typical, damping, scheme, limit, tunes_scales)
            part = (x[:, :, columns if x.shape[2] > 1 else slice(None)].mT for x in (wanted, scales, zero_points))
            found = self.round(rounder, *part)
            codes[:, :, columns] = found.codes.mT
        if pair_limit:
            pair_limit.enforce(codes)
        if tunes_scales:
            scales, zero_points = (
                found.scales.mT * self.gain(codes * found.scales.mT, weight, moments),
                found.zero_points.mT,
            )
        misses = torch.addcmul(weight, codes, scales, value=-1)
        return Rounded(codes, scales, zero_points, bias + (self.drift(moments) + moments.input_mean @ misses.mT)[:, 0])

    def aim(self, weight: Tensor, moments: Moments, typical: Tensor) -> Tensor:
        return weight

    def round(self, rounder: Rounder, *problem: Tensor) -> Codes:
        return rounder.with_feedback(*problem)

    def gain(self, rounded: Tensor, weight: Tensor, moments: Moments) -> Tensor | float:
        return 1.0

    def drift(self, moments: Moments) -> Tensor | float:
        return 0.0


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
        return ratio ** (_RESTORED * min(1, moments.count / _ENOUGH_PATCHES) ** 2)

    def drift(self, moments: Moments) -> Tensor | float:
        """The mean error that earlier layers cause, less the share of it that chance explains."""
        chance = moments.error_variances.sum() / moments.count / moments.error_mean.square().sum()
        return moments.error_mean * (1 - chance).nan_to_num(0).clamp(min=0)


class Annealing(Ridge):
    """`Ridge` with a search of scales and zero points, and annealed codes."""

    damping = 0.0025

    def round(self, rounder: Rounder, *problem: Tensor) -> Codes:
        return rounder.thoroughly(*problem)


SOLVERS = {"ridge": Ridge, "annealing": Annealing, "gptq": Gptq, "nearest": Nearest, "arq": Arq}


def as_solver(solver: Any) -> WeightSolver:
    found = looked_up("solver", solver, SOLVERS, ("needs", "__call__"))
    if found.needs not in ("nothing", "variances", "covariance"):
        raise ConfigError(f"a solver needs 'nothing', 'variances' or 'covariance', not {found.needs!r}")
    return found


def why_invalid(result: Any, weight: Tensor, scheme: Scheme) -> str | None:
    """Why `scheme` cannot hold what a solver returned for `weight`."""
    if not isinstance(result, Rounded):
        return f"a {type(result).__name__}, and not Rounded(codes, scales, zero_points, bias)"
    for name, part in result._asdict().items():
        wanted = weight.shape[:2] if name == "bias" else weight.shape
        if not isinstance(part, Tensor):
            return f"{name} of type {type(part).__name__}, and not a tensor"
        sizes = zip(part.shape[::-1], wanted[::-1], strict=False)
        broadcasts = name in ("scales", "zero_points") and part.dim() <= 3 and all(n in (1, full) for n, full in sizes)
        if part.shape != wanted and not broadcasts:
            return f"{name} of {list(part.shape)} where {list(wanted)} is wanted"
    scales, zero_points = (x.expand_as(weight) for x in result[1:3])
    if not all(part.isfinite().all() for part in result) or not (scales > 0).all():
        return "NaN, Inf, or a scale that is not above zero"
    for x in (scales, zero_points):
        firsts = x[:1, :1, :1] if scheme.per == "tensor" else x[..., :: scheme.group_size or x.shape[2]]
        if (x != scheme.by_column(firsts, x.shape[2])).any():
            return f"more scales or zero points than {scheme} has"
    if scheme.power_of_two and (torch.frexp(scales).mantissa != 0.5).any():
        return "a scale that is no power of two"
    allowed = zero_points.round() if scheme.has_zero_points else scheme.fit(-scales, scales)[1]
    if (zero_points != allowed.clamp(scheme.format.lowest, scheme.format.highest)).any():
        return f"zero points that {scheme} does not allow"
    is_on_grid = torch.equal(scheme.format.snap(result.codes.to(weight.dtype), zero_points), result.codes)
    return (
        None if is_on_grid else f"codes that are not on the grid of {scheme.format.name}, counted from the zero point"
    )
