"""Rounding to a grid and back, with straight-through gradients."""

from typing import Any

import torch
from torch import Tensor

from fxquant.formats.float8 import kernels_for
from fxquant.formats.format import Format
from fxquant.graph.layers import widened


def round_through(x: Tensor) -> Tensor:
    """Exactly `round(x)`, with the gradient of `x`."""
    return x.detach().round() + (x - x.detach())


def _rounded(x: Tensor, scale: Tensor, zero_point: Tensor, grid: Format) -> Tensor:
    return grid.snap_(widened(x) / scale, zero_point.detach()).mul_(scale).to(x.dtype)


def _has_kernel(x: Tensor, scale: Tensor, grid: Format) -> bool:
    """The kernels take real memory, one float32 scale and an integer grid. Only CUDA's takes half precision."""
    if type(x) is not Tensor or torch.compiler.is_compiling() or not x.numel():
        return False
    dtypes = (torch.float32, torch.float16, torch.bfloat16) if x.is_cuda else (torch.float32,)
    if x.dtype not in dtypes or scale.dtype != torch.float32 or scale.dim() or scale.device != x.device:
        return False
    return grid.is_uniform and kernels_for(x.device.type) is not None


class _FakeQuantize(torch.autograd.Function):
    """Saves only its input, where the same steps in autograd would save several tensors of that size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, zero_point: Tensor, grid: Format) -> Tensor:
        ctx.save_for_backward(x, scale, zero_point)
        ctx.grid = grid
        if not _has_kernel(x, scale, grid):
            return _rounded(x, scale, zero_point, grid)
        if x.is_cuda:
            return kernels_for("cuda").fake_quantize(x, scale, zero_point, grid.lowest, grid.highest)
        return kernels_for("cpu").fake_quantize(x, scale, grid.lowest - zero_point, grid.highest - zero_point)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        """Learned step size quantization (Esser et al.): the rounding error inside the range, the code outside."""
        x, scale, zero_point = ctx.saved_tensors
        if x.is_cuda and _has_kernel(x, scale, ctx.grid):
            ends = ctx.grid.lowest, ctx.grid.highest
            found = kernels_for("cuda").fake_quantize_backward(x, gradient, scale, zero_point, *ends)
            for_x, for_scale, for_zero_point = found
            return for_x, for_scale, for_zero_point, None
        low, high = ctx.grid.lowest - zero_point, ctx.grid.highest - zero_point
        if _has_kernel(x, scale, ctx.grid):
            inside, for_scale, outside = kernels_for("cpu").fake_quantize_backward(x, gradient, scale, low, high)
        else:
            steps, gradient = widened(x) / scale, widened(gradient)
            inside = gradient.where((steps >= low - 0.5) & (steps <= high + 0.5), 0)
            codes = ctx.grid.snap(steps, zero_point)
            for_scale = codes.mul_(gradient).sub_(steps.mul_(inside)).sum_to_size(scale.shape)
            outside = (gradient - inside).sum_to_size(scale.shape)
        return inside.to(x.dtype), for_scale, -outside * scale, None


def fake_quantize(x: Tensor, scale: Tensor, zero_point: Tensor, grid: Format) -> Tensor:
    """Round `x` to the grid and back. Gradients reach `x` inside the range, and the scale and zero point."""
    if torch.is_grad_enabled() or x.is_cuda:  # On CUDA the kernel also pays without a backward pass.
        return _FakeQuantize.apply(x, scale, zero_point, grid)
    return _rounded(x, scale, zero_point, grid)
