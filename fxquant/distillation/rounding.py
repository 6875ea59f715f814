"""Finds the codes that bring a layer's outputs nearest to those of the weights that it should have.

Tensors are `[groups, K, rows]`, so that one input's weights lie side by side.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from fxquant.nn import WeightQuantizer

_PANEL = 64
_SWEEPS = 2
_GENERATIONS = 4
_MOST_TRIALS = 16  # for each row in a generation
_TRIAL_BUDGET = 4e9  # rows x K x K x trials, in a generation
_PROJECTIONS = 8
_TEMPERATURES = torch.linspace(0.5, 0.1, 24).tolist()  # in a row's error per weight. Hotter forgets the good start


class Rounded(NamedTuple):
    """The weights are `codes * steps`. Steps and zero points have an axis of one in place of K."""

    codes: Tensor
    steps: Tensor
    zero_points: Tensor


def cholesky(covariance: Tensor, damping: float) -> Tensor:
    while True:
        damped = covariance.clone()
        damped.diagonal(dim1=1, dim2=2).add_(damping)
        factor, failures = torch.linalg.cholesky_ex(damped)
        if not failures.any() or damping > 1e6:
            return factor
        damping *= 10  # float32 sums can be a little short of positive definite


def _panels(width: int) -> list[slice]:
    return [slice(start, start + _PANEL) for start in range(0, width, _PANEL)]


class Rounder:
    """For one layer. It takes over `covariance`, which is that of the layer's inputs."""

    def __init__(self, quantizer: WeightQuantizer, covariance: Tensor, damping: float) -> None:
        self.quantizer, self.grid, self.limit = quantizer, quantizer.grid, quantizer.binding_pair_limit
        self.covariance, self.variances = covariance, covariance.diagonal(dim1=1, dim2=2)
        self.order = self.variances.sum(0).argsort(descending=True, stable=True)
        self.variances += damping
        backwards = self.order.flip(0)
        factor = cholesky(covariance[:, backwards[:, None], backwards], 1e-6).flip(1, 2)
        self.feedback = factor / factor.diagonal(dim1=1, dim2=2)[:, None, :]

    def quickly(self, wanted: Tensor, steps: Tensor, zero_points: Tensor) -> Rounded:
        found = self._with_feedback(wanted, steps, zero_points)
        return self._descend(found, wanted) if self.grid.bits <= 4 else found  # with more bits it gains little

    def thoroughly(self, wanted: Tensor, steps: Tensor, zero_points: Tensor) -> Rounded:
        """Try other steps and zero points around each row's best so far, and then anneal the codes."""
        generator = torch.Generator().manual_seed(0)  # all ranks must draw the same
        best = self.quickly(wanted, steps, zero_points)
        trials = max(1, min(int(_TRIAL_BUDGET / wanted.numel() / wanted.shape[1]), _MOST_TRIALS))
        repeated = wanted.repeat(1, 1, trials)
        for generation in range(1 if (self.quantizer.scheme.per == "tensor") else _GENERATIONS):
            steps, zero_points = (x.repeat(1, 1, trials) for x in best[1:])
            stretch, shift = torch.randn(2, *steps.shape, generator=generator).to(steps) * bool(generation)
            steps *= (0.07 * stretch).exp()
            if self.quantizer.scheme.has_zero_points:
                zero_points += (0.15 * min(self.grid.bits, 4) * shift).round()
                zero_points.clamp_(self.grid.lowest, self.grid.highest)
            start = self._with_feedback(self._within_range(repeated, steps, zero_points), steps, zero_points)
            best = self._best(wanted, best, self._descend(start, repeated))
        if self.limit:  # annealing is a descent, which would move no code
            return best
        energies = self._errors(best, wanted) / best.steps.square() / wanted.shape[1] / self.variances[:, :, None]
        draws = (torch.rand(wanted.shape, generator=generator).to(wanted).logit_(1e-6) for _ in _TEMPERATURES)
        noises = (draw.mul_(heat * energies) for draw, heat in zip(draws, _TEMPERATURES, strict=True))
        return self._best(wanted, best, self._descend(best, wanted, noises))

    def _errors(self, found: Rounded, wanted: Tensor) -> Tensor:
        """The variance of each row's error."""
        misses = found.codes * found.steps - wanted
        return (self.covariance @ misses).mul_(misses).sum(1, keepdim=True).nan_to_num(torch.inf)

    def _best(self, wanted: Tensor, *candidates: Rounded) -> Rounded:
        """Row by row. A candidate may hold several trials of all the rows, one after the other."""
        rows, found = wanted.shape[2], Rounded(*(torch.cat(parts, 2) for parts in zip(*candidates, strict=True)))
        errors = self._errors(found, wanted.repeat(1, 1, found.codes.shape[2] // rows))
        winners = errors.unflatten(2, (-1, rows)).argmin(2, keepdim=True)
        return Rounded(*(x.unflatten(2, (-1, rows)).take_along_dim(winners, 2)[:, :, 0] for x in found))

    def _ends(self, zero_points: Tensor) -> tuple[Tensor, Tensor]:
        return self.grid.lowest - zero_points, self.grid.highest - zero_points

    @functools.cached_property
    def _smoothing(self) -> Tensor:
        penalty = 0.3 * float(self.variances.median())
        return torch.cholesky_inverse(cholesky(self.covariance, penalty)).mul_(penalty)

    def _within_range(self, wanted: Tensor, steps: Tensor, zero_points: Tensor) -> Tensor:
        """Real weights inside the range, of which the others make up for those that had to be clipped (by ADMM)."""
        low, high = (end * steps for end in self._ends(zero_points))
        inside, excess = wanted.clamp(low, high), torch.zeros_like(wanted)
        for _ in range(_PROJECTIONS):
            free = torch.baddbmm(wanted + excess, self._smoothing, inside - excess - wanted)
            inside = free.clamp(low, high)
            excess = free.sub_(inside)
        return inside

    def _with_feedback(self, wanted: Tensor, steps: Tensor, zero_points: Tensor) -> Rounded:
        """Round the inputs in order of importance, and let those still open make up for each error (GPTQ).

        With the covariance as U D Uᵀ, input j aims at `exact[j] + errors[:j] @ U[:j, j]`, which needs no inverse.
        """
        limit, feedback, width = self.limit, self.feedback, wanted.shape[1]
        exact, places = (wanted[:, self.order] / steps).contiguous(), self.order.argsort()
        aims, (low, high) = exact.clone(), self._ends(zero_points)
        partner_places = torch.full_like(places, width)
        if limit:
            first, second = limit.pairs(places)
            partner_places[first], partner_places[second] = second, first
        partners: list[int] = partner_places.tolist()
        codes: list[Tensor] = []
        for panel in _panels(width):
            near, links = aims[:, panel], feedback[:, panel, panel, None].unbind(1)
            for aim, target, link in zip(near.split(1, 1), exact[:, panel].split(1, 1), links, strict=True):
                code = self.grid.nearest(aim.clamp(low, high))
                if limit and (place := partners[len(codes)]) < len(codes):
                    code.add_(codes[place]).clamp_(-limit.most, limit.most).sub_(codes[place])
                codes.append(code)
                near.addcmul_(link, target - code)
            errors = exact[:, panel] - torch.cat(codes[panel], 1)
            aims[:, panel.stop :].baddbmm_(feedback[:, panel, panel.stop :].mT, errors)
        return Rounded(torch.cat(codes, 1)[:, places], steps, zero_points)

    def _descend(self, start: Rounded, wanted: Tensor, noises: Iterable[Tensor] = ()) -> Rounded:
        """Coordinate descent: give each code in turn its best value with all others fixed, and then refit the steps.

        Each of `noises` disturbs one more sweep ahead of the plain ones.
        """
        if self.limit:  # a code could not move without its partner
            return start
        codes, steps, (low, high) = start.codes.clone(), start.steps, self._ends(start.zero_points)
        variances = self.variances[:, :, None]
        coupling, aims = self.covariance / variances, self.covariance @ wanted / variances
        pulls = aims / steps - coupling @ codes  # how far each code would move if it were a real number
        for noise in itertools.chain(noises, [None] * _SWEEPS):
            for panel in _panels(codes.shape[1]):
                before, links = codes[:, panel].clone(), coupling[:, panel, panel, None].unbind(2)
                near = before + pulls[:, panel] + (0 if noise is None else noise[:, panel])
                for code, aim, link in zip(codes[:, panel].split(1, 1), near.split(1, 1), links, strict=True):
                    move = self.grid.nearest(aim.clamp(low, high)).sub_(code)
                    code += move
                    near.addcmul_(link, move, value=-1)
                pulls.baddbmm_(coupling[:, :, panel], before - codes[:, panel])
            if noise is None and not (self.quantizer.scheme.per == "tensor"):
                products, weighted = aims / steps - pulls, codes * variances
                fitted = (weighted * aims).sum(1, keepdim=True) / (weighted * products).sum(1, keepdim=True)
                steps = fitted.where(fitted > 0, steps).clamp(steps / 2, steps * 2)
                pulls = aims / steps - products
        return Rounded(codes, steps, start.zero_points)
