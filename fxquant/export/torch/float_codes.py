"""Kernels of torch's ordinary operators, on float32 tensors that hold codes less their zero point.

In eager mode each operator is a pass over memory. So scales are multiplied into one another beforehand, and the steps
that follow an op's first work in place.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from fxquant.export.lowering import FixedGrid, IntegerLayer, Primitives
from fxquant.export.torch.on_codes import Codes, OnCodes
from fxquant.graph.dataflow import overwritten_nodes, readers
from fxquant.graph.info import info_of
from fxquant.graph.module import OPAQUE, Captured
from fxquant.graph.op_table import Trait, same_operation
from fxquant.graph.ops import Op, ops
from fxquant.nn import ChannelScale

_MOVES = Trait.RESHAPE | Trait.TRANSPOSE | Trait.SLICE
_AVERAGES = ("avg_pool", "adaptive_avg_pool", "mean")
_ALLOCATING = ("layer_norm", *_AVERAGES)
_IN_PLACE = {
    spelling: function for function in (F.relu, F.relu6, F.silu, F.hardswish) for spelling in same_operation(function)
}
_READS_LAYOUT = ("view", "view_as", "as_strided", "stride", "is_contiguous", torch.as_strided, torch.view_as_complex)


class TorchPrimitives(Primitives):
    """For the layers and grids that no kernel takes."""

    def takes_any_rank(self, layer: IntegerLayer) -> bool:
        return True

    def compute(self, x: Tensor, layer: IntegerLayer) -> Tensor:
        """Each whole group of a Linear becomes a row, over which its scale broadcasts without a copy per weight."""
        geometry, group = layer.geometry, layer.precision.weight_scheme.group_size
        if not group or geometry.kernel or geometry.in_channels % group:
            return super().compute(x, layer)
        rows = self.dequantize(layer.weight.reshape(-1, group), layer.weight_scale, layer.weight_zero_point)
        return geometry.apply(x, rows.view_as(layer.weight), layer.float_bias())


class _Rounding(nn.Module):
    """A kernel that ends by rounding to the grid `output`, if there is one."""

    def __init__(self, output: FixedGrid | None) -> None:
        super().__init__()
        self.unit = 1.0 if output is None else output.scale_value
        """The real value of a step of the result."""
        self.overwrites_input = False
        """Whether nothing else reads the input, so that the result can take its memory, which is still in the cache."""
        self.ends = None
        if output is not None:
            self.ends = tuple(float(end - output.zero_point_value) for end in (output.grid.lowest, output.grid.highest))

    def rounded_(self, steps: Tensor) -> Tensor:
        return steps if self.ends is None else steps.clamp_(*self.ends).round_()

    def scaled(self, x: Tensor, multipliers: Tensor | float) -> Tensor:
        return x.mul_(multipliers) if self.overwrites_input else x * multipliers

    def hold(self, name: str, values: Tensor | None) -> None:
        """Keep float32 values that are derived from the layer's own, and so are no part of its state."""
        self.register_buffer(name, None if values is None else values.float(), persistent=False)


class _Quantize(_Rounding):
    def forward(self, x: Tensor) -> Tensor:
        return self.rounded_(x.div_(self.unit) if self.overwrites_input else x / self.unit)


class _ScaleAndQuantize(_Rounding):
    """A `ChannelScale` and the grid after it, which a transformer has ahead of each layer."""

    multipliers: Tensor

    def __init__(self, scale: ChannelScale, output: FixedGrid) -> None:
        super().__init__(output)
        self.hold("multipliers", 1 / (scale.factors.double() * self.unit))

    def forward(self, x: Tensor) -> Tensor:
        return self.rounded_(self.scaled(x, self.multipliers))


class _Rescale(_Rounding):
    def __init__(self, source: FixedGrid, output: FixedGrid) -> None:
        super().__init__(output)
        self.multiplier = source.scale_value / self.unit

    def forward(self, x: Tensor) -> Tensor:
        return self.rounded_(self.scaled(x, self.multiplier))


class _Sigmoid(_Rounding):
    def __init__(self, source: FixedGrid, output: FixedGrid) -> None:
        super().__init__(output)
        self.input_scale = source.scale_value
        self.may_clip = 1 / self.unit >= output.grid.highest - output.zero_point_value + 0.49

    def forward(self, x: Tensor) -> Tensor:
        steps = self.scaled(x, self.input_scale).sigmoid_().mul_(1 / self.unit)
        return self.rounded_(steps) if self.may_clip else steps.round_()


class _Sum(_Rounding):
    def __init__(self, first: FixedGrid, second: FixedGrid, sign: int, output: FixedGrid) -> None:
        super().__init__(output)
        self.ratio = sign * second.scale_value / first.scale_value
        self.multiplier = first.scale_value / self.unit

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return self.rounded_(torch.add(first, second, alpha=self.ratio).mul_(self.multiplier))


class _Product(_Rounding):
    """The second operand is the smaller, if it `broadcasts`."""

    zero: Tensor

    def __init__(self, first: FixedGrid, second: FixedGrid, broadcasts: bool, output: FixedGrid) -> None:
        super().__init__(output)
        self.multiplier = first.scale_value * second.scale_value / self.unit
        self.broadcasts = broadcasts
        self.hold("zero", None if broadcasts else torch.zeros(()))

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        if self.broadcasts:
            return self.rounded_(first * (second * self.multiplier))
        return self.rounded_(torch.addcmul(self.zero, first, second, value=self.multiplier))


class _Gain(_Rounding):
    """A layer with one weight for each channel. As a conv it would be tens of times slower."""

    gains: Tensor
    bias: Tensor | None

    def __init__(self, layer: IntegerLayer, input_scale: float, output: FixedGrid | None) -> None:
        super().__init__(output)
        per_channel = layer.geometry.per_channel
        self.hold("gains", per_channel(layer.weight.flatten() * layer.row_scales().double() * input_scale / self.unit))
        self.hold("bias", per_channel(layer.float_bias() / self.unit) if layer.bias.any() else None)

    def forward(self, x: Tensor) -> Tensor:
        steps = self.scaled(x, self.gains)
        return self.rounded_(steps if self.bias is None else steps.add_(self.bias))


class _Layer(_Rounding):
    """A conv or a Linear. The scales go into its weights or into its result, whichever the example makes smaller."""

    weight: Tensor
    multipliers: Tensor
    bias: Tensor

    def __init__(self, op: Op, input_scale: float, output: FixedGrid | None, is_channels_last: bool) -> None:
        super().__init__(output)
        layer: IntegerLayer = op.module
        self.geometry = layer.geometry
        weight = layer.weight
        if is_channels_last and weight.dim() == 4 and not self.geometry.is_transposed:
            weight = weight.to(memory_format=torch.channels_last)  # The result takes the layout of the weights.
        self.register_buffer("weight", weight)
        multipliers = layer.row_scales().double() * input_scale / self.unit
        bias = layer.float_bias().double() / self.unit
        self.scales_weights = weight.numel() < _values_in_sample(op)
        if self.scales_weights:
            self.hold("multipliers", multipliers.reshape(-1, *[1] * (weight.dim() - 1)))
            self.hold("bias", bias)
        else:
            self.hold("multipliers", self.geometry.per_channel(multipliers))
            self.hold("bias", bias / multipliers)

    def forward(self, x: Tensor) -> Tensor:
        if self.geometry.pads_first:
            x = self.geometry.pad(x)
        if self.scales_weights:
            return self.rounded_(self.geometry.apply(x, self.weight * self.multipliers, self.bias))
        return self.rounded_(self.geometry.apply(x, self.weight.type_as(x), self.bias).mul_(self.multipliers))


def _values_in_sample(op: Op) -> int:
    return math.prod((op.shape or ())[1:])


def _takes_any_layout(graph: Captured) -> bool:
    """Whether no result depends on how a tensor lies in memory, as it does for a view that is written to."""
    if info_of(graph).stands_for is not None or overwritten_nodes(graph):
        return False
    return not any(op.spelling in _READS_LAYOUT or (op.module and OPAQUE in vars(op.module)) for op in ops(graph))


def _is_spare(source: Op, reader: fx.Node) -> bool:
    """Whether the value of `source` has memory of its own at any size, which only `reader` reads."""
    while readers(source.node) == [reader] and not source.has_hooks:
        if not source.has(Trait.IDENTITY):
            return isinstance(source.module, _Rounding) or _allocates_float32(source)
        source, reader = source.at(source.operands[0]), source.node
    return False


def _allocates_float32(op: Op) -> bool:
    is_known = op.has(Trait.ACTIVATION | Trait.ARITHMETIC) or op.kind in _ALLOCATING
    return is_known and op.dtype == torch.float32 and op.bases == {op.node.name}


class OnFloatCodes(OnCodes):
    """For an exported program, and for whatever the integer kernels of the other files leave."""

    def __init__(self, graph: Captured) -> None:
        super().__init__(graph)
        self._is_channels_last = _takes_any_layout(graph)

    def rewrite(self) -> None:
        super().rewrite()
        for op in ops(self.graph):
            if isinstance(op.module, _Rounding):
                op.module.overwrites_input = self._may_overwrite_input(op)
            elif op.spelling in _IN_PLACE and self._may_overwrite_input(op):
                self._make_in_place(op)
        self.graph.recompile()

    def _may_overwrite_input(self, op: Op) -> bool:
        source = op.at(op.operands[0])
        return source.node not in self.overwritten and not op.has_hooks and _is_spare(source, op.node)

    def _make_in_place(self, activation: Op) -> None:
        node = activation.node
        node.args, node.kwargs = (activation.operands[0],), {"inplace": True}
        node.op, node.target = "call_function", _IN_PLACE[activation.spelling]

    def takes(self, grid: FixedGrid) -> bool:
        return grid.scheme.is_one_grid and grid.grid.is_uniform

    def quantize(self, floats: fx.Node, grid: FixedGrid) -> fx.Node:
        source = Op(self.graph, floats)
        if isinstance(source.module, ChannelScale) and self.overwritten.isdisjoint(source.operands):
            return self.call(_ScaleAndQuantize(source.module, grid), floats, source.operands[0])
        return self.call(_Quantize(grid), floats, floats)

    def dequantize(self, codes: Codes) -> fx.Node:
        return self.graph.graph.call_function(torch.mul, (codes.node, codes.grid.scale_value))

    def compute(self, op: Op, inputs: list[Codes], grid: FixedGrid) -> fx.Node | None:
        if len(inputs) == 2:
            return self._arithmetic(op, inputs[0], inputs[1], grid)
        if len(inputs) > 1 or op.dtype != op.at(op.operands[0]).dtype:
            return None
        (codes,) = inputs
        if isinstance(op.module, IntegerLayer):
            return self.layer(op, codes, grid)
        if op.kind == "sigmoid":
            return self.call(_Sigmoid(codes.grid, grid), op.node, codes.node)
        only_moves = op.has(_MOVES) or op.kind == "max_pool"
        if only_moves and codes.grid is grid:
            return self.copy(op, codes)
        if only_moves or op.kind in _AVERAGES or op.has(Trait.HOMOGENEOUS):
            return self.call(_Rescale(codes.grid, grid), op.node, self.copy(op, codes))
        return None

    def _arithmetic(self, op: Op, first: Codes, second: Codes, grid: FixedGrid) -> fx.Node | None:
        kernel: nn.Module
        if op.kind in ("add", "sub"):
            kernel = _Sum(first.grid, second.grid, 1 if op.kind == "add" else -1, grid)
        elif op.kind == "mul":
            first_size, second_size = (math.prod(op.at(node).shape or ()) for node in op.operands)
            if first_size < second_size:
                first, second = second, first
            kernel = _Product(first.grid, second.grid, first_size != second_size, grid)
        else:
            return None
        return self.call(kernel, op.node, first.node, second.node)

    def compute_floats(self, layer: Op, codes: Codes | None) -> fx.Node | None:
        return self.layer(layer, codes, None)

    def layer(self, op: Op, codes: Codes | None, output: FixedGrid | None) -> fx.Node | None:
        """The layer's result: as codes if there is an `output` grid, and otherwise as floats."""
        layer: IntegerLayer = op.module
        if layer.weight_zero_point is not None or layer.precision.weight_scheme.group_size:
            return None
        if layer.weight.dtype != torch.int8:
            return None
        source, scale = (op.operands[0], 1.0) if codes is None else (codes.node, codes.grid.scale_value)
        if layer.is_elementwise:
            return self.call(_Gain(layer, scale, output), op.node, source)
        return self.call(_Layer(op, scale, output, self._is_channels_last), op.node, source)
