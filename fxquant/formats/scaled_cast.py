"""The QuantMax operator: scale, cast to an 8-bit float, and measure the input, in one pass."""

from typing import Any

import torch
from torch import Tensor, fx

from fxquant.errors import QuantMaxError
from fxquant.formats.float8 import Float8Format, float8_format


def _checked(x: Any, scale: Any, dst_type: Any, round_mode: Any) -> Float8Format:
    """Check the arguments in the order of `aclnnQuantMax`, where the first failure wins, and return the format."""
    if x is None:
        raise QuantMaxError("x is missing", QuantMaxError.MISSING)
    if scale is None:
        raise QuantMaxError("scale is missing", QuantMaxError.MISSING)
    if not isinstance(x, fx.Proxy):  # The operator checks again when a traced graph runs.
        if not isinstance(x, Tensor) or x.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise QuantMaxError(f"x must be a float32, float16 or bfloat16 tensor, not {getattr(x, 'dtype', type(x))}")
        if not 1 <= x.dim() <= 8:
            raise QuantMaxError(f"x must have 1 to 8 dimensions, not {x.dim()}")
    if not isinstance(scale, fx.Proxy):
        if not isinstance(scale, Tensor) or scale.dtype != torch.float32:
            raise QuantMaxError(f"scale must be a float32 tensor, not {getattr(scale, 'dtype', type(scale))}")
        if scale.shape != (1,):
            raise QuantMaxError(f"scale must have the shape [1], not {list(scale.shape)}")
    grid = float8_format(dst_type)
    if round_mode is None:
        raise QuantMaxError("round_mode is missing", QuantMaxError.MISSING)
    if round_mode not in grid.round_modes:
        raise QuantMaxError(f"round_mode must be one of {list(grid.round_modes)} for {grid.name}, not {round_mode!r}")
    return grid


@torch.library.custom_op("fxquant::quant_max", mutates_args=())
def _operator(x: Tensor, scale: Tensor, dst_type: int, round_mode: str) -> tuple[Tensor, Tensor]:
    grid = _checked(x, scale, dst_type, round_mode)
    y, amax = grid.cast(x, scale, round_mode)
    return y.view(grid.dtype), amax


@_operator.register_fake
def _shapes(x: Tensor, scale: Tensor, dst_type: int, round_mode: str) -> tuple[Tensor, Tensor]:
    grid = _checked(x, scale, dst_type, round_mode)
    return x.new_empty(x.shape, dtype=grid.dtype), x.new_empty(1)


def _no_gradients(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
    return None, None, None, None


def _mark_outputs(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(*output)


_operator.register_autograd(_no_gradients, setup_context=_mark_outputs)


def quant_max(x: Tensor, scale: Tensor, dst_type: Any = 35, round_mode: str = "rint") -> tuple[Tensor, Tensor]:
    """Cast `x * scale` to an 8-bit float, and find the largest magnitude in `x`, in one pass.

    The cast saturates, and turns NaN into zero. Neither result has a gradient.

    Args:
        x: float32, float16 or bfloat16, with 1 to 8 dimensions.
        scale: float32, of shape `[1]`.
        dst_type: 34 or `"hif8"`, 35 or `"fp8_e5m2"`, 36 or `"fp8_e4m3"`.
        round_mode: `"round"` or `"hybrid"` for HiFloat8, and `"rint"` for the others. `"hybrid"` is meant for
            gradients, and can move even a value that the format holds exactly.

    Returns:
        The cast tensor, which is uint8 for HiFloat8, and the largest magnitude, of shape `[1]` and the dtype of `x`.
    """
    grid = _checked(x, scale, dst_type, round_mode)
    return torch.ops.fxquant.quant_max.default(x, scale, grid.dst_type, round_mode)


def quant_max_reference(
    x: Tensor, scale: Tensor, dst_type: Any = 35, round_mode: str = "rint"
) -> tuple[Tensor, Tensor]:
    """`quant_max` in plain PyTorch."""
    grid = _checked(x, scale, dst_type, round_mode)
    y = grid.encode(x.detach().float() * scale, round_mode).view(grid.dtype)
    amax = x.detach().abs().max()[None] if x.numel() else x.new_zeros(1)
    return y, amax
