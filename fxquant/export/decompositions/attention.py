"""Attention. The exporter knows only a batch of heads, and is wrong for a query that may see nothing."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.export.decompositions.mode import form_of
from fxquant.graph.trees import map_tensors, tensors_in


def finite_mask(mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """What to add to the scores, and a factor on the result: torch gives zeros where all is masked."""
    is_seen = mask if mask.dtype == torch.bool else mask > -torch.inf
    bias = torch.where(is_seen, 0.0 if mask.dtype == torch.bool else mask, torch.finfo(dtype).min)
    return bias.to(dtype), is_seen.to(dtype).amax(-1, keepdim=True)


@form_of(F.scaled_dot_product_attention)
def attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **options: Any) -> Tensor:
    if attn_mask is None:
        return _on_four_axes([query, key, value, None], *args, **options)
    bias, sees_any = finite_mask(attn_mask, query.dtype)
    return _on_four_axes([query, key, value, bias], *args, **options) * sees_any


def _on_four_axes(operands: list[Any], *args: Any, **options: Any) -> Tensor:
    rank = max(x.dim() for x in tensors_in(operands))
    if rank > 4:
        outer = torch.broadcast_shapes(*(x.shape[:-3] for x in tensors_in(operands)))
        operands = map_tensors(lambda x: x[(None,) * (4 - x.dim())].expand(*outer, -1, -1, -1).flatten(0, -4), operands)
        return F.scaled_dot_product_attention(*operands, *args, **options).unflatten(0, outer)
    operands[:3] = (x if x.dim() == 4 else x[(None,) * (4 - x.dim())] for x in operands[:3])
    result = F.scaled_dot_product_attention(*operands, *args, **options)
    return result if rank == 4 else result[(0,) * (4 - rank)]
