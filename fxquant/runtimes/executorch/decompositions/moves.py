"""Ops that move values."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.runtimes.executorch.decompositions.table import aten, spells


def _resized(x: Tensor, axis: int, *sizes: int) -> list[int]:
    """Its shape with `sizes` in place of one axis."""
    return [*x.shape[: axis % x.dim()], *sizes, *x.shape[axis % x.dim() + 1 :]]


@spells(aten.alias.default)
def _alias(x: Tensor) -> Tensor:
    return x.view(x.shape)


@spells(aten.unsqueeze.default)
def _unsqueeze(x: Tensor, axis: int) -> Tensor:
    axis %= x.dim() + 1
    return x.view([*x.shape[:axis], 1, *x.shape[axis:]])


@spells(aten.squeeze.dims)
def _squeeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.view([size for axis, size in enumerate(x.shape) if size > 1 or not {axis, axis - x.dim()} & {*axes}])


@spells(aten.select.int)
def _select(x: Tensor, axis: int, index: int) -> Tensor:
    return x.narrow(axis, index, 1).view(_resized(x, axis))


@spells(aten.split_with_sizes.default)
def _split(x: Tensor, sizes: Sequence[int], axis: int = 0) -> list[Tensor]:
    return [x.narrow(axis, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


@spells(aten.slice.Tensor)
def _slice(x: Tensor, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    taken = range(x.shape[axis])[start:end:step]
    if step == 1 or not taken:
        return NotImplemented
    x, axis = x.narrow(axis, taken[0], min(len(taken) * step, x.shape[axis] - taken[0])), axis % x.dim()
    if missing := len(taken) * step - x.shape[axis]:
        x = F.pad(x, [0, 0] * (x.dim() - 1 - axis) + [0, missing])
    runs = x.reshape(math.prod(x.shape[:axis]) * len(taken), step, -1)
    return runs.narrow(1, 0, 1).reshape(_resized(x, axis, len(taken)))


@spells(aten.slice_scatter.default)
def _write_slice(x: Tensor, part: Tensor, axis: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    taken = range(x.shape[axis])[start:end]
    if step != 1 or not taken:
        return NotImplemented
    pieces = x.narrow(axis, 0, taken.start), part, x.narrow(axis, taken.stop, x.shape[axis] - taken.stop)
    return torch.cat([piece for piece in pieces if piece.shape[axis]], axis)


@spells(aten.copy.default)
def _copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    return source.expand(x.shape).clone() if source.dtype == x.dtype else NotImplemented


def _gather(x: Tensor, axis: int, indices: Sequence[int]) -> Tensor:
    axis, times = axis % x.dim(), len(indices) // x.shape[axis]
    if times and list(indices) == [index // times for index in range(times * x.shape[axis])]:
        rows = x.reshape(math.prod(x.shape[: axis + 1]), -1)
        return x if times == 1 else torch.cat([rows] * times, 1).view(_resized(x, axis, len(indices)))
    starts = [place for place, index in enumerate(indices) if not place or index != indices[place - 1] + 1]
    runs = zip(starts, [*starts[1:], len(indices)], strict=True)
    return torch.cat([x.narrow(axis, indices[start], end - start) for start, end in runs], axis)


@spells(aten.cat.default)
def _concat(parts: Sequence[Tensor], axis: int = 0) -> Any:
    return _alias(parts[0]) if len(parts) == 1 else NotImplemented


@spells(aten.expand.default)
def _expand(x: Tensor, sizes: Sequence[int], implicit: bool = False) -> Any:
    if not x.is_floating_point() or 0 in sizes:
        return NotImplemented
    x = x.view([1] * (len(sizes) - x.dim()) + list(x.shape))
    for axis, size in enumerate(sizes):
        if size not in (-1, x.shape[axis]):
            x = x * torch.ones([size] + [1] * (x.dim() - 1 - axis), dtype=x.dtype)
    return x


@spells(aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec)
def _resize_nearest(x: Tensor, sizes: Sequence[int] | None, factors: Sequence[float] | None) -> Tensor:
    x = x.movedim(1, -1)  # so that whole pixels are copied
    for axis in range(x.dim() - 2, 0, -1):
        length = x.shape[axis]
        size = sizes[axis - 1] if sizes else int(length * factors[axis - 1])  # type: ignore[index]
        step = _float32(1 / factors[axis - 1] if factors and size not in (length, 2 * length) else length / size)
        x = _gather(x, axis, [min(int(_float32(index * step)), length - 1) for index in range(size)])
    return x.movedim(-1, 1)


def _float32(number: float) -> float:
    return float(np.float32(number))


@spells(aten.pad.default)
def _pad(x: Tensor, widths: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    if mode == "constant" and min(widths, default=0) >= 0:
        return torch.constant_pad_nd(x, widths, value or 0.0)
    for axis, before, after in zip(range(-1, -x.dim() - 1, -1), widths[::2], widths[1::2], strict=False):
        size = x.shape[axis]
        if mode == "constant":
            x = x.narrow(axis, max(-before, 0), size - max(-before, 0) - max(-after, 0))
        elif mode == "circular":  # which crops first
            kept = np.arange(max(-before, 0), size - max(-after, 0))
            x = _gather(x, axis, np.pad(kept, (max(before, 0), max(after, 0)), "wrap").tolist())
        else:
            kind: Any = "edge" if mode == "replicate" else mode
            indices = np.pad(np.arange(size), (max(before, 0), max(after, 0)), kind).tolist()
            x = _gather(x, axis, indices[max(-before, 0) :][: before + size + after])
    return torch.constant_pad_nd(x, [max(width, 0) for width in widths], value or 0.0) if mode == "constant" else x
