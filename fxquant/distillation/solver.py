"""The closed form for one layer: ridge regression, then rounding with error feedback."""

import torch
from torch import Tensor

from fxquant.distillation.moments import Moments
from fxquant.distillation.rounding import Rounder, cholesky
from fxquant.distillation.steps import choose_steps
from fxquant.nn import QuantLayer

_RIDGE = 20.0  # times K / n. The patches of one sample are alike, so n overstates what the data can tell
_ENOUGH_PATCHES = 200  # with fewer, a ratio of variances is mostly chance
_RESTORED = 0.75  # 0.5 would give an output the teacher's variance, and 1 the teacher's slope


def solve(layer: QuantLayer, moments: Moments, bias: Tensor, thoroughly: bool = False) -> None:
    """Fit `layer` to the teacher whose rows `moments` holds, and whose bias is `bias`."""
    if not moments.count:
        return
    quantizer, teacher, covariance = layer.weight_quantizer, moments.rows, moments.covariance
    outputs, width = teacher.shape[1:]
    scarcity = width / moments.count
    typical = moments.variances.mean(1)
    typical = typical.where(typical > 0, 1)[:, None, None]  # an input that never varies leaves nothing to fit
    floor = 0.0025 if thoroughly else 0.01  # of the damping; more patches allow less
    wanted, damping = teacher, floor + scarcity
    if covariance is not None:
        covariance = covariance / typical
        # The ridge pulls toward the teacher's weights; what it leaves corrects the error of earlier layers.
        factor = cholesky(covariance, 2 * floor + _RIDGE * scarcity)
        wanted = teacher + torch.cholesky_solve(moments.with_errors / typical, factor).mT
    importance = (moments.variances / typical[:, 0] + damping).repeat_interleave(outputs, 0)
    choose_steps(layer, wanted.flatten(0, 1), importance)
    steps = quantizer.base_steps.view(-1, outputs, 1)
    codes = wanted / steps
    if covariance is not None:
        rounder = Rounder(quantizer, covariance, damping)
        find = rounder.thoroughly if thoroughly else rounder.quickly
        found = find(wanted.mT, steps.mT, quantizer.zero_points.reshape_as(steps).mT)
        codes = found.codes.mT
        steps.copy_(found.steps.mT)
        quantizer.wts_offsets.copy_(found.zero_points.flatten()[: len(quantizer.wts_offsets)])
        if not (quantizer.scheme.per == "tensor"):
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
