"""Finds the codes that bring a layer's outputs nearest to those of the weights that it should have.

Tensors are `[groups, K, rows]`, so that one input's weights lie side by side.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from fxquant.algorithms.feedback import round_with_feedback
from fxquant.formats import PairLimit, Scheme

_MOST_BITS_FOR_DESCENT = 4  # With more bits, coordinate descent gains little.
_DESCENT_SWEEPS = 2  # Each sweep costs about as much as the rounding with feedback.
_MOST_DAMPING = 1e6  # A matrix that fails even then holds NaN, and more damping would not help.

# The search of `Rounder.thoroughly`. Higher counts find slightly better codes, and take longer in proportion.
_GENERATIONS = 4
_MOST_TRIALS = 16  # Each row gets up to so many trials in a generation.
_TRIAL_BUDGET = 4e9  # This bounds rows x K x K x trials in a generation, so that large layers get fewer trials.
_SCALE_DEVIATION = 0.07  # A trial's log scale deviates so far from the best.
_ZERO_POINT_DEVIATION = 0.15  # A trial's zero point deviates by so many codes for each bit, up to four bits.
_PROJECTIONS = 8  # ADMM takes so many steps to move the weights into the range.
_ADMM_PENALTY = 0.3  # Its penalty is this share of the inputs' median variance.
_TEMPERATURES = torch.linspace(0.5, 0.1, 24).tolist()
"""The noise of each annealing sweep, in units of a row's error per weight. More would forget the good start."""


class Codes(NamedTuple):
    """The weights are `codes * scales`. Scales and zero points broadcast over the codes."""

    codes: Tensor
    scales: Tensor
    zero_points: Tensor


def cholesky(covariance: Tensor, damping: float) -> Tensor:
    """The factor of `covariance + damping * I`, with as much more damping as it needs to succeed."""
    while True:
        damped = covariance.clone().mT  # The matrix is symmetric, and LAPACK would have to copy it by columns.
        damped.diagonal(dim1=1, dim2=2).add_(damping)
        factor, failures = torch.linalg.cholesky_ex(damped)
        if not failures.any() or damping > _MOST_DAMPING:
            return factor
        damping *= 10  # Float32 sums can be a little short of positive definite.


class Rounder:
    """Rounds one block of a layer's columns. It takes over the `covariance` of those inputs, and damps it.

    The range of a `pruned` weight is zero alone, so the other weights make up for what it cannot hold.
    """

    def __init__(
        self,
        covariance: Tensor,
        damping: float,
        scheme: Scheme,
        limit: PairLimit | None,
        tunes_scales: bool,
        pruned: Tensor | None = None,
    ) -> None:
        self.scheme = scheme
        self.grid = scheme.format
        self.limit = limit
        self.tunes_scales = tunes_scales
        self.pruned = pruned
        self.covariance = covariance
        self.variances = covariance.diagonal(dim1=1, dim2=2)
        self.order = self.variances.sum(0).argsort(descending=True, stable=True)
        self.variances += damping  # This is a view, so the covariance is damped too.
        backwards = self.order.flip(0)
        reordered = covariance.index_select(1, backwards).gather(2, backwards.expand_as(covariance))
        factor = cholesky(reordered, 1e-6).flip(1, 2)
        self.feedback = factor.div_(factor.diagonal(dim1=1, dim2=2)[:, None, :].clone())

    def quickly(self, wanted: Tensor, scales: Tensor, zero_points: Tensor) -> Codes:
        """Round with error feedback, and on a coarse grid improve the result by coordinate descent."""
        found = self.with_feedback(wanted, scales, zero_points)
        return self._descend(found, wanted) if self.grid.bits <= _MOST_BITS_FOR_DESCENT else found

    def thoroughly(self, wanted: Tensor, scales: Tensor, zero_points: Tensor) -> Codes:
        """Try other scales and zero points around each row's best so far, and then anneal the codes."""
        generator = torch.Generator().manual_seed(0)  # All ranks must draw the same numbers.
        scales, zero_points = (x.expand(len(wanted), -1, wanted.shape[2]) for x in (scales, zero_points))
        best = self.quickly(wanted, scales, zero_points)
        if self.tunes_scales:
            generations = _GENERATIONS
            trials = max(1, min(int(_TRIAL_BUDGET / wanted.numel() / wanted.shape[1]), _MOST_TRIALS))
        else:
            generations = trials = 1
        repeated = wanted.repeat(1, 1, trials)
        for generation in range(generations):
            # The first generation keeps the scales, and only tries moving the weights into their range.
            distance = 0.0 if generation == 0 else 1.0
            scales, zero_points = self._trials_around(best, trials, distance, generator)
            start = self.with_feedback(self._within_range(repeated, scales, zero_points), scales, zero_points)
            best = self._best(wanted, best, self._descend(start, repeated))
        if self.limit:  # Annealing is a descent, which could move no code.
            return best
        return self._best(wanted, best, self._anneal(best, wanted, generator))

    def _trials_around(
        self, best: Codes, trials: int, distance: float, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Random scales and zero points near those of `best`, for `trials` copies of all the rows."""
        scales, zero_points = best.scales.repeat(1, 1, trials), best.zero_points.repeat(1, 1, trials)
        stretch, shift = torch.randn(2, *scales.shape, generator=generator).to(scales) * distance
        scales *= (_SCALE_DEVIATION * stretch).exp()
        if self.scheme.has_zero_points:
            zero_points += (_ZERO_POINT_DEVIATION * min(self.grid.bits, 4) * shift).round()
            zero_points.clamp_(self.grid.lowest, self.grid.highest)
        return scales, zero_points

    def _anneal(self, start: Codes, wanted: Tensor, generator: torch.Generator) -> Codes:
        """Coordinate descent with logistic noise that dies down."""
        energies = self._errors(start, wanted) / start.scales / wanted.shape[1] / self.variances[:, :, None]

        def noise_at(temperature: float) -> Tensor:
            logistic = torch.rand(wanted.shape, generator=generator).to(wanted).logit_(1e-6)
            return logistic.mul_(temperature * energies)

        return self._descend(start, wanted, map(noise_at, _TEMPERATURES))

    def _errors(self, found: Codes, wanted: Tensor) -> Tensor:
        """The variance of each row's error."""
        misses = found.codes * found.scales - wanted
        return (self.covariance @ misses).mul_(misses).sum(1, keepdim=True).nan_to_num(torch.inf)

    def _best(self, wanted: Tensor, *candidates: Codes) -> Codes:
        """The best candidate for each row. A candidate may hold several trials of all the rows, one after the other."""
        rows = wanted.shape[2]
        found = Codes(*(torch.cat(parts, 2) for parts in zip(*candidates, strict=True)))
        errors = self._errors(found, wanted.repeat(1, 1, found.codes.shape[2] // rows))
        winners = errors.unflatten(2, (-1, rows)).argmin(2, keepdim=True)
        return Codes(*(x.unflatten(2, (-1, rows)).take_along_dim(winners, 2)[:, :, 0] for x in found))

    def _ends(self, zero_points: Tensor) -> tuple[Tensor, Tensor]:
        low, high = self.grid.lowest - zero_points, self.grid.highest - zero_points
        if self.pruned is None:
            return low, high
        trials = max(1, zero_points.shape[2] // self.pruned.shape[2])
        pruned = self.pruned.repeat(1, 1, trials)
        return low.where(~pruned, 0), high.where(~pruned, 0)

    @functools.cached_property
    def _coupling(self) -> Tensor:
        """By how much each weight's best value falls when another weight rises by one."""
        return self.covariance / self.variances[:, :, None]

    @functools.cached_property
    def _admm_step(self) -> Tensor:
        penalty = _ADMM_PENALTY * float(self.variances.median())
        return torch.cholesky_inverse(cholesky(self.covariance, penalty)).mul_(penalty)

    def _within_range(self, wanted: Tensor, scales: Tensor, zero_points: Tensor) -> Tensor:
        """Real weights inside the range, where the unclipped weights make up for the clipped (found by ADMM)."""
        low, high = (end * scales for end in self._ends(zero_points))
        inside, excess = wanted.clamp(low, high), torch.zeros_like(wanted)
        for _ in range(_PROJECTIONS):
            free = torch.baddbmm(wanted + excess, self._admm_step, inside - excess - wanted)
            inside = free.clamp(low, high)
            excess = free.sub_(inside)
        return inside

    def with_feedback(self, wanted: Tensor, scales: Tensor, zero_points: Tensor) -> Codes:
        """Round the inputs in order of importance, and let those still open make up for each error (GPTQ).

        With the covariance as U D Uᵀ, input j aims at `exact[j] + errors[:j] @ U[:j, j]`, which needs no inverse.
        """
        places = self.order.argsort()
        exact = wanted.contiguous().index_select(1, self.order)
        grids = tuple(map(self._in_order, (scales, *self._ends(zero_points))))
        most = self.limit.most if self.limit else 0
        codes, _ = round_with_feedback(exact, exact, self.feedback, grids, self._partners(places), most, self.grid)
        return Codes(codes.index_select(1, places), scales, zero_points)

    def _in_order(self, x: Tensor) -> Tensor:
        return x if x.shape[1] == 1 else x.contiguous().index_select(1, self.order)

    def _partners(self, places: Tensor) -> Tensor:
        """For each place in the order of rounding, the place of the other input of its pair, or K if there is none."""
        partners = torch.full_like(places, len(places))
        if self.limit:
            first, second = self.limit.pairs(places)
            partners[first] = second
            partners[second] = first
        return partners

    def _descend(self, start: Codes, wanted: Tensor, noises: Iterable[Tensor] = ()) -> Codes:
        """Coordinate descent: give each code in turn its best value with all others fixed, and then refit the scales.

        Each of `noises` disturbs one more sweep ahead of the plain sweeps.
        """
        if self.limit:  # A code could not move without its partner.
            return start
        wanted = wanted.contiguous()
        codes, scales = start.codes, start.scales.contiguous()
        ends = self._ends(start.zero_points.contiguous())
        pulls = self._coupling @ torch.addcmul(wanted, codes, scales, value=-1)
        for noise in noises:
            codes, errors = self._sweep(codes, scales, ends, pulls + noise)
            pulls.baddbmm_(self._coupling, errors)
        aims = self._coupling @ wanted if self.tunes_scales else None
        for sweeps_left in reversed(range(_DESCENT_SWEEPS)):
            codes, errors = self._sweep(codes, scales, ends, pulls)
            if sweeps_left or aims is not None:
                pulls.baddbmm_(self._coupling, errors)
            if aims is not None:
                products = (aims - pulls) / scales
                weighted = codes * self.variances[:, :, None]
                fitted = (weighted * aims).sum(1, keepdim=True) / (weighted * products).sum(1, keepdim=True)
                scales = fitted.where(fitted > 0, scales).clamp(scales / 2, scales * 2)
                pulls = aims - products * scales
        return Codes(codes, scales, start.zero_points)

    def _sweep(self, codes: Tensor, scales: Tensor, ends: tuple[Tensor, ...], pulls: Tensor) -> tuple[Tensor, Tensor]:
        """Move each input's codes once. `pulls` tell how far each weight would move if it were a real number.

        A sweep is error feedback too, where the error of an input is its move, negated. Returns codes and errors.
        """
        weights = codes * scales
        unpaired = self._partners(self.order)
        return round_with_feedback(weights + pulls, weights, self._coupling.mT, (scales, *ends), unpaired, 0, self.grid)
