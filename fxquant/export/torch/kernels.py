"""TorchScript's integer CPU kernels. Nothing else touches torch's deprecated quantized tensors.

oneDNN's kernels on plain tensors cannot serve here: a file cannot hold their packed weights, and ARM builds lack them.
"""

import math
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.export.lowering import FixedGrid, IntegerLayer
from fxquant.export.torch.on_codes import Codes, OnCodes
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op
from fxquant.internals.torch import per_channel_quantized

_FINEST_DYNAMIC_STEP = 1e-4  # torch's engines choose no dynamic scale below 6.1e-5, so a finer input is amplified.
# On fewer channels than a vector holds, the kernel of a gain takes three times as long as a product in float.
_CHANNELS_IN_VECTOR = 64
_MANY_PIXELS = 512


def _codes(layer: IntegerLayer) -> Tensor:
    """FBGEMM pairs codes across kernel positions, and oneDNN within one. With an even number of channels they agree.

    So a conv on three channels reads the middle one twice, and gives the fourth what would saturate the first pair.
    """
    if not layer.geometry.kernel or (layer.geometry.in_channels, layer.geometry.groups) != (3, 1):
        return layer.weight
    first, middle, last = layer.weight.int().unbind(1)
    excess = first + middle - (first + middle).clamp(-128, 128)
    return torch.stack([first, middle - excess, last, excess], 1).to(layer.weight.dtype)


def _packed(codes: Tensor, layer: IntegerLayer, kind: str, scales: Tensor) -> Any:
    weight = per_channel_quantized(codes, scales, torch.zeros_like(scales).long(), 0)
    options = () if kind == "linear" else layer.geometry.conv_options
    return getattr(torch.ops.quantized, f"{kind}_prepack")(weight, layer.float_bias(), *options)


class _Kernel(nn.Module):
    """A conv or Linear from one quantized tensor to another."""

    def __init__(self, layer: IntegerLayer, sink: FixedGrid) -> None:
        super().__init__()
        self.kind = f"conv{len(layer.geometry.kernel)}d" if layer.geometry.kernel else "linear"
        self.packed = _packed(_codes(layer), layer, self.kind, layer.row_scales().double())
        self.sink = (sink.scale_value, sink.zero_point_value)
        self.repeats_middle = _codes(layer).shape != layer.weight.shape

    def forward(self, x: Tensor) -> Tensor:
        if self.repeats_middle:
            x = x.index_select(1, torch.tensor([0, 1, 2, 1]))
        return getattr(torch.ops.quantized, self.kind)(x, self.packed, *self.sink)


class _PointwiseKernel(nn.Module):
    """A 1x1 conv as a Linear over the channels. On a pooled input, a conv takes longer to start than to run."""

    def __init__(self, layer: IntegerLayer, sink: FixedGrid) -> None:
        super().__init__()
        self.packed = _packed(layer.weight.flatten(1), layer, "linear", layer.row_scales().double())
        self.sink = (sink.scale_value, sink.zero_point_value)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.quantized.linear(x.permute(0, 2, 3, 1), self.packed, *self.sink).permute(0, 3, 1, 2)


class _GainKernel(nn.Module):
    """A layer with one weight for each channel, as a BatchNorm with a mean and a variance of 0 and an eps of 1."""

    gains: Tensor
    bias: Tensor | None
    zeros: Tensor

    def __init__(self, layer: IntegerLayer, sink: FixedGrid, zeros: Tensor) -> None:
        super().__init__()
        self.kind = f"batch_norm{len(layer.geometry.kernel)}d"
        self.sink = (sink.scale_value, sink.zero_point_value)
        self.register_buffer("gains", layer.weight.flatten() * layer.row_scales())
        self.register_buffer("bias", layer.float_bias() if layer.bias.any() else None)
        self.register_buffer("zeros", zeros)

    def forward(self, x: Tensor) -> Tensor:
        norm = getattr(torch.ops.quantized, self.kind)
        bias = self.zeros if self.bias is None else self.bias
        return norm(x, self.gains, bias, self.zeros, self.zeros, 1.0, *self.sink)


class _LinearToFloat(nn.Module):
    """A Linear with integer inputs and float outputs.

    Only the dynamic kernel does that in every engine. It finds the input's grid from the input's extremes, so two
    further rows show it the ends of the student's grid.
    """

    ends: Tensor

    def __init__(self, layer: IntegerLayer) -> None:
        super().__init__()
        grid: Any = layer.input_grid
        self.gain = 1 / grid.scale_value if grid.scale_value < _FINEST_DYNAMIC_STEP else 1.0
        self.packed = _packed(layer.weight, layer, "linear", layer.row_scales().double() / self.gain)
        self.sizes = layer.geometry.in_channels, layer.geometry.out_channels
        self.register_buffer(
            "ends", (torch.tensor([0.0, 255.0]) - grid.zero_point_value) * (grid.scale_value * self.gain)
        )

    def forward(self, x: Tensor) -> Tensor:
        inputs, outputs = self.sizes
        amplified = x if self.gain == 1 else x * self.gain
        rows = amplified.reshape(-1, inputs)
        shown = torch.cat([rows, self.ends[:, None].expand(2, inputs)])
        return torch.ops.quantized.linear_dynamic(shown, self.packed, False)[:-2].view(*x.shape[:-1], outputs)


def _is_batched(layer: Op) -> bool:
    return len(layer.shape or ()) >= len(layer.module.geometry.kernel) + 2


def _takes_kernel(op: Op) -> bool:
    layer: IntegerLayer = op.module
    is_3d = len(layer.geometry.kernel) == 3  # QNNPACK has no 3-D conv.
    if layer.geometry.pads_first or not _is_batched(op) or is_3d or not layer.is_plain_int8:
        return False
    codes = _codes(layer)
    return all(layer.suits_torch_kernels(codes, run) for run in (codes[0].numel(), codes.shape[1]))


def _is_pointwise_on_one_pixel(op: Op) -> bool:
    geometry = op.module.geometry
    is_pointwise = geometry.kernel == geometry.stride == (1, 1) and geometry.groups == 1 and not any(geometry.padding)
    return is_pointwise and geometry.in_channels != 3 and _pixels(op) == 1


def _pixels(layer: Op) -> int:
    return math.prod((layer.shape or ())[2:])


def has_integer_kernels() -> bool:
    return hasattr(torch.ops.quantized, "conv2d_prepack") and torch.backends.quantized.engine in ("x86", "fbgemm")


class OnQuantizedTensors(OnCodes):
    """Holds the codes of each unsigned grid of at most 8 bits in a quantized tensor."""

    def __init__(self, graph: Captured) -> None:
        super().__init__(graph)
        self._zeros: dict[int, Tensor] = {}  # All gains of one length share these, so that the file holds them once.

    def takes(self, grid: FixedGrid) -> bool:
        return grid.is_uint8

    def quantize(self, floats: fx.Node, grid: FixedGrid) -> fx.Node:
        arguments = floats, grid.scale_value, grid.zero_point_value, torch.quint8
        return self._within(self.graph.graph.call_function(torch.quantize_per_tensor, arguments), grid)

    def dequantize(self, codes: Codes) -> fx.Node:
        return self.graph.graph.call_method("dequantize", (codes.node,))

    def compute(self, op: Op, inputs: list[Codes], grid: FixedGrid) -> fx.Node | None:
        nodes = [codes.node for codes in inputs]
        if isinstance(op.module, IntegerLayer) and (kernel := self._kernel_of(op, grid)) is not None:
            return self._within(self.call(kernel, op.node, *nodes), grid)
        if op.kind in ("add", "mul") and len({op.at(node).shape for node in op.operands}) == 1:
            arguments: Any = *nodes, grid.scale_value, grid.zero_point_value
            return self._within(self.graph.graph.call_function(getattr(torch.ops.quantized, op.kind), arguments), grid)
        is_pool2d = op.kind == "max_pool" and len(op.shape or ()) == 4 and "2d" in op.spelling.__name__
        if is_pool2d and inputs[0].grid is grid:
            return self.copy(op, inputs[0])
        return None

    def compute_floats(self, layer: Op, codes: Codes | None) -> fx.Node | None:
        if layer.module.geometry.kernel or not _takes_kernel(layer):
            return None
        return self.call(_LinearToFloat(layer.module), layer.node, layer.operands[0])

    def _kernel_of(self, op: Op, grid: FixedGrid) -> nn.Module | None:
        layer: IntegerLayer = op.module
        if layer.is_elementwise and layer.is_plain_int8 and _is_batched(op):
            channels = layer.geometry.out_channels
            if channels < _CHANNELS_IN_VECTOR and _pixels(op) >= _MANY_PIXELS:
                return None
            return _GainKernel(layer, grid, self._zeros.setdefault(channels, torch.zeros(channels)))
        if not _takes_kernel(op):
            return None
        return _PointwiseKernel(layer, grid) if _is_pointwise_on_one_pixel(op) else _Kernel(layer, grid)

    def _within(self, codes: fx.Node, grid: FixedGrid) -> fx.Node:
        """A kernel saturates at 255, and a grid may end below that."""
        if grid.grid.bits == 8:
            return codes
        highest = (grid.grid.highest - grid.zero_point_value) * grid.scale_value
        return self.graph.graph.call_method("clamp", (codes, None, highest))
