"""Which pixels or tokens of a layer's input a solver gets to see."""

from typing import NamedTuple

import torch
from torch import Tensor

from fxquant.graph.layers import Geometry

# A sequence's first token is a class token or an attention sink. It is unlike the other tokens, and every output
# depends on it, so it counts as this share of them. The share stays under the fifth by which outliers are measured.
_SHARE_OF_FIRST_TOKENS = 0.125


class Sampling(NamedTuple):
    weighs_first_tokens: bool = False
    keeps_outliers: bool = False
    """Whether a massive token is scaled down and counted. Otherwise it is left out."""


def picked_positions(positions: int, most: int) -> Tensor:
    """One of the `positions` from each of `most` stretches, or all."""
    count = min(positions, most)
    return (torch.arange(count) * positions + torch.randint(positions - count + 1, (count,))) // count


def repeated_first_tokens(geometry: Geometry, x: Tensor, count: int) -> Tensor:
    """The positions to add to `count` evenly picked ones. Only a Linear's `[batch, tokens, channels]` gets any."""
    if geometry.kernel or x.dim() != 3 or not count:
        return torch.arange(0)
    sequences, tokens = x.shape[:2]
    repeats = max(0, round(count * (_SHARE_OF_FIRST_TOKENS - 1 / tokens)))
    return torch.arange(repeats) % sequences * tokens
