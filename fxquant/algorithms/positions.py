"""Which pixels or tokens of a layer's input a solver gets to see."""

import torch
from torch import Tensor

from fxquant.graph.layers import Geometry

# A sequence's first token is a class token or an attention sink. It is unlike the other tokens, and every output
# depends on it, so it counts as this share of them. The share stays under the fifth by which outliers are measured.
_SHARE_OF_FIRST_TOKENS = 0.125


def picked_positions(geometry: Geometry, x: Tensor, positions: int, most: int) -> Tensor:
    """One of the `positions` of `x` from each of `most` stretches, or all. First tokens come again and again."""
    count = min(positions, most)
    picked = (torch.arange(count) * positions + torch.randint(positions - count + 1, (count,))) // count
    if geometry.kernel or x.dim() != 3:
        return picked
    sequences, tokens = x.shape[:2]
    repeats = round(count * (_SHARE_OF_FIRST_TOKENS - 1 / tokens))
    if repeats <= 0:
        return picked
    return torch.cat([picked, torch.arange(repeats) % sequences * tokens])
