"""Quantizers for activations and weights, with learnable ranges."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxquant.formats import Format, IntFormat, fake_quantize, round_through
from fxquant.formats.format import SMALLEST_STEP
from fxquant.graph.nodes import Leaf


class Quantizer(Leaf):
    """Passes values through unchanged until it is `enabled`, which calibration does."""

    def __init__(self, grid: Format) -> None:
        super().__init__()
        self.grid = grid
        self.enabled = False

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def keep_precision(tensor: Tensor) -> Tensor:  # .half() would flush small steps to zero
            result = function(tensor)
            return tensor.to(result.device) if result.element_size() < 4 else result

        return super()._apply(keep_precision, recurse)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.enabled)

    def set_extra_state(self, state: Tensor) -> None:
        self.enabled = bool(state)

    def extra_repr(self) -> str:
        return self.grid.name + ("" if self.enabled else ", off")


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
    """One range for a whole tensor. It always holds zero, and never leaves `limits`."""

    fx_kind = "quantize"

    def __init__(self, grid: Format, limits: tuple[float, float] = (-math.inf, math.inf)) -> None:
        super().__init__(grid)
        self.limits = limits
        self.is_preset = False
        """Whether the range was given by the user, so that calibration must leave it."""
        self.acts_clip_min = nn.Parameter(torch.tensor(max(-1.0, limits[0]), dtype=torch.float32))
        self.acts_clip_max = nn.Parameter(torch.tensor(min(1.0, limits[1]), dtype=torch.float32))

    def scale_and_zero_point(self) -> tuple[Tensor, Tensor]:
        low = _clamp_through(self.acts_clip_min, self.limits[0], 0.0)
        high = _clamp_through(self.acts_clip_max, 0.0, self.limits[1])
        scale, zero_point = self.grid.fit(low, high)
        return scale, round_through(zero_point)

    @property
    def clips(self) -> list[Tensor]:
        """The trainable ends of the range, low and high; none if it comes from elsewhere."""
        return list(self.parameters(recurse=False))

    def ends(self) -> tuple[float, float]:
        """The lowest and the highest value that it gives."""
        scale, zero_point = (float(x.detach()) for x in self.scale_and_zero_point())
        return (self.grid.lowest - zero_point) * scale, (self.grid.highest - zero_point) * scale

    def forward(self, x: Tensor) -> Tensor:
        return fake_quantize(x, *self.scale_and_zero_point(), self.grid) if self.enabled else x


def _clamp_through(x: Tensor, low: float, high: float) -> Tensor:
    """Clamp, but let a value that training pushed outside find its way back."""
    return x.detach().clamp(low, high) + (x - x.detach()) * float(low < high)


class PairLimit(NamedTuple):
    """Codes 0 and 1, 2 and 3 and so on of each `run` columns add up to at most `most`. Some CPUs would saturate."""

    most: int
    run: int

    def pairs(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the first and of the second of each pair."""
        runs = rows.unflatten(-1, (-1, self.run))
        return runs[..., 0 : self.run // 2 * 2 : 2], runs[..., 1::2]

    def enforce(self, codes: Tensor) -> None:
        first, second = self.pairs(codes)
        sums = first + second
        excess = sums.sub_(sums.clamp(-self.most, self.most))
        half = (excess / 2).trunc_()
        first -= half
        second -= excess.sub_(half)


class WeightQuantizer(Quantizer):
    """A step per row of a weight matrix, and all that distillation learns about the layer.

    The step is `base_steps * wts_scales`: `wts_scales` starts at one, so that any ordinary learning rate suits it.
    `wts_offsets` are the zero points, which are zero at 8 bits. `corrections`, in base steps, and `bias_corrections`
    are added before rounding, so that distillation never has to touch the master weights.
    """

    never_writes_buffers = True  # which spares each trial run a copy of them
    base_steps: Tensor
    corrections: Tensor
    bias_corrections: Tensor

    def __init__(self, rows: Tensor, grid: Format, pair_limit: PairLimit | None = None) -> None:
        super().__init__(grid)
        self.pair_limit = pair_limit
        self.is_symmetric = False
        """Whether the zero points must be zero below 8 bits too."""
        self.learns_steps = True
        """Whether distillation may train `wts_scales`."""
        self.wts_scales = nn.Parameter(rows.new_ones(len(rows)))
        self.wts_offsets = nn.Parameter(rows.new_zeros(len(rows)), requires_grad=False)
        self.register_buffer("base_steps", rows.new_ones(len(rows)))
        self.register_buffer("corrections", torch.zeros_like(rows))
        self.register_buffer("bias_corrections", rows.new_zeros(len(rows)))

    def share_one_step(self) -> None:
        """Quantize per tensor. The rows' steps then differ only by the gains of an absorbed norm."""
        self.is_symmetric = True
        self.wts_scales = nn.Parameter(self.base_steps.new_ones(1))
        self.wts_offsets = nn.Parameter(self.base_steps.new_zeros(1), requires_grad=False)

    @property
    def is_per_tensor(self) -> bool:
        return len(self.wts_scales) < len(self.base_steps)

    @property
    def has_zero_points(self) -> bool:
        """Below 8 bits the range is asymmetric: its codes still fit int8 once the zero point is taken off."""
        return isinstance(self.grid, IntFormat) and self.grid.bits < 8 and not self.is_symmetric

    @property
    def zero_points(self) -> Tensor:
        return self.wts_offsets.detach().round().expand(len(self.base_steps))[:, None]

    @property
    def binding_pair_limit(self) -> PairLimit | None:
        """The limit, if codes of this format can exceed it."""
        limit = self.pair_limit
        reach = self.grid.highest - self.grid.lowest if isinstance(self.grid, IntFormat) else self.grid.highest
        return limit if limit and limit.run > 1 and 2 * reach > limit.most else None

    def steps(self) -> Tensor:
        return (self.base_steps * _clamp_through(self.wts_scales, 1e-2, math.inf)).clamp(min=SMALLEST_STEP)

    def forward(self, rows: Tensor, smallest_steps: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each weight's value on the grid, counted from zero, and each row's step."""
        steps = self.steps() if smallest_steps is None else torch.maximum(self.steps(), smallest_steps)
        return _Codes.apply(rows, steps, self), steps


class _Codes(torch.autograd.Function):
    """Straight through for every weight, so that one beyond the range can find its way back."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, steps: Tensor, quantizer: WeightQuantizer) -> Tensor:
        grid, zero_points = quantizer.grid, quantizer.zero_points
        exact = torch.addcmul(rows, quantizer.corrections, quantizer.base_steps[:, None]).div_(steps[:, None])
        ctx.save_for_backward(exact, steps, grid.lowest - zero_points, grid.highest - zero_points)
        codes = grid.snap(exact, zero_points)
        if limit := quantizer.binding_pair_limit:
            limit.enforce(codes)
        return codes

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        exact, steps, low, high = ctx.saved_tensors
        for_rows = gradient / steps[:, None]
        inside = exact.clamp(low - 0.5, high + 0.5)
        return for_rows, -inside.mul_(inside == exact).mul_(for_rows).sum(1), None
