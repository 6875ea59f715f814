"""A student's tensors in the file. Axes are reordered only where an operator needs it, so most moves cost nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fxquant.runtimes.litert.flatbuffer import NO_GRID, File, Grid

Axes = Sequence[int]


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


@dataclass(frozen=True)
class Value:
    """It has the `shape` that torch gives it. The file's tensor `index` holds its codes with the axes in `order`."""

    file: File
    index: int
    shape: tuple[int, ...]
    order: tuple[int, ...]
    grid: Grid

    def sizes(self, order: Axes | None = None) -> list[int]:
        return [self.shape[axis] for axis in (self.order if order is None else order)]

    def read(self, order: Axes | None = None, sizes: Sequence[int] | None = None) -> int:
        """The index of a tensor with the axes in this order, and reshaped to `sizes`."""
        arranged = self if order is None else self.arranged(order)
        sizes = arranged.sizes() if sizes is None else list(sizes)
        is_ready = list(self.file.tensors[arranged.index].shape) == sizes
        return arranged.index if is_ready else self.file.moved("RESHAPE", arranged.index, sizes, sizes)

    def arranged(self, order: Axes) -> "Value":
        old, new = ([axis for axis in each if self.shape[axis] != 1] for each in (self.order, order))
        if old == new:
            return replace(self, order=tuple(order))
        if len(order) <= 4:
            old, new = list(self.order), list(order)
        source, permutation = self.read(sizes=self.sizes(old)), [old.index(axis) for axis in new]
        return replace(
            self, index=self.file.moved("TRANSPOSE", source, permutation, self.sizes(new)), order=tuple(order)
        )

    def with_last(self, axis: int) -> "Value":
        return self.arranged([*(other for other in self.order if other != axis), axis])

    def through(
        self, name: str, *others: int, shape: Sequence[int] | None = None, grid: Grid | None = None, **options: Any
    ) -> "Value":
        """The result of an operator that keeps the order of the axes, and by default the shape and the grid."""
        result = replace(self, shape=tuple(self.shape if shape is None else shape), grid=grid or self.grid)
        index = self.file.apply(name, [self.read(), *others], result.sizes(), result.grid, **options)
        return replace(result, index=index)

    def on(self, grid: Grid) -> "Value":
        return self if grid == self.grid else self.through("QUANTIZE", grid=grid)

    def dequantized(self) -> "Value":
        """Only a concat, a reshape or a transpose may read the result, which has no grid."""
        if self.is_float:
            return self
        return replace(self, index=self.file.apply("DEQUANTIZE", [self.read()], self.sizes(), None), grid=NO_GRID)

    @property
    def is_float(self) -> bool:
        return self.grid == NO_GRID

    def permuted(self, axes: Axes) -> "Value":
        axes = [axis % len(self.shape) for axis in axes]
        return replace(self, shape=tuple(self.sizes(axes)), order=tuple(map(axes.index, self.order)))

    def reshaped(self, shape: Sequence[int]) -> "Value":
        """Axes that are merged or split stay where they lie."""
        blocks = sorted(_blocks(self.shape, shape), key=lambda block: self.order.index(block[0][0]))
        old, new = ([axis for block in blocks for axis in block[side]] for side in (0, 1))
        index = self.arranged(_with_unit_axes(old, self.shape)).index
        return replace(self, index=index, shape=tuple(shape), order=_with_unit_axes(new, shape))

    def with_rank(self, rank: int) -> "Value":
        return self.reshaped((*[1] * (rank - len(self.shape)), *self.shape))

    def sliced(self, ranges: Sequence[range]) -> "Value":
        shape, parts = tuple(map(len, ranges)), [ranges[axis] for axis in self.order]
        if shape == self.shape:
            return self
        starts = self.file.stored([part.start for part in parts])
        if all(part.step == 1 for part in parts):
            return self.through("SLICE", starts, self.file.stored([len(part) for part in parts]), shape=shape)
        ends, steps = self.file.stored([part[-1] + 1 for part in parts]), self.file.stored([p.step for p in parts])
        return self.through("STRIDED_SLICE", starts, ends, steps, shape=shape)

    def along(self, axis: int, part: range) -> "Value":
        return self.sliced([part if other == axis else range(size) for other, size in enumerate(self.shape)])

    def padded(self, widths: Sequence[Sequence[int]], mode: str = "constant", code: int | None = None) -> "Value":
        """`widths` are before and after, for the last axes in order. A constant is zero unless its `code` is given."""
        widths = [*[(0, 0)] * (len(self.shape) - len(widths)), *widths]
        shape = [size + sum(pair) for size, pair in zip(self.shape, widths, strict=True)]
        if not any(map(any, widths)):
            return self
        if mode in ("replicate", "circular"):
            return self._wrapped(widths, mode == "circular")
        amounts = self.file.stored([widths[axis] for axis in self.order])
        if mode == "reflect":
            return self.through("MIRROR_PAD", amounts, shape=shape, mode="REFLECT")
        if code in (None, self.grid.zero_point):
            return self.through("PAD", amounts, shape=shape)
        return self.through("PADV2", amounts, self.file.tensor([1], self.grid, np.array([code], np.int8)), shape=shape)

    def _wrapped(self, widths: Sequence[Sequence[int]], is_circular: bool) -> "Value":
        result = self
        for axis, (before, after) in enumerate(widths):
            size = self.shape[axis]
            ahead = [range(size - before, size)] * bool(before) if is_circular else [range(1)] * before
            behind = [range(after)] * bool(after) if is_circular else [range(size - 1, size)] * after
            parts = {part: result.along(axis, part) for part in dict.fromkeys((*ahead, *behind))}
            result = joined([*map(parts.__getitem__, ahead), result, *map(parts.__getitem__, behind)], axis)
        return result


def largest(values: Sequence[Value]) -> Value:
    """The one whose order the others should take."""
    return max(values, key=lambda value: math.prod(value.shape))


def joined(parts: Sequence[Value], axis: int) -> Value:
    """They must lie on one grid."""
    order, shape = largest(parts).order, list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    if len(parts) == 1:
        return parts[0]
    others = [part.read(order) for part in parts[1:]]
    return parts[0].arranged(order).through("CONCATENATION", *others, shape=shape, axis=order.index(axis))


def _blocks(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes, of two shapes, that hold the same elements. Axes of size one are left out."""
    shapes, blocks = (old, new), []
    pending = [[axis for axis, size in enumerate(shape) if size != 1] for shape in shapes]
    while pending[0]:
        block, counts = (list[int](), list[int]()), [1, 1]
        while not block[0] or counts[0] != counts[1]:
            side = int(counts[1] < counts[0])
            block[side].append(pending[side].pop(0))
            counts[side] *= shapes[side][block[side][-1]]
        blocks.append(block)
    return blocks


def _with_unit_axes(order: list[int], shape: Sequence[int]) -> tuple[int, ...]:
    """They go behind the batch, where those of a pooled image belong."""
    batch = [0] if order[:1] == [0] else []
    return (*batch, *(axis for axis, size in enumerate(shape) if size == 1), *order[len(batch) :])
