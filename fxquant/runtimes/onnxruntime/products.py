"""ONNX Runtime's own kernels for a Linear that reads tokens, or whose input has no fixed grid.

| The Linear's input     | Its weights                       | Is written as                                   |
|------------------------|-----------------------------------|-------------------------------------------------|
| tokens on a fixed grid | int8 by row                       | `MatMulIntegerToFloat`, if the output is float  |
| dynamic                | int8 by row                       | `DynamicQuantizeMatMul`, or as in tokens.py     |
| float                  | 8 bits or more by row             | a float product, with weights cast on loading   |
| float                  | 2 to 8 bits, in groups            | `MatMulNBits`                                   |

Every other layer is written as plain Q/DQ.
"""

from typing import Any

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.export.lowering import IntegerLayer
from fxquant.export.onnx.nodes import symbolic
from fxquant.export.onnx.primitives import QuantizeDequantize, fusion_barrier
from fxquant.formats import IntFormat
from fxquant.runtimes.onnxruntime.table import BY_TOKEN, BY_TOKEN_WITH_ZERO, DYNAMIC
from fxquant.runtimes.onnxruntime.tokens import by_token, by_token_with_zero

# `MatMulNBits` calls a group a block, and has kernels for these sizes and widths.
_NBITS_GROUP_SIZES = (16, 32, 64, 128, 256)
_NBITS_WIDTHS = (4, 8)
_FEWEST_BITS = 2
# These values of its `accuracy_level` leave the input as it is, or let the kernel round the input to int8.
_EXACT_INPUT = 0
_INT8_INPUT = 4


class CpuKernels(QuantizeDequantize):
    """A tied layer's codes are stored as its embedding reads them, and the runtime rearranges them on loading."""

    joins_siblings = True
    may_round_float_inputs = True

    def rounds_own_input(self, layer: IntegerLayer) -> bool:
        return _suits_int8_kernel(layer) and layer.precision.input_scheme in DYNAMIC

    def takes_any_rank(self, layer: IntegerLayer) -> bool:
        if self.rounds_own_input(layer):
            return layer.precision.input_scheme != BY_TOKEN_WITH_ZERO
        return _suits_nbits_kernel(layer) or _takes_quantized_tokens(layer)

    def compute(self, x: Tensor, layer: IntegerLayer) -> Tensor:
        if _takes_quantized_tokens(layer):
            return _on_quantized_tokens(x, layer)
        if self.rounds_own_input(layer):
            return _on_dynamic_input(x, layer)
        if _is_weight_only_by_row(layer):
            return _with_cast_weights(x, layer)
        if _suits_nbits_kernel(layer):
            return _with_nbits_kernel(x, layer, _INT8_INPUT if self.may_round_float_inputs else _EXACT_INPUT)
        return super().compute(x, layer)


def _is_linear_by_row(layer: IntegerLayer) -> bool:
    """Whether the layer is a Linear with no zero point, and with no more than one scale for each row."""
    is_by_row = not layer.precision.weight_scheme.group_size and layer.weight_zero_point is None
    return is_by_row and not layer.geometry.kernel


def _suits_int8_kernel(layer: IntegerLayer) -> bool:
    return _is_linear_by_row(layer) and layer.weight.dtype == torch.int8 and layer.has_pair_limit


def _takes_quantized_tokens(layer: IntegerLayer) -> bool:
    reads_uint8 = layer.is_plain_int8 and layer.input_grid is not None and layer.input_grid.is_uint8
    gives_floats = not layer.output_grid and not layer.runs_in_float
    return layer.reads_tokens and _suits_int8_kernel(layer) and reads_uint8 and gives_floats


def _is_weight_only_by_row(layer: IntegerLayer) -> bool:
    is_wide_integer = layer.precision.weights.bits >= 8 and not layer.weight.is_floating_point()
    return _is_linear_by_row(layer) and is_wide_integer and layer.precision.activations is None


def _suits_nbits_kernel(layer: IntegerLayer) -> bool:
    scheme = layer.precision.weight_scheme
    is_signed_integer = type(scheme.format) is IntFormat and scheme.format.signed
    has_plain_codes = is_signed_integer and _FEWEST_BITS <= scheme.bits <= max(_NBITS_WIDTHS)
    if scheme.scale_format:  # The kernel wants float scales, which would make the file larger than the format.
        return False
    has_float_input = layer.precision.activations is None
    return has_plain_codes and has_float_input and not layer.geometry.kernel and scheme.group_size in _NBITS_GROUP_SIZES


def _columns(layer: IntegerLayer) -> Tensor:
    """The codes as `[in_channels, out_channels]`."""
    # The file keeps the rows if an embedding reads them too, or if they will be packed into bit planes.
    if layer.is_tied or layer.precision.weights.bits < 8:
        return symbolic("Transpose", [layer.weight], torch.int8)
    return layer.weight.T


def _on_quantized_tokens(x: Tensor, layer: IntegerLayer) -> Tensor:
    """A Gemm would need a Reshape on either side, and would take one more pass over its output for the bias."""
    grid: Any = layer.input_grid
    codes = symbolic("QuantizeLinear", [x, grid.scale, grid.zero_point], torch.uint8)  # `x` lies on this grid already.
    inputs = [codes, _columns(layer), grid.scale, layer.row_scales(), grid.zero_point, None, layer.float_bias()]
    return symbolic("com.microsoft::MatMulIntegerToFloat", inputs, torch.float32)  # type: ignore[arg-type]


def _on_dynamic_input(x: Tensor, layer: IntegerLayer) -> Tensor:
    columns = _columns(layer)
    if layer.precision.input_scheme == BY_TOKEN:
        return by_token(x, columns, layer)
    if layer.precision.input_scheme == BY_TOKEN_WITH_ZERO:
        return by_token_with_zero(x, columns, layer)
    scales = layer.row_scales()
    inputs = [x, columns, scales, torch.zeros_like(scales, dtype=torch.int8), layer.bias]
    return symbolic("com.microsoft::DynamicQuantizeMatMul", inputs, x.dtype)


def _with_cast_weights(x: Tensor, layer: IntegerLayer) -> Tensor:
    """The runtime folds a Cast and a Mul into float weights on loading. It does not fold a DequantizeLinear."""
    codes = symbolic("Cast", [layer.weight], torch.float32, to=int(ir.DataType.FLOAT))
    weight = symbolic("Mul", [codes, layer.row_scales()[:, None]], torch.float32)
    # Without the barrier, the runtime would quantize those float weights again.
    return F.linear(fusion_barrier(x), weight, layer.bias)


def _with_nbits_kernel(x: Tensor, layer: IntegerLayer, accuracy_level: int) -> Tensor:
    scheme = layer.precision.weight_scheme
    bits = min(width for width in _NBITS_WIDTHS if width >= scheme.bits)
    group_size = int(scheme.per)
    middle = 1 << (bits - 1)
    rows, columns = layer.weight.shape
    # Narrower codes leave the upper bits empty, and tuning/storage.py keeps those out of the file.
    groups, zero_points = _unsigned_groups(layer, group_size, scheme.bits)
    # The kernel takes the middle code for zero unless it is given zero points.
    stored_zero_points = None if (zero_points == middle).all() else _packed(zero_points, bits).flatten()

    if layer.is_tied and bits == 8 and stored_zero_points is None and columns % group_size == 0:
        # The embedding's own codes serve. Flipping the top bit of an int8 adds the middle code to it.
        as_bytes = symbolic("Cast", [layer.weight], torch.uint8, to=int(ir.DataType.UINT8))
        unsigned = symbolic("BitwiseXor", [as_bytes, torch.tensor(middle, dtype=torch.uint8)], torch.uint8)
        codes = symbolic("Reshape", [unsigned, torch.tensor(groups.shape)], torch.uint8)
        scales = symbolic("Reshape", [layer.weight_scale, torch.tensor([-1])], torch.float32)
    else:
        codes = _packed(groups, bits)
        scales = layer.weight_scale.flatten()

    inputs: list[Any] = [x, codes, scales, stored_zero_points]
    attributes = {"K": columns, "N": rows, "bits": bits, "block_size": group_size, "accuracy_level": accuracy_level}
    product = symbolic("com.microsoft::MatMulNBits", inputs, x.dtype, **attributes)
    # DirectML and CUDA take no bias in the product. On a CPU the runtime fuses the sum itself.
    return symbolic("Add", [product, layer.bias], x.dtype) if layer.bias.any() else product


def _unsigned_groups(layer: IntegerLayer, group_size: int, bits: int) -> tuple[Tensor, Tensor]:
    """The codes made unsigned, `[rows, groups, group_size]`, and their zero points, `[rows, groups]`."""
    middle = 1 << (bits - 1)
    highest = (1 << bits) - 1
    rows, columns = layer.weight.shape
    groups = F.pad(layer.weight.short(), (0, -columns % group_size)).view(rows, -1, group_size)
    if layer.weight_zero_point is not None:
        return groups + middle, layer.weight_zero_point.short() + middle
    # The layer's own zero points have been subtracted. Any zero point will do that makes a group's codes fit.
    least = -groups.amin(2)
    most = highest - groups.amax(2)
    zero_points = torch.maximum(least, most.clamp(max=middle))
    return groups + zero_points[..., None], zero_points


def _packed(codes: Tensor, bits: int) -> Tensor:
    """The codes as bytes along the last axis. The earlier of two 4-bit codes lies in the low half of their byte."""
    codes = F.pad(codes.to(torch.uint8), (0, codes.shape[-1] % (8 // bits)))
    if bits == 8:
        return codes
    return codes[..., ::2] | (codes[..., 1::2] << 4)
