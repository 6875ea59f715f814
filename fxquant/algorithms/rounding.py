"""Finds the codes that bring a layer's outputs nearest to those of the weights that it should have.

Tensors are `[groups, K, rows]`, so that one input's weights lie side by side.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxquant.formats import PairLimit, Scheme

_PANEL = 64
_SWEEPS = 2
_GENERATIONS = 4
_MOST_TRIALS = 16  # for each row in a generation
_TRIAL_BUDGET = 4e9  # rows x K x K x trials, in a generation
_PROJECTIONS = 8
_TEMPERATURES = torch.linspace(0.5, 0.1, 24).tolist()  # in a row's error per weight. Hotter forgets the good start


class Codes(NamedTuple):
    """The weights are `codes * scales`. Scales and zero points broadcast over the codes."""

    codes: Tensor
    scales: Tensor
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
    """For one block of a layer. It takes over `covariance`, which is that of the block's inputs."""

    def __init__(
        self, covariance: Tensor, damping: float, scheme: Scheme, limit: PairLimit | None, tunes_scales: bool
    ) -> None:
        self.scheme, self.grid, self.limit, self.tunes_scales = scheme, scheme.format, limit, tunes_scales
        self.covariance, self.variances = covariance, covariance.diagonal(dim1=1, dim2=2)
        self.order = self.variances.sum(0).argsort(descending=True, stable=True)
        self.variances += damping
        backwards = self.order.flip(0)
        factor = cholesky(covariance[:, backwards[:, None], backwards], 1e-6).flip(1, 2)
        self.feedback = factor / factor.diagonal(dim1=1, dim2=2)[:, None, :]

    def quickly(self, wanted: Tensor, scales: Tensor, zero_points: Tensor) -> Codes:
        found = self.with_feedback(wanted, scales, zero_points)
        return self._descend(found, wanted) if self.grid.bits <= 4 else found  # with more bits it gains little

    def thoroughly(self, wanted: Tensor, scales: Tensor, zero_points: Tensor) -> Codes:
        """Try other scales and zero points around each row's best so far, and then anneal the codes."""
        generator = torch.Generator().manual_seed(0)  # all ranks must draw the same
        scales, zero_points = (x.expand(len(wanted), -1, wanted.shape[2]) for x in (scales, zero_points))
        best = self.quickly(wanted, scales, zero_points)
        trials = max(1, min(int(_TRIAL_BUDGET / wanted.numel() / wanted.shape[1]), _MOST_TRIALS * self.tunes_scales))
        repeated = wanted.repeat(1, 1, trials)
        for generation in range(_GENERATIONS if self.tunes_scales else 1):
            scales, zero_points = (x.repeat(1, 1, trials) for x in best[1:])
            stretch, shift = torch.randn(2, *scales.shape, generator=generator).to(scales) * bool(generation)
            scales *= (0.07 * stretch).exp()
            if self.scheme.has_zero_points:
                zero_points += (0.15 * min(self.grid.bits, 4) * shift).round()
                zero_points.clamp_(self.grid.lowest, self.grid.highest)
            start = self.with_feedback(self._within_range(repeated, scales, zero_points), scales, zero_points)
            best = self._best(wanted, best, self._descend(start, repeated))
        if self.limit:  # annealing is a descent, which would move no code
            return best
        energies = self._errors(best, wanted) / best.scales / wanted.shape[1] / self.variances[:, :, None]
        draws = (torch.rand(wanted.shape, generator=generator).to(wanted).logit_(1e-6) for _ in _TEMPERATURES)
        noises = (draw.mul_(heat * energies) for draw, heat in zip(draws, _TEMPERATURES, strict=True))
        return self._best(wanted, best, self._descend(best, wanted, noises))

    def _errors(self, found: Codes, wanted: Tensor) -> Tensor:
        """The variance of each row's error."""
        misses = found.codes * found.scales - wanted
        return (self.covariance @ misses).mul_(misses).sum(1, keepdim=True).nan_to_num(torch.inf)

    def _best(self, wanted: Tensor, *candidates: Codes) -> Codes:
        """Row by row. A candidate may hold several trials of all the rows, one after the other."""
        rows, found = wanted.shape[2], Codes(*(torch.cat(parts, 2) for parts in zip(*candidates, strict=True)))
        errors = self._errors(found, wanted.repeat(1, 1, found.codes.shape[2] // rows))
        winners = errors.unflatten(2, (-1, rows)).argmin(2, keepdim=True)
        return Codes(*(x.unflatten(2, (-1, rows)).take_along_dim(winners, 2)[:, :, 0] for x in found))

    def _ends(self, zero_points: Tensor) -> tuple[Tensor, Tensor]:
        return self.grid.lowest - zero_points, self.grid.highest - zero_points

    @functools.cached_property
    def _smoothing(self) -> Tensor:
        penalty = 0.3 * float(self.variances.median())
        return torch.cholesky_inverse(cholesky(self.covariance, penalty)).mul_(penalty)

    def _within_range(self, wanted: Tensor, scales: Tensor, zero_points: Tensor) -> Tensor:
        """Real weights inside the range, of which the others make up for those that had to be clipped (by ADMM)."""
        low, high = (end * scales for end in self._ends(zero_points))
        inside, excess = wanted.clamp(low, high), torch.zeros_like(wanted)
        for _ in range(_PROJECTIONS):
            free = torch.baddbmm(wanted + excess, self._smoothing, inside - excess - wanted)
            inside = free.clamp(low, high)
            excess = free.sub_(inside)
        return inside

    def with_feedback(self, wanted: Tensor, scales: Tensor, zero_points: Tensor) -> Codes:
        """Round the inputs in order of importance, and let those still open make up for each error (GPTQ).

        With the covariance as U D Uᵀ, input j aims at `exact[j] + errors[:j] @ U[:j, j]`, which needs no inverse.
        """
        limit, feedback, width = self.limit, self.feedback, wanted.shape[1]
        exact, places = wanted[:, self.order].contiguous(), self.order.argsort()
        aims, grids = exact.clone(), self._grids(scales, zero_points, self.order)
        partner_places = torch.full_like(places, width)
        if limit:
            first, second = limit.pairs(places)
            partner_places[first], partner_places[second] = second, first
        partners: list[int] = partner_places.tolist()
        codes: list[Tensor] = []
        for panel in _panels(width):
            near, links, errors = aims[:, panel], feedback[:, panel, panel, None].unbind(1), exact[:, panel]
            for aim, error, link, (scale, low, high) in zip(
                near.split(1, 1), errors.split(1, 1), links, grids[panel], strict=True
            ):
                steps = aim / scale
                if limit and (place := partners[len(codes)]) < len(codes):
                    steps.add_(codes[place]).clamp_(-limit.most, limit.most).sub_(codes[place])
                codes.append(self.grid.nearest(steps.clamp_(low, high)))
                near.addcmul_(link, error.addcmul_(codes[-1], scale, value=-1))
            aims[:, panel.stop :].baddbmm_(feedback[:, panel, panel.stop :].mT, errors)
        return Codes(torch.cat(codes, 1)[:, places], scales, zero_points)

    def _grids(self, scales: Tensor, zero_points: Tensor, order: Any = slice(None)) -> list[tuple[Tensor, ...]]:
        """For each input: its scales, and its lowest and highest codes."""
        parts = (scales, *self._ends(zero_points))
        if scales.shape[1] == 1:
            return [tuple(x.contiguous() for x in parts)] * len(self.order)
        return list(zip(*(x[:, order].contiguous().split(1, 1) for x in parts), strict=True))

    def _descend(self, start: Codes, wanted: Tensor, noises: Iterable[Tensor] = ()) -> Codes:
        """Coordinate descent: give each code in turn its best value with all others fixed, and then refit the scales.

        Each of `noises` disturbs one more sweep ahead of the plain ones.
        """
        if self.limit:  # a code could not move without its partner
            return start
        codes, scales, variances = start.codes.clone(), start.scales, self.variances[:, :, None]
        coupling, aims = self.covariance / variances, self.covariance @ wanted / variances
        pulls = aims - coupling @ (codes * scales)  # how far each weight would move if it were a real number
        for noise in itertools.chain(noises, [None] * _SWEEPS):
            before, grids = codes * scales, self._grids(scales, start.zero_points)
            for panel in _panels(codes.shape[1]):
                near = before[:, panel] + pulls[:, panel] + (0 if noise is None else noise[:, panel])
                links, moves = coupling[:, panel, panel, None].unbind(2), []
                for code, aim, link, (scale, low, high) in zip(
                    codes[:, panel].split(1, 1), near.split(1, 1), links, grids[panel], strict=True
                ):
                    move = self.grid.nearest((aim / scale).clamp_(low, high)).sub_(code)
                    code += move
                    moves.append(move.mul_(scale))
                    near.addcmul_(link, move, value=-1)
                pulls.baddbmm_(coupling[:, :, panel], torch.cat(moves, 1), alpha=-1)
            if noise is None and self.tunes_scales:
                products, weighted = (aims - pulls) / scales, codes * variances
                fitted = (weighted * aims).sum(1, keepdim=True) / (weighted * products).sum(1, keepdim=True)
                scales = fitted.where(fitted > 0, scales).clamp(scales / 2, scales * 2)
                pulls = aims - products * scales
        return Codes(codes, scales, start.zero_points)
