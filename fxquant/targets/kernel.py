"""One way in which a runtime runs an op."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from fxquant.errors import ConfigError
from fxquant.formats import Format, IntFormat, Precision, Scheme
from fxquant.graph.op_table import Trait, kinds_with
from fxquant.targets.kinds import checked_kinds

CLIPS = kinds_with(Trait.CLIP)

X86_PAIR_LIMIT = 128
"""The largest sum of two neighbouring weight codes that is safe on an x86 CPU without VNNI.

Such a CPU adds two products of uint8 and int8 in an int16 that saturates, and 255 * 128 is the last multiple that fits.
"""


class FixedRange(NamedTuple):
    """An output grid that the runtime prescribes, in the format of the kernel's inputs."""

    scale: float
    zero_point: int = 0


@dataclass(frozen=True)
class Kernel:
    """One way in which a runtime runs an op.

    Args:
        inputs: the scheme of its inputs. It takes more restricted ones too, and narrower ones of the same type. On a
            layer, None takes any.
        weights: likewise, for a layer.
        output: it has a range of its `"own"`, the `"same"` as all its inputs, a `FixedRange`, or is `"float"`.
        fuses: kinds of activation that it applies before its output is quantized. For a product, `"mean"` and
            `"sum"` say that it adds up a square without rounding each term.
        pair_limit: the largest sum of two neighbouring weight codes that never saturates.
        pairs_span_positions: with an odd number of input channels, a pair reaches into the next kernel position.
        optional: the op takes this kernel only where that keeps a path between two other kernels quantized.
        takes_smaller_types: a 16-bit scheme here stands for the 8-bit one too.
        joins_conv: the op is the last step of a conv that makes one of its operands for it alone. That operand is not
            rounded, and the others take the conv's input scheme. Without such a conv, the op has no kernel.
    """

    inputs: Scheme | None = None
    weights: Scheme | None = None
    output: Literal["float", "own", "same"] | FixedRange = "own"
    fuses: Collection[str] = CLIPS
    pair_limit: int | None = None
    pairs_span_positions: bool = True
    optional: bool = False
    takes_smaller_types: bool = False
    joins_conv: bool = False

    def __post_init__(self) -> None:
        if not all(isinstance(scheme, Scheme | None) for scheme in (self.inputs, self.weights)):
            raise ConfigError(f"a Kernel takes Schemes, not {self.inputs!r} and {self.weights!r}")
        if not isinstance(self.output, FixedRange) and self.output not in ("float", "own", "same"):
            raise ConfigError(f"output must be 'float', 'own', 'same' or a FixedRange, not {self.output!r}")
        if self.output != "float" and not (self.inputs and self.inputs.is_one_grid):
            raise ConfigError(f"a Kernel whose inputs are {self.inputs or 'not given'} needs output='float'")
        if isinstance(self.output, FixedRange) and self.inputs:
            fixed = self.output
            grid = self.inputs.format
            if not (fixed.scale > 0 and fixed.zero_point % 1 == 0 and grid.lowest <= fixed.zero_point <= grid.highest):
                raise ConfigError(f"{fixed} needs a scale above 0, and a zero point that {grid.name} holds")
        vars(self).update(fuses=frozenset(checked_kinds(self.fuses)))

    def takes(self, inputs: Scheme | None) -> bool:
        """Whether the kernel reads inputs of this scheme. None stands for float inputs."""
        if not self.inputs:
            return True
        if not inputs:
            return False
        is_plain = isinstance(inputs.format, IntFormat) or inputs.format == self.inputs.format
        return is_plain and self._covers(self.inputs, inputs)

    def _covers(self, own: Scheme, other: Scheme) -> bool:
        return own.covers(other) and (self.takes_smaller_types or own.format.storage == other.format.storage)

    def completed(self, asked: Precision) -> Precision | None:
        """The precision `asked`, with all that it leaves open filled in. None if this kernel cannot run it."""
        weights = _completed(asked.weights, self.weights, asked.is_named) or asked.weight_scheme
        if self.weights and getattr(self.weights.format, "narrow", False):
            # A narrow range only bounds the codes, as the pair limit does. So it serves a request for the full range.
            narrow = self.weights.format
            if weights.format == IntFormat(narrow.bits, signed=True):
                weights = replace(weights, format=narrow)
        inputs = _completed(asked.activations, self.inputs, asked.is_named) or asked.input_scheme
        is_taken = self.takes(inputs) and (not self.weights or self._covers(self.weights, weights))
        return Precision(weights, inputs) if is_taken else None

    def __str__(self) -> str:
        return f"weights of {self.weights or 'any scheme'} on inputs of {self.inputs or 'any scheme'}"


def _completed(asked: Scheme | Format | None, own: Scheme | None, is_named: bool) -> Scheme | None:
    """The kernel's `own` scheme in the format `asked`. None if there is nothing to fill in."""
    if not own or not isinstance(asked, Format):
        return None
    if not is_named:
        return replace(own, format=asked)
    if asked.bits == own.bits:
        return own
    # A name such as "w4a4" gives only the width, so the kernel decides on the sign.
    return replace(own, format=IntFormat(asked.bits, signed=own.format.lowest < 0))


_INTEGER_INPUTS = [Scheme(IntFormat(16, signed)) for signed in (False, True)]
_UP_TO_7_BITS = Scheme(IntFormat(7, signed=True), "channel")
_SYMMETRIC_INT8 = Scheme(IntFormat(8, signed=True), "channel", symmetric=True)

BETWEEN_KERNELS = tuple(Kernel(inputs, optional=True, takes_smaller_types=True) for inputs in _INTEGER_INPUTS)
"""The kernels of an op that is worth running on integers where its neighbours do."""


def layer_kernels(
    output: Literal["float", "own"] = "float",
    *,
    symmetric: bool = False,
    pair_limit: int | None = None,
    pairs_span_positions: bool = True,
) -> tuple[Kernel, ...]:
    """A layer's kernels in a Q/DQ file. Weights that fit int8 run on integers, and all others in float once rounded."""
    weight_schemes = [_SYMMETRIC_INT8] if symmetric else [_UP_TO_7_BITS, _SYMMETRIC_INT8]
    on_integers = [
        Kernel(
            inputs,
            weights,
            output,
            pair_limit=pair_limit,
            pairs_span_positions=pairs_span_positions,
            takes_smaller_types=True,
        )
        for inputs in _INTEGER_INPUTS
        for weights in weight_schemes
    ]
    return (*on_integers, Kernel(output="float"))
