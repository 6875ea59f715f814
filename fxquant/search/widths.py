"""The weight widths at which a target runs each layer of a model."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

from fxquant.distillation.blocks import is_own_layer
from fxquant.errors import ConfigError
from fxquant.formats import Precision
from fxquant.formats.precision import ACTIVATION_WIDTHS, WEIGHT_WIDTHS
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, all_ops
from fxquant.passes.insert_qat import end_layers
from fxquant.targets import Target

MEASURED_WIDTH = 4
"""Other widths are scaled from this one. Its noise is large enough to measure, and small enough to add up linearly."""


class Family(NamedTuple):
    """Precisions that differ only in the width of their weights: `"w4a8"` and its kin, or `"w4g32"` and its kin."""

    activation_bits: int | None = None
    group_size: int | None = None

    def precision(self, width: int) -> str:
        return f"w{width}g{self.group_size}" if self.group_size else f"w{width}a{self.activation_bits}"

    def for_measuring(self) -> "Family":
        """Only weights are rounded then, so the width of the activations does not matter."""
        return self if self.group_size else Family(activation_bits=8)

    def for_end_layers(self) -> "Family":
        return Family(max(self.activation_bits, 8)) if self.activation_bits else self

    def __str__(self) -> str:
        return f"in groups of {self.group_size}" if self.group_size else f"on {self.activation_bits}-bit activations"


@dataclass(frozen=True)
class Candidates:
    """What the search may give one layer."""

    widths: list[int]
    """The widths to choose from, narrowest first."""
    measured_width: int
    """Of all widths that the target runs, the one nearest to `MEASURED_WIDTH`."""
    family: Family


def checked_widths(widths: Any) -> list[int] | None:
    if widths is None:
        return None
    found = list(widths) if isinstance(widths, Iterable) else []
    if not found or not all(isinstance(width, Integral) and width in WEIGHT_WIDTHS for width in found):
        raise ConfigError(
            f"widths must list whole numbers from {WEIGHT_WIDTHS[0]} to {WEIGHT_WIDTHS[-1]}, such as (4, 8), "
            f"not {widths!r}"
        )
    return sorted(set(found))


def checked_family(activation_bits: Any, group_size: Any) -> Family | None:
    """None if the user has named neither."""
    if activation_bits is None and group_size is None:
        return None
    if activation_bits is not None and group_size is not None:
        raise ConfigError("weights in groups take float activations, so give activation_bits or group_size, not both")
    if group_size is not None and (not isinstance(group_size, Integral) or int(group_size) < 2):
        raise ConfigError(f"group_size must be a whole number above 1, such as 32, not {group_size!r}")
    if group_size is None and (not isinstance(activation_bits, Integral) or activation_bits not in ACTIVATION_WIDTHS):
        raise ConfigError(f"activation_bits must be one of {list(ACTIVATION_WIDTHS)}, not {activation_bits!r}")
    return Family(activation_bits=int(activation_bits)) if group_size is None else Family(group_size=int(group_size))


def find_candidates(model: Captured, target: Target, asked: list[int] | None, family: Family) -> dict[str, Candidates]:
    """By the layer's name. Each layer must run at one of the widths, and each asked width must suit some layer."""
    ends = {layer.name for layer in end_layers(model, is_own_layer)}
    wanted = asked or list(WEIGHT_WIDTHS)
    candidates = {}
    refusals: dict[int, str] = {}
    for layer in filter(is_own_layer, all_ops(model)):
        own = family.for_end_layers() if layer.name in ends else family
        runnable = []
        for width in WEIGHT_WIDTHS:
            if reason := why_not_run(layer, Precision.of(own.precision(width)), target):
                refusals[width] = reason
            else:
                runnable.append(width)
        widths = [width for width in wanted if width in runnable]
        if not widths:
            why = refusals[wanted[-1]]
            raise ConfigError(f"none of the widths {wanted} suits `{layer.name}` {own}: {why}")
        measured = min(runnable, key=lambda width: abs(width - MEASURED_WIDTH))
        candidates[layer.name] = Candidates(widths, measured, own)
    for width in asked or ():
        if width in refusals and not any(width in each.widths for each in candidates.values()):
            raise ConfigError(f"widths holds {width}, at which no layer runs: {refusals[width]}")
    return candidates


def why_not_run(layer: Op, precision: Precision, target: Target) -> str | None:
    """Why `quantize` would refuse the layer at this precision, or None."""
    own = layer.module.precision
    try:
        # A table may end in a kernel that takes anything, for repairs. `why_not` then refuses what a user may not ask.
        layer.module.precision = target.kernel_of(layer, precision)[1]
        reason = target.why_not(layer) if target.why_not else None
    except ConfigError as error:
        return str(error)
    finally:
        layer.module.precision = own
    return f"the target '{target.name}' cannot run `{layer.name}`: {reason}" if reason else None
