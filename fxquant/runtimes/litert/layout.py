"""A student's tensors in the file. Axes are reordered only where an operator needs it, so most moves cost nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxquant.runtimes.litert import builtin
from fxquant.runtimes.litert.builtin import Builtin
from fxquant.runtimes.litert.flatbuffer import File
from fxquant.runtimes.litert.tensors import FLOAT, Grid

Axes = Sequence[int]
_USUAL_AXES = 4
"""Every runtime transposes this many axes, and TFLite Micro at most one more."""


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


@dataclass(frozen=True)
class Value:
    """A student's tensor, with torch's `shape`. The file's tensor `index` holds its codes, with axes in `order`."""

    file: File
    index: int
    shape: tuple[int, ...]
    order: tuple[int, ...]
    grid: Grid

    def sizes(self, order: Axes | None = None) -> list[int]:
        """The sizes of the axes in `order`, by default as the file holds them."""
        if order is None:
            order = self.order
        return [self.shape[axis] for axis in order]

    def read(self, order: Axes | None = None, sizes: Sequence[int] | None = None) -> int:
        """The index of a tensor with the axes in this order, and reshaped to `sizes`."""
        arranged = self if order is None else self.arranged(order)
        sizes = arranged.sizes() if sizes is None else list(sizes)
        is_ready = list(self.file.tensors[arranged.index].shape) == sizes
        return arranged.index if is_ready else self.file.moved(builtin.RESHAPE, arranged.index, sizes, sizes)

    def arranged(self, order: Axes) -> "Value":
        """The same tensor with its axes in `order` in the file. Moving axes of size one needs no operator."""
        old = [axis for axis in self.order if self.shape[axis] != 1]
        new = [axis for axis in order if self.shape[axis] != 1]
        if old == new:
            return replace(self, order=tuple(order))
        if len(order) <= _USUAL_AXES:  # Only a tensor with more axes is transposed without its axes of size one.
            old, new = list(self.order), list(order)
        runs = [[axis] for axis in new] if len(new) <= _USUAL_AXES else _runs_that_stay_together(old, new)
        old_runs = sorted(runs, key=lambda run: old.index(run[0]))
        source = self.read(sizes=[math.prod(self.sizes(run)) for run in old_runs])
        permutation = [old_runs.index(run) for run in runs]
        index = self.file.moved(builtin.TRANSPOSE, source, permutation, [math.prod(self.sizes(run)) for run in runs])
        return replace(self, index=index, order=tuple(order))

    def with_last(self, axis: int) -> "Value":
        return self.arranged([*(other for other in self.order if other != axis), axis])

    def through(
        self,
        operator: Builtin,
        *others: int,
        shape: Sequence[int] | None = None,
        grid: Grid | None = None,
        **options: Any,
    ) -> "Value":
        """The result of an operator that keeps the order of the axes, and by default the shape and the grid."""
        result = replace(self, shape=tuple(self.shape if shape is None else shape), grid=grid or self.grid)
        index = self.file.apply(operator, [self.read(), *others], result.sizes(), result.grid, **options)
        return replace(result, index=index)

    def constant(self, values: Tensor, grid: Grid | None = None) -> "Value":
        """A constant that broadcasts over this tensor, by default on the same grid."""
        values = values.reshape([*[1] * (len(self.shape) - values.dim()), *values.shape])
        stored = stored_value(self.file, values.permute(self.order), grid or self.grid)
        return replace(stored, shape=tuple(values.shape), order=self.order)

    def requantized(self, grid: Grid) -> "Value":
        """The same values on another grid, or in float."""
        if grid == self.grid:
            return self
        return self.through(builtin.DEQUANTIZE if grid == FLOAT else builtin.QUANTIZE, grid=grid)

    @property
    def is_float(self) -> bool:
        return self.grid == FLOAT

    def permuted(self, axes: Axes) -> "Value":
        axes = [axis % len(self.shape) for axis in axes]
        return replace(self, shape=tuple(self.sizes(axes)), order=tuple(map(axes.index, self.order)))

    def reshaped(self, shape: Sequence[int]) -> "Value":
        """Axes that are merged or split stay where they lie."""
        runs = sorted(_matching_runs(self.shape, shape), key=lambda run: self.order.index(run.old[0]))
        old = [axis for run in runs for axis in run.old]
        new = [axis for run in runs for axis in run.new]
        index = self.arranged(_with_unit_axes(old, self.shape)).index
        return replace(self, index=index, shape=tuple(shape), order=_with_unit_axes(new, shape))

    def with_rank(self, rank: int) -> "Value":
        return self.reshaped((*[1] * (rank - len(self.shape)), *self.shape))

    def sliced(self, ranges: Sequence[range]) -> "Value":
        shape = tuple(map(len, ranges))
        if shape == self.shape:
            return self
        parts = [ranges[axis] for axis in self.order]
        starts = self.file.stored([part.start for part in parts])
        if all(part.step == 1 for part in parts):
            return self.through(builtin.SLICE, starts, self.file.stored([len(part) for part in parts]), shape=shape)
        ends = self.file.stored([part[-1] + 1 for part in parts])
        steps = self.file.stored([part.step for part in parts])
        return self.through(builtin.STRIDED_SLICE, starts, ends, steps, shape=shape)

    def along(self, axis: int, part: range) -> "Value":
        return self.sliced([part if other == axis else range(size) for other, size in enumerate(self.shape)])

    def padded(self, widths: Sequence[Sequence[int]], mode: str = "constant", value: float = 0) -> "Value":
        """`widths` are before and after, for the last axes in order. A constant padding holds `value`."""
        widths = [*[(0, 0)] * (len(self.shape) - len(widths)), *widths]
        shape = [size + sum(pair) for size, pair in zip(self.shape, widths, strict=True)]
        if not any(map(any, widths)):
            return self
        has_operator = mode == "constant" or (
            mode == "reflect" and self.file.dialect.has(builtin.MIRROR_PAD, self.grid)
        )
        if not has_operator:
            return self._padded_with_slices(widths, mode)
        amounts = self.file.stored([widths[axis] for axis in self.order])
        if mode == "reflect":
            return self.through(builtin.MIRROR_PAD, amounts, shape=shape, mode="REFLECT")
        if not self.grid.values_of(code := self.grid.codes_of(torch.tensor([value]))):
            return self.through(builtin.PAD, amounts, shape=shape)
        filling = self.file.tensor([1], self.grid, code.numpy())
        return self.through(builtin.PADV2, amounts, filling, shape=shape)

    def _padded_with_slices(self, widths: Sequence[Sequence[int]], mode: str) -> "Value":
        """Where no operator has the mode, slices of the tensor are joined to its ends."""
        result = self
        for axis, (before, after) in enumerate(widths):
            size = self.shape[axis]
            if mode == "circular":
                ahead = [range(size - before, size)] if before else []
                behind = [range(after)] if after else []
            elif mode == "reflect":
                ahead = [range(index, index + 1) for index in range(before, 0, -1)]
                behind = [range(index - 1, index) for index in range(size - 1, size - 1 - after, -1)]
            else:
                ahead = [range(1)] * before
                behind = [range(size - 1, size)] * after
            slices = {part: result.along(axis, part) for part in dict.fromkeys((*ahead, *behind))}
            result = joined([*(slices[part] for part in ahead), result, *(slices[part] for part in behind)], axis)
        return result


def stored_value(file: File, values: Tensor, grid: Grid) -> Value:
    """A constant, in torch's order of axes."""
    index = file.tensor(values.shape, grid, grid.codes_of(values).contiguous().numpy())
    return Value(file, index, tuple(values.shape), tuple(range(values.dim())), grid)


def aligned(operands: Sequence[Any], rank: int) -> list[Value]:
    """The operands of an elementwise operator, with one rank and one order. A number takes the grid of a tensor."""
    operands = [x.with_rank(rank) if isinstance(x, Value) else x for x in operands]
    like = largest([x for x in operands if isinstance(x, Value)])
    return [x.arranged(like.order) if isinstance(x, Value) else like.constant(torch.tensor(x)) for x in operands]


def largest(values: Sequence[Value]) -> Value:
    """The value whose order of axes the others should take, since it would cost the most to transpose."""
    return max(values, key=lambda value: math.prod(value.shape))


def joined(parts: Sequence[Value], axis: int) -> Value:
    """Concatenate parts that lie on one grid."""
    if len(parts) == 1:
        return parts[0]
    most = parts[0].file.dialect.most_concat_inputs
    if most and len(parts) > most:
        return joined([joined(parts[first : first + most], axis) for first in range(0, len(parts), most)], axis)
    order = largest(parts).order
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    others = [part.read(order) for part in parts[1:]]
    return parts[0].arranged(order).through(builtin.CONCATENATION, *others, shape=shape, axis=order.index(axis))


def _runs_that_stay_together(old: Axes, new: Axes) -> list[list[int]]:
    """Cut `new` into runs of axes that follow each other in `old` too. A transpose can take each run as one axis."""
    runs: list[list[int]] = []
    for axis in new:
        if runs and old.index(axis) == old.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs


class _Run(NamedTuple):
    """Consecutive axes of an old shape and of a new shape that hold the same elements."""

    old: list[int]
    new: list[int]


def _matching_runs(old: Sequence[int], new: Sequence[int]) -> list[_Run]:
    """Cut a reshape into the shortest runs. Axes of size one are left out."""
    old_axes = [axis for axis, size in enumerate(old) if size != 1]
    new_axes = [axis for axis, size in enumerate(new) if size != 1]
    runs = []
    while old_axes:
        run = _Run([old_axes.pop(0)], [])
        old_count, new_count = old[run.old[0]], 1
        while old_count != new_count:
            if new_count < old_count:
                run.new.append(new_axes.pop(0))
                new_count *= new[run.new[-1]]
            else:
                run.old.append(old_axes.pop(0))
                old_count *= old[run.old[-1]]
        runs.append(run)
    return runs


def _with_unit_axes(order: list[int], shape: Sequence[int]) -> tuple[int, ...]:
    """Add the axes of size one to `order`. They go behind the batch, where a pooled image has them."""
    batch = [0] if order[:1] == [0] else []
    return (*batch, *(axis for axis, size in enumerate(shape) if size == 1), *order[len(batch) :])
