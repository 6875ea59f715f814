"""How one tensor is quantized."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.errors import ConfigError
from fxquant.formats.format import Format, IntFormat, is_stored_as_integers

_UNITS = ("tensor", "channel", "token")
_LOG2_TOLERANCE = 1e-5  # A scale that is a power of two but for rounding must not be doubled.


@dataclass(frozen=True)
class Scheme:
    """A number format, and the scales and zero points that lay it over a tensor.

    Args:
        per: what shares a scale: `"tensor"`, `"channel"`, `"token"`, or a number of input channels of a weight's row.
        symmetric: the zero point is 0, or the middle of an unsigned format.
        power_of_two: each scale is a power of two.
        dynamic: the scales of an activation are found at run time, from its extremes.
        scale_format: the format to which the scales of groups are themselves rounded. With None they are float32.
        quantizer: the class of a quantizer module of your own, or a function that makes one.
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
        if self.per != "tensor" and self.dynamic != (self.per == "token"):
            raise ConfigError(
                f"{self} is not possible: dynamic scales are per tensor or token, and a token's are dynamic"
            )
        if not isinstance(self.scale_format, Format | None):
            raise ConfigError(f"scale_format must be a Format or None, not {self.scale_format!r}")
        if self.quantizer is not None and (not callable(self.quantizer) or isinstance(self.quantizer, nn.Module)):
            raise ConfigError(
                "quantizer must be a module's class, or a function that makes a new module for each tensor, "
                f"not a {type(self.quantizer).__name__}"
            )

    def fit(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The scale and the unrounded zero point for a range that holds zero."""
        grid = self.format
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
        return self.format.bits

    @property
    def group_size(self) -> int | None:
        return self.per if isinstance(self.per, int) else None

    @property
    def is_one_grid(self) -> bool:
        """Whether all values lie on one fixed grid, as integer kernels need of an activation."""
        return self.per == "tensor" and not self.dynamic

    @property
    def has_zero_points(self) -> bool:
        """Whether the zero points depend on the range."""
        return not self.symmetric and type(self.format).fit is not Format.fit

    @property
    def takes_any_scale(self) -> bool:
        """Whether a scale may be tuned. Otherwise only what `fit` returns is a valid scale."""
        return not self.power_of_two and type(self.format).fit in (Format.fit, IntFormat.fit)

    def by_column(self, values: Tensor, columns: int) -> Tensor:
        """Scales or zero points, with those of a row's groups on the last axis, made to broadcast over the weights."""
        if not self.group_size:
            return values
        return values.repeat_interleave(self.group_size, -1)[..., :columns]

    def at_least(self, bits: int, signed: bool) -> "Scheme":
        """A narrower format becomes an integer format of `bits`. `signed` counts only if it had no sign of its own."""
        if self.bits >= bits:
            return self
        return replace(self, format=IntFormat(bits, getattr(self.format, "signed", signed)))

    def covers(self, other: "Scheme") -> bool:
        """Whether a kernel for this scheme runs `other` too, which may be narrower, coarser or more restricted."""
        return (
            _holds(self.format, other.format)
            and other.per in (self.per, "tensor")
            and self.dynamic == other.dynamic
            and not (self.symmetric and other.has_zero_points)
            and not (self.power_of_two and not other.power_of_two)
        )

    def __str__(self) -> str:
        unit = f"group of {self.per}" if self.group_size else self.per
        flags = [name.replace("_", " ") for name in ("symmetric", "power_of_two", "dynamic") if getattr(self, name)]
        return ", ".join([f"{self.format.name} per {unit}", *flags])


def _holds(wide: Format, narrow: Format) -> bool:
    """Whether each value of `narrow` is a value of `wide`, and both are signed or both unsigned."""
    if wide == narrow:
        return True
    if type(wide) is not IntFormat or not is_stored_as_integers(narrow):
        return False
    fits = wide.lowest <= narrow.lowest and narrow.highest <= wide.highest
    return fits and (wide.lowest < 0) == (narrow.lowest < 0)
