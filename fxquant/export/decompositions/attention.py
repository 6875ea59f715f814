"""Attention. The exporter knows only a batch of heads, and is wrong for a query that may see nothing."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.export.decompositions.mode import decomposes
from fxquant.graph.trees import map_tensors, tensors_in


def finite_mask(mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A finite bias for the attention logits, and a factor on the result.

    The factor is zero for a query whose keys are all masked, since torch gives zeros there and a softmax does not.
    """
    lowest = torch.finfo(dtype).min
    if mask.dtype == torch.bool:
        is_seen = mask
        bias = torch.where(is_seen, 0.0, lowest)
    else:
        is_seen = mask > -torch.inf
        bias = torch.where(is_seen, mask, lowest)
    return bias.to(dtype), is_seen.to(dtype).amax(-1, keepdim=True)


@decomposes(F.scaled_dot_product_attention)
def attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **options: Any) -> Tensor:
    if attn_mask is None:
        return _on_four_axes([query, key, value, None], *args, **options)
    bias, sees_any = finite_mask(attn_mask, query.dtype)
    return _on_four_axes([query, key, value, bias], *args, **options) * sees_any


def with_leading_axes(x: Tensor, rank: int) -> Tensor:
    """`x` with axes of size one in front, up to this rank."""
    return x[(None,) * (rank - x.dim())]


def _on_four_axes(operands: list[Any], *args: Any, **options: Any) -> Tensor:
    rank = max(x.dim() for x in tensors_in(operands))
    if rank > 4:
        outer = torch.broadcast_shapes(*(x.shape[:-3] for x in tensors_in(operands)))
        operands = map_tensors(lambda x: with_leading_axes(x, 4).expand(*outer, -1, -1, -1).flatten(0, -4), operands)
        return F.scaled_dot_product_attention(*operands, *args, **options).unflatten(0, outer)
    *inputs, mask = operands
    operands = [*(x if x.dim() == 4 else with_leading_axes(x, 4) for x in inputs), mask]
    result = F.scaled_dot_product_attention(*operands, *args, **options)
    return result if rank == 4 else result[(0,) * (4 - rank)]
