"""How far a student's results are from its teacher's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxquant.graph.layers import widened
from fxquant.graph.trees import tensors_in

_MASK = 9000  # Models mask logits with -10,000 or less, and a logit added to that may raise it a little.
_IGNORED_OFFSET = 0.9  # The rest of an offset counts, since callers may read the logits themselves.
_MOST_AT_ONCE = 1 << 20  # A divergence takes several float64 copies of its logits.
_ERROR_IN_DIVERGENCE = 1e-3  # With this share of the squared error added, a divergence of zero still has a gradient.

Loss = Callable[[Tensor, Tensor], Tensor]
"""A loss takes one of the student's float outputs and the teacher's."""


def without_offset(errors: Tensor, axis: int = -1, share: float = _IGNORED_OFFSET) -> Tensor:
    """An offset to all of a sample's logits changes no probability, yet it would outweigh the errors that do."""
    return errors - share * errors.nan_to_num(0, 0, 0).mean(axis, keepdim=True)


def by_sample(x: Tensor) -> Tensor:
    """A row of real numbers for each index of the first axis."""
    if x.is_complex():
        x = torch.view_as_real(x.resolve_conj())
    return widened(x).reshape(len(x) if x.dim() else 1, -1)


def are_masked(x: Tensor) -> Tensor:
    """Logits are masked by -inf, or by a constant far below all the others. Such a value is no signal."""
    if not x.numel() or -_MASK <= x.min() <= x.max() < torch.inf:  # The extremes rule out a mask at little cost.
        return torch.zeros_like(x, dtype=torch.bool)
    is_low = ~x.isfinite() | (x < -_MASK)
    others_are_far = not is_low.all() and x[~is_low].abs().max() < _MASK / 10
    return is_low if others_are_far else ~x.isfinite()


def sample_weights(energies: Tensor) -> Tensor:
    """Weights with which no sample counts for more than a typical sample, so that an outlier hides nothing."""
    typical = energies[energies > 0].median() if (energies > 0).any() else energies.new_ones(())
    return 1 / energies.clamp(min=typical)


def squared_error(student: Tensor, teacher: Tensor) -> Tensor:
    """The error relative to the teacher's energy, so that outputs of different magnitudes all count."""
    student, teacher = widened(student), widened(teacher)
    energy = torch.linalg.vector_norm(teacher).square()
    if not energy.isfinite():  # Masked logits are left out.
        student, teacher = student.where(teacher.isfinite(), 0), teacher.where(teacher.isfinite(), 0)
        energy = teacher.square().sum()
    return (student - teacher).square().sum() / energy.clamp(min=1e-20)


def divergences(exact: Tensor, other: Tensor) -> Tensor:
    """The KL divergence for each row of logits, on the CPU: some GPUs have no float64."""
    if len(exact) > 1 and exact.numel() > _MOST_AT_ONCE:
        return torch.cat(list(map(divergences, exact.chunk(2), other.chunk(2))))
    exact, other = (x.cpu().double().log_softmax(1) for x in (exact, other))
    return (exact.exp() * (exact - other)).where(exact > -torch.inf, 0).sum(1)


def output_loss(student: Tensor, teacher: Tensor, ignores_offset: bool = False) -> Tensor:
    """The loss for rows of logits: `(KL divergence ** 3 * squared error) ** (1 / 4)`.

    Squared error alone would prefer logits that are too small.
    """
    student, teacher = widened(student), widened(teacher)
    ignored_share = 1 if ignores_offset else _IGNORED_OFFSET
    error = squared_error(teacher + without_offset(student - teacher, -1, ignored_share), teacher)
    if not teacher.isfinite().all():
        return error
    divergence = divergences(teacher, student).mean().clamp(min=0) + _ERROR_IN_DIVERGENCE * error.cpu()
    return ((divergence**3 * error.cpu() + 1e-80) ** 0.25).float().to(error.device)


def error_at_own_gain(student: Tensor, teacher: Tensor) -> Tensor:
    """The squared error, without the part that an overall gain between a half and two explains.

    Plain squared error would pay a noisy block to shrink its output, and that compounds from block to block.
    """
    with torch.no_grad():
        flat, target = (widened(x).permute(student.dim_order()).flatten() for x in (student, teacher))
        gain = (flat.dot(flat) / flat.dot(target)).nan_to_num(1, 1, 1).clamp(0.5, 2)
    return squared_error(student, teacher * gain)


def summed(loss: Loss, student: Any, teacher: Any) -> Tensor:
    """The sum of `loss` over the float tensors of two results, where their shapes agree."""
    pairs = zip(tensors_in(student), tensors_in(teacher), strict=False)
    return sum((loss(a, b) for a, b in pairs if a.is_floating_point() and a.shape == b.shape), torch.zeros(()))
