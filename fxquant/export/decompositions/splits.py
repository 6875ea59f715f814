"""Functions that cut a dynamic size into pieces or steps. An exporter would tie them to one size."""

import math
from typing import Any

import torch
from torch import Tensor

from fxquant.export.decompositions.mode import decomposes, require
from fxquant.internals.torch import example_value, statically_known_true


@decomposes(torch.linspace)
def linspace(start: Any, end: Any, steps: Any, *, dtype: Any = None, **_: Any) -> Any:
    if not isinstance(steps, torch.SymInt):
        return NotImplemented
    places = torch.arange(steps, dtype=torch.float64)
    return (places / places[-1].clamp(min=1) * (end - start) + start).to(dtype or torch.get_default_dtype())


@decomposes(torch.split, Tensor.split, torch.split_with_sizes, Tensor.split_with_sizes)
def split(tensor: Tensor, sizes: Any = None, dim: int = 0, **_: Any) -> Any:
    """onnxscript fails on pieces of a dynamic size."""
    if isinstance(sizes, torch.SymInt) and statically_known_true(tensor.shape[dim] == 2 * sizes):
        sizes = [sizes] * 2
    if not isinstance(sizes, (list, tuple)) or not any(isinstance(size, torch.SymInt) for size in sizes):
        return NotImplemented
    return tuple(tensor.narrow(dim, sum(sizes[:index]), size) for index, size in enumerate(sizes))


@decomposes(torch.chunk, Tensor.chunk)
def chunk(input: Tensor, chunks: int, dim: int = 0) -> Any:
    """At some sizes torch gives fewer pieces than `chunks`. The file raises unless there are as many as it has."""
    size = input.shape[dim]
    if not isinstance(size, torch.SymInt):
        return NotImplemented
    if statically_known_true(size % chunks == 0):
        return split(input, [size // chunks] * chunks, dim)
    example_size = example_value(size)
    if example_size is None:
        return NotImplemented
    example_width = math.ceil(example_size / chunks)
    count = math.ceil(example_size / example_width)
    width = (size + chunks - 1) // chunks
    require(((count - 1) * width < size) & (size <= count * width))
    return split(input, [width] * (count - 1) + [size - (count - 1) * width], dim)
