"""What the rewrites of images share: their sizes, the quantizer behind a node, and the runtime's own layout."""

from typing import Any, NamedTuple

import onnx_ir as ir

_KEEP_SIZE = ("QuantizeLinear", "DequantizeLinear", "Relu", "Clip", "Sigmoid", "LeakyRelu")
_BROADCAST = ("Add", "Mul")


class Size(NamedTuple):
    height: int
    width: int

    @property
    def pixels(self) -> int:
        return self.height * self.width


def fixed_sizes(graph: ir.Graph) -> dict[Any, Size]:
    """The size of each image that has a fixed one. The values inside a chain of layers have no shape of their own."""
    sizes: dict[Any, Size] = {}

    def note_stated(value: ir.Value) -> None:
        match list(value.shape or ()):
            case [_, _, int(height), int(width)]:
                sizes[value] = Size(height, width)

    for value in graph.inputs:
        note_stated(value)
    for node in graph:
        if size := _size_after(node, sizes):
            sizes[node.outputs[0]] = size
        for value in node.outputs:
            note_stated(value)
    return sizes


def _size_after(node: ir.Node, sizes: dict[Any, Size]) -> Size | None:
    if not node.inputs or node.inputs[0] not in sizes:
        return None
    size = sizes[node.inputs[0]]
    if node.op_type in _KEEP_SIZE:
        return size
    if node.op_type in _BROADCAST and node.inputs[1] in sizes:
        return Size(*map(max, size, sizes[node.inputs[1]]))
    if node.op_type == "Conv" and "kernel_shape" in node.attributes and "pads" in node.attributes:
        return Size(*(_length_after_conv(node, axis, length) for axis, length in enumerate(size)))
    return None


def _length_after_conv(conv: ir.Node, axis: int, length: int) -> int:
    kernel, stride, dilation = (
        conv.attributes.get_ints(name, [1, 1])[axis] for name in ("kernel_shape", "strides", "dilations")
    )
    padding = sum(conv.attributes["pads"].as_ints()[axis::2])
    return (length + padding - dilation * (kernel - 1) - 1) // stride + 1


def quantizer_behind(node: ir.Node) -> Any:
    """The QuantizeLinear that alone reads the node's result, if it gives uint8 codes with one scale."""
    result = node.outputs[0]
    readers = result.consumers()
    if result.is_graph_output() or len(readers) != 1 or readers[0].op_type != "QuantizeLinear":
        return None
    (quantizer,) = readers
    zero_point: Any = quantizer.inputs[2] if len(quantizer.inputs) == 3 else None
    if zero_point is None or zero_point.const_value is None or quantizer.outputs[0].is_graph_output():
        return None
    is_one_grid = zero_point.const_value.dtype == ir.DataType.UINT8 and not zero_point.const_value.shape.rank()
    return quantizer if is_one_grid else None


def have_one_grid(first: ir.Node, second: ir.Node) -> bool:
    """Whether two nodes that quantize or dequantize have the same scale and zero point."""
    pairs: Any = zip(first.inputs[1:], second.inputs[1:], strict=True)
    return all(a is b or (a.const_value and b.const_value and _number(a) == _number(b)) for a, b in pairs)


def _number(value: Any) -> float:
    return value.const_value.numpy().item()


def to_channels_last(tape: ir.tape.Tape, image: Any) -> ir.Value:
    """The runtime keeps the channels last between integer convs, and so cancels this Transpose with its own."""
    return tape.op("Transpose", [image], {"perm": [0, 2, 3, 1]})


def to_channels_first(tape: ir.tape.Tape, image: ir.Value) -> ir.Value:
    return tape.op("Transpose", [image], {"perm": [0, 3, 1, 2]})


def append_to_codes(quantizer: ir.Node, tape: ir.tape.Tape) -> None:
    """What read the quantizer's codes reads the last result of `tape`, whose nodes go behind the quantizer."""
    result = tape.nodes[-1].outputs[0]
    for reader, index in list(quantizer.outputs[0].uses()):
        if reader not in tape.nodes:
            reader.replace_input_with(index, result)
    quantizer.append(tape.nodes)
