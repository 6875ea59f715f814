"""The closed form for one layer: ridge regression, then rounding with error feedback."""

import torch
from torch import Tensor

from fxquant.distillation.moments import Moments
from fxquant.distillation.steps import choose_steps
from fxquant.nn import QuantLayer, WeightQuantizer

_PANEL = 128
_RIDGE = 20.0  # times K / n. The patches of one sample are alike, so n overstates what the data can tell
_SWEEPS = 2
_ENOUGH_PATCHES = 200  # with fewer, a ratio of variances is mostly chance
_RESTORED = 0.75  # 0.5 would give an output the teacher's variance, and 1 the teacher's slope


def solve(layer: QuantLayer, moments: Moments, bias: Tensor) -> None:
    """Fit `layer` to the teacher whose rows `moments` holds, and whose bias is `bias`."""
    if not moments.count:
        return
    quantizer, teacher, covariance = layer.weight_quantizer, moments.rows, moments.covariance
    outputs, width = teacher.shape[1:]
    scarcity = width / moments.count
    typical = moments.variances.mean(1)
    typical = typical.where(typical > 0, 1)[:, None, None]  # an input that never varies leaves nothing to fit
    wanted, damping = teacher, 0.01 + scarcity
    if covariance is not None:
        covariance = covariance / typical
        # The ridge pulls toward the teacher's weights; what it leaves corrects the error of earlier layers.
        factor = _cholesky(covariance, 0.02 + _RIDGE * scarcity)
        wanted = teacher + torch.cholesky_solve(moments.with_errors / typical, factor).mT
    importance = (moments.variances / typical[:, 0] + damping).repeat_interleave(outputs, 0)
    choose_steps(layer, wanted.flatten(0, 1), importance)
    steps = quantizer.base_steps.view(-1, outputs, 1)
    codes = wanted / steps
    if covariance is not None:
        codes = _round_with_feedback(quantizer, codes, covariance, damping)
        if quantizer.grid.bits <= 4 and not quantizer.binding_pair_limit:  # with more bits it gains next to nothing
            covariance.diagonal(dim1=1, dim2=2).add_(damping)
            codes = _refine(quantizer, codes, wanted, covariance)
        if not quantizer.is_per_tensor:
            steps *= _lost_gain(codes * steps, moments)
    own_rows, own_bias = layer.float_rows()
    quantizer.corrections.copy_(codes.flatten(0, 1) - own_rows / quantizer.base_steps[:, None])
    rounded = quantizer(own_rows)[0].view_as(teacher) * steps
    chance = moments.error_variances.sum() / moments.count / moments.error_mean.square().sum()
    drift = moments.error_mean * (1 - chance).nan_to_num(0).clamp(min=0) + moments.input_mean @ (teacher - rounded).mT
    quantizer.bias_corrections.copy_(bias + drift.flatten() - own_bias)


def _lost_gain(rows: Tensor, moments: Moments) -> Tensor:
    """Clipping and least squares both shrink an output. Noise cancels in later layers, but shrinking compounds."""
    teacher, covariance = moments.rows, moments.covariance
    assert covariance is not None
    theirs = (teacher @ covariance + 2 * moments.with_errors.mT).mul_(teacher).sum(2, keepdim=True)
    ours = (rows @ covariance).mul_(rows).sum(2, keepdim=True)
    ratio = ((theirs + moments.error_variances.mT) / ours).nan_to_num(1, 1, 1).clamp(1, 2)
    return ratio ** (_RESTORED * min(1, moments.count / _ENOUGH_PATCHES) ** 2)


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
    """
    grid, limit, width = quantizer.grid, quantizer.binding_pair_limit, exact.shape[2]
    order = covariance.diagonal(dim1=1, dim2=2).sum(0).argsort(descending=True, stable=True)
    backwards = order.flip(0)
    feedback = _cholesky(covariance[:, backwards[:, None], backwards], damping).flip(1, 2)
    feedback = feedback / feedback.diagonal(dim1=1, dim2=2)[:, None, :]
    columns = exact.mT[:, order].contiguous()
    aims, codes = columns.clone(), torch.empty_like(columns)
    zero_points = quantizer.zero_points.reshape(len(exact), -1)
    low, high = grid.lowest - zero_points, grid.highest - zero_points
    places = order.argsort()
    partner_places = torch.full_like(places, width)
    if limit:
        first, second = limit.pairs(places)
        partner_places[first], partner_places[second] = second, first
    partners = partner_places.tolist()
    for start in range(0, width, _PANEL):
        end = min(start + _PANEL, width)
        for j in range(start, end):
            code = grid.nearest(aims[:, j].clamp(low, high))
            if limit and partners[j] < j:
                partner = codes[:, partners[j]]
                code.add_(partner).clamp_(-limit.most, limit.most).sub_(partner)
            codes[:, j] = code
            aims[:, j + 1 : end].addcmul_(feedback[:, j, j + 1 : end, None], (columns[:, j] - code)[:, None])
        aims[:, end:].baddbmm_(feedback[:, start:end, end:].mT, columns[:, start:end] - codes[:, start:end])
    return codes[:, places].mT


def _refine(quantizer: WeightQuantizer, codes: Tensor, wanted: Tensor, covariance: Tensor) -> Tensor:
    """Coordinate descent: give each code in turn its best value with all others fixed, and then refit the steps."""
    codes, wanted = codes.mT.contiguous(), wanted.mT
    steps = quantizer.base_steps.view(len(codes), 1, -1)
    zero_points = quantizer.zero_points.reshape(len(codes), -1)
    low, high = quantizer.grid.lowest - zero_points, quantizer.grid.highest - zero_points
    variances = covariance.diagonal(dim1=1, dim2=2)[:, :, None]
    coupling, aims = covariance / variances, covariance @ wanted / variances
    pulls = aims / steps - coupling @ codes  # how far each code would move if it were a real number
    for _ in range(_SWEEPS):
        for start in range(0, codes.shape[1], _PANEL):
            panel = slice(start, start + _PANEL)
            before, near, links = codes[:, panel].clone(), pulls[:, panel].clone(), coupling[:, panel, panel, None]
            for code, pull, link in zip(codes[:, panel].unbind(1), near.unbind(1), links.unbind(2), strict=True):
                move = quantizer.grid.nearest((code + pull).clamp_(low, high)).sub_(code)
                code += move
                near.addcmul_(link, move[:, None], value=-1)
            pulls.baddbmm_(coupling[:, :, panel], before - codes[:, panel])
        products, weighted = aims / steps - pulls, codes * variances
        fitted = (weighted * aims).sum(1, keepdim=True) / (weighted * products).sum(1, keepdim=True)
        if not quantizer.is_per_tensor:
            steps.copy_(fitted.where(fitted > 0, steps).clamp(steps / 2, steps * 2))
        pulls = aims / steps - products
    return codes.mT
