"""How one tensor is quantized."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.errors import ConfigError
from fxquant.formats.blocks import (
    E8M0,
    ExponentFormat,
    Nearest,
    block_scales,
    has_tensor_scale,
    own_nearest,
    round_blocks,
)
from fxquant.formats.float8 import E4M3FN
from fxquant.formats.format import Format, IntFormat, is_stored_as_integers
from fxquant.graph.layers import widened

_UNITS = ("tensor", "channel", "token")
_LOG2_TOLERANCE = 1e-5  # A scale that is a power of two but for rounding must not be doubled.
MX_BLOCK = 32
"""So many values share a scale in OCP's MX formats."""


@dataclass(frozen=True)
class Scheme:
    """How one tensor is quantized: a number format, and which values share a scale and a zero point.

    Args:
        format: the number format, such as `IntFormat(8, signed=True)` or `E4M3FN`.
        per: what shares a scale: `"tensor"`, `"channel"`, `"token"`, or a group size, counted in input channels.
        symmetric: the zero point is 0, or the middle of an unsigned format.
        power_of_two: each scale is a power of two.
        dynamic: the scales of an activation are found at run time, from its minimum and maximum.
        scale_format: makes it a block format. Each `per` values share a scale, which follows from their largest
            magnitude and is rounded to this format. Such a scheme is symmetric, and on activations it is dynamic.
        quantizer: the class of a quantizer module of your own, or a function that makes such a module.
    """

    format: Format
    per: str | int = "tensor"
    symmetric: bool = False
    power_of_two: bool = False
    dynamic: bool = False
    scale_format: Format | None = field(default=None, kw_only=True)
    quantizer: Callable[..., Any] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.format, Format):
            raise ConfigError(f"a Scheme takes a Format such as IntFormat(8, signed=True), not {self.format!r}")
        if self.per not in _UNITS and not (type(self.per) is int and self.per > 1):
            raise ConfigError(f"per must be one of {list(_UNITS)} or a group size above 1, not {self.per!r}")
        if isinstance(self.format, ExponentFormat):
            raise ConfigError(f"{self.format.name} has neither a sign nor a zero, so it can only be a scale_format")
        if self.scale_format is not None:
            self._check_blocks()
            vars(self).update(symmetric=True)  # The dataclass is frozen.
        elif self.per != "tensor" and self.dynamic != (self.per == "token"):
            raise ConfigError(
                f"{self} is not possible: dynamic=True needs per='tensor' or per='token', "
                "and per='token' needs dynamic=True"
            )
        if self.quantizer is not None and (not callable(self.quantizer) or isinstance(self.quantizer, nn.Module)):
            raise ConfigError(
                "quantizer must be a module's class, or a function that makes a new module for each tensor, "
                f"not a {type(self.quantizer).__name__}"
            )

    def _check_blocks(self) -> None:
        if not isinstance(self.scale_format, Format):
            raise ConfigError(f"scale_format must be a Format such as E8M0, or None, not {self.scale_format!r}")
        if not self.group_size:
            raise ConfigError(f"a scale_format needs a block size, such as per=32, and not per={self.per!r}")
        if not self.format.lowest < 0 < self.format.highest:
            raise ConfigError(
                f"a block format has no zero point, so its elements need both signs, which {self.format.name} lacks; "
                "choose a signed format"
            )
        if self.power_of_two:
            raise ConfigError("a scale_format replaces power_of_two; with scale_format=E8M0, scales are powers of two")
        if self.quantizer is not None:
            raise ConfigError("a quantizer of your own chooses its own scales, so it cannot have a scale_format")

    def round(self, x: Tensor, nearest: Nearest = own_nearest) -> Tensor:
        """`x` rounded to nearest in this block format, with blocks along its last axis."""
        if self.scale_format is None:
            raise ConfigError(f"only a block format rounds a tensor by itself, and {self} has no scale_format")
        return round_blocks(widened(x.detach()), int(self.per), self.format, self.scale_format, nearest).to(x.dtype)

    def fit(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The scale and the unrounded zero point for a range that holds zero.

        A block format takes the ranges of all the blocks of one tensor, since they may share a second scale.
        """
        grid = self.format
        if self.scale_format:
            return block_scales(torch.maximum(-low, high), grid, self.scale_format).whole(), torch.zeros_like(low)
        if self.symmetric:
            scale, zero_point = grid.fit_symmetric(torch.maximum(-low, high))
        else:
            scale, zero_point = grid.fit(low, high)
        if not self.power_of_two:
            return scale, zero_point
        power = (scale.detach().log2() - _LOG2_TOLERANCE).ceil().exp2()
        if self.has_zero_points and isinstance(grid, IntFormat):  # The low end of the range stays where it is.
            zero_point = grid.lowest + (zero_point - grid.lowest) * scale / power
        return power + (scale - scale.detach()), zero_point  # The gradient passes straight through.

    @property
    def bits(self) -> int:
        """The bits of one value."""
        return self.format.bits

    @property
    def group_size(self) -> int | None:
        """How many values share a scale, if `per` is a number. Otherwise None."""
        return self.per if isinstance(self.per, int) else None

    @property
    def is_one_grid(self) -> bool:
        """Whether the whole tensor has one static scale, as integer kernels need of an activation."""
        return self.per == "tensor" and not self.dynamic

    @property
    def has_tensor_scale(self) -> bool:
        """Whether the scales of the blocks are relative to a float32 scale of the whole tensor, as in NVFP4."""
        return self.scale_format is not None and has_tensor_scale(self.scale_format)

    @property
    def has_zero_points(self) -> bool:
        """Whether the zero points depend on the range."""
        return not self.symmetric and type(self.format).fit is not Format.fit

    @property
    def takes_any_scale(self) -> bool:
        """Whether a scale may be tuned. Otherwise only what `fit` returns is a valid scale."""
        is_restricted = self.power_of_two or self.scale_format is not None
        return not is_restricted and type(self.format).fit in (Format.fit, IntFormat.fit)

    def by_column(self, values: Tensor, columns: int) -> Tensor:
        """Scales or zero points, with those of a row's groups on the last axis, made to broadcast over the weights."""
        if not self.group_size:
            return values
        return values.repeat_interleave(self.group_size, -1)[..., :columns]

    def at_least(self, bits: int, signed: bool) -> "Scheme":
        """A narrower format becomes an integer format of `bits`. `signed` counts only if it had no sign of its own.

        A block format becomes an MX format. That is MXFP8 for floats in activations, which chips with FP4 run too.
        """
        if self.bits >= bits:
            return self
        if self.scale_format:
            stays_float = self.dynamic and bits == E4M3FN.bits and not isinstance(self.format, IntFormat)
            wider = E4M3FN if stays_float else IntFormat(bits, signed=True)
            return replace(self, format=wider, per=MX_BLOCK, scale_format=E8M0)
        return replace(self, format=IntFormat(bits, getattr(self.format, "signed", signed)))

    def covers(self, other: "Scheme") -> bool:
        """Whether a kernel for this scheme runs `other` too, which may be narrower, coarser or more restricted."""
        if self.scale_format or other.scale_format:
            return (self.format, self.per, self.scale_format) == (other.format, other.per, other.scale_format)
        return (
            _holds(self.format, other.format)
            and other.per in (self.per, "tensor")
            and self.dynamic == other.dynamic
            and not (self.symmetric and other.has_zero_points)
            and not (self.power_of_two and not other.power_of_two)
        )

    def __str__(self) -> str:
        if self.scale_format:
            return f"{self.format.name} in blocks of {self.per} with {self.scale_format.name} scales"
        unit = f"group of {self.per}" if self.group_size else self.per
        flags = [name.replace("_", " ") for name in ("symmetric", "power_of_two", "dynamic") if getattr(self, name)]
        if self.quantizer is not None:
            flags.append(f"by {getattr(self.quantizer, '__name__', type(self.quantizer).__name__)}")
        return ", ".join([f"{self.format.name} per {unit}", *flags])


def _holds(wide: Format, narrow: Format) -> bool:
    """Whether each value of `narrow` is a value of `wide`, and both are signed or both unsigned."""
    if wide == narrow:
        return True
    if type(wide) is not IntFormat or not is_stored_as_integers(narrow):
        return False
    fits = wide.lowest <= narrow.lowest and narrow.highest <= wide.highest
    return fits and (wide.lowest < 0) == (narrow.lowest < 0)
