"""Products with a scale for each token. The kernel takes one grid, so each row is brought to it, and back after."""

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from fxquant.export.lowering import IntegerLayer
from fxquant.export.onnx.nodes import symbolic
from fxquant.formats.format import SMALLEST_SCALE

_MIDDLE = 128


def _node(kind: str, *inputs: Any, **attributes: Any) -> Tensor:
    return symbolic(
        kind, [x if isinstance(x, Tensor) else torch.tensor(x) for x in inputs], torch.float32, **attributes
    )


def _product(rounded: Tensor, columns: Tensor, layer: IntegerLayer) -> Tensor:
    middle = torch.tensor(_MIDDLE, dtype=torch.uint8)
    return _node("com.microsoft::MatMulIntegerToFloat", rounded, columns, 1.0, layer.row_scales(), middle)


def by_token(x: Tensor, columns: Tensor, layer: IntegerLayer) -> Tensor:
    steps = _node("Max", _node("Div", _node("ReduceMax", _node("Abs", x), [-1]), _MIDDLE - 1.0), SMALLEST_SCALE)
    grid = [torch.tensor(1.0), torch.tensor(_MIDDLE, dtype=torch.uint8)]
    rounded = symbolic("QuantizeLinear", [_node("Div", x, steps), *grid], torch.uint8)
    return _node("Add", _node("Mul", _product(rounded, columns, layer), steps), layer.bias)


def by_token_with_zero(x: Tensor, columns: Tensor, layer: IntegerLayer) -> Tensor:
    """`x` is 2-D. A row's own zero point adds a multiple of the weights' sums to its result."""
    low, high = (_node(end, _node(f"Reduce{end}", x, [1]), 0.0) for end in ("Min", "Max"))
    steps = _node("Max", _node("Div", _node("Sub", high, low), 255.0), SMALLEST_SCALE)
    zeros = _node("Round", _node("Div", _node("Neg", low), steps))
    codes = symbolic("Cast", [_node("Squeeze", zeros, [1])], torch.uint8, to=int(ir.DataType.UINT8))
    rounded = symbolic("QuantizeLinear", [x, _node("Squeeze", steps, [1]), codes], torch.uint8, axis=0)
    offsets = _node("Mul", _node("Sub", float(_MIDDLE), zeros), layer.weight.sum(1) * layer.row_scales())
    return _node("Add", _node("Mul", _node("Add", _product(rounded, columns, layer), offsets), steps), layer.bias)
