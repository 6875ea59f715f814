"""The rough distribution of a model's input, from which verification draws inputs that are like the user's data."""

from typing import NamedTuple

import torch
from torch import Tensor

_EXACT_INTEGERS = 100  # Two digits hold every integer below this.
_ROUNDING_MARGIN = 0.9  # A larger maximum may have been rounded up, past the last valid index of an embedding.


class Spread(NamedTuple):
    """The statistics of all the values that one input had. Two digits of each tell little about the data."""

    mean: float
    deviation: float
    low: float
    high: float

    @staticmethod
    def of(tensors: list[Tensor]) -> "Spread":
        values = torch.cat([x.detach().cpu().flatten().real.float() for x in tensors])
        values = values[values.isfinite()] if values.isfinite().any() else torch.zeros(1)
        statistics = (values.mean(), values.std(correction=0), values.min(), values.max())
        return Spread(*(float(f"{number:.2g}") for number in statistics))

    def draw(self, like: Tensor) -> Tensor:
        values = torch.randn(like.shape) * self.deviation + self.mean
        if like.is_floating_point():
            values = values.clamp(self.low, self.high).to(like.dtype)
            return values.where(like.isfinite(), like)  # A mask keeps its -inf.
        highest = self.high if self.high < _EXACT_INTEGERS else _ROUNDING_MARGIN * self.high
        return values.clamp(self.low, highest).round().to(like.dtype)
