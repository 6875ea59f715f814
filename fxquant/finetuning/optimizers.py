"""The two optimizers of `finetune`. Each is given its gradients, and a share of the peak rates for this step."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

_MOMENTUM = 0.9
_SQUARES_MOMENTUM = 0.99
_ROWS_MOMENTUM = 0.95
_TINY = 1e-12
_ADAMS_STEP = 0.25  # A step of Adam has about this size, in units of its rate. Muon's is made the same.
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # The coefficients of Jordan et al. (2024).
_ITERATIONS = 4


def flattened(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.reshape(-1) for x in tensors]).float()


class Adam(nn.Module):
    """Adam with a rate for each element, on one float32 vector of all its tensors.

    torch's has one rate for each group, and with a group for each tensor it takes as long as a small net's whole step.
    """

    values: Tensor
    rates: Tensor
    mean: Tensor
    squares: Tensor

    def __init__(self, rates: dict[Tensor, float | Tensor]) -> None:
        super().__init__()
        self.tensors = list(rates)
        self.sizes = [x.numel() for x in self.tensors]
        self.register_buffer("values", flattened(self.tensors).detach())
        self.register_buffer("rates", flattened([torch.ones_like(x, dtype=torch.float32) * rates[x] for x in rates]))
        self.register_buffer("mean", torch.zeros_like(self.values))
        self.register_buffer("squares", torch.zeros_like(self.values))

    def step(self, gradients: Sequence[Tensor], share: float, number: int) -> None:
        """`number` counts from 1."""
        gradient = flattened(gradients)
        self.mean.lerp_(gradient, 1 - _MOMENTUM)
        self.squares.lerp_(gradient.square_(), 1 - _SQUARES_MOMENTUM)
        correction = math.sqrt(1 - _SQUARES_MOMENTUM**number) / (1 - _MOMENTUM**number)
        self.values.addcdiv_(self.mean * self.rates, self.squares.sqrt().add_(_TINY), value=-share * correction)
        for x, values in zip(self.tensors, self.values.split(self.sizes), strict=True):
            x.copy_(values.view(x.shape))

    def stop(self, tensors: set[Tensor]) -> None:
        for x, rates in zip(self.tensors, self.rates.split(self.sizes), strict=True):
            if x in tensors:
                rates.zero_()


class Muon(nn.Module):
    """Muon (Jordan et al., 2024) for one matrix: momentum, with all its singular values brought near one.

    A layer's inputs are strongly correlated, so Adam spends its steps on a few directions. torch's Muon computes in
    bfloat16, which most CPUs have to emulate.
    """

    mean: Tensor
    row_squares: Tensor

    def __init__(self, matrix: Tensor, rate: float) -> None:
        super().__init__()
        self._matrix = (matrix,)  # The tuple keeps the matrix from becoming a parameter of this module.
        self.rate = rate
        self.register_buffer("mean", torch.zeros_like(matrix))
        self.register_buffer("row_squares", matrix.new_zeros(len(matrix), 1))

    def step(self, gradient: Tensor, share: float, is_free: Tensor | None = None) -> None:
        """With `is_free`, only those weights move."""
        if is_free is not None:
            gradient = gradient * is_free
            self.mean *= is_free  # It would decay to subnormal numbers, on which a CPU is slow.
        self.mean.lerp_(gradient, 1 - _MOMENTUM)
        update = _orthogonalized(gradient.lerp(self.mean, _MOMENTUM))
        # Each row has a grid of its own, and so should move as fast as the others.
        self.row_squares.lerp_(update.square().mean(1, keepdim=True), 1 - _ROWS_MOMENTUM)
        update = update / self.row_squares.sqrt().add_(_TINY)
        length = self.rate * share * _ADAMS_STEP * math.sqrt(update.numel())
        norm = update.norm().add_(_TINY)
        self._matrix[0].addcdiv_(update if is_free is None else update.mul_(is_free), norm, value=-length)


def _orthogonalized(x: Tensor) -> Tensor:
    if len(x) > x.shape[1]:
        return _orthogonalized(x.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ
    x = x / (x.norm() + _TINY)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
