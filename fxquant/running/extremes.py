"""The lowest and highest value of each channel of a tensor, in each part of the data.

They are all that equalization needs from most of the data, and all that an 8-bit range needs from it too. So one float
pass serves both: dividing a channel by a factor divides its extremes by that factor.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from fxquant.algorithms.histogram import in_memory_order
from fxquant.graph.ops import Op
from fxquant.nn import ActivationQuantizer
from fxquant.running.cache import SpillList

_VECTOR = 64  # torch reduces rows far faster if their length is a multiple of this, so rows are laid side by side.
_LEAST_BITS = 8  # A coarser range cuts into the bulk of the values, which the extremes do not show.
_SHARE_OF_FIRST_PARTS = 1 / 16  # The extremes of all parts give a histogram's tails, and these parts give the rest.
_FEWEST_FIRST_PARTS = 2
_FEWEST_PARTS = 12  # With fewer, running only the first parts saves little.
_STRETCHES = 64  # A tensor with no channel axis is cut into so many stretches, whose extremes then show its tail.


def needs_range(op: Op) -> bool:
    """Whether the op is a quantizer whose range comes from the data."""
    quantizer = op.module
    return isinstance(quantizer, ActivationQuantizer) and not quantizer.is_preset and quantizer.range_shape is not None


class Extremes:
    """`ends` is `[parts, 2, channels]`: the lows and the highs. A part that has shown no values holds zeros.

    With `axis=None`, stretches of memory stand for the channels. Without `needs_lows`, the lows are zero.
    """

    def __init__(self, parts: int, axis: int | None, channels: int, device: torch.device, needs_lows: bool) -> None:
        self.ends = torch.zeros(parts, 2, _STRETCHES if axis is None else channels, device=device)
        self._axis = axis
        self._needs_lows = needs_lows
        self._seen_parts: set[int] = set()

    def see(self, part: int, x: Tensor) -> None:
        if not x.numel():
            return
        lows, highs = self.ends[part]
        view, axes = self._arranged(x)
        self._update(highs, torch.amax, view, axes, part)
        if self._needs_lows:
            self._update(lows, torch.amin, view, axes, part)
        self._seen_parts.add(part)

    def _arranged(self, x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        """`x` in a shape that is quick to reduce, and the axes to reduce. The result may hold each channel again."""
        if self._axis is None:
            return in_memory_order(x).view(math.gcd(x.numel(), _STRETCHES), -1), (1,)
        channels = x.shape[self._axis]
        if x.stride(self._axis) != 1:
            return x.reshape(-1, channels, math.prod(x.shape[self._axis :][1:])), (0, 2)
        side_by_side = math.gcd(x.numel() // channels, _VECTOR // math.gcd(channels, _VECTOR))
        return x.movedim(self._axis, -1).reshape(-1, side_by_side * channels), (0,)

    def _update(
        self, ends: Tensor, reduce: Callable[..., Tensor], view: Tensor, axes: tuple[int, ...], part: int
    ) -> None:
        found = reduce(view, axes)
        if found.numel() > ends.numel():
            found = reduce(found.view(-1, ends.numel()), 0)
        elif found.numel() < ends.numel():
            found = found.repeat(ends.numel() // found.numel())
        if part in self._seen_parts:
            found = reduce(torch.stack([found.to(ends), ends]), 0)
        ends.copy_(found)


def first_parts(parts: int) -> int:
    """How many parts show the bulk of the values. Little data runs whole, since that takes little longer."""
    return parts if parts < _FEWEST_PARTS else max(_FEWEST_FIRST_PARTS, math.ceil(_SHARE_OF_FIRST_PARTS * parts))


def can_stand_for_values(found: Iterable[Op]) -> bool:
    """Whether these ops have ranges to choose, and each is one range of 8 bits or more, which cuts off little."""
    quantizers = [op.module for op in found if needs_range(op)]
    return bool(quantizers) and all(each.scheme.bits >= _LEAST_BITS and not each.range_shape for each in quantizers)


@dataclass(frozen=True)
class SeenExtremes:
    """What a float pass over all of `calls` found at a graph's quantizers. A later pass must check that it holds."""

    calls: SpillList
    parts: list[list[int]]
    """The places in `calls` that make up each part. The first few parts are spread over all the data."""
    is_exact: bool
    """Otherwise only the `first_parts` are, and the others are right to a few percent."""
    ends: dict[str, Tensor]
    """`Extremes.ends`, by the name of the node."""
