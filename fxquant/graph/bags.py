"""What an `EmbeddingBag` does with its rows, in operations that every exporter writes."""

import math
from typing import Any

import torch
from torch import Tensor


def pooled_bags(rows: Tensor, counted: Tensor, offsets: Any, mode: str, weights: Any, has_end: bool) -> Tensor:
    """One row for each bag, pooled from the rows of its members.

    `counted` is 0 for a member that is only padding. `has_end` is torch's `include_last_offset`.
    """
    counted = counted[..., None]
    if weights is not None:
        rows = rows * weights[..., None]
    neutral = -math.inf if mode == "max" else 0.0
    rows = rows.masked_fill(counted == 0, neutral)
    if offsets is None:
        pooled = rows.amax(1) if mode == "max" else rows.sum(1)
        counts = counted.sum(1)
    else:
        offsets = offsets.long()
        starts = offsets.new_zeros(rows.shape[0] + 1).scatter_add(0, offsets, torch.ones_like(offsets))
        bags = (starts.cumsum(0)[:-1, None] - 1).expand_as(rows)
        empty = rows.new_full((offsets.shape[0], rows.shape[1]), neutral)
        pooled = empty.scatter_reduce(0, bags, rows, "amax" if mode == "max" else "sum")
        counts = rows.new_zeros(offsets.shape[0], 1).scatter_add(0, bags[:, :1], counted)
        if has_end:
            pooled = pooled[:-1]
            counts = counts[:-1]
    if mode == "mean":
        return pooled / counts.clamp(min=1)
    return pooled.masked_fill(counts == 0, 0.0)
