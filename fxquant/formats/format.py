"""What a number format must say about itself, and the integer ones."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from fxquant.errors import ConfigError

SMALLEST_SCALE = 1e-12
"""Keeps the product of two scales a normal float32."""


class Format:
    """A grid of values, symmetric around zero. A subclass sets `name`, `bits` and `highest`, and defines `nearest`."""

    name: str
    bits: int
    highest: float
    storage: torch.dtype | None = None
    """The type that holds every value exactly in an exported file, if there is one."""

    @property
    def lowest(self) -> float:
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
        return self.fit(-reach, reach)

    def snap(self, steps: Tensor, zero_point: Tensor) -> Tensor:
        """The nearest representable number of steps from zero."""
        return self.snap_(steps.clone(), zero_point)

    def snap_(self, steps: Tensor, zero_point: Tensor) -> Tensor:
        # Clamping to plain numbers is twice as fast.
        if zero_point.is_cpu and not zero_point.dim() and not torch.compiler.is_compiling():
            return self.nearest(steps.clamp_(self.lowest - float(zero_point), self.highest - float(zero_point)))
        return self.nearest(steps.clamp_(self.lowest - zero_point, self.highest - zero_point))

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self.name)


@dataclass(frozen=True)
class IntFormat(Format):
    """Ties go to even, as in ONNX. A `narrow` one leaves out its lowest code, so that int8 ends at ±127."""

    bits: int
    signed: bool
    narrow: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.bits, int) or not 1 <= self.bits <= 32:
            raise ConfigError(f"an IntFormat has 1 to 32 bits, not {self.bits!r}")
        if self.narrow and not (self.signed and self.bits > 1):
            raise ConfigError("only a signed IntFormat of 2 bits or more can be narrow")
        kind = "int" if self.signed else "uint"
        name, storage = f"{kind}{self.bits}", getattr(torch, f"{kind}{max(8, 1 << (self.bits - 1).bit_length())}")
        highest = self.lowest + (1 << self.bits) - 1 - self.narrow
        vars(self).update(name=name + "-narrow" * self.narrow, highest=highest, storage=storage)

    @property
    def lowest(self) -> int:
        return self.narrow - (1 << self.bits - 1) if self.signed else 0

    def nearest(self, x: Tensor) -> Tensor:
        return x.round_()

    def fit(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        scale = ((high - low) / (self.highest - self.lowest)).clamp(min=SMALLEST_SCALE)
        return scale, self.lowest - low / scale

    def fit_symmetric(self, reach: Tensor) -> tuple[Tensor, Tensor]:
        middle = (self.lowest + self.highest + 1) // 2
        has_own_fit = type(self).fit is not IntFormat.fit
        scale = self.fit(-reach, reach)[0] if has_own_fit else reach / (self.highest - middle)
        return scale.clamp(min=SMALLEST_SCALE), torch.full_like(reach, middle)
