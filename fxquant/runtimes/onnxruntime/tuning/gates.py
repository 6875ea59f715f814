"""Speeds up the product of an image and a gate of one number for each channel, as in squeeze-excite.

ONNX Runtime's kernel starts anew at each pixel. With the gate repeated along a row, it takes a row at a time.
"""

from typing import Any

import onnx_ir as ir

from fxquant.export.onnx.codes import dequantizer_of, has_uint8_grid, read_other_codes
from fxquant.export.onnx.constants import integers

# The Tile is one more node to run, and a narrower image has fewer pixels in each row to repay it.
_NARROWEST = 14


def tile_pooled_gates(graph: ir.Graph) -> None:
    for node in list(graph):
        if node.op_type != "Mul" or not all(map(has_uint8_grid, node.inputs)):
            continue
        shapes = [tuple(value.shape) if value and value.shape else () for value in node.inputs]
        for gate_index, image_index in ((0, 1), (1, 0)):
            image_shape = shapes[image_index]
            if _gains_by_tiling(shapes[gate_index], image_shape):
                codes = dequantizer_of(node.inputs[gate_index]).inputs[0]
                tile = ir.node("Tile", [codes, integers(graph, [1, 1, 1, image_shape[3]])])
                node.prepend(tile)
                read_other_codes(node, gate_index, tile.outputs[0])


def _gains_by_tiling(gate_shape: tuple[Any, ...], image_shape: tuple[Any, ...]) -> bool:
    if len(gate_shape) != 4 or len(image_shape) != 4:
        return False
    _, channels, height, width = image_shape
    is_pooled = gate_shape[1:] == (channels, 1, 1) and height != 1
    return is_pooled and isinstance(width, int) and width >= _NARROWEST
