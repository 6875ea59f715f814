"""Every layer as one of LiteRT's four: a 2-D conv that is plain, depthwise or transposed, or a fully connected one."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from fxquant.export.lowering import IntegerLayer
from fxquant.runtimes.litert.flatbuffer import Grid
from fxquant.runtimes.litert.layout import Value, channels_last, joined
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


class Weights(NamedTuple):
    """`filters` are in torch's order, and their shape tells the groups."""

    filters: Tensor
    scales: Tensor
    bias: Tensor
    dilation: tuple[int, ...] = (1, 1)

    def stored(self, x: Value, arranged: Tensor, axis: int = 0) -> list[int]:
        """The file's weights and bias for the input `x`. `arranged` has its output channels along `axis`."""
        weights = x.file.stored(arranged.contiguous().numpy(), self.scales.tolist(), axis)
        return [weights, x.file.stored(self.bias.numpy(), (self.scales * x.grid.scale).tolist())]


def write_layer(layer: IntegerLayer, x: Value, shape: tuple[int, ...], grid: Grid) -> Value:
    geometry, filters = layer.geometry, layer.weight
    weights = Weights(filters, layer.row_scales(), layer.bias, (1, *geometry.dilation)[-2:])
    if not geometry.kernel:
        x, count = x.with_last(len(shape) - 1), math.prod(shape[:-1])
        inputs = [x.read(sizes=[count, x.shape[-1]]), *weights.stored(x, filters)]
        index = x.file.apply("FULLY_CONNECTED", inputs, [count, shape[-1]], grid)
        return replace(x, index=index, shape=shape, grid=grid)
    befores, afters = geometry.padding[-2::-2], geometry.padding[::-2]
    if geometry.padding_mode != "zeros":
        x, befores = x.padded(list(zip(befores, afters, strict=True)), geometry.padding_mode), (0,) * len(befores)
    spans = [(size - 1) * gap + 1 for size, gap in zip(geometry.kernel, geometry.dilation, strict=True)]
    windows = [Window(*each) for each in zip(x.shape[2:], shape[2:], spans, geometry.stride, befores, strict=True)]
    if len(windows) == 3:
        x = _frames_as_channels(x, windows[0], geometry.dilation[0], geometry.groups)
        result = convolved(x, weights._replace(filters=filters.transpose(1, 2).flatten(1, 2)), windows[1:], grid)
        return result.reshaped((shape[0], shape[2], shape[1], *shape[3:])).permuted((0, 2, 1, 3, 4))
    write = _transposed if geometry.is_transposed else convolved
    weights = weights if len(windows) == 2 else weights._replace(filters=filters[:, :, None])
    return write(as_image(x), weights, over_image(windows), grid).reshaped(shape)


def convolved(x: Value, weights: Weights, windows: list[Window], grid: Grid) -> Value:
    (x, padding), (rows, columns), filters = with_padding(x.arranged(NHWC), windows), windows, weights.filters
    is_depthwise = filters.shape[1] == 1 < x.shape[1]
    return x.through(
        "DEPTHWISE_CONV_2D" if is_depthwise else "CONV_2D",
        *(
            weights.stored(x, filters.permute(1, 2, 3, 0), 3)
            if is_depthwise
            else weights.stored(x, filters.permute(NHWC))
        ),
        shape=(x.shape[0], len(filters), rows.results, columns.results),
        grid=grid,
        padding=padding,
        strideH=rows.stride,
        strideW=columns.stride,
        dilationHFactor=weights.dilation[0],
        dilationWFactor=weights.dilation[1],
        fusedActivationFunction="NONE",
        **({"depthMultiplier": len(filters) // x.shape[1]} if is_depthwise else {}),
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


def _transposed(x: Value, weights: Weights, windows: list[Window], grid: Grid) -> Value:
    """Zeros stand in for groups and dilation, which the operator lacks. It gives all rows, and padding cuts some."""
    filters, (rows, columns) = weights.filters, windows
    groups, whole = x.shape[1] // filters.shape[1], filters.new_zeros(len(filters), x.shape[1], rows.span, columns.span)
    for group, (part, own) in enumerate(zip(whole.chunk(groups), filters.chunk(groups), strict=True)):
        part.chunk(groups, 1)[group][:, :, :: weights.dilation[0], :: weights.dilation[1]] = own
    spans = [max(w.span, w.stride, w.before + w.results - (w.size - 1) * w.stride) for w in windows]
    whole = F.pad(whole, (0, spans[1] - columns.span, 0, spans[0] - rows.span))
    sizes = [(window.size - 1) * window.stride + span for window, span in zip(windows, spans, strict=True)]
    result = replace(x, shape=(x.shape[0], len(filters), *sizes), grid=grid)
    codes, bias = weights.stored(x, whole.permute(NHWC))
    inputs = [x.file.stored(result.sizes()), codes, x.read(), bias]
    options = {"padding": "VALID", "strideH": rows.stride, "strideW": columns.stride}
    result = replace(result, index=x.file.apply("TRANSPOSE_CONV", inputs, result.sizes(), grid, **options))
    return result.sliced([*map(range, result.shape[:2]), *(range(w.before, w.before + w.results) for w in windows)])
