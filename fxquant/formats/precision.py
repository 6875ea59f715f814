"""How one layer's weights and input are quantized."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fxquant.errors import ConfigError
from fxquant.formats.blocks import E8M0
from fxquant.formats.float8 import E4M3FN, FLOAT8_FORMATS
from fxquant.formats.floats import E2M1, FLOAT32, NF4
from fxquant.formats.format import Format, IntFormat, is_stored_as_integers
from fxquant.formats.scheme import MX_BLOCK, Scheme
from fxquant.graph.layers import Geometry

WEIGHT_WIDTHS = (2, 3, 4, 5, 6, 7, 8)
"""The bits of the weights that a name such as `"w4a8"` can give. A `Scheme` can give others."""
ACTIVATION_WIDTHS = (2, 3, 4, 5, 6, 7, 8, 16)
BLOCK_FORMATS = {
    "mxfp8": Scheme(E4M3FN, MX_BLOCK, scale_format=E8M0),
    "mxint8": Scheme(IntFormat(8, signed=True), MX_BLOCK, scale_format=E8M0),
    "mxfp4": Scheme(E2M1, MX_BLOCK, scale_format=E8M0),
    "nvfp4": Scheme(E2M1, 16, scale_format=E4M3FN),
    "nf4": Scheme(NF4, 64, scale_format=FLOAT32),
}
"""Each name is a precision for weights and activations, and with a `w` in front for weights alone."""
_WITHOUT_BLOCKS = Scheme(IntFormat(8, signed=True), "channel", symmetric=True)
"""The weights of a conv whose outputs read too few channels to make a block of, as a depthwise conv's do."""
# In a smaller block, the scale would cost over a bit for each weight. An image's three channels would also lose much:
# as MXFP8, they alone give DeiT-Tiny a KL divergence of 0.02.
_SMALLEST_BLOCK = 8


class _DynamicScale(NamedTuple):
    per: str
    symmetric: bool


# By a name's ending, from the quickest to the finest. An integer kernel takes one zero point for a whole tensor.
_DYNAMIC = {
    "-dynamic": _DynamicScale("tensor", symmetric=False),
    "-dynamic-token": _DynamicScale("token", symmetric=True),
    "-dynamic-token-asymmetric": _DynamicScale("token", symmetric=False),
}


def _any_of(choices: Iterable[object]) -> str:
    return "|".join(map(str, choices))


_NAME = re.compile(
    rf"w(?P<weights>{_any_of(WEIGHT_WIDTHS)})"
    rf"(a(?P<inputs>{_any_of(ACTIVATION_WIDTHS)})(?P<ending>{_any_of(_DYNAMIC)})?|g(?P<group>\d{{1,5}}))"
)
_BLOCK_NAME = re.compile(rf"(?P<weights_only>w)?(?P<format>{_any_of(BLOCK_FORMATS)})(g(?P<size>\d{{1,5}}))?")


def weight_scheme(weights: Scheme | Format) -> Scheme:
    """Below 8 bits the usual range is asymmetric: the codes still fit int8 once the zero point is taken off."""
    if isinstance(weights, Scheme):
        return weights
    return Scheme(weights, "channel", symmetric=isinstance(weights, IntFormat) and weights.signed and weights.bits >= 8)


def activation_scheme(activations: Scheme | Format) -> Scheme:
    return activations if isinstance(activations, Scheme) else Scheme(activations)


def dynamic_schemes(inputs: Format) -> dict[str, Scheme]:
    """Each dynamic scheme that has a name, by the name's ending."""
    return {ending: _dynamic_scheme(inputs, ending) for ending in _DYNAMIC}


def _dynamic_scheme(inputs: Format, ending: str) -> Scheme:
    per, symmetric = _DYNAMIC[ending]
    return Scheme(inputs, per, symmetric, dynamic=True)


def _ending_of(inputs: Scheme) -> str:
    """A dynamic scheme that has no name of its own goes by the name of its asymmetric twin."""
    if not inputs.dynamic:
        return ""
    by_symmetry = {scale.symmetric: ending for ending, scale in _DYNAMIC.items() if scale.per == inputs.per}
    return by_symmetry.get(not inputs.has_zero_points, by_symmetry[False])


def _block_precision(parts: re.Match[str]) -> "Precision":
    scheme = BLOCK_FORMATS[parts["format"]]
    if parts["size"]:
        scheme = replace(scheme, per=int(parts["size"]))
    if parts["weights_only"]:
        return Precision(scheme, None)
    if scheme.format == NF4:
        raise ConfigError("NF4 is a format for weights alone: write 'wnf4'")
    return Precision(scheme, scheme)


def _name_of(scheme: Scheme) -> str:
    if scheme.scale_format is None:
        return scheme.format.name
    for name, known in BLOCK_FORMATS.items():
        if (scheme.format, scheme.scale_format) == (known.format, known.scale_format):
            return name if scheme.per == known.per else f"{name}g{scheme.per}"
    return f"{scheme.format.name}g{scheme.per}-{scheme.scale_format.name}"


def _blocks_in(scheme: Scheme, geometry: Geometry) -> Scheme | None:
    """A block format with blocks that fit the layer, or None if only tiny blocks do.

    A short block may end a row, but no block may reach into the next kernel position or the next group of a conv.
    """
    if geometry.groups == 1 and math.prod(geometry.kernel) == 1:
        return scheme
    channels, largest = geometry.in_channels // geometry.groups, int(scheme.per)
    sizes = [size for size in range(min(_SMALLEST_BLOCK, largest), largest + 1) if channels % size == 0]
    return replace(scheme, per=sizes[-1]) if sizes else None


def _as_given(scheme: Scheme, given: Scheme | Format) -> Scheme | Format:
    """A bare format must stay bare, so that the target still fills in the rest."""
    return scheme if isinstance(given, Scheme) else scheme.format


@dataclass(frozen=True)
class Precision:
    """How a layer's weights and its input are quantized.

    A `Scheme` is used exactly as given. With a bare `Format`, the target chooses the rest of the scheme.

    Args:
        weights: the scheme or the number format of the weights.
        activations: the scheme or the number format of the input. With None, the input stays in float.
    """

    weights: Scheme | Format
    activations: Scheme | Format | None
    is_named: bool = field(default=False, compare=False, repr=False, kw_only=True)
    """A name such as `"w8a8"` gives only widths, and leaves even the signs to the target."""

    def __post_init__(self) -> None:
        weights, inputs = self.weight_scheme, self.input_scheme
        if inputs and inputs.scale_format:
            vars(self).update(activations=replace(inputs, dynamic=True))  # The dataclass is frozen.
        if weights.dynamic or (inputs and inputs.group_size and not inputs.scale_format):
            raise ConfigError(
                "weights cannot be dynamic, and activations in groups need a scale_format; "
                f"the weights are `{weights}` and the activations `{inputs}`"
            )

    @staticmethod
    def of(name: "str | Precision") -> "Precision":
        """The precision with a name such as `"w8a8"`, `"w4g32"` or `"mxfp8"`. A `Precision` is returned as it is."""
        if isinstance(name, Precision):
            return name
        text = name.strip().lower() if isinstance(name, str) else ""
        if text in FLOAT8_FORMATS:
            return Precision(FLOAT8_FORMATS[text], FLOAT8_FORMATS[text])
        if parts := _BLOCK_NAME.fullmatch(text):
            return _block_precision(parts)
        parts = _NAME.fullmatch(text)
        if parts is None:
            raise ConfigError(
                f"unknown precision {name!r}: write w<2..8>a<2..8 or 16>, such as 'w4a8' or 'w8a8-dynamic', "
                f"w<2..8>g<group size>, one of {list(FLOAT8_FORMATS)}, a block format such as 'mxfp8', 'mxfp4', "
                "'nvfp4', 'wmxfp4' or 'wnf4', or Precision(weights, activations)"
            )
        weights = IntFormat(int(parts["weights"]), signed=True)
        if parts["group"]:
            return Precision(replace(weight_scheme(weights), per=int(parts["group"])), None)
        inputs = IntFormat(int(parts["inputs"]), signed=False)
        if parts["ending"]:
            return Precision(weights, _dynamic_scheme(inputs, parts["ending"]), is_named=True)
        return Precision(weights, inputs, is_named=True)

    @property
    def weight_scheme(self) -> Scheme:
        """The scheme of the weights, with defaults filled in for a bare format."""
        return weight_scheme(self.weights)

    @property
    def input_scheme(self) -> Scheme | None:
        """The scheme of the input, or None if the input stays in float."""
        return None if self.activations is None else activation_scheme(self.activations)

    @property
    def is_integer(self) -> bool:
        """Whether each output is a sum of integers times one fixed scale, so that the bias is an integer too."""
        weights, inputs = self.weight_scheme, self.input_scheme
        if inputs is None or not inputs.is_one_grid or not isinstance(inputs.format, IntFormat):
            return False
        return not weights.group_size and is_stored_as_integers(weights.format)

    @property
    def is_weight_only_in_groups(self) -> bool:
        """Whether only the weights are quantized, in groups with float scales, as in `"w4g32"`."""
        weights = self.weight_scheme
        return self.activations is None and bool(weights.group_size) and weights.scale_format is None

    @property
    def is_narrow(self) -> bool:
        """Whether the weights or the activations have fewer than 8 bits."""
        return self != self.at_least(8)

    def at_least(self, bits: int) -> "Precision":
        """The same precision, with each side that is narrower widened to `bits`."""
        weights = self.weight_scheme.at_least(bits, signed=True)
        if self.weights.bits < bits and weights.format.lowest < 0:
            weights = replace(weights, symmetric=True)  # With a zero point, the wider codes would not fit their type.
        activations = self.activations
        if activations is not None:
            activations = _as_given(activation_scheme(activations).at_least(bits, signed=False), activations)
        if self.weights.bits < bits and self.has_one_block_format:
            weights = replace(weights, format=activation_scheme(activations or weights).format)
        return replace(self, weights=_as_given(weights, self.weights), activations=activations)

    @property
    def has_one_block_format(self) -> bool:
        """Whether the weights and the activations have the same block format."""
        weights, inputs = self.weight_scheme, self.input_scheme
        return bool(weights.scale_format and inputs and weights.covers(inputs))

    def with_blocks_for(self, geometry: Geometry) -> "Precision":
        """The same precision, with blocks that fit a layer. Where none do, weights are int8 and inputs float."""
        weights, inputs = self.weights, self.activations
        if isinstance(weights, Scheme) and weights.scale_format:
            weights = _blocks_in(weights, geometry) or _WITHOUT_BLOCKS
        if isinstance(inputs, Scheme) and inputs.scale_format:
            inputs = _blocks_in(inputs, geometry)
        return replace(self, weights=weights, activations=inputs)

    def __str__(self) -> str:
        weights, inputs = self.weight_scheme, self.input_scheme
        if weights.scale_format and not inputs:
            return f"w{_name_of(weights)}"
        schemes = [scheme for scheme in (weights, inputs) if scheme]
        if any(scheme.scale_format or not isinstance(scheme.format, IntFormat) for scheme in schemes):
            return "/".join(dict.fromkeys(map(_name_of, schemes)))
        name = f"w{weights.bits}"
        if weights.group_size:
            name += f"g{weights.group_size}"
        if inputs:
            name += f"a{inputs.bits}{_ending_of(inputs)}"
        return name
