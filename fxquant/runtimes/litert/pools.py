"""The writers of reductions, pools and resizing."""

import math
from dataclasses import replace

import torch

from fxquant.runtimes.litert import builtin
from fxquant.runtimes.litert.builtin import Builtin
from fxquant.runtimes.litert.layers import Weights, as_image, convolved, over_image, with_padding
from fxquant.runtimes.litert.layout import Value
from fxquant.runtimes.litert.operators import stored_number
from fxquant.runtimes.litert.step import Step, Writer, is_summed_square, refusal
from fxquant.runtimes.litert.table import ADAPTIVE_MAX_POOLS
from fxquant.targets.windows import Window, padding_of, pool_windows

_REDUCTIONS = {"mean": builtin.MEAN, "sum": builtin.SUM, "amax": builtin.REDUCE_MAX}


def _reduce(step: Step) -> Value:
    x = step.x
    if step.op.source and is_summed_square(step.op.source):
        if not x.is_float:
            return _dot_with_itself(step, x)
        x = x.through(builtin.MUL, x.read())
    return _reduced(step, x, _REDUCTIONS[step.op.kind], step.axes)


def _dot_with_itself(step: Step, x: Value) -> Value:
    """A matrix product adds up the squares in 64 bits."""
    axes = step.axes
    x = x.arranged([*(axis for axis in x.order if axis not in axes), *(axis for axis in x.order if axis in axes)])
    count = math.prod(x.sizes(axes))
    rows, terms = math.prod(x.shape) // count, count if step.op.kind == "mean" else 1
    of_sums = step.grid._replace(scale=step.grid.scale * terms)
    inputs = [x.read(sizes=[rows, 1, count]), x.read(sizes=[rows, count, 1])]
    index = x.file.apply(builtin.BATCH_MATMUL, inputs, [rows, 1, 1], of_sums)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    sums = replace(x, index=index, shape=shape, grid=of_sums).reshaped(step.shape)
    return sums if terms == 1 else sums.through(builtin.MUL, stored_number(sums, 1 / terms).read(), grid=step.grid)


def _reduced(step: Step, x: Value, reduction: Builtin, axes: list[int]) -> Value:
    """The values are viewed as an image, since every runtime is quick at reducing the rows and columns of one."""
    x = _with_adjacent(x, axes)
    image, image_axes = _as_image_to_reduce(x.sizes(), sorted(map(x.order.index, axes)))
    # With `keepDims`, the built-in kernel for an image's mean cuts the zero point's share to a whole step.
    keeps_axes = reduction is not builtin.MEAN or len(image_axes) == 1
    kept = [size for axis, size in enumerate(image) if axis not in image_axes]
    reduced_image = [1 if axis in image_axes else size for axis, size in enumerate(image)] if keeps_axes else kept
    grid = x.grid if reduction is builtin.REDUCE_MAX else step.grid
    inputs = [x.read(sizes=image), x.file.stored(image_axes)]
    index = x.file.apply(reduction, inputs, reduced_image, grid, keepDims=keeps_axes)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return replace(x, index=index, shape=shape, grid=grid).reshaped(step.shape)


def _with_adjacent(x: Value, axes: list[int]) -> Value:
    """Arrange `x` so that only axes of size one lie between `axes` in the file."""
    places = sorted(map(x.order.index, axes))
    between = [axis for axis in x.order[places[0] : places[-1]] if axis not in axes]
    if all(x.shape[axis] == 1 for axis in between):
        return x
    ahead, rest = x.order[: places[0]], x.order[places[0] :]
    return x.arranged([*ahead, *(axis for axis in rest if axis in axes), *(axis for axis in rest if axis not in axes)])


def _as_image_to_reduce(sizes: list[int], places: list[int]) -> tuple[list[int], list[int]]:
    """The four sizes of an image with the same values, and the axes of that image that stand for `places`."""
    if len(sizes) == 4 and places == [1, 2]:
        return sizes, places
    outer = math.prod(sizes[: places[0]])
    count = math.prod(sizes[places[0] : places[-1] + 1])
    inner = math.prod(sizes[places[-1] + 1 :])
    if outer == 1:
        rows = max(size for size in range(1, math.isqrt(count) + 1) if count % size == 0)
        return [1, rows, count // rows, inner], [1, 2]
    # Ethos-U takes no batch, so the outer axes become the rows.
    if inner > 1:
        return [1, outer, count, inner], [2]
    return [1, outer, 1, count], [3]


def _pooled(pool: Builtin, x: Value, windows: list[Window], padding: str) -> Value:
    rows, columns = windows
    return x.through(
        pool,
        shape=(*x.shape[:2], rows.results, columns.results),
        padding=padding,
        strideH=rows.stride,
        strideW=columns.stride,
        filterHeight=rows.span,
        filterWidth=columns.span,
    )


def _windows(step: Step) -> list[Window]:
    return over_image(pool_windows(step.option, step.x.shape, step.shape))


def _max_pool(step: Step) -> Value:
    windows = _windows(step)
    x, padding = with_padding(as_image(step.x), windows, value=torch.finfo(torch.float32).min)
    return _pooled(builtin.MAX_POOL_2D, x, windows, padding).reshaped(step.shape)


def _average_pool(step: Step) -> Value:
    x, windows = as_image(step.x), _windows(step)
    if step.option("count_include_pad"):
        x = x.padded([(window.before, window.before) for window in windows])
        windows = [window.padded(window.before, window.before) for window in windows]
    padding = padding_of(windows)
    if padding is None:
        raise refusal(step.op, "an average pool leaves out padding only where `SAME` would put it")
    return _pooled(builtin.AVERAGE_POOL_2D, x, windows, padding).reshaped(step.shape)


def _adaptive_windows(step: Step) -> list[Window]:
    sizes = zip(step.x.shape[2:], step.shape[2:], strict=True)
    return over_image([Window(size, count, size // count, size // count, 0) for size, count in sizes])


def _adaptive_max_pool(step: Step) -> Value:
    return _pooled(builtin.MAX_POOL_2D, as_image(step.x), _adaptive_windows(step), "VALID").reshaped(step.shape)


def _adaptive_average_pool(step: Step) -> Value:
    if set(step.shape[2:]) == {1}:
        return _reduced(step, step.x, builtin.MEAN, list(range(2, len(step.shape))))
    # An average pool would keep the grid of its input. A depthwise conv can give its result a grid of its own.
    x, windows = as_image(step.x), _adaptive_windows(step)
    ones = torch.ones(x.shape[1], 1, windows[0].span, windows[1].span, dtype=torch.int8)
    scales = torch.full([len(ones)], 1 / ones[0].numel())
    bias = torch.zeros(len(ones), dtype=torch.int32)
    return convolved(x, Weights(ones, scales, bias, x.grid.scale), windows, step.grid).reshaped(step.shape)


def _resize(step: Step) -> Value:
    x = as_image(step.x)
    mode = step.option("mode")
    aligns_corners = bool(step.option("align_corners"))
    sizes = (1, *step.shape[2:])[-2:]
    return x.through(
        builtin.RESIZE_NEAREST_NEIGHBOR if "nearest" in mode else builtin.RESIZE_BILINEAR,
        x.file.stored(sizes),
        shape=(*x.shape[:2], *sizes),
        alignCorners=aligns_corners,
        halfPixelCenters=mode != "nearest" and not aligns_corners,
    ).reshaped(step.shape)


POOLS: dict[str, Writer] = {
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(ADAPTIVE_MAX_POOLS, _adaptive_max_pool),
    "adaptive_avg_pool": _adaptive_average_pool,
    "max_pool": _max_pool,
    "avg_pool": _average_pool,
    "resize": _resize,
}
