"""Matrix products whose input has a scale for each token.

The integer kernel takes one scale for its whole input. So each token is quantized with its own scale first, the kernel
runs with a scale of one, and each row of the result is multiplied by its token's scale.
"""

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from fxquant.export.lowering import IntegerLayer
from fxquant.export.onnx.nodes import symbolic
from fxquant.formats.format import SMALLEST_SCALE

_MIDDLE_CODE = 128
_HIGHEST_CODE = 255


def by_token(x: Tensor, columns: Tensor, layer: IntegerLayer) -> Tensor:
    """The layer on a symmetric grid for each token. `columns` are its codes, `[in_channels, out_channels]`."""
    peaks = _node("ReduceMax", _node("Abs", x), [-1])
    scales = _node("Max", _node("Div", peaks, float(_HIGHEST_CODE - _MIDDLE_CODE)), SMALLEST_SCALE)
    unit_grid = [torch.tensor(1.0), torch.tensor(_MIDDLE_CODE, dtype=torch.uint8)]
    codes = symbolic("QuantizeLinear", [_node("Div", x, scales), *unit_grid], torch.uint8)
    return _node("Add", _node("Mul", _product(codes, columns, layer), scales), layer.bias)


def by_token_with_zero(x: Tensor, columns: Tensor, layer: IntegerLayer) -> Tensor:
    """As `by_token`, with a zero point for each token too. `x` must be 2-D."""
    low = _node("Min", _node("ReduceMin", x, [1]), 0.0)
    high = _node("Max", _node("ReduceMax", x, [1]), 0.0)
    scales = _node("Max", _node("Div", _node("Sub", high, low), float(_HIGHEST_CODE)), SMALLEST_SCALE)
    zero_points = _node("Round", _node("Div", _node("Neg", low), scales))
    zero_codes = symbolic("Cast", [_node("Squeeze", zero_points, [1])], torch.uint8, to=int(ir.DataType.UINT8))
    codes = symbolic("QuantizeLinear", [x, _node("Squeeze", scales, [1]), zero_codes], torch.uint8, axis=0)
    # The kernel takes the middle code for zero. A token's own zero point adds a multiple of the weights' sums.
    weight_sums = layer.weight.sum(1) * layer.row_scales()
    corrections = _node("Mul", _node("Sub", float(_MIDDLE_CODE), zero_points), weight_sums)
    corrected = _node("Add", _product(codes, columns, layer), corrections)
    return _node("Add", _node("Mul", corrected, scales), layer.bias)


def _product(codes: Tensor, columns: Tensor, layer: IntegerLayer) -> Tensor:
    zero_point = torch.tensor(_MIDDLE_CODE, dtype=torch.uint8)
    return _node("com.microsoft::MatMulIntegerToFloat", codes, columns, 1.0, layer.row_scales(), zero_point)


def _node(kind: str, *inputs: Any) -> Tensor:
    """A node with a float result. Numbers and lists among its inputs become constants."""
    return symbolic(kind, [x if isinstance(x, Tensor) else torch.tensor(x) for x in inputs], torch.float32)
