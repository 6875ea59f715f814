"""The quantizer of a layer's weights."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.formats import Format, PairLimit, Scheme
from fxquant.formats.format import SMALLEST_SCALE
from fxquant.formats.precision import weight_scheme
from fxquant.graph.state import MANY_WEIGHTS
from fxquant.nn.quantizers import Quantizer, clamp_through

_MOST_AT_ONCE = 1 << 22  # Rounding takes several copies of what it rounds, so a larger matrix is rounded in parts.
_LEAST_LEARNED_SCALE = 1e-2  # Training must not take a scale to zero or below.
_FLOAT_BYTES = 4
_ALL = slice(None)


class WeightQuantizer(Quantizer):
    """Rounds a layer's weight matrix. It holds the scales, and all that distillation learns about the layer.

    A scale is `base_steps * wts_scales`: `wts_scales` starts at one, so that any ordinary learning rate suits it.
    `wts_offsets` are the zero points. `corrections`, in base steps, and `bias_corrections` are added before rounding,
    so that distillation never has to touch the master weights.
    """

    never_writes_buffers = True  # This spares each trial run a copy of the buffers.
    base_steps: Tensor
    corrections: Tensor
    bias_corrections: Tensor

    def __init__(self, rows: Tensor, grid: Scheme | Format, pair_limit: PairLimit | None = None) -> None:
        super().__init__(weight_scheme(grid))
        self.pair_limit = pair_limit
        self.learns_steps = True
        """Whether distillation may train `wts_scales`."""
        is_large = rows.numel() >= MANY_WEIGHTS  # Half precision is enough to lead a weight to the right code.
        self.wts_scales = nn.Parameter(rows.new_ones(0))
        self.register_buffer("base_steps", rows.new_ones(0))
        self.register_buffer("corrections", torch.zeros_like(rows, dtype=torch.half if is_large else None))
        self.register_buffer("bias_corrections", rows.new_zeros(len(rows)))
        self.use(self.scheme)

    def use(self, scheme: Scheme) -> None:
        """Change the scheme. Scales that change their number start again at one."""
        rows, columns = self.corrections.shape
        shape = (rows, math.ceil(columns / scheme.group_size)) if scheme.group_size else (rows,)
        learned = (1,) if scheme.per == "tensor" else shape
        if self.wts_scales.shape != learned:
            self.base_steps = self.bias_corrections.new_ones(shape)
            self.wts_scales = nn.Parameter(self.base_steps.new_ones(learned), self.wts_scales.requires_grad)
            self.wts_offsets = nn.Parameter(self.base_steps.new_zeros(learned), requires_grad=False)
        self.scheme = scheme
        if not scheme.takes_any_scale:
            self.learns_steps = self.wts_scales.requires_grad = False

    def by_column(self, values: Tensor, picked: Any = _ALL) -> Tensor:
        """Scales or zero points, made to broadcast over the weights, or over the `picked` rows of them."""
        rows, columns = self.corrections.shape
        if values.shape != self.base_steps.shape:
            values = values.expand_as(self.base_steps)
        values = values.reshape(rows, -1)
        return self.scheme.by_column(values if picked is _ALL else values[picked], columns)

    @property
    def zero_points(self) -> Tensor:
        """The rounded zero points, in a shape that broadcasts over the weight matrix."""
        return self.zero_points_of(_ALL)

    def zero_points_of(self, picked: Any) -> Tensor:
        """As `zero_points`, for the rows at the indices `picked`."""
        return self.by_column(self.wts_offsets.detach().round(), picked)

    @property
    def binding_pair_limit(self) -> PairLimit | None:
        """The pair limit, if codes of this format could exceed it."""
        return self.pair_limit if self.pair_limit and self.pair_limit.binds(self.grid) else None

    def scales(self) -> Tensor:
        """The scale of each row, or of each group of each row."""
        if self.scheme.scale_format:  # Any change would take a scale off its format.
            return self.base_steps
        learned = clamp_through(self.wts_scales, _LEAST_LEARNED_SCALE, math.inf)
        return (self.base_steps * learned).clamp(min=SMALLEST_SCALE)

    @property
    def scale_bytes(self) -> int:
        """What the scales take in a file."""
        scale_format = self.scheme.scale_format
        if scale_format is None:
            return _FLOAT_BYTES * self.wts_scales.numel()
        of_tensor = _FLOAT_BYTES if self.scheme.has_tensor_scale else 0
        return math.ceil(self.base_steps.numel() * scale_format.bits / 8) + of_tensor

    def _scales_at_least(self, smallest: Tensor) -> Tensor:
        scales = self.scales()
        if self.scheme.per == "tensor":
            smallest = smallest.max()
        allowed = smallest
        if not self.scheme.takes_any_scale:
            allowed, _ = self.scheme.fit(smallest * self.grid.lowest, smallest * self.grid.highest)
        return scales.where(scales >= smallest, allowed)

    def forward(
        self, rows: Tensor, smallest: Tensor | None = None, may_overwrite: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Each weight's value on the grid, counted from zero, and the scales, which are no less than `smallest`.

        With `may_overwrite`, the codes of a large matrix take the memory of `rows`.
        """
        scales = self.scales() if smallest is None else self._scales_at_least(smallest)
        if torch.is_grad_enabled() or rows.numel() <= _MOST_AT_ONCE:
            return _Codes.apply(rows, self.by_column(scales), self, _ALL), scales
        codes = rows if may_overwrite else torch.empty_like(rows)
        rows_at_once = max(1, _MOST_AT_ONCE // rows.shape[1])
        for start in range(0, len(rows), rows_at_once):
            part = slice(start, start + rows_at_once)
            codes[part] = _Codes.apply(rows[part], self.by_column(scales, part), self, part)
        return codes, scales

    def rounded_rows(self, rows: Tensor, picked: Tensor) -> Tensor:
        """The values on the grid of only these rows, which stand at the indices `picked`."""
        scales = self.by_column(self.scales(), picked)
        return _Codes.apply(rows, scales, self, picked) * scales


class _Codes(torch.autograd.Function):
    """Rounds weights. The gradient passes straight through for all, so that a clipped weight can find its way back."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, scales: Tensor, quantizer: WeightQuantizer, picked: Any) -> Tensor:
        # torch.export records these steps without their backward, and autograd refuses the `out=` among them.
        rows, scales = rows.detach(), scales.detach()
        grid = quantizer.grid
        steps = quantizer.by_column(quantizer.base_steps, picked)
        zero_points = quantizer.zero_points_of(picked)
        exact = quantizer.corrections[picked].to(rows.dtype, copy=True)
        torch.addcmul(rows, exact, steps, out=exact).div_(scales)
        ctx.save_for_backward(exact, scales, grid.lowest - zero_points, grid.highest - zero_points)
        # If no backward pass will read `exact`, it can hold the codes.
        codes = grid.snap(exact, zero_points) if any(ctx.needs_input_grad) else grid.snap_(exact, zero_points)
        if limit := quantizer.binding_pair_limit:
            limit.enforce(codes)
        return codes

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        exact, scales, low, high = ctx.saved_tensors
        for_rows = gradient / scales
        if not ctx.needs_input_grad[1]:
            return for_rows, None, None, None
        inside = exact.clamp(min=low - 0.5).clamp_(max=high + 0.5)  # Only a clamp to one tensor is vectorized.
        inside.mul_(inside == exact)  # A clipped code does not move with its scale.
        for_scales = -inside.mul_(for_rows).sum_to_size(scales.shape)
        return for_rows, for_scales, None, None
