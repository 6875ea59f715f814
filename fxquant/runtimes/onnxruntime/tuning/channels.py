"""The fast kernel for a depthwise conv takes channels in sixteens."""

from typing import Any

import numpy as np
import onnx_ir as ir

from fxquant.export.onnx.codes import dequantizer_of, filters_of, read_other_codes
from fxquant.export.onnx.qdq import constant

_MULTIPLE = 16
_MOST_GROWTH = 0.2  # the convs on either side grow too
_BY_CHANNEL = ("QuantizeLinear", "DequantizeLinear", "Relu", "Clip", "Sigmoid", "GlobalAveragePool", "Add", "Mul")


def widen_depthwise_convs(graph: ir.Graph) -> None:
    """The convs that make the channels make a few more, and those that read them give these no weight."""
    for node in list(graph):
        channels = node.attributes.get_int("group", 1) if node.op_type == "Conv" else 1
        extra = -channels % _MULTIPLE
        # An odd count would change which weights are neighbours, and so undo the pair limit.
        is_worth_it = 0 < extra <= _MOST_GROWTH * channels and not channels % 2
        if is_worth_it and (tensors := _with_same_channels(node.outputs[0], channels)):
            _widen(graph, tensors, channels, extra)


def _with_same_channels(start: ir.Value, channels: int) -> list[ir.Value] | None:
    """The tensors that must grow with `start`, or None if anything but a plain conv makes or mixes their channels."""
    tensors, ranks = [start], set()
    for tensor in tensors:
        if not (maker := tensor.producer()) or tensor.is_graph_output():
            return None
        for node in (maker, *tensor.consumers()):
            joined: Any = [each for each in (*node.inputs, *node.outputs) if each and not _is_number(each)]
            if (filters := filters_of(node)) is not None and all(map(dequantizer_of, node.inputs)):
                groups = node.attributes.get_int("group", 1)
                is_dense = groups == 1 and filters.shape[node is not maker] == channels
                if not is_dense and (groups, *filters.shape[:2]) != (channels, channels, 1):
                    return None
                joined = [] if is_dense else [node.inputs[0], node.outputs[0]]
                ranks.add(filters.ndim)
            elif node.op_type not in _BY_CHANNEL:
                return None
            tensors += [each for each in dict.fromkeys(joined) if each not in tensors]
    return tensors if len(ranks) == 1 else None


def _is_number(value: ir.Value) -> bool:
    return value.const_value is not None and not value.const_value.shape.rank()


def _widen(graph: ir.Graph, tensors: list[Any], channels: int, extra: int) -> None:
    def padded(value: Any, axis: int, mode: Any = "constant") -> ir.Value:
        if _is_number(value):
            return value
        array = value.const_value.numpy()
        widths = [(0, extra * (each == axis)) for each in range(array.ndim)]
        return constant(graph, f"{value.name}.{mode}{axis}", np.pad(array, widths, mode))

    for tensor in tensors:
        if tensor.shape:
            tensor.shape = ir.Shape([tensor.shape[0], channels + extra, *tensor.shape[2:]])
        for conv in (node for node in tensor.consumers() if node.op_type == "Conv"):
            if conv.attributes.get_int("group", 1) == 1:
                read_other_codes(conv, 1, padded(dequantizer_of(conv.inputs[1]).inputs[0], 1))
            else:
                conv.attributes["group"] = ir.AttrInt64("group", channels + extra)
        maker = tensor.producer()
        for place in range(1, len(maker.inputs)) if maker.op_type == "Conv" else ():
            codes, scales = dequantizer_of(maker.inputs[place]).inputs
            read_other_codes(maker, place, padded(codes, 0), padded(scales, 0, "edge"))
