"""How integers are written in ONNX: as QuantizeLinear and DequantizeLinear nodes around float operators."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.export.lowering import IntegerLayer, Primitives
from fxquant.export.onnx.nodes import symbolic
from fxquant.export.onnx.small_formats import has_onnx_type, is_small_format, weights_of
from fxquant.formats import Float8Format, Format


def fusion_barrier(x: Tensor) -> Tensor:
    """A Sum of one term. It changes no value, and unlike an Identity, it outlasts a runtime's optimizer."""
    return symbolic("Sum", [x], x.dtype)


class QuantizeDequantize(Primitives):
    """The nodes are written explicitly, because torch's own translation drops ranges narrower than 8 bits."""

    holds_block_formats = True

    def requantize(self, x: Tensor, scale: Tensor, zero_point: Tensor, grid: Format) -> Tensor:
        stored = grid.storage or zero_point.dtype
        x = x.float()
        if not has_onnx_type(grid):
            return super().requantize(x, scale, zero_point, grid)
        is_narrow = grid.is_uniform and grid.bits < 8
        is_onnx_type = isinstance(grid, Float8Format) or (grid.is_uniform and grid.bits in (8, 16))
        if not is_narrow and not is_onnx_type:
            # QuantizeLinear rounds only to whole types, so ordinary operators round to this grid first.
            x = super().requantize(x, scale, zero_point, grid)

        zero_points = zero_point.to(stored)
        if scale.dim():
            attributes = {"axis": -scale.dim()}
            scales = scale.flatten()
            zero_points = zero_points.flatten()
        else:
            attributes = {}
            scales = scale

        if stored.is_floating_point:
            # ONNX Runtime would merge a float8 QuantizeLinear into a clip or a pool before it, and then fail.
            # A Div of its own keeps them apart.
            codes = symbolic("QuantizeLinear", [x / scale, torch.ones_like(scales), zero_points], stored, **attributes)
        else:
            codes = symbolic("QuantizeLinear", [x, scales, zero_points], stored, **attributes)
        if is_narrow:
            # The Clip comes second, because an integer conv needs the QuantizeLinear right behind it.
            ends = [torch.tensor(end, dtype=stored) for end in (grid.lowest, grid.highest)]
            codes = symbolic("Clip", [codes, *ends], stored)
        return symbolic("DequantizeLinear", [codes, scales, zero_points], torch.float32, **attributes)

    def dequantize(self, codes: Tensor, scales: Tensor, zero_points: Tensor | None = None, group: int = 0) -> Tensor:
        inputs = [codes, scales] if zero_points is None else [codes, scales, zero_points]
        attributes = {"axis": 1, "block_size": group} if group else {"axis": 0}
        return symbolic("DequantizeLinear", inputs, torch.float32, **attributes)

    def compute(self, x: Tensor, layer: IntegerLayer) -> Tensor:
        if is_small_format(layer.precision.weight_scheme):
            if layer.precision.activations:  # ONNX Runtime would round float weights again behind a DequantizeLinear.
                x = fusion_barrier(x)
            return layer.geometry.apply(x, weights_of(layer), layer.bias)
        if layer.runs_in_float and not layer.weight.is_floating_point():
            # ONNX Runtime would otherwise give these weights to an integer kernel, which can saturate on them.
            x = fusion_barrier(x)
        return super().compute(x, layer)


class DirectWeights(QuantizeDequantize):
    """For a compiler that wants one DequantizeLinear, with no zero point, between a layer and its stored codes."""

    holds_block_formats = False

    def prepare(self, layer: IntegerLayer) -> None:
        """Store a transposed conv's codes in ONNX's layout, so that no node has to rearrange them."""
        if layer.geometry.is_transposed:
            layer.weight = layer.without_groups().transpose(0, 1).contiguous()

    def requantize(self, x: Tensor, scale: Tensor, zero_point: Tensor, grid: Format) -> Tensor:
        """A plain pair of nodes, with one scale."""
        x = x.float()
        if zero_point.is_floating_point():
            # ONNX Runtime would fuse a float8 QuantizeLinear wrongly with the node before it.
            x = fusion_barrier(x)
        codes = symbolic("QuantizeLinear", [x, scale, zero_point], zero_point.dtype)
        return symbolic("DequantizeLinear", [codes, scale, zero_point], torch.float32)

    def apply(self, x: Tensor, layer: IntegerLayer, bias: Tensor) -> Tensor:
        """The layer on the codes that `prepare` left, with this float bias. A subclass calls it from `compute`."""
        geometry = layer.geometry
        output_axis = 1 if geometry.is_transposed else 0
        weight = symbolic("DequantizeLinear", [layer.weight, layer.weight_scale], torch.float32, axis=output_axis)
        if not geometry.is_transposed:
            return geometry.apply(x, weight, bias)
        stride, padding, dilation, _ = geometry.conv_options
        conv_transpose = getattr(F, f"conv_transpose{len(geometry.kernel)}d")
        return conv_transpose(x, weight, bias, stride, padding, geometry.output_padding, 1, dilation)
