"""The closed form for one layer: ridge regression, then rounding with error feedback."""

import torch
from torch import Tensor

from fxquant.distillation.moments import Moments
from fxquant.distillation.ranges import choose_steps
from fxquant.nn import QuantLayer, WeightQuantizer

_PANEL = 128


def solve(layer: QuantLayer, moments: Moments, bias: Tensor) -> None:
    """Fit `layer` to the teacher whose rows `moments` holds, and whose bias is `bias`."""
    if not moments.count:
        return
    moments.flush()
    quantizer, teacher = layer.weight_quantizer, moments.rows
    outputs, width = teacher.shape[1:]
    scarcity = width / moments.count
    variances = moments.variances()
    typical = variances.mean(1)
    typical = typical.where(typical > 0, 1)[:, None, None]  # an input that never varies leaves nothing to fit
    wanted, covariance = teacher, None
    if not moments.is_diagonal:
        covariance, with_errors = moments.covariance().div_(typical), moments.error_covariances() / typical
        # The ridge pulls toward the teacher's weights; what it leaves corrects the error of earlier layers.
        factor = _cholesky(covariance, 0.02 + 2 * scarcity)
        changes = torch.stack(torch.cholesky_solve(torch.cat(tuple(with_errors), 2), factor).chunk(2, 2))
        wanted = teacher + _confirmed(changes, with_errors * typical).mT
    importance = (variances / typical[:, 0] + 0.01 + 0.5 * scarcity).repeat_interleave(outputs, 0)
    choose_steps(quantizer, wanted.flatten(0, 1), importance)
    steps = quantizer.base_steps.view(-1, outputs, 1)
    exact = wanted / steps
    if covariance is not None:
        exact = _round_with_feedback(quantizer, exact, covariance, 0.01 + 0.5 * scarcity)
    own_rows, own_bias = layer.float_rows()
    quantizer.corrections.copy_(exact.flatten(0, 1) - own_rows / quantizer.base_steps[:, None])
    rounded = quantizer(own_rows)[0].view_as(teacher) * steps
    drift = _confirmed(moments.error_means(), moments.error_means()) + moments.input_mean @ (teacher - rounded).mT
    quantizer.bias_corrections.copy_(bias + drift.flatten() - own_bias)


def _confirmed(corrections: Tensor, errors: Tensor) -> Tensor:
    """The sum of two halves' corrections, scaled down as far as each fails to explain the other half's errors."""
    whole = corrections.sum(0)
    reliability = 4 * (corrections[0] * errors[1]).sum() / (whole * errors.sum(0)).sum()
    return whole * reliability.nan_to_num(0).clamp(0, 1)


def _cholesky(covariance: Tensor, damping: float) -> Tensor:
    while True:
        damped = covariance.clone()
        damped.diagonal(dim1=1, dim2=2).add_(damping)
        factor, failures = torch.linalg.cholesky_ex(damped)
        if not failures.any() or damping > 1e6:
            return factor
        damping *= 10  # float32 sums can be a little short of positive definite


def _round_with_feedback(quantizer: WeightQuantizer, exact: Tensor, covariance: Tensor, damping: float) -> Tensor:
    """Round the columns in order of importance, and let those still open make up for each error (GPTQ).

    With the covariance written as U D Uᵀ, column j aims at `exact[j] + errors[:j] @ U[:j, j]`, which needs no inverse.
    Returns values that round to the chosen codes and stay near their aims, so that training can still move them.
    """
    grid, limit, width = quantizer.grid, quantizer.binding_pair_limit, exact.shape[2]
    order = covariance.diagonal(dim1=1, dim2=2).sum(0).argsort(descending=True, stable=True)
    backwards = order.flip(0)
    feedback = _cholesky(covariance[:, backwards[:, None], backwards], damping).flip(1, 2)
    feedback = feedback / feedback.diagonal(dim1=1, dim2=2)[:, None, :]
    columns = exact.mT[:, order].contiguous()
    aims, codes = columns.clone(), torch.empty_like(columns)
    zero_points = quantizer.wts_offsets.view(len(exact), -1)
    low, high = grid.lowest - zero_points, grid.highest - zero_points
    places = order.argsort()
    place_of = places.tolist()
    partners = [place_of[column ^ 1] if limit and column ^ 1 < width else width for column in order.tolist()]
    for start in range(0, width, _PANEL):
        end = min(start + _PANEL, width)
        for j in range(start, end):
            code = aims[:, j].round().clamp_(low, high)
            if limit and partners[j] < j:
                partner = codes[:, partners[j]]
                code.add_(partner).clamp_(-limit, limit).sub_(partner)
            codes[:, j] = code
            aims[:, j + 1 : end].addcmul_(feedback[:, j, j + 1 : end, None], (columns[:, j] - code)[:, None])
        aims[:, end:].baddbmm_(feedback[:, start:end, end:].mT, columns[:, start:end] - codes[:, start:end])
    return (codes + (aims - codes).clamp_(-0.45, 0.45))[:, places].mT
