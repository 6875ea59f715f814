"""Casts and slices that change nothing. Transformers have many in each block, and an exporter is slow for each node."""

from typing import Any

import torch
from torch import Tensor

from fxquant.export.decompositions.mode import decomposes_for_onnx


@decomposes_for_onnx(Tensor.to)
def to(x: Tensor, *args: Any, **options: Any) -> Any:
    is_idle = len(args) == 1 and not options and isinstance(args[0], torch.dtype) and args[0] == x.dtype
    return x if is_idle else NotImplemented


@decomposes_for_onnx(Tensor.__getitem__)
def new_axes(x: Tensor, index: Any) -> Any:
    """For an index such as `[:, None, :]`. torch would slice each dynamic axis from end to end."""
    if not isinstance(index, tuple) or not all(item is None or _is_whole(item) for item in index):
        return NotImplemented
    axes = [axis for axis, item in enumerate(index) if item is None]
    if not axes or len(index) - len(axes) > x.dim():
        return NotImplemented
    for axis in axes:
        x = x.unsqueeze(axis)
    return x


def _is_whole(item: Any) -> bool:
    return isinstance(item, slice) and all(part is None for part in (item.start, item.stop, item.step))
