"""Layers as calls of oneDNN's integer kernels, for AOTInductor."""

import functools
from typing import Any

import torch
from torch import Tensor

from fxquant.export.lowering import IntegerLayer, Primitives

_FLOAT_RESULT: Any = (1.0, 0, torch.float32, "none", [], "")
"""The output's scale, zero point and type, and no fused activation."""


@functools.cache
def _declare_packing() -> None:
    """torch cannot trace oneDNN's packing of weights without being told its shape. Inductor then folds it."""
    torch.library.register_fake("onednn::qconv_prepack", lambda weight, *_: torch.empty_like(weight))
    torch.library.register_fake("onednn::qlinear_prepack", lambda weight, *_: weight.new_empty(weight.shape[::-1]))


class OneDnnPrimitives(Primitives):
    """Calls oneDNN's integer kernels. Inductor fuses all that lies between two of them into one loop."""

    def __init__(self) -> None:
        _declare_packing()

    def prepare(self, layer: IntegerLayer) -> bool:
        return len(layer.geometry.kernel) in (0, 2) and layer.suits_torch_kernels(layer.weight, layer.weight.shape[1])

    def compute(self, x: Tensor, layer: IntegerLayer) -> Tensor:
        geometry, grid = layer.geometry, layer.input_grid
        if not layer.note or not grid or (geometry.kernel and x.dim() != 4):
            return super().compute(x, layer)
        # The input lies on the grid already, so adding a half and truncating rounds it.
        codes = (x * (1 / grid.scale_value) + (grid.zero_point_value + 0.5)).to(torch.uint8)
        scales = layer.row_scales()
        zero_points = torch.zeros(geometry.out_channels, dtype=torch.int64)
        if geometry.kernel:
            packed = torch.ops.onednn.qconv_prepack(
                layer.weight, scales, grid.scale_value, grid.zero_point_value, *geometry.conv_options, None
            )
        else:
            packed = torch.ops.onednn.qlinear_prepack(layer.weight, None)
        operands = (codes, grid.scale_value, grid.zero_point_value, packed, scales, zero_points, layer.float_bias())
        if geometry.kernel:
            return torch.ops.onednn.qconv_pointwise(*operands, *geometry.conv_options, *_FLOAT_RESULT)
        return torch.ops.onednn.qlinear_pointwise(*operands, *_FLOAT_RESULT)
