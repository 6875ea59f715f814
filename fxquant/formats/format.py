"""What a number format must say about itself, and the integer formats."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from fxquant.errors import ConfigError

SMALLEST_SCALE = 1e-12
"""No scale is smaller, so that the product of two scales is a normal float32."""


class Format:
    """The base class of number formats: the values, symmetric around zero, to which scaled numbers are rounded.

    A subclass sets `name`, `bits` and `highest`, the largest value, and defines `nearest`.
    """

    name: str
    bits: int
    highest: float
    storage: torch.dtype | None = None
    """The type that holds every value exactly in an exported file, if there is one."""
    smallest: float = 1.0
    """The least value that a scale takes, where this is a `scale_format`."""

    @property
    def lowest(self) -> float:
        """The lowest value of the format."""
        return -self.highest

    @property
    def peak(self) -> float:
        """The value to which the end of a range is scaled."""
        return self.highest

    @property
    def is_uniform(self) -> bool:
        """Whether the grid is all the integers of its range, reached by rounding."""
        return type(self).nearest is IntFormat.nearest

    def nearest(self, x: Tensor) -> Tensor:
        """The nearest value of the grid. `x` lies within its range, and may be overwritten."""
        raise NotImplementedError

    def fit(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The scale and the unrounded zero point for a range that holds zero."""
        return (torch.maximum(-low, high) / self.peak).clamp(min=SMALLEST_SCALE), torch.zeros_like(low)

    def fit_symmetric(self, reach: Tensor) -> tuple[Tensor, Tensor]:
        """The scale and the zero point for the range from `-reach` to `reach`."""
        return self.fit(-reach, reach)

    def snap(self, steps: Tensor, zero_point: Tensor) -> Tensor:
        """Clamp and round `steps`, which is `x / scale`, so that adding `zero_point` gives a value of the format."""
        return self.snap_(steps.clone(), zero_point)

    def snap_(self, steps: Tensor, zero_point: Tensor) -> Tensor:
        """As `snap`, but `steps` is overwritten."""
        # Clamping to plain numbers is twice as fast.
        if zero_point.is_cpu and not zero_point.dim() and not torch.compiler.is_compiling():
            return self.nearest(steps.clamp_(self.lowest - float(zero_point), self.highest - float(zero_point)))
        low, high = self.lowest - zero_point, self.highest - zero_point
        if steps.is_cpu and not torch.compiler.is_compiling():  # There, only a clamp to one tensor is vectorized.
            return self.nearest(steps.clamp_(min=low).clamp_(max=high))
        return self.nearest(steps.clamp_(low, high))

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self.name)


def is_stored_as_integers(grid: Format) -> bool:
    return grid.storage is not None and not grid.storage.is_floating_point


@dataclass(frozen=True)
class IntFormat(Format):
    """An integer format. Ties round to even, as in ONNX.

    Args:
        bits: from 1 to 32.
        signed: whether the format has negative values.
        narrow: leave out the lowest value, so that int8 ends at ±127.
    """

    bits: int
    signed: bool
    narrow: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.bits, int) or not 1 <= self.bits <= 32:
            raise ConfigError(f"an IntFormat has 1 to 32 bits, not {self.bits!r}")
        if self.narrow and not (self.signed and self.bits > 1):
            raise ConfigError("only a signed IntFormat of 2 bits or more can be narrow")
        kind = "int" if self.signed else "uint"
        name = f"{kind}{self.bits}-narrow" if self.narrow else f"{kind}{self.bits}"
        magnitude_bits = self.bits - 1 if self.signed else self.bits
        storage_bits = next(bits for bits in (8, 16, 32) if bits >= self.bits)
        # The dataclass is frozen, so these attributes are set past its `__setattr__`.
        vars(self).update(name=name, highest=2**magnitude_bits - 1, storage=getattr(torch, f"{kind}{storage_bits}"))

    @property
    def lowest(self) -> int:
        if not self.signed:
            return 0
        lowest = -(1 << (self.bits - 1))
        return lowest + 1 if self.narrow else lowest

    def nearest(self, x: Tensor) -> Tensor:
        return x.round_()

    def fit(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        scale = ((high - low) / (self.highest - self.lowest)).clamp(min=SMALLEST_SCALE)
        return scale, self.lowest - low / scale

    def fit_symmetric(self, reach: Tensor) -> tuple[Tensor, Tensor]:
        middle = (self.lowest + self.highest + 1) // 2
        if type(self).fit is IntFormat.fit:
            scale = reach / (self.highest - middle)
        else:  # A subclass that defines `fit` allows only the scales that it returns.
            scale, _ = self.fit(-reach, reach)
        return scale.clamp(min=SMALLEST_SCALE), torch.full_like(reach, middle)
