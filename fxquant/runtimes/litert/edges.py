"""Finds the inputs that are channels-last in the model already, as a camera's frames are."""

import torch

from fxquant.export.lowering import IntegerLayer
from fxquant.graph.analysis import evaluate
from fxquant.graph.op_table import Trait
from fxquant.graph.ops import Op

_CHANNELS_OF_FRAMES = (1, 3)
"""Bytes with a last axis of this size are grey or colour pixels, since no picture is so narrow."""


def is_channels_last(source: Op) -> bool:
    """For an input with four axes."""
    assert source.shape is not None
    is_frames = source.dtype == torch.uint8 and source.shape[3] in _CHANNELS_OF_FRAMES
    return is_frames or _moves_last_axis_to_channels(source)


def _moves_last_axis_to_channels(source: Op) -> bool:
    """Whether the first thing that tells the layout of a tensor with four axes is a permute from NHWC to NCHW."""
    pending, seen = [source], set()
    while pending:
        for reader in pending.pop(0).readers:
            if reader.node in seen or len(reader.shape or ()) != 4:
                continue
            seen.add(reader.node)
            if reader.has(Trait.SPATIAL) or (isinstance(reader.module, IntegerLayer) and _is_conv(reader)):
                return False
            if reader.has(Trait.TRANSPOSE):
                return _puts_last_axis_second(reader)
            if not reader.has(Trait.RESHAPE):
                pending.append(reader)
    return False


def _is_conv(layer: Op) -> bool:
    return bool(layer.module.geometry.kernel)


def _puts_last_axis_second(transpose: Op) -> bool:
    """Several transposes in a row count as one. The last axis of a contiguous tensor is the one with a stride of 1."""
    view = torch.empty([2] * 4, device="meta")
    while len(transpose.node.all_input_nodes) == 1:
        if transpose.has(Trait.TRANSPOSE):
            view = evaluate(transpose.graph, transpose.node, {transpose.operands[0].name: view})
        readers = transpose.readers
        if len(readers) != 1 or not (readers[0].has(Trait.TRANSPOSE) or readers[0].kind == "FixedGrid"):
            break
        (transpose,) = readers
    return view.stride(1) == 1 and not _is_read_as_tokens(transpose)


def _is_read_as_tokens(tensor: Op) -> bool:
    """A Linear takes the last axis for the channels, so a permute ahead of it tells nothing of an image's layout."""
    return any(isinstance(reader.module, IntegerLayer) and not _is_conv(reader) for reader in tensor.readers)
