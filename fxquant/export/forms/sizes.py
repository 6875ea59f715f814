"""Functions that an exporter ties to one size, or takes only at one rank."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxquant.export.forms.mode import form_of
from fxquant.graph.trees import map_tensors, tensors_in


@form_of(torch.linspace)
def linspace(start: Any, end: Any, steps: Any, *, dtype: Any = None, **_: Any) -> Any:
    if not isinstance(steps, torch.SymInt):
        return NotImplemented
    places = torch.arange(steps, dtype=torch.float64)
    return (places / places[-1].clamp(min=1) * (end - start) + start).to(dtype or torch.get_default_dtype())


@form_of(F.scaled_dot_product_attention)
def attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **options: Any) -> Any:
    """The exporter knows only a batch of heads."""
    operands: list[Any] = [query, key, value, attn_mask]
    ranks = [x.dim() for x in tensors_in(operands)]
    if max(ranks) > 4:
        outer = torch.broadcast_shapes(*(x.shape[:-3] for x in tensors_in(operands)))
        operands = map_tensors(lambda x: x[(None,) * (4 - x.dim())].expand(*outer, -1, -1, -1).flatten(0, -4), operands)
        return F.scaled_dot_product_attention(*operands, *args, **options).unflatten(0, outer)
    operands[:3] = (x if x.dim() == 4 else x[(None,) * (4 - x.dim())] for x in operands[:3])
    result = F.scaled_dot_product_attention(*operands, *args, **options)
    return result if max(ranks) == 4 else result[(0,) * (4 - max(ranks))]


@form_of(torch.split, Tensor.split, torch.split_with_sizes, Tensor.split_with_sizes)
def split(tensor: Tensor, sizes: Any = None, dim: int = 0, **_: Any) -> Any:
    """onnxscript fails on pieces of a free size."""
    if isinstance(sizes, torch.SymInt) and statically_known_true(tensor.shape[dim] == 2 * sizes):
        sizes = [sizes] * 2
    if not isinstance(sizes, (list, tuple)) or not any(isinstance(size, torch.SymInt) for size in sizes):
        return NotImplemented
    return tuple(tensor.narrow(dim, sum(sizes[:index]), size) for index, size in enumerate(sizes))


@form_of(torch.chunk, Tensor.chunk)
def chunk(input: Tensor, chunks: int, dim: int = 0) -> Any:
    size = input.shape[dim]
    return split(input, [size // chunks] * chunks, dim) if statically_known_true(size % chunks == 0) else NotImplemented


def _adaptive_mean(rank: int, input: Tensor, output_size: Any) -> Any:
    """The exporter fixes the windows. As a matrix for each axis, they follow the input's size."""
    wanted = output_size if isinstance(output_size, (tuple, list)) else [output_size] * rank
    is_global = all(isinstance(size, int) and size == 1 for size in wanted)
    if is_global or not any(isinstance(size, torch.SymInt) for size in (*input.shape[-rank:], *wanted)):
        return NotImplemented
    for axis, count in ((axis, count) for axis, count in enumerate(wanted, -rank) if count is not None):
        places, windows, size = torch.arange(input.shape[axis])[:, None], torch.arange(count), input.shape[axis]
        is_inside = (((places + 1) * count > windows * size) & (places * count < (windows + 1) * size)).to(input.dtype)
        input = (input.movedim(axis, -1) @ (is_inside / is_inside.sum(0))).movedim(-1, axis)
    return input.contiguous()


for _rank in (1, 2, 3):
    form_of(getattr(F, f"adaptive_avg_pool{_rank}d"))(functools.partial(_adaptive_mean, _rank))
