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
    """An output scale and zero point that the runtime prescribes, as LiteRT does for a sigmoid.

    Attributes:
        scale: the step between two neighbouring integers.
        zero_point: the integer that stands for 0, in the format of the kernel's inputs.
    """

    scale: float
    zero_point: int = 0


@dataclass(frozen=True)
class Kernel:
    """One way in which a runtime runs an op: the schemes that it takes, and how its output is quantized.

    A kernel also takes any scheme that fits inside its own: fewer bits in the same integer type, one scale in place
    of many, and symmetric or power-of-two scales.

    Args:
        inputs: the scheme of the activations that it reads. For a conv or a Linear, None takes any scheme.
        weights: the scheme of a conv's or a Linear's weights. None takes any scheme. Other ops have no weights.
        output: `"own"` gives the output a range of its own, and `"same"` one range with all the inputs. A
            `FixedRange` prescribes the range, and `"float"` leaves the output unquantized.
        fuses: the kinds of activation that it applies before its output is quantized: by default `relu`, `relu6`,
            `hardtanh` and `clamp`. On `"mul"`, the kinds `"mean"` and `"sum"` say that the kernel adds up a square
            without rounding each term.
        pair_limit: the largest sum of two neighbouring integer weights. 128 keeps the 16-bit sums of an x86 CPU
            without VNNI from saturating.
        pairs_span_positions: whether, with an odd number of input channels, such a pair reaches into the next position
            of the filter. With one input channel in each of several groups, a pair always does.
        optional: with True, the op runs on integers only where it lies between other kernels. By default it always
            does, and its inputs are quantized for it.
        takes_smaller_types: with True, a 16-bit scheme stands for the 8-bit scheme too.
        joins_conv: with True, the op is fused into a conv whose output only this op reads, as a residual add is in
            TensorRT. That output is not rounded, and the other operands take the conv's input scheme. Without such a
            conv, the op has no kernel.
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
            raise ConfigError(
                f"a Kernel's inputs and weights must be Schemes or None, not {self.inputs!r} and {self.weights!r}"
            )
        if not isinstance(self.output, FixedRange) and self.output not in ("float", "own", "same"):
            raise ConfigError(f"output must be 'float', 'own', 'same' or a FixedRange, not {self.output!r}")
        if self.output != "float" and not (self.inputs and self.inputs.is_one_grid):
            raise ConfigError(
                f"a Kernel whose inputs are {self.inputs or 'not given'} needs output='float'; "
                "a quantized output needs inputs with one static scale"
            )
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
        """The precision `asked`, with the kernel's signs and scales filled in. None if the kernel cannot run it."""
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
