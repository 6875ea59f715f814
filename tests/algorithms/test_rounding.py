import itertools
from dataclasses import replace

import pytest
import torch

from fxquant.algorithms.feedback import round_with_feedback
from fxquant.algorithms.rounding import Rounder
from fxquant.algorithms.scales import fit_scales
from fxquant.formats import E4M3FN, IntFormat, PairLimit, Scheme
from fxquant.formats.precision import weight_scheme

ROWS = 12


def problem(grid, width=70, groups=2, limit=None, tunes_scales=True):
    """Correlated inputs, heavy-tailed weights, and scales that clip a little."""
    inputs = torch.randn(groups, 500, width).cumsum(2) + 2 * torch.randn(groups, 500, width)
    covariance = inputs.mT @ inputs / inputs.square().sum() * width * groups
    wanted = torch.randn(groups, width, ROWS) * torch.randn(groups, width, ROWS).mul(0.4).exp()
    scales = 0.8 * wanted.abs().amax(1, keepdim=True) / grid.highest
    limit = limit if limit and limit.binds(grid) else None
    rounder = Rounder(covariance, 0.01, weight_scheme(grid), limit, tunes_scales)
    return rounder, (wanted, scales, torch.zeros_like(scales))


def errors(rounder, weights, wanted):
    return ((weights - wanted) * (rounder.covariance @ (weights - wanted))).sum(1)


@pytest.mark.parametrize("grid", [IntFormat(2, True), IntFormat(4, True), IntFormat(8, True), E4M3FN], ids=str)
def test_each_effort_beats_the_one_before_and_stays_on_the_grid(grid):
    rounder, (wanted, scales, zero_points) = problem(grid, limit=PairLimit(128, 70) if grid != E4M3FN else None)
    quick, thorough = (find(wanted, scales, zero_points) for find in (rounder.quickly, rounder.thoroughly))
    codes = grid.snap(wanted / scales, zero_points)
    if rounder.limit:
        rounder.limit.enforce(codes.mT)
    nearest = errors(rounder, codes * scales, wanted)
    fast, best = (errors(rounder, found.codes * found.scales, wanted) for found in (quick, thorough))
    assert (best <= fast * 1.0001).all() and best.sum() < 0.9 * fast.sum()
    assert fast.sum() < nearest.sum()
    assert torch.equal(grid.snap(thorough.codes, thorough.zero_points), thorough.codes)
    if rounder.limit:
        assert torch.add(*rounder.limit.pairs(thorough.codes.mT)).abs().max() == 128


def test_the_search_comes_near_the_best_codes_that_there_are():
    grid = IntFormat(2, True)
    rounder, (wanted, scales, zero_points) = problem(grid, width=5)
    found = rounder.thoroughly(wanted, scales, zero_points)
    every = torch.tensor(list(itertools.product(range(-2, 2), repeat=5)))[:, None, :, None] - found.zero_points
    least = torch.stack([errors(rounder, codes * found.scales, wanted) for codes in every]).amin(0)
    assert errors(rounder, found.codes * found.scales, wanted).sum() < 1.05 * least.sum()


@pytest.mark.parametrize("tunes_scales", [False, True])
def test_the_search_leaves_what_a_scheme_fixes(tunes_scales):
    rounder, (wanted, scales, zero_points) = problem(IntFormat(4, True), tunes_scales=tunes_scales)
    rounder.scheme = replace(rounder.scheme, symmetric=True)
    found = rounder.thoroughly(wanted, scales.clone(), zero_points)
    assert not found.zero_points.any() and torch.equal(found.scales, scales) != tunes_scales


@pytest.mark.parametrize("grid", [IntFormat(4, True), E4M3FN], ids=str)
def test_feedback_in_panels_follows_its_formula(grid):
    width = 150  # This is more than a panel, and no multiple of a strip.
    aims, weights = 3 * torch.randn(2, 2, width, 3, dtype=torch.float64)
    links, scales = 0.1 * torch.randn(2, width, width).double(), torch.rand(2, width, 3).double() + 0.5
    low, high = (torch.full((1, 1, 1), end, dtype=torch.float64) for end in (grid.lowest, grid.highest))
    codes, errors = round_with_feedback(aims, weights, links, (scales, low, high), torch.full((width,), width), 0, grid)
    torch.testing.assert_close(errors, weights - codes * scales)
    assert torch.equal(codes, grid.snap((aims + links.triu(1).mT @ errors) / scales, torch.zeros(())))


@pytest.mark.parametrize("per", [32, "channel", "tensor"])
def test_the_scale_search_finds_the_best_of_its_tries_in_a_matrix_of_several_parts(per):
    scheme, shares = Scheme(IntFormat(3, False), per), (1.0, 0.7, 0.4)
    weight, importance = torch.randn(2, 500, 80) ** 3, torch.rand(2, 1, 80)

    def errors_with(shares):
        scales, zero_points = fit_scales(weight, scheme, None, importance, shares)
        squares = (scheme.format.snap(weight / scales, zero_points) * scales - weight).square() * importance
        if per == "tensor":
            return squares.sum()
        return torch.stack([group.sum(2) for group in squares.split(scheme.group_size or 80, 2)])

    torch.testing.assert_close(errors_with(shares), torch.stack([errors_with([each]) for each in shares]).amin(0))
