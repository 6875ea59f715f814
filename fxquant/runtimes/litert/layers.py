"""Every layer as one of LiteRT's four: a 2-D conv that is plain, depthwise or transposed, or a fully connected one."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxquant.export.lowering import IntegerLayer
from fxquant.runtimes.litert import builtin
from fxquant.runtimes.litert.layout import Value, channels_last, joined
from fxquant.runtimes.litert.tensors import FLOAT, Grid
from fxquant.targets.windows import Window, padding_of

NHWC = channels_last(4)
_LONGEST_PADDED_STRIDE = 3
"""Beyond this stride, Ethos-U takes only `VALID` padding."""


def as_image(x: Value) -> Value:
    """A sequence becomes an image of one row."""
    return x.reshaped((*x.shape[:2], *[1] * (4 - len(x.shape)), *x.shape[2:])).arranged(NHWC)


def over_image(windows: list[Window]) -> list[Window]:
    """The windows over the rows and columns of `as_image`."""
    return [*[Window(1, 1, 1, 1, 0)] * (2 - len(windows)), *windows]


def with_padding(x: Value, windows: list[Window], value: float = 0) -> tuple[Value, str]:
    """The input and the `padding` option for these windows. Padding that `SAME` cannot give takes its own operator."""
    padding = padding_of(windows)
    if padding == "VALID" or (padding and max(window.stride for window in windows) <= _LONGEST_PADDED_STRIDE):
        return x, padding
    return x.padded([(window.before, window.after) for window in windows], value=value), "VALID"


class Weights(NamedTuple):
    """`filters` are in torch's order, and their shape tells the groups."""

    filters: Tensor
    scales: Tensor
    bias: Tensor
    """It counts steps of `scales * input_scale`."""
    input_scale: float
    dilation: tuple[int, ...] = (1, 1)

    def stored(self, x: Value, arranged: Tensor, axis: int = 0, sums_in_64_bits: bool = False) -> list[int]:
        """The file's weights and bias for the input `x`. `arranged` has its output channels along `axis`."""
        weights = x.file.stored(arranged.contiguous().numpy(), self.scales.tolist(), axis)
        bias_scales = self.scales * self.input_scale
        if x.is_float:  # XNNPACK dequantizes the weights once, when it loads the file.
            in_float = x.file.apply(builtin.DEQUANTIZE, [weights], arranged.shape, FLOAT)
            return [in_float, x.file.stored((self.bias * bias_scales).numpy())]
        is_long = x.grid.dtype == "int16" and (sums_in_64_bits or not self._fits_32_bits(x))
        return [weights, x.file.stored((self.bias.long() if is_long else self.bias).numpy(), bias_scales.tolist())]

    def options(self, x: Value) -> dict[str, Any]:
        """On int16, the type of the bias is that of the sums. With 32 bits, a CPU is over twenty times as fast."""
        return {"quantizedBiasType": "INT32"} if x.grid.dtype == "int16" and self._fits_32_bits(x) else {}

    def _fits_32_bits(self, x: Value) -> bool:
        """Whether no input can make a sum overflow."""
        if not x.file.dialect.prefers_int32_bias:
            return False
        products = self.filters.flatten(1).long().abs().sum(1) * -x.grid.lowest
        return bool((products + self.bias.long().abs()).max() <= torch.iinfo(torch.int32).max)


def write_layer(layer: IntegerLayer, x: Value, shape: tuple[int, ...], grid: Grid) -> Value:
    """The layer's result, which has `shape` and lies on `grid`."""
    geometry = layer.geometry
    filters = layer.without_groups() if geometry.is_transposed else layer.weight
    assert layer.input_grid is not None
    weights = Weights(
        filters, layer.row_scales(), layer.bias, layer.input_grid.scale_value, (1, *geometry.dilation)[-2:]
    )
    if not geometry.kernel:
        return _fully_connected(x, weights, shape, grid)
    befores, afters = geometry.padding[-2::-2], geometry.padding[::-2]
    if geometry.padding_mode != "zeros":
        x = x.padded(list(zip(befores, afters, strict=True)), geometry.padding_mode)
        befores = (0,) * len(befores)
    spans = [(size - 1) * gap + 1 for size, gap in zip(geometry.kernel, geometry.dilation, strict=True)]
    windows = [Window(*each) for each in zip(x.shape[2:], shape[2:], spans, geometry.stride, befores, strict=True)]
    if len(windows) == 3:
        x = _frames_as_channels(x, windows[0], geometry.dilation[0], geometry.groups)
        result = convolved(x, weights._replace(filters=filters.transpose(1, 2).flatten(1, 2)), windows[1:], grid)
        return result.reshaped((shape[0], shape[2], shape[1], *shape[3:])).permuted((0, 2, 1, 3, 4))
    if len(windows) == 1:
        weights = weights._replace(filters=filters.unsqueeze(2))
    write = _transposed if geometry.is_transposed else convolved
    return write(as_image(x), weights, over_image(windows), grid).reshaped(shape)


def _fully_connected(x: Value, weights: Weights, shape: tuple[int, ...], grid: Grid) -> Value:
    x = x.with_last(len(shape) - 1)
    rows = math.prod(shape[:-1])
    inputs = [x.read(sizes=[rows, x.shape[-1]]), *weights.stored(x, weights.filters)]
    index = x.file.apply(builtin.FULLY_CONNECTED, inputs, [rows, shape[-1]], grid, **weights.options(x))
    return replace(x, index=index, shape=shape, grid=grid)


def convolved(x: Value, weights: Weights, windows: list[Window], grid: Grid) -> Value:
    x, padding = with_padding(x.arranged(NHWC), windows)
    rows, columns = windows
    filters = weights.filters
    channels, channels_per_group = x.shape[1], filters.shape[1]
    options: dict[str, Any] = {
        "padding": padding,
        "strideH": rows.stride,
        "strideW": columns.stride,
        "dilationHFactor": weights.dilation[0],
        "dilationWFactor": weights.dilation[1],
        "fusedActivationFunction": "NONE",
    }
    if channels_per_group == 1 and channels > 1:
        conv = builtin.DEPTHWISE_CONV_2D
        constants = weights.stored(x, filters.permute(1, 2, 3, 0), 3, sums_in_64_bits=True)
        options["depthMultiplier"] = len(filters) // channels
    else:
        conv = builtin.CONV_2D
        constants = weights.stored(x, filters.permute(NHWC))
        options |= weights.options(x)
    shape = (x.shape[0], len(filters), rows.results, columns.results)
    return x.through(conv, *constants, shape=shape, grid=grid, **options)


def _frames_as_channels(x: Value, depth: Window, dilation: int, groups: int) -> Value:
    """There is no 3-D conv on integers. Each result's frames are stacked as the channels of one image of a batch."""
    batch, channels, length, height, width = x.shape
    flat = x.arranged(channels_last(5)).reshaped((batch, channels, length, height * width))
    flat = flat.padded([(depth.before, depth.after), (0, 0)])
    last = (depth.results - 1) * depth.stride
    frames = [flat.along(2, range(first, first + last + 1, depth.stride)) for first in range(0, depth.span, dilation)]
    by_group = [each.reshaped((batch, groups, channels // groups, *each.shape[2:])) for each in frames]
    stacked = joined(by_group, 2).permuted((0, 3, 1, 2, 4))
    return stacked.reshaped((batch * depth.results, len(frames) * channels, height, width))


def _transposed(x: Value, weights: Weights, windows: list[Window], grid: Grid) -> Value:
    """The operator has no dilation, so zeros fill the kernel's gaps. It has no padding, so its result is cropped."""
    filters = weights.filters
    rows, columns = windows
    spans = [_span_that_reaches_all_results(window) for window in windows]
    dilated = filters.new_zeros(*filters.shape[:2], *spans)
    dilated[:, :, : rows.span : weights.dilation[0], : columns.span : weights.dilation[1]] = filters
    sizes = [(window.size - 1) * window.stride + span for window, span in zip(windows, spans, strict=True)]
    result = replace(x, shape=(x.shape[0], len(filters), *sizes), grid=grid)
    codes, bias = weights.stored(x, dilated.permute(NHWC), sums_in_64_bits=True)
    inputs = [x.file.stored(result.sizes()), codes, x.read(), bias]
    options = {"padding": "VALID", "strideH": rows.stride, "strideW": columns.stride}
    result = replace(result, index=x.file.apply(builtin.TRANSPOSE_CONV, inputs, result.sizes(), grid, **options))
    crops = [range(window.before, window.before + window.results) for window in windows]
    return result.sliced([*map(range, result.shape[:2]), *crops])


def _span_that_reaches_all_results(window: Window) -> int:
    """A stride beyond the kernel, or an `output_padding`, gives results that no weight reaches. Zeros reach them."""
    last_start = (window.size - 1) * window.stride
    return max(window.span, window.stride, window.before + window.results - last_start)
