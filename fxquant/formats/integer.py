"""Integer grids, with straight-through gradients."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxquant.graph.layers import widened


@dataclass(frozen=True)
class IntFormat:
    bits: int
    signed: bool

    @property
    def lowest(self) -> int:
        return -(1 << self.bits - 1) if self.signed else 0

    @property
    def highest(self) -> int:
        return self.lowest + (1 << self.bits) - 1

    def snap(self, steps: Tensor, zero_point: Tensor) -> Tensor:
        """The nearest representable number of steps from zero. Ties go to even, as in ONNX."""
        return self.snap_(steps.clone(), zero_point)

    def snap_(self, steps: Tensor, zero_point: Tensor) -> Tensor:
        if zero_point.is_cpu and not zero_point.dim():  # clamping to plain numbers is twice as fast
            return steps.round_().clamp_(self.lowest - float(zero_point), self.highest - float(zero_point))
        return steps.round_().clamp_(self.lowest - zero_point, self.highest - zero_point)


def round_through(x: Tensor) -> Tensor:
    """Exactly `round(x)`, with the gradient of `x`."""
    return x.detach().round() + (x - x.detach())


class _FakeQuantize(torch.autograd.Function):
    """Saves only its input, where the same steps in autograd would save several tensors of that size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, zero_point: Tensor, grid: IntFormat) -> Tensor:
        ctx.save_for_backward(x, scale, zero_point)
        ctx.grid = grid
        return grid.snap_(widened(x) / scale, zero_point.detach()).mul_(scale).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, scale, zero_point = ctx.saved_tensors
        steps, gradient = widened(x) / scale, widened(gradient)
        codes = ctx.grid.snap(steps, zero_point.detach())
        inside = torch.where((codes - steps).abs_() <= 0.5, gradient, 0)
        # Learned step size quantization (Esser et al.): the rounding error inside the range, the code outside.
        for_scale = codes.mul_(gradient).sub_(steps.mul_(inside)).sum_to_size(scale.shape)
        for_zero_point = (inside.sum_to_size(scale.shape) - gradient.sum_to_size(scale.shape)) * scale
        return inside.to(x.dtype), for_scale, for_zero_point, None


def fake_quantize(x: Tensor, scale: Tensor, zero_point: Tensor, grid: IntFormat) -> Tensor:
    """Round `x` to the grid and back. Gradients reach `x` inside the range, and the scale and zero point."""
    return _FakeQuantize.apply(x, scale, zero_point, grid)
