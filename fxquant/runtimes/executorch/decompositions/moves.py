"""Ops that move values."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.internals.torch import statically_known_true
from fxquant.runtimes.executorch.decompositions.registry import aten, decomposes, require_fixed


def _resized(x: Tensor, axis: int, *sizes: int) -> list[int]:
    """The shape of `x` with `sizes` in place of one axis."""
    return [*x.shape[: axis % x.dim()], *sizes, *x.shape[axis % x.dim() + 1 :]]


@decomposes(aten.alias.default)
def _alias(x: Tensor) -> Tensor:
    return x.view(x.shape)


@decomposes(aten.unsqueeze.default)
def _unsqueeze(x: Tensor, axis: int) -> Tensor:
    axis %= x.dim() + 1
    return x.view([*x.shape[:axis], 1, *x.shape[axis:]])


@decomposes(aten.squeeze.dims)
def _squeeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.view([size for axis, size in enumerate(x.shape) if size > 1 or not {axis, axis - x.dim()} & {*axes}])


@decomposes(aten.select.int)
def _select(x: Tensor, axis: int, index: int) -> Tensor:
    return x.narrow(axis, index, 1).view(_resized(x, axis))


@decomposes(aten.split_with_sizes.default)
def _split(x: Tensor, sizes: Sequence[int], axis: int = 0) -> list[Tensor]:
    return [x.narrow(axis, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


@decomposes(aten.slice.Tensor)
def _slice(x: Tensor, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    if step == 1:
        return NotImplemented
    require_fixed(x.shape[axis], start, end)
    taken = range(x.shape[axis])[start:end:step]
    if not taken:
        return NotImplemented
    # The axis is cut into runs of `step` values, and the first value of each run is taken.
    axis %= x.dim()
    x = x.narrow(axis, taken[0], min(len(taken) * step, x.shape[axis] - taken[0]))
    if missing := len(taken) * step - x.shape[axis]:
        x = F.pad(x, [0, 0] * (x.dim() - 1 - axis) + [0, missing])
    runs = x.reshape(math.prod(x.shape[:axis]) * len(taken), step, -1)
    return runs.narrow(1, 0, 1).reshape(_resized(x, axis, len(taken)))


@decomposes(aten.slice_scatter.default)
def _write_slice(x: Tensor, part: Tensor, axis: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    require_fixed(x.shape[axis], start, end)
    taken = range(x.shape[axis])[start:end]
    if step != 1 or not taken:
        return NotImplemented
    pieces = x.narrow(axis, 0, taken.start), part, x.narrow(axis, taken.stop, x.shape[axis] - taken.stop)
    return torch.cat([piece for piece in pieces if piece.shape[axis]], axis)


@decomposes(aten.copy.default)
def _copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    return source.expand(x.shape).clone() if source.dtype == x.dtype else NotImplemented


def _gather(x: Tensor, axis: int, indices: Sequence[int]) -> Tensor:
    """`index_select` with fixed indices, as a concat of slices."""
    axis %= x.dim()
    times = len(indices) // x.shape[axis]
    repeats_each_value = times > 0 and list(indices) == [index // times for index in range(times * x.shape[axis])]
    if repeats_each_value:
        if times == 1:
            return x
        rows = x.reshape(math.prod(x.shape[: axis + 1]), -1)
        return torch.cat([rows] * times, 1).view(_resized(x, axis, len(indices)))
    starts = [place for place, index in enumerate(indices) if place == 0 or index != indices[place - 1] + 1]
    runs = zip(starts, [*starts[1:], len(indices)], strict=True)
    return torch.cat([x.narrow(axis, indices[start], end - start) for start, end in runs], axis)


@decomposes(aten.cat.default)
def _concat(parts: Sequence[Tensor], axis: int = 0) -> Any:
    return _alias(parts[0]) if len(parts) == 1 else NotImplemented


@decomposes(aten.expand.default)
def _expand(x: Tensor, sizes: Sequence[int], implicit: bool = False) -> Any:
    if not x.is_floating_point() or any(statically_known_true(size == 0) for size in sizes):
        return NotImplemented
    x = x.view([1] * (len(sizes) - x.dim()) + list(x.shape))
    for axis, size in enumerate(sizes):
        if not statically_known_true(size == -1) and not statically_known_true(size == x.shape[axis]):
            require_fixed(size)
            x = x * torch.ones([size] + [1] * (x.dim() - 1 - axis), dtype=x.dtype)
    return x


@decomposes(aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec)
def _resize_nearest(x: Tensor, sizes: Sequence[int] | None, factors: Sequence[float] | None) -> Tensor:
    require_fixed(*x.shape[2:], *(sizes or ()))
    x = x.movedim(1, -1)  # With the channels last, whole pixels are copied.
    for axis in range(x.dim() - 2, 0, -1):
        length = x.shape[axis]
        size = sizes[axis - 1] if sizes else int(length * factors[axis - 1])  # type: ignore[index]
        # Torch computes the positions in float32, and ignores the factor where the size stays or doubles.
        uses_factor = size not in (length, 2 * length)
        step = _float32(1 / factors[axis - 1] if factors and uses_factor else length / size)
        x = _gather(x, axis, [min(int(_float32(index * step)), length - 1) for index in range(size)])
    return x.movedim(-1, 1)


def _float32(number: float) -> float:
    return float(np.float32(number))


@decomposes(aten.pad.default)
def _pad(x: Tensor, widths: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    sides = list(zip(range(-1, -x.dim() - 1, -1), widths[::2], widths[1::2], strict=False))
    require_fixed(*widths)
    if mode != "constant":
        require_fixed(*(x.shape[axis] for axis, _, _ in sides))
        for axis, before, after in sides:
            x = _gather(x, axis, _padded_indices(x.shape[axis], before, after, mode))
        return x
    if min(widths, default=0) < 0:  # A negative width crops.
        for axis, before, after in sides:
            x = x.narrow(axis, max(-before, 0), x.shape[axis] - max(-before, 0) - max(-after, 0))
    return torch.constant_pad_nd(x, [max(width, 0) for width in widths], value or 0.0)


def _padded_indices(size: int, before: int, after: int, mode: str) -> list[int]:
    """For each position of a padded axis, the index of its value. Circular padding crops first, the others last."""
    added = (max(before, 0), max(after, 0))
    first = max(-before, 0)
    if mode == "circular":
        return np.pad(np.arange(first, size - max(-after, 0)), added, "wrap").tolist()
    numpy_mode: Any = "edge" if mode == "replicate" else mode
    return np.pad(np.arange(size), added, numpy_mode).tolist()[first : first + before + size + after]
