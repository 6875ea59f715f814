"""How far a student's results are from its teacher's."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fxquant.graph.layers import widened
from fxquant.graph.trees import tensors_in

_MASK = 9000
_VOCABULARY = 10_000
_MOST_AT_ONCE = 1 << 20

Loss = Callable[[Tensor, Tensor], Tensor]
"""Takes one of the student's float outputs and the teacher's."""


def are_scores(x: Tensor) -> bool:
    return x.dim() == 2 and x.shape[1] >= 10 and x.is_floating_point()


def are_token_scores(x: Tensor) -> bool:
    """No hidden state is as wide as a vocabulary."""
    return x.dim() == 3 and x.shape[2] >= _VOCABULARY and x.is_floating_point()


def centred(x: Tensor) -> Tensor:
    """A language model's scores have an offset for each token, which can be far louder than what counts."""
    return x - x.nan_to_num(0, 0, 0).mean(2, keepdim=True) if are_token_scores(x) else x


def without_offset(errors: Tensor) -> Tensor:
    """An offset to all of a sample's scores changes no probability, yet it would outweigh the errors that do."""
    return errors - 0.9 * errors.nan_to_num(0, 0, 0).mean(1, keepdim=True) if are_scores(errors) else centred(errors)


def by_sample(x: Tensor) -> Tensor:
    """A row of real numbers for each index of the first axis."""
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    return widened(x).reshape(len(x) if x.dim() else 1, -1)


def are_masked(x: Tensor) -> Tensor:
    """Scores are masked by -inf, or by a constant far below all the others. Such a value is no signal."""
    is_low = ~x.isfinite() | (x < -_MASK)
    return is_low if not is_low.all() and x[~is_low].abs().max() < _MASK / 10 else ~x.isfinite()


def sample_weights(energies: Tensor) -> Tensor:
    """With these, a sample counts for no more than a typical one, so that a loud one hides nothing."""
    typical = energies[energies > 0].median() if (energies > 0).any() else energies.new_ones(())
    return 1 / energies.clamp(min=typical)


def squared_error(student: Tensor, teacher: Tensor) -> Tensor:
    """Relative to the tensor's own energy, so that outputs of different magnitudes all count."""
    student, teacher = widened(student), widened(teacher)
    if not (energy := torch.linalg.vector_norm(teacher).square()).isfinite():  # a masked score
        student, teacher = student.where(teacher.isfinite(), 0), teacher.where(teacher.isfinite(), 0)
        energy = teacher.square().sum()
    return without_offset(student - teacher).square().sum() / energy.clamp(min=1e-20)


def divergences(exact: Tensor, other: Tensor) -> Tensor:
    """The KL divergence for each row of scores, on the CPU: some GPUs have no float64."""
    if len(exact) > 1 and exact.numel() > _MOST_AT_ONCE:
        return torch.cat(list(map(divergences, exact.chunk(2), other.chunk(2))))
    exact, other = (x.cpu().double().log_softmax(1) for x in (exact, other))
    return (exact.exp() * (exact - other)).where(exact > -torch.inf, 0).sum(1)


def output_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Squared error alone would prefer timid scores, so for those the KL divergence counts three times as much."""
    error = squared_error(student, teacher)
    if not (are_scores(teacher) or are_token_scores(teacher)) or not teacher.isfinite().all():
        return error
    divergence = divergences(teacher.flatten(0, -2), student.flatten(0, -2)).mean().clamp(min=0) + 1e-3 * error.cpu()
    return ((divergence**3 * error.cpu() + 1e-80) ** 0.25).float().to(error.device)


def error_at_own_gain(student: Tensor, teacher: Tensor) -> Tensor:
    """Blind to the overall gain. Plain squared error would pay a noisy block to shrink its output, which compounds."""
    with torch.no_grad():
        flat, target = (widened(x).permute(student.dim_order()).flatten() for x in (student, teacher))
        gain = (flat.dot(flat) / flat.dot(target)).nan_to_num(1, 1, 1).clamp(0.5, 2)
    return squared_error(student, teacher * gain)


def summed(loss: Loss, student: Any, teacher: Any) -> Tensor:
    pairs = zip(tensors_in(student), tensors_in(teacher), strict=False)
    return sum((loss(a, b) for a, b in pairs if a.is_floating_point() and a.shape == b.shape), torch.zeros(()))


def output_error(results: Iterable[tuple[Any, Any]], loss: Loss | None) -> float:
    """Summed over pairs of the student's result and the teacher's."""
    return sum(float(summed(loss or output_loss, student, teacher)) for student, teacher in results)
