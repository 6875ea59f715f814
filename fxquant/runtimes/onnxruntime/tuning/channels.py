"""Pads the channels of a depthwise conv, because ONNX Runtime's fast kernel takes them in multiples of 16."""

from typing import Any

import numpy as np
import onnx_ir as ir

from fxquant.export.onnx.codes import dequantizer_of, filters_of, read_other_codes
from fxquant.export.onnx.constants import constant

CHANNEL_MULTIPLE = 16
# The channels grow by at most this share, because the convs on either side get slower with them.
_MOST_GROWTH = 0.2
_BY_CHANNEL = ("QuantizeLinear", "DequantizeLinear", "Relu", "Clip", "Sigmoid", "GlobalAveragePool", "Add", "Mul")


def widen_depthwise_convs(graph: ir.Graph) -> None:
    """The convs that write the channels write a few more, and the convs that read them give those no weight."""
    for node in list(graph):
        if node.op_type != "Conv":
            continue
        channels = _groups(node)
        extra = -channels % CHANNEL_MULTIPLE
        # An odd count would change which weights are neighbours, and so undo the pair limit.
        if channels % 2 or not 0 < extra <= _MOST_GROWTH * channels:
            continue
        tensors = _with_same_channels(node.outputs[0], channels)
        if tensors:
            _widen(graph, tensors, channels, extra)


def _with_same_channels(start: ir.Value, channels: int) -> list[ir.Value] | None:
    """The tensors that must grow with `start`. None if anything but a plain conv writes or mixes their channels."""
    tensors = [start]
    conv_ranks = set()
    for tensor in tensors:  # The list grows while this loop runs.
        producer = tensor.producer()
        if not producer or tensor.is_graph_output():
            return None
        for node in (producer, *tensor.consumers()):
            filters = filters_of(node)
            linked: list[Any]
            if filters is not None and all(map(dequantizer_of, node.inputs)):
                conv_ranks.add(filters.ndim)
                channel_axis = 0 if node is producer else 1
                if _groups(node) == 1 and filters.shape[channel_axis] == channels:
                    linked = []  # The channels on the other side of a dense conv stay as they are.
                elif _groups(node) == channels and filters.shape[:2] == (channels, 1):
                    linked = [node.inputs[0], node.outputs[0]]
                else:
                    return None
            elif node.op_type in _BY_CHANNEL:
                linked = [value for value in (*node.inputs, *node.outputs) if value and not _is_scalar(value)]
            else:
                return None
            tensors += [value for value in dict.fromkeys(linked) if value not in tensors]
    # Tensors of different ranks would not have their channels on one axis when they broadcast.
    return tensors if len(conv_ranks) == 1 else None


def _widen(graph: ir.Graph, tensors: list[Any], channels: int, extra: int) -> None:
    def padded(value: Any, axis: int, mode: Any = "constant") -> ir.Value:
        if _is_scalar(value):
            return value
        array = value.const_value.numpy()
        widths = [(0, 0)] * array.ndim
        widths[axis] = (0, extra)
        return constant(graph, f"{value.name}.{mode}{axis}", np.pad(array, widths, mode))

    for tensor in tensors:
        if tensor.shape:
            tensor.shape = ir.Shape([tensor.shape[0], channels + extra, *tensor.shape[2:]])
        for reader in tensor.consumers():
            if reader.op_type != "Conv":
                continue
            if _groups(reader) == 1:
                read_other_codes(reader, 1, padded(dequantizer_of(reader.inputs[1]).inputs[0], axis=1))
            else:
                reader.attributes["group"] = ir.AttrInt64("group", channels + extra)
        producer = tensor.producer()
        if producer.op_type == "Conv":
            for index in range(1, len(producer.inputs)):  # These inputs are the weight and the bias.
                codes, scales = dequantizer_of(producer.inputs[index]).inputs
                read_other_codes(producer, index, padded(codes, axis=0), padded(scales, axis=0, mode="edge"))


def _groups(conv: ir.Node) -> int:
    return conv.attributes.get_int("group", 1)


def _is_scalar(value: ir.Value) -> bool:
    return value.const_value is not None and not value.const_value.shape.rank()
