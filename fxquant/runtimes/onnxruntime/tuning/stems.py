"""A conv on the few channels of an image. Its kernel spends more on reaching each position than on the products."""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from fxquant.export.onnx.codes import dequantizer_of, filters_of, integers, read_other_codes
from fxquant.export.onnx.qdq import constant

_FEWEST_PIXELS = 32 * 32  # below that, the added nodes cost what they save
_END = 2**63 - 1


class _Layout(NamedTuple):
    """The image's channels as the new conv reads them, and the places of the weights at even and at odd positions.

    A CPU without VNNI adds neighbouring products in 16 bits, and only the old neighbours are known not to overflow.
    So green comes twice: beside red where the old conv paired those two, and beside blue elsewhere.
    """

    channels: tuple[int, ...]
    places: tuple[list[int], list[int]]


_LAYOUTS = {1: _Layout((0, 0), ([0], [0])), 3: _Layout((0, 1, 1, 2), ([0, 1, 3], [0, 2, 3]))}


def stack_stem_rows(graph: ir.Graph) -> None:
    """Make channels of the rows that a window covers, so that one row of positions is left, with channels in fours."""
    after_convs: set[ir.Value | None] = set()  # these have their channels last, and rows would be dear to cut out
    for node in list(graph):
        is_later = not after_convs.isdisjoint(node.inputs)
        after_convs.update(node.outputs if is_later or node.op_type == "Conv" else ())
        if not is_later and (filters := filters_of(node)) is not None and _gains(node, filters):
            _stack_rows(graph, node, filters)


def _sides(image: Any) -> tuple[Any, ...]:
    while not image.shape and (source := image.producer()) and source.op_type in ("QuantizeLinear", "DequantizeLinear"):
        image = source.inputs[0]
    return tuple(image.shape[2:]) if image.shape else (None, None)


def _gains(conv: ir.Node, filters: np.ndarray) -> bool:
    if filters.ndim != 4 or filters.shape[1] not in _LAYOUTS or conv.attributes.get_int("group", 1) > 1:
        return False
    sides = _sides(conv.inputs[0])
    is_small = all(isinstance(side, int) for side in sides) and np.prod(sides) < _FEWEST_PIXELS
    overlaps = filters.shape[2] > conv.attributes.get_ints("strides", [1])[0]  # patches are quick as they are
    return overlaps and not is_small and "pads" in conv.attributes


def _stack_rows(graph: ir.Graph, conv: ir.Node, filters: np.ndarray) -> None:
    outputs, channels, height, width = filters.shape
    layout, (codes, _, zero_point) = _LAYOUTS[channels], dequantizer_of(conv.inputs[0]).inputs
    (stride, across), (dilation, along) = (conv.attributes.get_ints(name, [1, 1]) for name in ("strides", "dilations"))
    top, left, bottom, right = conv.attributes["pads"].as_ints()
    rows = [*range(height), *[0] * bool(height * len(layout.channels) % 4)]  # a spare one fills the last four

    tape = ir.tape.Tape()

    def op(kind: str, *inputs: Any, **attributes: int) -> ir.Value:
        return tape.op(kind, [x if isinstance(x, ir.Value) else integers(graph, x) for x in inputs], attributes)

    # The rows' numbers are moved about, which the runtime does on loading. The image is then copied only twice.
    side = _sides(conv.inputs[0])[0]
    count = op("Mul", side if isinstance(side, int) else op("Gather", op("Shape", codes), 2), channels)
    numbers = op("Pad", op("Reshape", op("Range", 0, count, 1), [channels, -1]), [0, top, 0, bottom], count)
    numbers = op("Gather", numbers, layout.channels)
    bounds = (([row * dilation], [(row + 1 - height) * dilation or _END], [1], [stride]) for row in range(height))
    parts = [op("Slice", numbers, *own) for own in bounds]
    all_rows = op("Pad", op("Squeeze", op("Reshape", codes, [0, 1, -1, 0]), [1]), [0, 0, 0, 0, 1, 0], zero_point)
    stacked = op("Gather", all_rows, op("Concat", *(parts[row] for row in rows), axis=0), axis=1)
    conv.prepend(tape.nodes)
    read_other_codes(conv, 0, stacked)

    weight = np.zeros((outputs, len(rows), len(layout.channels), width), np.int8)
    for position, (row, column) in enumerate(np.ndindex(height, width)):
        weight[:, row, :, column][:, layout.places[position % 2]] = filters[:, :, row, column]
    name = f"{dequantizer_of(conv.inputs[1]).inputs[0].name}.stacked"
    read_other_codes(conv, 1, constant(graph, name, weight.reshape(outputs, -1, 1, width)))
    flat = {"kernel_shape": [1, width], "strides": [1, across], "dilations": [1, along], "pads": [0, left, 0, right]}
    conv.attributes.update({name: ir.AttrInt64s(name, values) for name, values in flat.items()})
