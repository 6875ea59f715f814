"""How far a student's results are from its teacher's."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fxquant.distillation.plan import Loss
from fxquant.graph.layers import widened
from fxquant.graph.trees import tensors_in


def _are_scores(x: Tensor) -> bool:
    return x.dim() == 2 and x.shape[1] >= 10 and x.is_floating_point()


def without_offset(errors: Tensor) -> Tensor:
    """An offset to all of a sample's scores changes no probability, yet it would outweigh the errors that do."""
    return errors - 0.9 * errors.nan_to_num(0, 0, 0).mean(1, keepdim=True) if _are_scores(errors) else errors


def squared_error(ours: Tensor, theirs: Tensor) -> Tensor:
    """Relative to the tensor's own energy, so that outputs of different magnitudes all count."""
    ours, theirs = widened(ours), widened(theirs)
    if not (energy := torch.linalg.vector_norm(theirs).square()).isfinite():  # a masked score
        ours, theirs = ours.where(theirs.isfinite(), 0), theirs.where(theirs.isfinite(), 0)
        energy = theirs.square().sum()
    return without_offset(ours - theirs).square().sum() / energy.clamp(min=1e-20)


def divergences(exact: Tensor, other: Tensor) -> Tensor:
    """The KL divergence for each row of scores, on the CPU: some GPUs have no float64."""
    exact, other = (x.cpu().double().log_softmax(1) for x in (exact, other))
    return (exact.exp() * (exact - other)).sum(1)


def output_loss(ours: Tensor, theirs: Tensor) -> Tensor:
    """Squared error alone would prefer timid scores, so for those the KL divergence counts three times as much."""
    error = squared_error(ours, theirs)
    if not _are_scores(theirs) or not theirs.isfinite().all():
        return error
    divergence = divergences(theirs, ours).mean().clamp(min=0) + 1e-3 * error.cpu()
    return ((divergence**3 * error.cpu() + 1e-80) ** 0.25).float().to(error.device)


def error_at_own_gain(ours: Tensor, theirs: Tensor) -> Tensor:
    """Blind to the overall gain. Plain squared error would pay a noisy block to shrink its output, which compounds."""
    with torch.no_grad():
        flat, target = (widened(x).permute(ours.dim_order()).flatten() for x in (ours, theirs))
        gain = (flat.dot(flat) / flat.dot(target)).nan_to_num(1, 1, 1).clamp(0.5, 2)
    return squared_error(ours, theirs * gain)


def summed(loss: Loss, ours: Any, theirs: Any) -> Tensor:
    pairs = zip(tensors_in(ours), tensors_in(theirs), strict=False)
    return sum((loss(a, b) for a, b in pairs if a.is_floating_point() and a.shape == b.shape), torch.zeros(()))


def output_error(results: Iterable[tuple[Any, Any]], loss: Loss | None) -> float:
    """Summed over pairs of the student's result and the teacher's."""
    return sum(float(summed(loss or output_loss, ours, theirs)) for ours, theirs in results)
