"""The ops that compute."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxquant.graph.analysis import readers
from fxquant.nn import ChannelClip
from fxquant.runtimes.litert.flatbuffer import Grid
from fxquant.runtimes.litert.layers import Weights, as_image, convolved, over_image, with_padding
from fxquant.runtimes.litert.layout import Value, largest
from fxquant.runtimes.litert.moves import table
from fxquant.runtimes.litert.step import Step, codes_of, refusal
from fxquant.runtimes.litert.table import ADAPTIVE_MAX_POOLS, FIXED_RANGES
from fxquant.targets.kernel import CLIPS
from fxquant.targets.windows import Window, padding_of, pool_windows

_UNARY = {"sigmoid": "LOGISTIC", "hardswish": "HARD_SWISH"} | {
    kind: kind.upper() for kind in ("tanh", "leaky_relu", "elu", "gelu", "rsqrt", "abs", "exp")
}
_FUSED: dict[tuple[float, float], str] = {(0, math.inf): "RELU", (0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1"}
_FUSING = ("IntegerLayer", "add", "sub", "mul")
_FINEST_TERM = 1 / 256  # of the sum's scale; XNNPACK takes no term whose scale is far below that


def stored(like: Value, codes: Tensor, grid: Grid) -> Value:
    """A constant that broadcasts over `like`."""
    codes = codes.reshape(*[1] * (len(like.shape) - codes.dim()), *codes.shape)
    data = codes.permute(like.order).contiguous().numpy()
    return replace(like, index=like.file.tensor(data.shape, grid, data), shape=tuple(codes.shape), grid=grid)


def clipped(x: Value, low: Tensor, high: Tensor) -> Value:
    """Between two codes, or two for each channel."""
    for name, bound, end in ("MAXIMUM", low, -128), ("MINIMUM", high, 127):
        if (bound != end).any():
            x = x.through(name, stored(x, bound.to(torch.int8), x.grid).read())
    return x


def _clip(step: Step) -> Value:
    op, x = step.op, step.x
    low, high = op.bounds or _bounds_apart_from_zero(step)
    factors = op.module.factors if isinstance(op.module, ChannelClip) else torch.ones(())
    source, options = op.at(op.operands[0]), x.file.operators[-1].options if x.file.operators else {}
    follows_kernel = source.kind in _FUSING and source.node.next is op.node and len(readers(source.node)) == 1
    if follows_kernel and "fusedActivationFunction" in options:
        if (low, high) in _FUSED and (factors == 1).all():
            options["fusedActivationFunction"] = _FUSED[low, high]
            return x
        if low == 0:
            options["fusedActivationFunction"], low = "RELU", -math.inf
    x = x.on(step.grid)
    return clipped(x, codes_of(low / factors, x.grid), codes_of(high / factors, x.grid))


def _bounds_apart_from_zero(step: Step) -> tuple[float, float]:
    names = ("min", "max") if step.op.kind == "clamp" else ("min_val", "max_val")
    low, high = step.option(names[0], 1), step.option(names[1], 2)
    return -math.inf if low is None else low, math.inf if high is None else high


def _required_grid(step: Step) -> Grid:
    if (fixed := FIXED_RANGES.get(step.op.kind)) and step.grid != fixed:
        raise refusal(step.op, f"its result must have the scale {fixed.scale} and the zero point {fixed.zero_point}")
    return step.grid


def _unary(step: Step) -> Value:
    options: dict[str, Any] = {}
    if step.op.kind == "leaky_relu":
        options["alpha"] = step.option("negative_slope", 1, 0.01)
    elif step.op.kind == "gelu":
        options["approximate"] = step.option("approximate", 1) == "tanh"
    return step.x.through(_UNARY[step.op.kind], grid=_required_grid(step), **options)


def _softmax(step: Step) -> Value:
    x, grid = step.x.with_last(step.axes()[0]), _required_grid(step)
    return (
        x.through("SOFTMAX", grid=grid, beta=1.0) if step.op.kind == "softmax" else x.through("LOG_SOFTMAX", grid=grid)
    )


def _number(like: Value, number: float, finest: float) -> Value:
    """With a scale that holds it exactly, and is no less than `finest`."""
    steps = min(int(abs(number) / finest), 127) if finest else 127 * bool(number)
    scale = abs(number) / steps if steps else finest or 1.0
    return stored(like, torch.tensor(math.copysign(steps, number), dtype=torch.int8), Grid(scale, 0))


def _arithmetic(step: Step) -> Value:
    kind, grid, operands = step.op.kind, step.grid, step.operands
    if kind in ("div", "neg"):
        kind, operands = "mul", [operands[0], 1 / operands[1] if kind == "div" else -1]
    values = [step.value_of(x).with_rank(len(step.shape)) if isinstance(x, Tensor) else x for x in operands]
    like = largest([x for x in values if isinstance(x, Value)])
    finest = 0 if kind == "mul" else grid.scale * _FINEST_TERM
    first, second = (x.arranged(like.order) if isinstance(x, Value) else _number(like, x, finest) for x in values)
    return first.through(kind.upper(), second.read(), shape=step.shape, grid=grid, fusedActivationFunction="NONE")


def _extreme(step: Step) -> Value:
    pair = (step.operands[0], step.option("other", 1))
    first, second = (step.value_of(x).on(step.grid).with_rank(len(step.shape)) for x in pair)
    order = largest([first, second]).order
    return first.arranged(order).through(step.op.kind.upper(), second.read(order), shape=step.shape)


def _prelu(step: Step) -> Value:
    x, slopes = step.x, step.value_of(step.option("weight", 1))
    slopes = slopes.reshaped((*slopes.shape, *[1] * (len(x.shape) - 2))).with_rank(len(x.shape))
    return x.through("PRELU", slopes.read(x.order), grid=step.grid)


def _matmul(step: Step) -> Value:
    order = range(len(step.shape))
    first, second = (step.value_of(x).with_rank(len(order)).arranged(order) for x in step.operands)
    return first.through("BATCH_MATMUL", second.read(), shape=step.shape, grid=step.grid)


def _reduced(step: Step, name: str, axes: list[int]) -> Value:
    """As rows and columns of an image, the one form that every runtime is quick at."""
    x = step.x
    places = sorted(map(x.order.index, axes))
    if any(x.shape[x.order[place]] != 1 for place in range(places[0], places[-1]) if place not in places):
        kept = [axis for axis in x.order if axis not in axes]
        ahead = sum(x.order.index(axis) < places[0] for axis in kept)
        x = x.arranged([*kept[:ahead], *(axis for axis in x.order if axis in axes), *kept[ahead:]])
        places = sorted(map(x.order.index, axes))
    sizes = x.sizes()
    outer, count, inner = map(
        math.prod, (sizes[: places[0]], sizes[places[0] : places[-1] + 1], sizes[places[-1] + 1 :])
    )
    rows = max(size for size in range(1, math.isqrt(count) + 1) if not count % size)
    image, over = [outer, rows, count // rows, inner], [1, 2]
    if len(sizes) == 4 and places == over:
        image = sizes
    elif outer > 1:  # Ethos-U takes no batch
        image, over = ([1, outer, count, inner], [2]) if inner > 1 else ([1, outer, 1, count], [3])
    grid, left = x.grid if name == "REDUCE_MAX" else step.grid, [1 if i in over else n for i, n in enumerate(image)]
    index = x.file.apply(name, [x.read(sizes=image), x.file.stored(over)], left, grid, keepDims=True)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return replace(x, index=index, shape=shape, grid=grid).reshaped(step.shape)


def _reduce(step: Step) -> Value:
    return _reduced(step, {"amax": "REDUCE_MAX"}.get(step.op.kind, step.op.kind.upper()), step.axes())


def _pooled(name: str, x: Value, windows: list[Window], padding: str) -> Value:
    rows, columns = windows
    return x.through(
        name,
        shape=(*x.shape[:2], rows.results, columns.results),
        padding=padding,
        strideH=rows.stride,
        strideW=columns.stride,
        filterHeight=rows.span,
        filterWidth=columns.span,
    )


def _pool(step: Step) -> Value:
    x, windows = as_image(step.x), over_image(pool_windows(step.option, step.x.shape, step.shape))
    if step.op.kind == "max_pool":
        x, padding = with_padding(x, windows, code=-128)
        return _pooled("MAX_POOL_2D", x, windows, padding).reshaped(step.shape)
    if step.option("count_include_pad", 5, True):
        x = x.padded([(window.before, window.before) for window in windows])
        windows = [window.padded(window.before, window.before) for window in windows]
    if not (fitting := padding_of(windows)):
        raise refusal(step.op, "an average pool leaves out padding only where `SAME` would put it")
    return _pooled("AVERAGE_POOL_2D", x, windows, fitting).reshaped(step.shape)


def _adaptive_pool(step: Step) -> Value:
    is_mean = step.op.kind == "adaptive_avg_pool"
    if is_mean and set(step.shape[2:]) == {1}:
        return _reduced(step, "MEAN", list(range(2, len(step.shape))))
    x, sizes = as_image(step.x), zip(step.x.shape[2:], step.shape[2:], strict=True)
    windows = over_image([Window(size, count, size // count, size // count, 0) for size, count in sizes])
    if not is_mean:
        return _pooled("MAX_POOL_2D", x, windows, "VALID").reshaped(step.shape)
    # An average pool would keep the grid of its input, and a conv need not.
    ones = torch.ones(x.shape[1], 1, windows[0].span, windows[1].span, dtype=torch.int8)
    scales, bias = torch.full([len(ones)], 1 / ones[0].numel()), torch.zeros(len(ones), dtype=torch.int32)
    return convolved(x, Weights(ones, scales, bias), windows, step.grid).reshaped(step.shape)


def _resize(step: Step) -> Value:
    x, mode, corners = as_image(step.x), step.option("mode", 3, "nearest"), bool(step.option("align_corners", 4))
    sizes = (1, *step.shape[2:])[-2:]
    return x.through(
        "RESIZE_NEAREST_NEIGHBOR" if "nearest" in mode else "RESIZE_BILINEAR",
        x.file.stored(np.array(sizes, np.int32)),
        shape=(*x.shape[:2], *sizes),
        alignCorners=corners,
        halfPixelCenters=mode != "nearest" and not corners,
    ).reshaped(step.shape)


OPERATORS = table(
    (_clip, *CLIPS),
    (_unary, *_UNARY),
    (_softmax, "softmax", "log_softmax", "LogSoftmax"),
    (_arithmetic, "add", "sub", "mul", "div", "neg"),
    (_extreme, "maximum", "minimum"),
    (_prelu, "prelu"),
    (_matmul, "matmul"),
    (_reduce, "mean", "sum", "amax"),
    (_pool, "max_pool", "avg_pool"),
    (_adaptive_pool, "adaptive_avg_pool", *ADAPTIVE_MAX_POOLS),
    (_resize, "resize"),
)
