"""Quantizers for activations and weights, with learnable ranges."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.formats import IntFormat, fake_quantize, round_through
from fxquant.graph.nodes import Leaf

SMALLEST_STEP = 1e-12
"""Keeps the product of two steps a normal float32."""


class Quantizer(Leaf):
    """Passes values through unchanged until it is `enabled`, which calibration does."""

    def __init__(self, grid: IntFormat) -> None:
        super().__init__()
        self.grid = grid
        self.enabled = False

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def keep_precision(tensor: Tensor) -> Tensor:  # .half() would flush small steps to zero
            result = function(tensor)
            return tensor.to(result.device) if result.element_size() < 4 else result

        return super()._apply(keep_precision, recurse)

    def extra_repr(self) -> str:
        return f"{self.grid.bits} bits" + ("" if self.enabled else ", off")


@contextmanager
def quantizers_off(student: nn.Module) -> Iterator[nn.Module]:
    """Inside, the student computes in float from its master weights."""
    enabled = [module for module in student.modules() if isinstance(module, Quantizer) and module.enabled]
    try:
        for quantizer in enabled:
            quantizer.enabled = False
        yield student
    finally:
        for quantizer in enabled:
            quantizer.enabled = True


class ActivationQuantizer(Quantizer):
    """One asymmetric range for a whole tensor. It always holds zero, and never leaves `limits`."""

    fx_kind = "quantize"

    def __init__(self, grid: IntFormat, limits: tuple[float, float] = (-math.inf, math.inf)) -> None:
        super().__init__(grid)
        self.limits = limits
        self.acts_clip_min = nn.Parameter(torch.tensor(max(-1.0, limits[0]), dtype=torch.float32))
        self.acts_clip_max = nn.Parameter(torch.tensor(min(1.0, limits[1]), dtype=torch.float32))

    def scale_and_zero_point(self) -> tuple[Tensor, Tensor]:
        low = _clamp_through(self.acts_clip_min, self.limits[0], 0.0)
        high = _clamp_through(self.acts_clip_max, 0.0, self.limits[1])
        scale = ((high - low) / (self.grid.highest - self.grid.lowest)).clamp(min=SMALLEST_STEP)
        return scale, round_through(self.grid.lowest - low / scale)

    def forward(self, x: Tensor) -> Tensor:
        return fake_quantize(x, *self.scale_and_zero_point(), self.grid) if self.enabled else x


def _clamp_through(x: Tensor, low: float, high: float) -> Tensor:
    """Clamp, but let a value that training pushed outside find its way back."""
    return x.detach().clamp(low, high) + (x - x.detach()) * (low < high)


class WeightQuantizer(Quantizer):
    """A step per row of a weight matrix, and all that distillation learns about the layer.

    The step is `base_steps * wts_scales`: `wts_scales` starts at one, so that any ordinary learning rate suits it.
    `wts_offsets` are the zero points, which are zero at 8 bits. `corrections`, in base steps, and `bias_corrections`
    are added before rounding, so that distillation never has to touch the master weights.
    With a `pair_limit`, neighbouring codes never add up to more than that; some CPUs would saturate.
    """

    base_steps: Tensor
    corrections: Tensor
    bias_corrections: Tensor

    def __init__(self, rows: Tensor, grid: IntFormat, pair_limit: int | None = None) -> None:
        super().__init__(grid)
        self.pair_limit = pair_limit
        self.wts_scales = nn.Parameter(rows.new_ones(len(rows)))
        self.wts_offsets = nn.Parameter(rows.new_zeros(len(rows)), requires_grad=False)
        self.register_buffer("base_steps", rows.new_ones(len(rows)))
        self.register_buffer("corrections", torch.zeros_like(rows))
        self.register_buffer("bias_corrections", rows.new_zeros(len(rows)))

    @property
    def binding_pair_limit(self) -> int | None:
        """The limit, if codes of this width can exceed it."""
        return self.pair_limit if self.pair_limit and 2 << self.grid.bits > self.pair_limit else None

    def forward(self, rows: Tensor, smallest_steps: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Whole numbers of steps from zero, and each row's step."""
        steps = (self.base_steps * _clamp_through(self.wts_scales, 1e-2, math.inf)).clamp(min=SMALLEST_STEP)
        steps = steps if smallest_steps is None else torch.maximum(steps, smallest_steps)
        zero_points = self.wts_offsets.detach().round()[:, None]
        exact = torch.addcmul(rows, self.corrections, self.base_steps[:, None]) / steps[:, None]
        codes = self.grid.snap(exact.detach(), zero_points)
        if limit := self.binding_pair_limit:
            _limit_pairs(codes, limit)
        if exact.requires_grad:
            codes = codes + (exact - exact.detach()) * ((codes - exact.detach()).abs_() <= 1)
        return codes, steps


def pair_sums(rows: Tensor) -> Tensor:
    even = rows.shape[-1] // 2 * 2
    return rows[..., 0:even:2] + rows[..., 1:even:2]


def _limit_pairs(codes: Tensor, limit: int) -> None:
    sums = pair_sums(codes)
    excess = sums.sub_(sums.clamp(-limit, limit))
    half = (excess / 2).trunc_()
    codes[:, 0 : 2 * sums.shape[1] : 2] -= half
    codes[:, 1::2] -= excess.sub_(half)
