"""Speeds up a stem, the conv that reads the few channels of an image.

On so few channels, ONNX Runtime's kernel spends more on reaching each position of a window than on the products. So
the rows that a window covers become channels. One row of positions is left, with channels in multiples of four.
"""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from fxquant.export.onnx.codes import dequantizer_of, filters_of, read_other_codes
from fxquant.export.onnx.constants import constant, integers

# With fewer pixels times positions of the window, the added nodes cost as much as they save.
_FEWEST_POSITIONS = 28 * 28 * 9
_CHANNEL_MULTIPLE = 4
_TO_THE_END = 2**63 - 1


class _Layout(NamedTuple):
    """How the channels of one row of the image are laid out for the new conv.

    A CPU without VNNI adds neighbouring products in 16 bits, and only the old neighbours are known not to overflow.
    So green comes twice: beside red where the old conv paired those two, and beside blue elsewhere.
    """

    channels: tuple[int, ...]
    """For each new channel, the image's channel that it copies."""
    at_even_positions: list[int]
    """For each of the image's channels, the new channel that gets its weight at even positions of the window."""
    at_odd_positions: list[int]


_LAYOUTS = {1: _Layout((0, 0), [0], [0]), 3: _Layout((0, 1, 1, 2), [0, 1, 3], [0, 2, 3])}


def stack_stem_rows(graph: ir.Graph) -> None:
    # After a conv the runtime keeps the channels last, and there it would be slow to cut out rows.
    after_convs: set[ir.Value | None] = set()
    for node in list(graph):
        if not after_convs.isdisjoint(node.inputs):
            after_convs.update(node.outputs)
        elif node.op_type == "Conv" and not _normalizes_frames(graph, node):
            after_convs.update(node.outputs)
            filters = filters_of(node)
            if filters is not None and _gains_by_stacking(node, filters):
                _stack_rows(graph, node, filters)


def _normalizes_frames(graph: ir.Graph, conv: ir.Node) -> bool:
    """A gain for each channel of a uint8 input. Its result is rearranged for the stem anyway."""
    filters = filters_of(conv)
    takes_frames = any(value.dtype == ir.DataType.UINT8 for value in graph.inputs)
    return takes_frames and filters is not None and filters.shape[1:] == (1, 1, 1)


def _height_and_width(image: Any) -> tuple[Any, ...]:
    """Each is an int only if it is fixed."""
    while not image.shape:
        source = image.producer()
        if not source or source.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            return None, None
        image = source.inputs[0]
    return tuple(image.shape[2:])


def _gains_by_stacking(conv: ir.Node, filters: np.ndarray) -> bool:
    if filters.ndim != 4 or filters.shape[1] not in _LAYOUTS or conv.attributes.get_int("group", 1) > 1:
        return False
    sides = _height_and_width(conv.inputs[0])
    is_fixed = all(isinstance(side, int) for side in sides)
    is_small = is_fixed and np.prod([*sides, *filters.shape[2:]]) < _FEWEST_POSITIONS
    # Windows that do not overlap, such as a vision transformer's patches, are quick as they are.
    overlaps = filters.shape[2] > conv.attributes.get_ints("strides", [1])[0]
    return overlaps and not is_small and "pads" in conv.attributes


def _stack_rows(graph: ir.Graph, conv: ir.Node, filters: np.ndarray) -> None:
    _, channels, height, width = filters.shape
    layout = _LAYOUTS[channels]
    window_rows = list(range(height))
    if height * len(layout.channels) % _CHANNEL_MULTIPLE:
        window_rows.append(0)  # A spare row, whose weights are zero, fills up the channels.

    read_other_codes(conv, 0, _stacked_image(graph, conv, channels, height, window_rows))
    name = f"{dequantizer_of(conv.inputs[1]).inputs[0].name}.stacked"
    read_other_codes(conv, 1, constant(graph, name, _stacked_filters(filters, len(window_rows))))

    _, stride = conv.attributes.get_ints("strides", [1, 1])
    _, dilation = conv.attributes.get_ints("dilations", [1, 1])
    _, left, _, right = conv.attributes["pads"].as_ints()
    flat = {"kernel_shape": [1, width], "strides": [1, stride], "dilations": [1, dilation], "pads": [0, left, 0, right]}
    conv.attributes.update({name: ir.AttrInt64s(name, values) for name, values in flat.items()})


def _stacked_image(graph: ir.Graph, conv: ir.Node, channels: int, height: int, window_rows: list[int]) -> ir.Value:
    """The input's codes as `[batch, stacked channels, output rows, columns]`, for a window of this height."""
    codes, _, zero_point = dequantizer_of(conv.inputs[0]).inputs
    stride, _ = conv.attributes.get_ints("strides", [1, 1])
    dilation, _ = conv.attributes.get_ints("dilations", [1, 1])
    top, _, bottom, _ = conv.attributes["pads"].as_ints()
    tape = ir.tape.Tape()

    def op(kind: str, *inputs: Any, **attributes: int) -> ir.Value:
        return tape.op(kind, [x if isinstance(x, ir.Value) else integers(graph, x) for x in inputs], attributes)

    # The padding and slicing are done on the rows' indices, which the runtime folds on loading. The image itself is
    # then copied only twice. The index `row_count` stands for a row of padding.
    image_height = _height_and_width(conv.inputs[0])[0]
    if not isinstance(image_height, int):
        image_height = op("Gather", op("Shape", codes), 2)
    row_count = op("Mul", image_height, channels)
    indices = op("Reshape", op("Range", 0, row_count, 1), [channels, -1])
    indices = op("Pad", indices, [0, top, 0, bottom], row_count)
    indices = op("Gather", indices, _LAYOUTS[channels].channels)
    slices = []
    for row in range(height):
        rows_below = height - 1 - row
        end = -rows_below * dilation if rows_below else _TO_THE_END
        slices.append(op("Slice", indices, [row * dilation], [end], [1], [stride]))

    all_rows = op("Squeeze", op("Reshape", codes, [0, 1, -1, 0]), [1])
    all_rows = op("Pad", all_rows, [0, 0, 0, 0, 1, 0], zero_point)
    stacked = op("Gather", all_rows, op("Concat", *(slices[row] for row in window_rows), axis=0), axis=1)
    conv.prepend(tape.nodes)
    return stacked


def _stacked_filters(filters: np.ndarray, stacked_rows: int) -> np.ndarray:
    outputs, channels, height, width = filters.shape
    layout = _LAYOUTS[channels]
    stacked = np.zeros((outputs, stacked_rows, len(layout.channels), width), np.int8)
    for position, (row, column) in enumerate(np.ndindex(height, width)):
        new_channels = layout.at_odd_positions if position % 2 else layout.at_even_positions
        stacked[:, row, :, column][:, new_channels] = filters[:, :, row, column]
    return stacked.reshape(outputs, -1, 1, width)
