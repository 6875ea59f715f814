"""Delayed scaling: a tensor is cast with a scale from earlier steps, so that one pass can cast and measure it."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fxquant.errors import ConfigError
from fxquant.formats import decode_float8, fake_quantize, quant_max
from fxquant.formats.float8 import float8_format
from fxquant.graph.devices import reduce_over_ranks
from fxquant.nn.quantizers import ActivationQuantizer


class DelayedScaling(ActivationQuantizer):
    """Casts to an 8-bit float with a scale from earlier steps, so that one pass can cast and measure a tensor.

    In train mode, each call records the input's largest magnitude (amax) over all ranks, and sets the next scale.

    Args:
        dst_type: an 8-bit float, as for `quant_max`.
        history: how many calls are remembered.
        margin: powers of two that are left free above the largest magnitude.
        algorithm: `"max"` of the history, or its `"most_recent"` entry.
        peak: the value that the largest magnitude is scaled to. By default it is the format's largest value, and 15
            for HiFloat8.
        round_mode: by default `"rint"`, and `"round"` for HiFloat8.
    """

    scale: Tensor
    amax_history: Tensor

    def __init__(
        self,
        dst_type: Any = "fp8_e4m3",
        history: int = 1024,
        margin: float = 0,
        algorithm: str = "max",
        peak: float | None = None,
        round_mode: str | None = None,
    ) -> None:
        grid = float8_format(dst_type)
        super().__init__(grid, shape=None)
        if algorithm not in ("max", "most_recent"):
            raise ConfigError(f"algorithm must be 'max' or 'most_recent', not {algorithm!r}")
        if not isinstance(history, int) or history < 1 or (peak is not None and not 0 < peak <= grid.highest):
            raise ConfigError(
                f"history must be at least 1 and peak in (0, {grid.highest}], not {history!r} and {peak!r}"
            )
        if round_mode not in (None, *grid.round_modes):
            raise ConfigError(f"round_mode must be one of {list(grid.round_modes)} for {grid.name}, not {round_mode!r}")
        self.margin = margin
        self.algorithm = algorithm
        self.peak = peak or grid.peak
        self.round_mode = round_mode or grid.round_modes[0]
        self.enabled = True
        self.register_buffer("scale", torch.ones(1, dtype=torch.float32))
        self.register_buffer("amax_history", torch.zeros(history, dtype=torch.float32))

    def scale_and_zero_point(self) -> tuple[Tensor, Tensor]:
        return self.scale[0].reciprocal(), torch.zeros_like(self.scale[0])

    def cast(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`x` as an 8-bit float, and the factor that dequantizes it. In train mode this also sets the next scale."""
        y, amax = quant_max(x, self.scale.float(), self.grid, self.round_mode)
        inverse = self.scale.reciprocal()
        if self.training:
            self.record(_largest_of_ranks(amax.float()))
        return y, inverse

    @torch.no_grad()
    def record(self, amax: Tensor) -> None:
        """Enter a largest magnitude into the history, and set the scale for the next call."""
        self.amax_history.copy_(torch.cat([self.amax_history[1:], amax]))
        largest = self.amax_history.max() if self.algorithm == "max" else self.amax_history[-1]
        scale = (self.peak / largest / 2**self.margin).clamp(max=torch.finfo(torch.float32).max)
        self.scale.copy_(scale.where((largest > 0) & largest.isfinite(), self.scale))

    def forward(self, x: Tensor) -> Tensor:
        if not self.enabled:
            return x
        if not self.training:  # Eval mode computes as an exported file does.
            return fake_quantize(x, *self.scale_and_zero_point(), self.grid)
        y, inverse = self.cast(x.reshape(-1))
        return (decode_float8(y) * inverse).view(x.shape).to(x.dtype) + (x - x.detach())


def _largest_of_ranks(amax: Tensor) -> Tensor:
    if dist.is_available() and dist.is_initialized():
        # The bits are compared as integers, so that NaN wins on every backend.
        reduce_over_ranks(amax.view(torch.int32), dist.ReduceOp.MAX)
    return amax
