import itertools

import pytest
import torch

from fxquant.algorithms.rounding import Rounder
from fxquant.formats import E4M3FN, IntFormat, PairLimit
from fxquant.nn import WeightQuantizer

ROWS = 12


def problem(grid, width=70, groups=2, limit=None):
    """Correlated inputs, heavy-tailed weights, and steps that clip a little."""
    inputs = torch.randn(groups, 500, width).cumsum(2) + 2 * torch.randn(groups, 500, width)
    covariance = inputs.mT @ inputs / inputs.square().sum() * width * groups
    wanted = torch.randn(groups, width, ROWS) * torch.randn(groups, width, ROWS).mul(0.4).exp()
    steps = 0.8 * wanted.abs().amax(1, keepdim=True) / grid.highest
    quantizer = WeightQuantizer(wanted.mT.flatten(0, 1), grid, limit)
    return Rounder(quantizer, covariance, 0.01), (wanted, steps, torch.zeros_like(steps))


def errors(rounder, weights, wanted):
    return ((weights - wanted) * (rounder.covariance @ (weights - wanted))).sum(1)


@pytest.mark.parametrize("grid", [IntFormat(2, True), IntFormat(4, True), IntFormat(8, True), E4M3FN], ids=str)
def test_each_effort_beats_the_one_before_and_stays_on_the_grid(grid):
    rounder, (wanted, steps, zero_points) = problem(grid, limit=PairLimit(128, 70) if grid != E4M3FN else None)
    quick, thorough = (find(wanted, steps, zero_points) for find in (rounder.quickly, rounder.thoroughly))
    nearest = errors(rounder, grid.snap(wanted / steps, zero_points) * steps, wanted)
    fast, best = (errors(rounder, found.codes * found.steps, wanted) for found in (quick, thorough))
    assert (best <= fast * 1.0001).all() and best.sum() < 0.9 * fast.sum()
    assert fast.sum() < nearest.sum() or rounder.limit  # which nearest rounding ignores
    assert torch.equal(grid.snap(thorough.codes, thorough.zero_points), thorough.codes)
    if rounder.limit:
        assert torch.add(*rounder.limit.pairs(thorough.codes.mT)).abs().max() == 128


def test_the_search_comes_near_the_best_codes_that_there_are():
    grid = IntFormat(2, True)
    rounder, (wanted, steps, zero_points) = problem(grid, width=5)
    found = rounder.thoroughly(wanted, steps, zero_points)
    every = torch.tensor(list(itertools.product(range(-2, 2), repeat=5)))[:, None, :, None] - found.zero_points
    least = torch.stack([errors(rounder, codes * found.steps, wanted) for codes in every]).amin(0)
    assert errors(rounder, found.codes * found.steps, wanted).sum() < 1.05 * least.sum()


@pytest.mark.parametrize("is_per_tensor", [False, True])
def test_the_search_leaves_what_a_target_fixes(is_per_tensor):
    rounder, (wanted, steps, zero_points) = problem(IntFormat(4, True))
    rounder.quantizer.is_symmetric = True
    if is_per_tensor:
        rounder.quantizer.share_one_step()
    found = rounder.thoroughly(wanted, steps.clone(), zero_points)
    assert not found.zero_points.any() and torch.equal(found.steps, steps) == is_per_tensor
