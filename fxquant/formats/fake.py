"""Rounding to a grid and back, with straight-through gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxquant.formats.float8 import kernels_for
from fxquant.formats.format import Format
from fxquant.graph.layers import widened
from fxquant.graph.state import is_isolated
from fxquant.internals.torch import runs_eagerly

_CUDA_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def with_gradient_of(x: Tensor, values: Tensor) -> Tensor:
    """Exactly `values`, which must have no gradient, with the gradient of `x`."""
    if x.requires_grad and torch.is_grad_enabled():
        return values + (x - x.detach())
    return values


def round_through(x: Tensor) -> Tensor:
    """`round(x)`, with a gradient that passes straight through to `x`."""
    return with_gradient_of(x, x.detach().round())


def _rounded(x: Tensor, scale: Tensor, zero_point: Tensor, grid: Format) -> Tensor:
    return grid.snap_(widened(x) / scale, zero_point.detach()).mul_(scale).to(x.dtype)


def _suits_kernel(scale: Tensor, grid: Format) -> bool:
    return scale.dtype == torch.float32 and not scale.dim() and grid.is_uniform


def _has_kernel(x: Tensor, scale: Tensor, grid: Format) -> bool:
    """The kernels take real memory, one float32 scale and an integer grid. Only CUDA's takes half precision."""
    if type(x) is not Tensor or torch.compiler.is_compiling() or not x.numel() or not _suits_kernel(scale, grid):
        return False
    if x.is_cuda:
        return x.dtype in _CUDA_DTYPES and scale.device == x.device and kernels_for("cuda") is not None
    return x.is_cpu and scale.is_cpu and x.dtype == torch.float32 and runs_eagerly(x) and kernels_for("cpu") is not None


def _kernels_of(x: Tensor) -> Any:
    return kernels_for("cuda" if x.is_cuda else "cpu")


class _FakeQuantize(torch.autograd.Function):
    """Saves only its input, where the same steps in autograd would save several tensors of that size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, zero_point: Tensor, grid: Format) -> Tensor:
        ctx.save_for_backward(x, scale, zero_point)
        ctx.grid = grid
        if _has_kernel(x, scale, grid):
            return _kernels_of(x).fake_quantize(x, scale, zero_point, grid.lowest, grid.highest)
        return _rounded(x, scale, zero_point, grid)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        """Learned step size quantization (Esser et al.): the rounding error inside the range, the code outside."""
        x, scale, zero_point = ctx.saved_tensors
        if _has_kernel(x, scale, ctx.grid):
            ends = ctx.grid.lowest, ctx.grid.highest
            found = _kernels_of(x).fake_quantize_backward(x, gradient, scale, zero_point, *ends)
            for_x, for_scale, for_zero_point = found
            return for_x, for_scale, for_zero_point, None
        low, high = ctx.grid.lowest - zero_point, ctx.grid.highest - zero_point
        steps, gradient = widened(x) / scale, widened(gradient)
        inside = gradient.where((steps >= low - 0.5) & (steps <= high + 0.5), 0)
        codes = ctx.grid.snap(steps, zero_point)
        for_scale = codes.mul_(gradient).sub_(steps.mul_(inside)).sum_to_size(scale.shape)
        outside = (gradient - inside).sum_to_size(scale.shape)
        return inside.to(x.dtype), for_scale, -outside * scale, None


def fake_quantize(x: Tensor, scale: Tensor, zero_point: Tensor, grid: Format) -> Tensor:
    """Quantize `x` to the format `grid` and dequantize it again.

    The gradient passes straight through to `x` inside the range. The scale and the zero point get the gradients of
    learned step size quantization (LSQ).
    """
    if torch.is_grad_enabled() or x.is_cuda:  # On CUDA the kernel also pays without a backward pass.
        return _FakeQuantize.apply(x, scale, zero_point, grid)
    return _rounded(x, scale, zero_point, grid)


class EagerRounding:
    """`fake_quantize` for many plain CPU tensors that need no gradient. It looks at the scale only once."""

    def __init__(self, scale: Tensor, zero_point: Tensor, grid: Format) -> None:
        self._arguments = scale, zero_point, grid
        self._numbers = None
        if _suits_kernel(scale, grid):
            self._numbers = scale.item(), grid.lowest - zero_point.item(), grid.highest - zero_point.item()

    def __call__(self, x: Tensor) -> Tensor:
        # Loading Numba takes a second and 100 MB, which is more than it would save in one of fxquant's own jobs.
        if self._numbers and x.dtype is torch.float32 and not is_isolated() and (kernels := kernels_for("cpu")):
            return kernels.round_within(*self._numbers, x)
        return _rounded(x, *self._arguments)

    def for_float32(self) -> Callable[[Tensor], Tensor]:
        """The same function with fewer checks, for float32 tensors outside fxquant's own jobs."""
        if self._numbers and (kernels := kernels_for("cpu")):
            return partial(kernels.round_within, *self._numbers)
        return self
