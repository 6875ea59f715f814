"""How one layer's weights and input are quantized."""

import re
from dataclasses import dataclass, field, replace

from fxquant.errors import ConfigError
from fxquant.formats.float8 import FLOAT8_FORMATS
from fxquant.formats.format import Format, IntFormat
from fxquant.formats.scheme import Scheme

_DYNAMIC = {
    "-dynamic": ("tensor", False),
    "-dynamic-token": ("token", True),
    "-dynamic-token-asymmetric": ("token", False),
}
"""`per` and `symmetric` by a name's ending, from the quickest to the finest. An integer kernel takes one zero point."""


def weight_scheme(weights: Scheme | Format) -> Scheme:
    """Below 8 bits the usual range is asymmetric: the codes still fit int8 once the zero point is taken off."""
    if isinstance(weights, Scheme):
        return weights
    return Scheme(weights, "channel", symmetric=isinstance(weights, IntFormat) and weights.signed and weights.bits >= 8)


def activation_scheme(activations: Scheme | Format) -> Scheme:
    return activations if isinstance(activations, Scheme) else Scheme(activations)


def dynamic_schemes(inputs: Format) -> dict[str, Scheme]:
    return {ending: Scheme(inputs, *kind, dynamic=True) for ending, kind in _DYNAMIC.items()}


@dataclass(frozen=True)
class Precision:
    """A `Scheme` holds as it is, and a bare `Format` leaves the rest to the target. Activations of None stay float."""

    weights: Scheme | Format
    activations: Scheme | Format | None
    is_named: bool = field(default=False, compare=False, repr=False, kw_only=True)
    """A name such as `"w8a8"` gives only widths, and leaves even the signs to the target."""

    def __post_init__(self) -> None:
        weights, inputs = self.weight_scheme, self.input_scheme
        if weights.dynamic or (inputs and inputs.group_size):
            raise ConfigError(f"weights cannot be dynamic, nor activations in groups; they are {weights} and {inputs}")

    @staticmethod
    def of(name: "str | Precision") -> "Precision":
        if isinstance(name, Precision):
            return name
        text = name.strip().lower() if isinstance(name, str) else ""
        if text in FLOAT8_FORMATS:
            return Precision(FLOAT8_FORMATS[text], FLOAT8_FORMATS[text])
        endings = "|".join(_DYNAMIC)
        if not (found := re.fullmatch(rf"w([2-8])(?:a([4-8]|16)({endings})?|g(\d{{1,5}}))", text)):
            raise ConfigError(
                f"unknown precision {name!r}: write w<2..8>a<4..8 or 16>, such as 'w4a8' or 'w8a8-dynamic', "
                f"w<2..8>g<group size>, one of {list(FLOAT8_FORMATS)}, or Precision(weights, activations)"
            )
        weights = IntFormat(int(found[1]), signed=True)
        if found[4]:
            return Precision(replace(weight_scheme(weights), per=int(found[4])), None)
        inputs = IntFormat(int(found[2]), signed=False)
        return Precision(weights, dynamic_schemes(inputs).get(found[3], inputs), is_named=True)

    @property
    def weight_scheme(self) -> Scheme:
        return weight_scheme(self.weights)

    @property
    def input_scheme(self) -> Scheme | None:
        return None if self.activations is None else activation_scheme(self.activations)

    @property
    def is_integer(self) -> bool:
        """Whether each output is a sum of integers times one fixed scale, so that the bias is an integer too."""
        weights, inputs = self.weight_scheme, self.input_scheme
        if not (inputs and inputs.is_one_grid and isinstance(inputs.format, IntFormat)) or weights.group_size:
            return False
        return weights.format.storage is not None and not weights.format.storage.is_floating_point

    @property
    def is_narrow(self) -> bool:
        """Whether the weights or the activations have fewer than 8 bits."""
        return self != self.at_least(8)

    def at_least(self, bits: int) -> "Precision":
        weights, inputs = self.weight_scheme.at_least(bits, signed=True), self.input_scheme
        if self.weights.bits < bits and weights.format.lowest < 0:
            weights = replace(weights, symmetric=True)
        inputs = inputs and inputs.at_least(bits, signed=False)
        return replace(
            self,
            weights=weights if isinstance(self.weights, Scheme) else weights.format,
            activations=inputs if isinstance(self.activations, Scheme) else inputs and inputs.format,
        )

    def __str__(self) -> str:
        weights, inputs = self.weight_scheme, self.input_scheme
        formats = [scheme.format for scheme in (weights, inputs) if scheme]
        if not all(isinstance(grid, IntFormat) for grid in formats):
            return "/".join(dict.fromkeys(grid.name for grid in formats))
        name = f"w{weights.bits}" + (f"g{weights.per}" if weights.group_size else "")
        if not inputs:
            return name
        by_token = "-token" + "-asymmetric" * inputs.has_zero_points if inputs.per == "token" else ""
        return f"{name}a{inputs.bits}{'-dynamic' * inputs.dynamic}{by_token}"
