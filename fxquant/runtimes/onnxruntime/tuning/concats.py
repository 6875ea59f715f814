"""Speeds up a concat whose inputs have other grids than its result.

ONNX Runtime's kernel looks each code up in a table. Its integer Add is vectorized, and takes a third of the time to
bring codes to another grid. The concat then only copies.
"""

import onnx_ir as ir

from fxquant.export.onnx.codes import dequantizer_of, has_uint8_grid
from fxquant.export.onnx.constants import constant
from fxquant.runtimes.onnxruntime.tuning.images import fixed_sizes, have_one_grid, quantizer_behind

_FEWEST_PIXELS = 20 * 20  # In a smaller image of the usual widths, the added node costs as much as it saves.


def requantize_before_concats(graph: ir.Graph) -> None:
    sizes = fixed_sizes(graph)
    for node in list(graph):
        quantizer = quantizer_behind(node) if node.op_type == "Concat" else None
        size = sizes.get(node.outputs[0])
        if not quantizer or not size or size.pixels < _FEWEST_PIXELS or not all(map(has_uint8_grid, node.inputs)):
            continue
        for index, value in enumerate(node.inputs):
            dequantizer = dequantizer_of(value)
            if have_one_grid(dequantizer, quantizer):
                continue
            _, scale, zero_point = dequantizer.inputs
            # The runtime transposes this operand. The zero point itself would then be no constant for the convs.
            code = zero_point.const_value.numpy().reshape(1, 1, 1, 1)
            tape = ir.tape.Tape()
            zero = tape.op("DequantizeLinear", [constant(graph, f"zero_code_{code.item()}", code), scale, zero_point])
            codes = tape.op("QuantizeLinear", [tape.op("Add", [value, zero]), *quantizer.inputs[1:]])
            node.replace_input_with(index, tape.op("DequantizeLinear", [codes, *quantizer.inputs[1:]]))
            node.prepend(tape.nodes)
