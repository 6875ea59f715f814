"""Fits a layer's float weights to the outputs that it should give."""

import functools

import torch
from torch import Tensor

from fxquant.algorithms.moments import Moments
from fxquant.algorithms.rounding import cholesky

# For n patches of K inputs, the ridge is `strength * K / n` times the inputs' mean variance.
_STRENGTH_FACTOR = 6.0  # The search multiplies or divides the strength by this. The error changes slowly with it.
_MOST_FACTORS = 4  # Each step of the search costs a Cholesky factorization.
# A weaker ridge shrinks the layer's output, which compounds. So it must leave much less of the error.
_SHARE_FOR_WEAKER = 0.7
_SHARE_FOR_STRONGER = 0.99
_SPARSE_STEPS = 16  # With the dense inverse as a preconditioner, more steps of conjugate gradients gain little.


def regress(fitted: Moments, checking: Moments, is_free: Tensor) -> tuple[Tensor, Tensor]:
    """The changes of the weights and of the bias that leave the least squared error, by ridge regression.

    The strength of the ridge is the one with which a fit to `fitted` does best on `checking`, which comes from other
    samples and may be empty. The result is fitted to both. `is_free` is `[groups, rows, K]`, and tells which weights
    may change. If the layer was too wide for one covariance, only the bias changes.
    """
    count = fitted.count + checking.count

    def pooled(name: str) -> Tensor:
        return getattr(fitted, name).lerp(getattr(checking, name), checking.count / count)

    change = torch.zeros_like(is_free, dtype=fitted.input_mean.dtype)
    if len(fitted.blocks) == 1:
        strength = _best_strength(fitted, checking, is_free) if fitted.count and checking.count else 1.0
        change = _solve(pooled("covariance"), pooled("with_errors"), strength / count, is_free.mT).mT
    return change, (pooled("error_mean") - pooled("input_mean") @ change.mT)[:, 0]


def _best_strength(fitted: Moments, checking: Moments, is_free: Tensor) -> float:
    """An error that the layer can undo in full needs hardly any ridge. A head with few samples needs a large one."""

    @functools.cache
    def error(power: int) -> float:
        x = _solve(fitted.covariance, fitted.with_errors, _STRENGTH_FACTOR**power / fitted.count, is_free.mT)
        explained = (x * (2 * checking.with_errors - checking.covariance @ x)).sum()
        return float(checking.error_variances.sum() - explained)

    power = 0
    while power < _MOST_FACTORS and error(power + 1) < _SHARE_FOR_STRONGER * error(power):
        power += 1
    while -_MOST_FACTORS < power <= 0 and error(power - 1) < _SHARE_FOR_WEAKER * error(power):
        power -= 1
    return _STRENGTH_FACTOR**power


def _solve(covariance: Tensor, wanted: Tensor, ridge_per_input: float, is_free: Tensor) -> Tensor:
    """Solve `(covariance + ridge * I) @ x = wanted` for each column, in the entries that are free."""
    typical = covariance.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
    typical = typical.where(typical > 0, 1)  # An input that never varies leaves nothing to fit.
    covariance, wanted = covariance / typical, wanted / typical
    ridge = ridge_per_input * covariance.shape[1]
    factor = cholesky(covariance, ridge)
    if (is_free == is_free[:, :1]).all():  # Each column is free or fixed as a whole.
        return torch.cholesky_solve(wanted, factor) * is_free

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum(1, keepdim=True)

    x, direction = torch.zeros_like(wanted), torch.zeros_like(wanted)
    residual = wanted * is_free
    earlier_size = torch.ones_like(x[:, :1])
    for _ in range(_SPARSE_STEPS):
        conditioned = torch.cholesky_solve(residual, factor) * is_free
        size = dot(residual, conditioned)
        direction = conditioned + (size / earlier_size).nan_to_num(0, 0, 0) * direction
        image = (covariance @ direction + ridge * direction) * is_free
        step = (size / dot(direction, image)).nan_to_num(0, 0, 0)
        x += step * direction
        residual = residual - step * image
        earlier_size = size
    return x
