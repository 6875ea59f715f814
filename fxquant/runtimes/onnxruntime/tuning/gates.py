"""A product of an image and one number for each channel, as in squeeze-excite. Its kernel starts anew at each pixel."""

import onnx_ir as ir

from fxquant.export.onnx.codes import dequantizer_of, integers, is_on_bytes, read_other_codes

_NARROWEST = 14


def tile_pooled_gates(graph: ir.Graph) -> None:
    """With the gate repeated along a row, the kernel takes a row at a time."""
    for node in list(graph):
        if node.op_type != "Mul" or not all(map(is_on_bytes, node.inputs)):
            continue
        shapes = [tuple(value.shape or ()) if value else () for value in node.inputs]
        for place, (gate, image) in enumerate((shapes, shapes[::-1])):
            is_pooled = len(gate) == len(image) == 4 and gate[1:] == (image[1], 1, 1) and image[2] != 1
            if is_pooled and isinstance(width := image[3], int) and width >= _NARROWEST:
                tile = ir.node(
                    "Tile", [dequantizer_of(node.inputs[place]).inputs[0], integers(graph, [1, 1, 1, width])]
                )
                node.prepend(tile)
                read_other_codes(node, place, tile.outputs[0])
