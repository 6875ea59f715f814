"""Decompositions into plain arithmetic that several runtimes share.

They take tensors, so a rule can inline them into a student, and a writer can use them for ATen's operators.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def silu(x: Tensor) -> Tensor:
    return x * x.sigmoid()


def hardsigmoid(x: Tensor) -> Tensor:
    return (x * (1 / 6) + 0.5).clamp(0, 1)


def square(x: Tensor) -> Tensor:
    return x * x


def standardized(
    x: Tensor, axes: tuple[int, ...], eps: float, inverse_root: Callable[[Tensor], Tensor] = torch.rsqrt
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps)` over `axes`. It is a norm without its gain and bias."""
    centered = x - x.mean(axes, keepdim=True)
    variance = square(centered).mean(axes, keepdim=True)
    return centered * inverse_root(variance + eps)


def with_gain_and_bias(x: Tensor, gain: Tensor | None, bias: Tensor | None) -> Tensor:
    if gain is not None:
        x = x * gain
    if bias is not None:
        x = x + bias
    return x


def along_channels(vector: Tensor | None, rank: int) -> Tensor | None:
    """Shape a vector to broadcast along axis 1 of a tensor with `rank` axes."""
    return None if vector is None else vector.reshape(-1, *[1] * (rank - 2))
