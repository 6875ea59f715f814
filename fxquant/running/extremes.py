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
from fxquant.graph.layers import widened
from fxquant.graph.ops import Op
from fxquant.nn import ActivationQuantizer
from fxquant.running.cache import SpillList

_ROWS_SIDE_BY_SIDE = 16  # A reduction over long rows is far faster than one over short rows.
_LEAST_BITS = 8
_STRETCHES = 64  # A tensor with no channel axis is cut into so many stretches, whose extremes then show its tail.


def needs_range(op: Op) -> bool:
    """Whether the op is a quantizer whose range comes from the data."""
    quantizer = op.module
    return isinstance(quantizer, ActivationQuantizer) and not quantizer.is_preset and quantizer.range_shape is not None


class Extremes:
    """`ends` is `[parts, 2, channels]`: the lows and the highs. A part that has shown no values holds zeros.

    With `axis=None`, stretches of memory stand for the channels. No value counts as lower than `floor`.
    """

    def __init__(
        self, parts: int, axis: int | None, channels: int, device: torch.device, floor: Tensor | float = -math.inf
    ) -> None:
        self.ends = torch.zeros(parts, 2, _STRETCHES if axis is None else channels, device=device)
        self._axis = axis
        self._floor = floor
        self._needs_lows = isinstance(floor, Tensor) or floor < 0
        self._seen_parts: set[int] = set()

    def see(self, part: int, x: Tensor) -> None:
        if not x.numel():
            return
        highs = self._reduced(torch.amax, x)
        lows = self._reduced(torch.amin, x) if self._needs_lows else torch.zeros_like(highs)
        if part in self._seen_parts:
            lows, highs = lows.minimum(self.ends[part, 0]), highs.maximum(self.ends[part, 1])
        self._seen_parts.add(part)
        self.ends[part] = widened(torch.stack([lows, highs])).clamp_(min=self._floor)

    def _reduced(self, reduce: Callable[..., Tensor], x: Tensor) -> Tensor:
        if self._axis is None:
            stretches = math.gcd(x.numel(), _STRETCHES)
            return reduce(in_memory_order(x).view(stretches, -1), 1).repeat(_STRETCHES // stretches)
        channels = x.shape[self._axis]
        if x.stride(self._axis) != 1:
            return reduce(x.reshape(-1, channels, math.prod(x.shape[self._axis :][1:])), (0, 2))
        side_by_side = math.gcd(x.numel() // channels, _ROWS_SIDE_BY_SIDE)
        found = reduce(x.movedim(self._axis, -1).reshape(-1, side_by_side * channels), 0)
        return found if side_by_side == 1 else reduce(found.view(-1, channels), 0)

    def peaks(self) -> Tensor:
        """`[parts, channels]`: the largest magnitudes."""
        return self.ends.abs().amax(1)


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
    ends: dict[str, Tensor]
    """`Extremes.ends`, by the name of the node."""
