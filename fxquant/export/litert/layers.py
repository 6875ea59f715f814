"""Every layer as one of LiteRT's four: a 2-D conv that is plain, depthwise or transposed, or a fully connected one."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.export.litert.flatbuffer import Grid
from fxquant.export.litert.layout import Value, channels_last, joined
from fxquant.export.lowering import IntegerLayer
from fxquant.targets.windows import Window, padding_of

NHWC = channels_last(4)
_LONGEST_PADDED_STRIDE = 3  # beyond it, Ethos-U takes only `VALID`


def as_image(x: Value) -> Value:
    """A sequence becomes an image of one row."""
    return x.reshaped((*x.shape[:2], *[1] * (4 - len(x.shape)), *x.shape[2:])).arranged(NHWC)


def over_image(windows: list[Window]) -> list[Window]:
    return [*[Window(1, 1, 1, 1, 0)] * (2 - len(windows)), *windows]


def with_padding(x: Value, windows: list[Window], code: int | None = None) -> tuple[Value, str]:
    """torch pads a strided window otherwise than `SAME` does, and then it takes an operator of its own."""
    padding = padding_of(windows)
    if padding == "VALID" or (padding and max(window.stride for window in windows) <= _LONGEST_PADDED_STRIDE):
        return x, padding
    return x.padded([(window.before, window.after) for window in windows], code=code), "VALID"


def write_layer(layer: IntegerLayer, x: Value, shape: tuple[int, ...], grid: Grid) -> Value:
    geometry, filters, scales = layer.geometry, layer.weight, layer.row_scales()
    if not geometry.kernel:
        x, count = x.with_last(len(shape) - 1), math.prod(shape[:-1])
        inputs = [x.read(sizes=[count, x.shape[-1]]), *_stored(x, filters, scales, layer.bias)]
        return replace(
            x, index=x.file.apply("FULLY_CONNECTED", inputs, [count, shape[-1]], grid), shape=shape, grid=grid
        )
    befores, afters = geometry.padding[-2::-2], geometry.padding[::-2]
    if geometry.padding_mode != "zeros":
        x, befores = x.padded(list(zip(befores, afters, strict=True)), geometry.padding_mode), (0,) * len(befores)
    spans = [(size - 1) * gap + 1 for size, gap in zip(geometry.kernel, geometry.dilation, strict=True)]
    windows = [Window(*each) for each in zip(x.shape[2:], shape[2:], spans, geometry.stride, befores, strict=True)]
    dilation = (1, *geometry.dilation)[-2:]
    if len(windows) == 3:
        x = _frames_as_channels(x, windows[0], geometry.dilation[0], geometry.groups)
        filters = filters.transpose(1, 2).flatten(1, 2)
        result = convolved(x, filters, scales, layer.bias, windows[1:], dilation, grid)
        return result.reshaped((shape[0], shape[2], shape[1], *shape[3:])).permuted((0, 2, 1, 3, 4))
    write = _transposed if geometry.is_transposed else convolved
    filters = filters if len(windows) == 2 else filters[:, :, None]
    return write(as_image(x), filters, scales, layer.bias, over_image(windows), dilation, grid).reshaped(shape)


def _stored(x: Value, filters: Tensor, scales: Tensor, bias: Tensor, axis: int = 0) -> list[int]:
    weights = x.file.stored(filters.contiguous().numpy(), scales.tolist(), axis)
    return [weights, x.file.stored(bias.numpy(), (scales * x.grid.scale).tolist())]


def convolved(
    x: Value,
    filters: Tensor,
    scales: Tensor,
    bias: Tensor,
    windows: list[Window],
    dilation: tuple[int, ...],
    grid: Grid,
) -> Value:
    """`filters` are in torch's order, and their shape tells the groups."""
    (x, padding), (rows, columns) = with_padding(x.arranged(NHWC), windows), windows
    name, operands, multiplier = "CONV_2D", (filters.permute(NHWC), scales, bias, 0), {}
    if filters.shape[1] == 1 < x.shape[1]:
        name, operands = "DEPTHWISE_CONV_2D", (filters.permute(1, 2, 3, 0), scales, bias, 3)
        multiplier = {"depthMultiplier": len(filters) // x.shape[1]}
    return x.through(
        name,
        *_stored(x, *operands),
        shape=(x.shape[0], len(filters), rows.results, columns.results),
        grid=grid,
        padding=padding,
        strideH=rows.stride,
        strideW=columns.stride,
        dilationHFactor=dilation[0],
        dilationWFactor=dilation[1],
        fusedActivationFunction="NONE",
        **multiplier,
    )


def _frames_as_channels(x: Value, depth: Window, dilation: int, groups: int) -> Value:
    """There is no 3-D conv on integers. Each result's frames are stacked as the channels of one image of a batch."""
    x = x.arranged(channels_last(5))
    flat = x.reshaped((*x.shape[:3], x.shape[3] * x.shape[4])).padded([(depth.before, depth.after), (0, 0)])
    last = (depth.results - 1) * depth.stride
    frames = [flat.along(2, range(first, first + last + 1, depth.stride)) for first in range(0, depth.span, dilation)]
    stacked = joined([each.reshaped((x.shape[0], groups, x.shape[1] // groups, *each.shape[2:])) for each in frames], 2)
    return stacked.permuted((0, 3, 1, 2, 4)).reshaped(
        (x.shape[0] * depth.results, len(frames) * x.shape[1], *x.shape[3:])
    )


def _transposed(
    x: Value,
    filters: Tensor,
    scales: Tensor,
    bias: Tensor,
    windows: list[Window],
    dilation: tuple[int, ...],
    grid: Grid,
) -> Value:
    """Zeros stand in for groups and dilation, which the operator lacks. It gives all rows, and padding cuts some."""
    groups, (rows, columns) = x.shape[1] // filters.shape[1], windows
    whole = filters.new_zeros(len(filters), x.shape[1], rows.span, columns.span)
    for part, channels, own in zip(
        whole.chunk(groups), torch.arange(x.shape[1]).chunk(groups), filters.chunk(groups), strict=True
    ):
        part[:, channels, :: dilation[0], :: dilation[1]] = own
    spans = [max(w.span, w.stride, w.before + w.results - (w.size - 1) * w.stride) for w in windows]
    whole = F.pad(whole, (0, spans[1] - columns.span, 0, spans[0] - rows.span))
    sizes = [(window.size - 1) * window.stride + span for window, span in zip(windows, spans, strict=True)]
    result = replace(x, shape=(x.shape[0], len(filters), *sizes), grid=grid)
    weights, biases = _stored(x, whole.permute(NHWC), scales, bias)
    inputs = [x.file.stored(result.sizes()), weights, x.read(), biases]
    options = {"padding": "VALID", "strideH": rows.stride, "strideW": columns.stride}
    result = replace(result, index=x.file.apply("TRANSPOSE_CONV", inputs, result.sizes(), grid, **options))
    return result.sliced([*map(range, result.shape[:2]), *(range(w.before, w.before + w.results) for w in windows)])
