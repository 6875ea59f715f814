"""ONNX Runtime's own kernels for a Linear that reads tokens, or whose input has no fixed grid."""

from typing import Any

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.export.lowering import IntegerLayer
from fxquant.export.onnx.nodes import symbolic
from fxquant.export.onnx.qdq import QuantizeDequantize
from fxquant.formats import IntFormat
from fxquant.runtimes.onnxruntime.table import BY_TOKEN, BY_TOKEN_WITH_ZERO, DYNAMIC
from fxquant.runtimes.onnxruntime.tokens import by_token, by_token_with_zero

_BY_TOKEN: dict[Any, Any] = {BY_TOKEN: by_token, BY_TOKEN_WITH_ZERO: by_token_with_zero}
_BLOCK_SIZES = (16, 32, 64, 128, 256)


def _is_in_blocks(layer: IntegerLayer) -> bool:
    scheme = layer.precision.weight_scheme
    is_plain = type(scheme.format) is IntFormat and scheme.format.signed and scheme.bits in (4, 8)
    has_float_input = layer.precision.activations is None
    return is_plain and has_float_input and not layer.geometry.kernel and scheme.group_size in _BLOCK_SIZES


def _is_linear_by_row(layer: IntegerLayer) -> bool:
    """With one scale for each row, and no zero point."""
    is_by_row = not layer.precision.weight_scheme.group_size and layer.weight_zero_point is None
    return is_by_row and not layer.geometry.kernel


def _has_float_input(layer: IntegerLayer) -> bool:
    is_wide_integer = layer.precision.weights.bits >= 8 and not layer.weight.is_floating_point()
    return _is_linear_by_row(layer) and is_wide_integer and layer.precision.activations is None


def _has_plain_rows(layer: IntegerLayer) -> bool:
    return _is_linear_by_row(layer) and layer.weight.dtype == torch.int8 and layer.takes_pairs


def _is_over_tokens(layer: IntegerLayer) -> bool:
    """A Gemm needs a Reshape on either side, and takes one more pass over its output for the bias."""
    is_on_bytes = layer.is_plain_int8 and layer.input_grid is not None and layer.input_grid.is_uint8
    gives_floats = not layer.output_grid and not layer.runs_in_float
    return layer.reads_tokens and _has_plain_rows(layer) and is_on_bytes and gives_floats


def _columns(layer: IntegerLayer) -> Tensor:
    """Rows stay rows in the file where a table reads them too, or where they will be packed."""
    keeps_rows = layer.is_tied or layer.precision.weights.bits < 8
    return symbolic("Transpose", [layer.weight], torch.int8) if keeps_rows else layer.weight.T


def _over_tokens(x: Tensor, layer: IntegerLayer) -> Tensor:
    grid: Any = layer.input_grid
    codes = symbolic("QuantizeLinear", [x, grid.scale, grid.zero_point], torch.uint8)  # they are on that grid already
    inputs = [codes, _columns(layer), grid.scale, layer.row_scales(), grid.zero_point, None, layer.float_bias()]
    return symbolic("com.microsoft::MatMulIntegerToFloat", inputs, torch.float32)  # type: ignore[arg-type]


def _packed(codes: Tensor, bits: int) -> Tensor:
    """Along the last axis, the earlier of two 4-bit codes in the low half."""
    codes = F.pad(codes.to(torch.uint8), (0, codes.shape[-1] % (8 // bits)))
    return codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4


class CpuKernels(QuantizeDequantize):
    """A tied layer's codes are stored as its embedding reads them, and the runtime rearranges them on loading."""

    joins_siblings = rounds_more = True

    def rounds_own_input(self, layer: IntegerLayer) -> bool:
        return _has_plain_rows(layer) and layer.precision.input_scheme in DYNAMIC

    def takes_any_rank(self, layer: IntegerLayer) -> bool:
        if self.rounds_own_input(layer):
            return layer.precision.input_scheme != BY_TOKEN_WITH_ZERO
        return _is_in_blocks(layer) or _is_over_tokens(layer)

    def compute(self, x: Tensor, layer: IntegerLayer) -> Tensor:
        if _is_over_tokens(layer):
            return _over_tokens(x, layer)
        if self.rounds_own_input(layer):
            codes, scales = _columns(layer), layer.row_scales()
            if product := _BY_TOKEN.get(layer.precision.input_scheme):
                return product(x, codes, layer)
            inputs = [x, codes, scales, torch.zeros_like(scales, dtype=torch.int8), layer.bias]
            return symbolic("com.microsoft::DynamicQuantizeMatMul", inputs, x.dtype)
        if _has_float_input(layer):  # which the runtime makes float on loading. It would not, from a DequantizeLinear
            codes = symbolic("Cast", [layer.weight], torch.float32, to=int(ir.DataType.FLOAT))
            weight = symbolic("Mul", [codes, layer.row_scales()[:, None]], torch.float32)
            return F.linear(symbolic("Sum", [x], x.dtype), weight, layer.bias)  # or it would round that weight again
        return self._in_blocks(x, layer) if _is_in_blocks(layer) else super().compute(x, layer)

    def _in_blocks(self, x: Tensor, layer: IntegerLayer) -> Tensor:
        """`MatMulNBits` takes unsigned codes, and a zero point for each block unless it is the middle code."""
        scheme, (rows, columns) = layer.precision.weight_scheme, layer.weight.shape
        bits, size, middle = scheme.bits, int(scheme.per), 1 << scheme.bits - 1
        blocks = F.pad(layer.weight.short(), (0, -columns % size)).view(rows, -1, size)
        if layer.weight_zero_point is not None:
            zero_points, blocks = layer.weight_zero_point.short() + middle, blocks + middle
        else:  # the layer's own zero points have been taken off; any that makes the codes fit will do
            zero_points = torch.maximum(-blocks.amin(2), ((1 << bits) - 1 - blocks.amax(2)).clamp(max=middle))
            blocks = blocks + zero_points[..., None]
        stored = None if (zero_points == middle).all() else _packed(zero_points, bits).flatten()
        if layer.is_tied and bits == 8 and stored is None and not columns % size:
            unsigned = symbolic("Cast", [layer.weight], torch.uint8, to=int(ir.DataType.UINT8))
            moved = symbolic("BitwiseXor", [unsigned, torch.tensor(middle, dtype=torch.uint8)], torch.uint8)
            codes = symbolic("Reshape", [moved, torch.tensor(blocks.shape)], torch.uint8)
            scales = symbolic("Reshape", [layer.weight_scale, torch.tensor([-1])], torch.float32)
        else:
            codes, scales = _packed(blocks, bits), layer.weight_scale.flatten()
        inputs = [x, codes, scales, stored, *[None, layer.bias] * bool(layer.bias.any())]
        options = {"K": columns, "N": rows, "bits": bits, "block_size": size, "accuracy_level": 4 * self.rounds_more}
        return symbolic("com.microsoft::MatMulNBits", inputs, x.dtype, **options)  # type: ignore[arg-type]
