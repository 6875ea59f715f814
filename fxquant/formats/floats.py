"""Floats of any width, and formats that are a list of values."""

import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from fxquant.errors import ConfigError
from fxquant.formats.format import Format
from fxquant.internals.torch import is_jit_tracing

_FLOAT32_EXPONENT_BITS = 0x7F800000


def _is_recorded() -> bool:
    """Whether an exporter is recording. ONNX can neither search a list nor read the bits of a float."""
    return torch.compiler.is_exporting() or is_jit_tracing()


@dataclass(frozen=True)
class FloatFormat(Format):
    """A small float with a sign and subnormals, and without Inf or NaN, as OCP's FP4 and FP6 are. Ties go to even."""

    exponent_bits: int
    mantissa_bits: int

    def __post_init__(self) -> None:
        widths = (self.exponent_bits, self.mantissa_bits)
        if not all(type(width) is int and width >= 1 for width in widths) or sum(widths) > 7:
            raise ConfigError(
                f"a FloatFormat needs at least 1 exponent bit and 1 mantissa bit, and at most 7 in all, not {widths}"
            )
        bias = 2 ** (self.exponent_bits - 1) - 1
        top_exponent = 2**self.exponent_bits - 1 - bias
        # The dataclass is frozen, so these attributes are set past its `__setattr__`.
        vars(self).update(
            name=f"e{self.exponent_bits}m{self.mantissa_bits}",
            bits=1 + sum(widths),
            highest=2.0**top_exponent * (2 - 2.0**-self.mantissa_bits),
            smallest=2.0 ** (1 - bias),
            storage=torch.float32,
        )

    def nearest(self, x: Tensor) -> Tensor:
        steps = self._binades(x.detach()) * 2.0**-self.mantissa_bits
        return x.div_(steps).round_().mul_(steps)

    def _binades(self, x: Tensor) -> Tensor:
        """The power of two at or below each magnitude. Subnormals count as the smallest normal value."""
        if x.dtype == torch.float32 and not _is_recorded():
            return (x.view(torch.int32) & _FLOAT32_EXPONENT_BITS).view(torch.float32).clamp_(min=self.smallest)
        magnitudes = x.abs()
        binades = magnitudes.clamp(self.smallest, self.smallest)
        power = 2 * self.smallest
        while power <= self.highest:
            binades = binades.masked_fill(magnitudes >= power, power)
            power *= 2
        return binades


class TableFormat(Format):
    """A number format that is a list of values, such as NF4. A tie rounds to the lower value.

    Args:
        name: the name in reports and messages.
        values: 3 to 256 finite values. They must include zero, and the lowest must be minus the highest.
    """

    storage = torch.float32

    def __init__(self, name: str, values: Iterable[float]) -> None:
        self.name = name
        self.values = tuple(torch.tensor(list(values), dtype=torch.float32).unique().tolist())
        is_usable = 2 < len(self.values) <= 256 and 0 in self.values and all(map(math.isfinite, self.values))
        if not is_usable or self.values[0] != -self.values[-1]:
            raise ConfigError(
                f"the format {name!r} needs 3 to 256 finite values that include zero, "
                "of which the lowest is minus the highest"
            )
        self.bits = (len(self.values) - 1).bit_length()
        self.highest = self.values[-1]
        self.smallest = self.values[self.values.index(0) + 1]
        self.midpoints = tuple(_at_most((low + high) / 2) for low, high in itertools.pairwise(self.values))

    def nearest(self, x: Tensor) -> Tensor:
        if _is_recorded():
            rounded = x.clamp(self.lowest, self.lowest)
            for midpoint, value in zip(self.midpoints, self.values[1:], strict=True):
                rounded = rounded.masked_fill(x > midpoint, value)
            return rounded
        midpoints, values = (_tensor(each, x.device, x.dtype) for each in (self.midpoints, self.values))
        rounded = values[torch.bucketize(x.contiguous(), midpoints)]
        return x.mul_(0).add_(rounded)  # The search turns NaN into a value, and a student must not hide NaN.

    def __repr__(self) -> str:
        return self.name


def _at_most(value: float) -> float:
    """The largest float32 that does not exceed `value`, so that a comparison in float32 is exact."""
    rounded = torch.tensor(value, dtype=torch.float32)
    if float(rounded) > value:
        rounded = rounded.nextafter(torch.tensor(-math.inf))
    return float(rounded)


@functools.cache
def _tensor(values: tuple[float, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.tensor(values, device=device, dtype=dtype)


@dataclass(frozen=True)
class WideFloatFormat(Format):
    """One of torch's floats of 16 or 32 bits, as a format for scales."""

    dtype: torch.dtype

    def __post_init__(self) -> None:
        limits = torch.finfo(self.dtype)
        smallest = limits.tiny * limits.eps  # Subnormals count, since nothing else scales such a format.
        name = str(self.dtype).removeprefix("torch.")
        vars(self).update(name=name, bits=limits.bits, highest=limits.max, smallest=smallest, storage=self.dtype)

    def nearest(self, x: Tensor) -> Tensor:
        return x.to(self.dtype).to(x.dtype)


E2M1 = FloatFormat(2, 1)
"""OCP's FP4: 0, 0.5, 1, 1.5, 2, 3, 4 and 6, each with either sign."""
FLOAT16 = WideFloatFormat(torch.float16)
"""float16, as the `scale_format` of a block format."""
FLOAT32 = WideFloatFormat(torch.float32)
"""float32, as the `scale_format` of a block format."""
NF4 = TableFormat(
    "nf4",
    (
        *(-1, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911),
        *(0, 0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.7230, 1),
    ),
)
"""QLoRA's NormalFloat (Dettmers et al., 2023): quantiles of a normal distribution, to four decimals as in torchao."""
