"""Gives a depthwise conv a number of channels that ONNX Runtime's fast kernel likes, and its neighbours the old one."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from fxquant.export.onnx.codes import dequantizer_of, filters_of, read_other_codes
from fxquant.export.onnx.constants import constant, integers
from fxquant.runtimes.onnxruntime.tuning.channels import CHANNEL_MULTIPLE
from fxquant.runtimes.onnxruntime.tuning.images import (
    Size,
    append_to_codes,
    fixed_sizes,
    quantizer_behind,
    to_channels_first,
    to_channels_last,
)

_FEWEST_JOINED_PIXELS = 28 * 28  # In a smaller image, the added nodes cost as much as they save.
_JOINED_PIXELS = (16, 8, 4)
_MOST_JOINED_CHANNELS = 1024  # More channels would save no more time, and each has a scale and a bias in the file.
_FEWEST_PADDED_VALUES = 16_384  # On fewer values, the Pad and the Slice cost as much as the fast kernel saves.
_FEWEST_PADDED_POSITIONS = 9  # A smaller window spends too little time in the kernel.


def join_pixels_of_gains(graph: ir.Graph) -> None:
    """A 1x1 depthwise conv, such as a SiLU's gain, pays for each pixel. So neighbouring pixels become channels."""
    sizes = fixed_sizes(graph)
    for conv, filters in _depthwise_convs(graph):
        size = sizes.get(conv.inputs[0])
        is_gain = filters.shape[2:] == (1, 1) and sizes.get(conv.outputs[0]) == size
        if size is None or not is_gain or size.pixels < _FEWEST_JOINED_PIXELS:
            continue
        for count in _JOINED_PIXELS:
            channels = count * len(filters)
            if size.pixels % count == 0 and channels % CHANNEL_MULTIPLE == 0 and channels <= _MOST_JOINED_CHANNELS:
                _join_pixels(graph, conv, size, len(filters), count)
                break


def _join_pixels(graph: ir.Graph, conv: ir.Node, size: Size, channels: int, count: int) -> None:
    def reshaped(codes: ir.Value, shape: list[int]) -> ir.tape.Tape:
        tape = ir.tape.Tape()
        to_channels_first(tape, tape.op("Reshape", [to_channels_last(tape, codes), integers(graph, [0, *shape])]))
        return tape

    quantizer = quantizer_behind(conv)
    _read_codes_of(conv, reshaped(_input_codes(conv), [size.pixels // count, 1, count * channels]))
    _change_channels(graph, conv, f"joined{count}", lambda array: np.concatenate([array] * count))
    append_to_codes(quantizer, reshaped(quantizer.outputs[0], [*size, channels]))


def pad_depthwise_convs(graph: ir.Graph) -> None:
    """For a conv whose neighbours cannot grow with it, as between LayerNorms: a Pad goes before it, a Slice after."""
    sizes = fixed_sizes(graph)
    for conv, filters in _depthwise_convs(graph):
        channels = len(filters)
        extra = -channels % CHANNEL_MULTIPLE
        size = sizes.get(conv.outputs[0])
        is_small = size is not None and size.pixels * channels < _FEWEST_PADDED_VALUES
        # With a stride, the Pad copies several pixels for each that the conv computes.
        has_stride = max(conv.attributes.get_ints("strides", [1])) > 1
        if 0 < extra < channels and filters[0].size >= _FEWEST_PADDED_POSITIONS and not is_small and not has_stride:
            _pad(graph, conv, channels, extra)


def _pad(graph: ir.Graph, conv: ir.Node, channels: int, extra: int) -> None:
    def repeating_the_last(array: np.ndarray) -> np.ndarray:
        return np.concatenate([array, array[-1:].repeat(extra, 0)])

    quantizer = quantizer_behind(conv)
    before, after = ir.tape.Tape(), ir.tape.Tape()
    before.op("Pad", [_input_codes(conv), integers(graph, [0, 0, 0, 0, 0, extra, 0, 0])])
    _read_codes_of(conv, before)
    _change_channels(graph, conv, "padded", repeating_the_last)
    after.op("Slice", [quantizer.outputs[0], *(integers(graph, [each]) for each in (0, channels, 1))])
    append_to_codes(quantizer, after)


def _depthwise_convs(graph: ir.Graph) -> Iterator[tuple[ir.Node, np.ndarray]]:
    """Each that runs on integers over two dimensions, with its filters."""
    for node in list(graph):
        filters = filters_of(node)
        if filters is None or filters.ndim != 4 or not all(map(dequantizer_of, node.inputs)):
            continue
        groups = node.attributes.get_int("group", 1)
        if groups > 1 and filters.shape[:2] == (groups, 1) and quantizer_behind(node):
            yield node, filters


def _input_codes(conv: ir.Node) -> ir.Value:
    return dequantizer_of(conv.inputs[0]).inputs[0]


def _read_codes_of(conv: ir.Node, tape: ir.tape.Tape) -> None:
    conv.prepend(tape.nodes)
    read_other_codes(conv, 0, tape.nodes[-1].outputs[0])


def _change_channels(graph: ir.Graph, conv: ir.Node, label: str, change: Callable[[np.ndarray], np.ndarray]) -> None:
    """Apply `change` to the codes and the scales of the weight and the bias."""

    def changed(value: Any) -> ir.Value:
        array = value.const_value.numpy()
        return constant(graph, f"{value.name}.{label}", change(array)) if array.ndim else value

    for index in range(1, len(conv.inputs)):
        read_other_codes(conv, index, *map(changed, dequantizer_of(conv.inputs[index]).inputs))
    groups = len(dequantizer_of(conv.inputs[1]).inputs[0].const_value.numpy())
    conv.attributes["group"] = ir.AttrInt64("group", groups)
    conv.outputs[0].shape = quantizer_behind(conv).outputs[0].shape = None
