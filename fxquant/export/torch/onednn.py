"""Layers as calls of oneDNN's integer kernels, for AOTInductor. It fuses all that lies between two into one loop."""

import functools

import torch
from torch import Tensor, fx, nn

from fxquant.export.lowering import FixedGrid, IntegerLayer
from fxquant.export.torch.float_codes import OnFloatCodes
from fxquant.export.torch.on_codes import Codes
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op

_NO_ACTIVATION: tuple[str, list[float], str] = ("none", [], "")


@functools.cache
def _declare_packing() -> None:
    """torch cannot trace oneDNN's packing of weights without being told its shape. Inductor then folds it."""
    torch.library.register_fake("onednn::qconv_prepack", lambda weight, *_: torch.empty_like(weight))
    torch.library.register_fake("onednn::qlinear_prepack", lambda weight, *_: weight.new_empty(weight.shape[::-1]))


def _to_bytes(codes: Tensor, zero_point: int) -> Tensor:
    return (codes + zero_point).to(torch.uint8)


def _from_bytes(codes: Tensor, zero_point: int) -> Tensor:
    return codes.float() - zero_point


class _Kernel(nn.Module):
    """A conv or a Linear from uint8 codes to those of the grid `output`, or to floats if that is None."""

    weight: Tensor
    scales: Tensor
    bias: Tensor

    def __init__(self, layer: IntegerLayer, source: FixedGrid, output: FixedGrid | None) -> None:
        super().__init__()
        self.geometry = layer.geometry
        self.source = source.scale_value, source.zero_point_value
        self.output = (1.0, 0, torch.float32)
        if output is not None:
            self.output = (output.scale_value, output.zero_point_value, torch.uint8)
        self.register_buffer("weight", layer.weight)
        self.register_buffer("scales", layer.row_scales())
        self.register_buffer("bias", layer.float_bias())

    def forward(self, x: Tensor) -> Tensor:
        onednn, options = torch.ops.onednn, self.geometry.conv_options
        zero_points = torch.zeros(self.geometry.out_channels, dtype=torch.int64)
        if not self.geometry.kernel:
            weights = onednn.qlinear_prepack(self.weight, None), self.scales, zero_points, self.bias
            return onednn.qlinear_pointwise(x, *self.source, *weights, *self.output, *_NO_ACTIVATION)
        packed = onednn.qconv_prepack(self.weight, self.scales, *self.source, *options, None)
        weights = packed, self.scales, zero_points, self.bias
        return onednn.qconv_pointwise(x, *self.source, *weights, *options, *self.output, *_NO_ACTIVATION)


def _takes_kernel(op: Op, source: FixedGrid) -> bool:
    layer: IntegerLayer = op.module
    geometry, rank = layer.geometry, len(op.shape or ())
    is_batched = rank == 4 if len(geometry.kernel) == 2 else not geometry.kernel and rank > 1
    if not is_batched or not source.is_uint8:
        return False
    # oneDNN's depthwise kernel widens each product to 32 bits, so it forms no pairs that could saturate.
    return layer.suits_torch_kernels(layer.weight, 1 if geometry.is_depthwise else layer.weight.shape[1])


class _Pad(nn.Module):
    def __init__(self, layer: IntegerLayer) -> None:
        super().__init__()
        self.geometry = layer.geometry

    def forward(self, x: Tensor) -> Tensor:
        return self.geometry.pad(x)


class OnOneDnn(OnFloatCodes):
    """Between the kernels, codes are floats, which Inductor keeps in registers."""

    def __init__(self, graph: Captured) -> None:
        super().__init__(graph)
        _declare_packing()

    def layer(self, op: Op, codes: Codes | None, output: FixedGrid | None) -> fx.Node | None:
        if codes is None or not _takes_kernel(op, codes.grid):
            return super().layer(op, codes, output)
        source = self._bytes(op, codes)
        if output is not None and output.is_uint8 and (output.grid.lowest, output.grid.highest) == (0, 255):
            result = self.call(_Kernel(op.module, codes.grid, output), op.node, source)
            return self.graph.graph.call_function(_from_bytes, (result, output.zero_point_value))
        floats = self.call(_Kernel(op.module, codes.grid, None), op.node, source)
        return floats if output is None else self.quantize(floats, output)

    def _bytes(self, layer: Op, codes: Codes) -> fx.Node:
        """The layer's input as uint8, and padded if the kernel cannot do that."""
        graph, geometry, node = self.graph.graph, layer.module.geometry, codes.node
        if geometry.pads_first:
            node = self.call(_Pad(layer.module), node, node)
        if node.target is _from_bytes:
            return node.all_input_nodes[0]
        return graph.call_function(_to_bytes, (node, codes.grid.zero_point_value))
