"""Quantizers and layers as the operators that ExecuTorch hands to XNNPACK."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.errors import ExportError
from fxquant.export.lowering import FixedGrid, IntegerLayer, Primitives
from fxquant.graph.layers import Geometry
from fxquant.runtimes.executorch.table import EXECUTORCH, is_by_token
from fxquant.targets.int8 import HIGHEST_CODE, LOWEST_CODE, as_int8_code, fits_int8

QUANTIZED = torch.ops.quantized_decomposed
_INT8 = (LOWEST_CODE, HIGHEST_CODE, torch.int8)
_LEAST_SCALE = torch.finfo(torch.float32).eps


class XnnpackPrimitives(Primitives):
    """`target` is the name of the target that the student was made for."""

    def __init__(self, target: str) -> None:
        self.target = target

    def prepare(self, layer: IntegerLayer) -> bool:
        """Whether the layer runs on integers."""
        if self.rounds_own_input(layer):
            return True
        if layer.is_plain_int8 and layer.output_grid and fits_int8(layer.output_grid.scheme):
            if layer.geometry.is_transposed:
                layer.weight = layer.without_groups()
            return True
        if self.target != EXECUTORCH.name:  # A student of this target knows that the layer computes in float.
            raise ExportError(
                f"the student was made for '{self.target}', and XNNPACK would run `{layer.name}` in float: it needs "
                "int8 weights, and 8-bit inputs and outputs with one scale each. Quantize with target='executorch'"
            )
        return False

    def rounds_own_input(self, layer: IntegerLayer) -> bool:
        has_int8_weights = layer.weight.dtype == torch.int8 and layer.weight_zero_point is None
        is_by_channel = not layer.precision.weight_scheme.group_size
        return is_by_token(layer.precision) and not layer.geometry.kernel and has_int8_weights and is_by_channel

    def takes_any_rank(self, layer: IntegerLayer) -> bool:
        return True

    def round(self, x: Tensor, grid: FixedGrid) -> Tensor:
        if not fits_int8(grid.scheme):
            return super().round(x, grid)
        scale, zero_point, codes = grid.scale_value, grid.zero_point_value, grid.grid
        settings = (scale, as_int8_code(zero_point, codes), *_INT8)
        if codes.bits < 8:
            x = F.hardtanh(x, (codes.lowest - zero_point) * scale, (codes.highest - zero_point) * scale)
        return QUANTIZED.dequantize_per_tensor.default(QUANTIZED.quantize_per_tensor.default(x, *settings), *settings)

    def compute(self, x: Tensor, layer: IntegerLayer) -> Tensor:
        """XNNPACK has only Linear layers and 2-D convs, so the other convs are decomposed into 2-D convs."""
        geometry = layer.geometry
        if self.rounds_own_input(layer):
            return _on_integers(_rounded_by_token(x), geometry, layer.weight, layer)
        runs_on_integers = layer.note
        codes = layer.weight
        if not runs_on_integers:
            group = layer.precision.weight_scheme.group_size or 0
            codes = self.dequantize(codes, layer.weight_scale, layer.weight_zero_point, group)

        def planar(x: Tensor, geometry: Geometry, filters: Tensor) -> Tensor:
            if not runs_on_integers or not layer.output_grid:
                return geometry.apply(x, filters, layer.float_bias())
            return layer.output_grid(_on_integers(x, geometry, filters, layer))

        rank = len(geometry.kernel)
        if rank == 0:
            return planar(x, geometry, codes)
        batch = x if x.dim() == rank + 2 else x[None]
        if rank == 1:
            result = planar(batch.unsqueeze(2), _as_row(geometry), codes.unsqueeze(2)).squeeze(2)
        elif rank == 2:
            result = planar(batch, geometry, codes)
        elif geometry.is_transposed:
            raise ExportError(f"`{layer.name}` is a transposed 3-D conv, for which ExecuTorch has no kernel")
        else:
            frames = planar(_stacked_frames(batch, geometry), _as_plane(geometry), codes.flatten(1, 2))
            result = frames.unflatten(0, (len(batch), -1)).transpose(1, 2)
        return result if batch is x else result[0]


def _rounded_by_token(x: Tensor) -> Tensor:
    """These ops say "per tensor", but they only mark the input. XNNPACK finds a scale and a zero point for each row."""
    settings = (*QUANTIZED.choose_qparams.tensor(x, LOWEST_CODE, HIGHEST_CODE, _LEAST_SCALE, torch.int8), *_INT8)
    return QUANTIZED.dequantize_per_tensor.tensor(QUANTIZED.quantize_per_tensor.tensor(x, *settings), *settings)


def _on_integers(x: Tensor, geometry: Geometry, codes: Tensor, layer: IntegerLayer) -> Tensor:
    scales, bias = layer.row_scales(), layer.float_bias()
    zero_points = torch.zeros(len(scales), dtype=torch.int64)
    if not geometry.is_transposed:
        return geometry.apply(x, QUANTIZED.dequantize_per_channel.default(codes, scales, zero_points, 0, *_INT8), bias)
    stride, padding, dilation, _ = geometry.conv_options
    weight = QUANTIZED.dequantize_per_channel.default(
        codes.transpose(0, 1).contiguous(), scales, zero_points, 1, *_INT8
    )
    return F.conv_transpose2d(x, weight, bias, stride, padding, geometry.output_padding or 0, 1, dilation)


def _as_row(geometry: Geometry) -> Geometry:
    """A 1-D conv as a 2-D conv over an image of one row."""
    return replace(
        geometry,
        kernel=(1, *geometry.kernel),
        stride=(1, *geometry.stride),
        dilation=(1, *geometry.dilation),
        padding=(*geometry.padding, 0, 0),
        output_padding=None if geometry.output_padding is None else (0, *geometry.output_padding),
    )


def _as_plane(geometry: Geometry) -> Geometry:
    """A 3-D conv as a 2-D conv over `_stacked_frames`."""
    return replace(
        geometry,
        in_channels=geometry.in_channels * geometry.kernel[0],
        kernel=geometry.kernel[1:],
        stride=geometry.stride[1:],
        dilation=geometry.dilation[1:],
        padding=(0,) * 4 if geometry.pads_first else geometry.padding[:4],
    )


def _stacked_frames(x: Tensor, geometry: Geometry) -> Tensor:
    """An image for each output frame, whose channels hold all the input frames that it reads."""
    (stride, *_), (padding, *_), (dilation, *_), _ = geometry.conv_options
    frames = x.flatten(3).transpose(1, 2)
    if padding:
        frames = F.pad(frames, (0, 0, 0, 0, padding, padding))
    starts = range(0, geometry.kernel[0] * dilation, dilation)
    span = frames.shape[1] - starts[-1]
    stacked = torch.cat([frames[:, start : start + span : stride] for start in starts], 3)
    return stacked.reshape(-1, x.shape[1] * len(starts), *x.shape[3:])
