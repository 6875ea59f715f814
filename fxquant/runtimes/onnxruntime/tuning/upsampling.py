"""Speeds up nearest upsampling. ONNX Runtime's Resize copies one code at a time, and its Gather a whole pixel."""

from typing import Any

import numpy as np
import onnx_ir as ir

from fxquant.export.onnx.codes import dequantizer_of, has_uint8_grid
from fxquant.export.onnx.constants import integers
from fxquant.runtimes.onnxruntime.tuning.images import (
    Size,
    append_to_codes,
    fixed_sizes,
    have_one_grid,
    quantizer_behind,
    to_channels_first,
    to_channels_last,
)

_FEWEST_CHANNELS = 8  # A shorter pixel is no quicker to copy whole.
_AS_IN_TORCH = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}


def gather_upsampled_pixels(graph: ir.Graph) -> None:
    sizes = fixed_sizes(graph)
    for node in list(graph):
        if node.op_type != "Resize" or not has_uint8_grid(node.inputs[0]):
            continue
        dequantizer, quantizer = dequantizer_of(node.inputs[0]), quantizer_behind(node)
        before, after = sizes.get(node.inputs[0]), sizes.get(node.outputs[0])
        if not (before and after and quantizer and have_one_grid(dequantizer, quantizer)):
            continue
        if not _repeats_wide_pixels(node, before, after):
            continue
        tape = ir.tape.Tape()
        image = to_channels_last(tape, dequantizer.inputs[0])
        for axis, old, new in ((2, before.width, after.width), (1, before.height, after.height)):
            image = tape.op("Gather", [image, integers(graph, np.arange(old).repeat(new // old))], {"axis": axis})
        to_channels_first(tape, image)
        append_to_codes(quantizer, tape)


def _repeats_wide_pixels(resize: Any, before: Size, after: Size) -> bool:
    """Whether it repeats each pixel a whole number of times, and the pixels have enough channels."""
    if any(resize.attributes.get_string(name) != value for name, value in _AS_IN_TORCH.items()):
        return False
    # A Resize by factors takes its positions from those, and not from the sizes that they are rounded to.
    is_by_size = len(resize.inputs) == 4 and resize.inputs[3] is not None
    is_whole = all(new % old == 0 for old, new in zip(before, after, strict=True))
    channels = resize.outputs[0].shape[1]
    return is_by_size and is_whole and isinstance(channels, int) and channels >= _FEWEST_CHANNELS
