"""Reductions of rows into groups."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.export.decompositions.mode import decomposes
from fxquant.graph.bags import pooled_bags


@decomposes(torch.scatter_reduce, Tensor.scatter_reduce)
def scatter_reduce(input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool = True) -> Any:
    """The exporter writes a mean as a plain scatter."""
    if reduce != "mean":
        return NotImplemented
    src = src[tuple(slice(size) for size in index.shape)]
    sums = (input if include_self else torch.zeros_like(input)).scatter_add(dim, index, src)
    counts = torch.full_like(input, int(include_self)).scatter_add(dim, index, torch.ones_like(src))
    means = torch.div(sums, counts.clamp(min=1), rounding_mode=None if input.is_floating_point() else "floor")
    return torch.where(counts > 0, means, input)


@decomposes(torch.index_reduce, Tensor.index_reduce)
def index_reduce(input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True) -> Any:
    spread = index.reshape(-1, *[1] * (input.dim() - 1 - dim % input.dim())).expand_as(source)
    if reduce == "mean":
        return scatter_reduce(input, dim, spread, source, reduce, include_self)
    return input.scatter_reduce(dim, spread, source, reduce, include_self=include_self)


def _in_place(decomposition: Callable[..., Any]) -> Callable[..., Any]:
    def write(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = decomposition(x, *args, **kwargs)
        return result if result is NotImplemented else x.copy_(result)

    return write


decomposes(Tensor.scatter_reduce_)(_in_place(scatter_reduce))
decomposes(Tensor.index_reduce_)(_in_place(index_reduce))


@decomposes(F.embedding_bag)
def embedding_bag(input: Tensor, weight: Tensor, offsets: Any = None, **options: Any) -> Any:
    """The exporter loops over the bags, and fixes their number. torch passes all the options on by name."""
    if options["max_norm"] is not None:
        return NotImplemented
    rows = F.embedding(input, weight)
    counted = torch.ones_like(input, dtype=weight.dtype)
    if options["padding_idx"] is not None:
        counted = (input != options["padding_idx"] % len(weight)).to(weight.dtype)
    return pooled_bags(
        rows, counted, offsets, options["mode"], options["per_sample_weights"], options["include_last_offset"]
    )
