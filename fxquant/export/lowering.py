"""Quantizers and layers with their integers fixed. A file format only has to write them."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fxquant.errors import ExportError
from fxquant.formats import Float8Format, Format, PairLimit
from fxquant.graph.nodes import Leaf
from fxquant.graph.ops import Op
from fxquant.nn import (
    ActivationQuantizer,
    DynamicQuantizer,
)
from fxquant.nn.layer import Integers
from fxquant.placement.grids import RUNS_IN_FLOAT


class Primitives:
    """How a file spells quantization. These spellings need nothing but torch's ordinary operators."""

    drops_implied_clips = True
    """Whether to leave out a clip, such as a ReLU, whose work the quantizer after it does."""
    widest_clipping_grid = 8
    """In bits. OpenVINO strips wider quantizers."""

    joins_siblings = False
    """Whether Linear layers that read one tensor become one product."""
    rounds_more = False
    """Whether it may use kernels that round a float input to 8 bits, which the student does not."""

    def prepare(self, layer: "IntegerLayer") -> Any:
        """Look at a layer before tracing hides its values. The result becomes its `note`."""

    def rounds_own_input(self, layer: "IntegerLayer") -> bool:
        """Whether its kernel finds the scale of a dynamic input, so that it takes the input unrounded."""
        return False

    def takes_any_rank(self, layer: "IntegerLayer") -> bool:
        """Whether a Linear's kernel needs no 2-D input."""
        return False

    def round(self, x: Tensor, grid: "FixedGrid") -> Tensor:
        """For a file that needs more of a grid than `requantize` is given, such as its scale as a number."""
        return self.requantize(x, grid.scale, grid.zero_point, grid.grid)

    def requantize(self, x: Tensor, scale: Tensor, zero_point: Tensor, grid: Format) -> Tensor:
        offset = zero_point.float()
        steps = (x / scale).clamp(grid.lowest - offset, grid.highest - offset)
        return (steps.to(_storage(grid)).float() if isinstance(grid, Float8Format) else grid.nearest(steps)) * scale

    def dequantize(self, codes: Tensor, scales: Tensor, zero_points: Tensor | None = None, group: int = 0) -> Tensor:
        """There is one scale, one for each row, or one for each `group` along axis 1."""

        def spread(values: Tensor) -> Tensor:
            if group:
                return values.repeat_interleave(group, 1)[:, : codes.shape[1]]
            return values.reshape(-1, *[1] * (codes.dim() - 1))

        return (codes.float() if zero_points is None else codes.float() - spread(zero_points.float())) * spread(scales)

    def compute(self, x: Tensor, layer: "IntegerLayer") -> Tensor:
        group = layer.precision.weight_scheme.group_size or 0
        weight = self.dequantize(layer.weight, layer.weight_scale, layer.weight_zero_point, group)
        bias = layer.bias if layer.bias_scale is None else self.dequantize(layer.bias, layer.bias_scale)
        return layer.geometry.apply(x, weight, bias)


def _storage(grid: Format) -> torch.dtype:
    if grid.storage is None:
        raise ExportError(
            f"a {grid.name} student cannot be exported: neither ONNX nor torch has a type for that format. "
            "fxquant.save keeps it, and fp8_e4m3 and fp8_e5m2 export"
        )
    return grid.storage


class FixedGrid(Leaf):
    """An activation quantizer whose range is final."""

    scale: Tensor
    zero_point: Tensor

    def __init__(self, quantizer: ActivationQuantizer, primitives: Primitives) -> None:
        super().__init__()
        self.scheme, self.grid, self.primitives = quantizer.scheme, quantizer.grid, primitives
        scale, zero_point = quantizer.scale_and_zero_point()
        self.plain_scale, self.plain_zero = float(scale.max()), int(zero_point.max())
        """The buffers as numbers, where there is one of each."""
        self.register_buffer("scale", scale.float())
        self.register_buffer("zero_point", zero_point.to(_storage(self.grid)))

    def forward(self, x: Tensor) -> Tensor:
        return self.primitives.round(x, self)

    @property
    def is_uint8(self) -> bool:
        """Whether torch's quantized tensors hold it."""
        return self.scheme.is_one_grid and self.grid.is_uniform and self.grid.storage == torch.uint8

    def clips_within(self, bounds: tuple[float, float]) -> list[bool]:
        """For each of the bounds, whether clipping to it beforehand changes no code."""
        zero_point = self.zero_point.float()
        codes = self.grid.snap(torch.tensor(bounds) / self.scale, zero_point) + zero_point
        return (codes == torch.tensor([self.grid.lowest, self.grid.highest])).tolist()


class DynamicGrid(Leaf):
    def __init__(self, quantizer: DynamicQuantizer, primitives: Primitives) -> None:
        super().__init__()
        _storage(quantizer.grid)
        self.quantizer, self.primitives = quantizer, primitives

    def forward(self, x: Tensor) -> Tensor:
        return self.quantizer(x, self.primitives.requantize)


class IntegerLayer(Leaf):
    """Weights in their storage type, and an int32 bias if the input is an integer too.

    The codes are counted from zero wherever the type holds them so, since integer kernels want no zero point.
    """

    never_writes_buffers = True
    weight: Tensor
    weight_scale: Tensor
    weight_zero_point: Tensor | None
    bias: Tensor
    bias_scale: Tensor | None

    def __init__(self, op: Op, integers: Integers, grid: Any, output: Any, primitives: Primitives) -> None:
        super().__init__()
        layer, self.name, self.precision = op.module, op.name, op.module.precision
        quantizer, (codes, scales, bias, bias_scales) = layer.weight_quantizer, integers
        self.geometry, self.is_helper, self.primitives = layer.geometry, layer.is_helper, primitives
        self.runs_in_float = bool(grid and op.node.meta.get(RUNS_IN_FLOAT))
        self.reads_tokens = not self.geometry.kernel and len(op.shape or ()) > 2
        self.input_grid = grid if isinstance(grid, FixedGrid) and grid.scheme.is_one_grid else None
        self.is_tied, self.takes_pairs = layer.is_tied, quantizer.pair_limit is not None
        """Whether its codes were kept from saturating an integer kernel."""
        self.output_grid: FixedGrid | None
        """The grid through which alone its output is read, perhaps after a clip."""
        vars(self).update(output_grid=output)  # no child, so that its buffers keep their names

        def as_stored(values: Tensor) -> Tensor:
            if quantizer.scheme.group_size:
                return self.geometry.to_filters(values)
            return values[0].clone() if quantizer.scheme.per == "tensor" and not layer.scales_before_norm else values

        storage, zero_points = _storage(quantizer.grid), quantizer.wts_offsets.round().expand_as(scales)
        needs_zero_points = zero_points.any() and not (storage.is_signed and quantizer.grid.bits < 8 * storage.itemsize)
        codes = codes + quantizer.zero_points if needs_zero_points else codes
        self.register_buffer("weight", self.geometry.to_filters(codes).to(storage))
        self.register_buffer("weight_scale", as_stored(scales))
        self.register_buffer("weight_zero_point", as_stored(zero_points).to(storage) if needs_zero_points else None)
        self.register_buffer("bias", bias if bias_scales is None else bias.to(torch.int32))
        self.register_buffer("bias_scale", None if bias_scales is None else as_stored(bias_scales))
        self.note, self.takes_any_rank = primitives.prepare(self), primitives.takes_any_rank(self)

    @property
    def sibling_kind(self) -> Any:
        """Equal for layers that can be `joined`, and None for one that cannot."""
        is_plain = not (self.geometry.kernel or self.is_tied or self.output_grid) and self.weight_scale.dim()
        kind = self.precision, self.runs_in_float, self.takes_pairs, self.input_grid, self.weight_zero_point is None
        return kind if is_plain else None

    @staticmethod
    def joined(layers: list["IntegerLayer"]) -> "IntegerLayer":
        result = copy.copy(layers[0])
        parts = {name: [layer._buffers[name] for layer in layers] for name in result._buffers}
        result._buffers = {name: None if same[0] is None else torch.cat(same) for name, same in parts.items()}  # type: ignore[arg-type]
        result.geometry = replace(result.geometry, out_channels=len(result.weight))
        return result

    def row_scales(self) -> Tensor:
        return self.weight_scale.expand(len(self.weight)).contiguous()

    def without_groups(self) -> Tensor:
        """The codes as those of a layer with one group. A transposed conv has no other axis for its scales."""
        groups, (rows, width, *kernel) = self.geometry.groups, self.weight.shape
        dense = self.weight.new_zeros(rows, groups * width, *kernel)
        for index, (part, block) in enumerate(zip(dense.chunk(groups), self.weight.chunk(groups), strict=True)):
            part[:, index * width : (index + 1) * width] = block
        return dense

    def float_bias(self) -> Tensor:
        return self.bias if self.bias_scale is None else self.bias * self.bias_scale

    @property
    def is_plain_int8(self) -> bool:
        """Whether it is int8 weights with no zero point, on integers of at most 8 bits."""
        has_integers = self.bias_scale is not None and self.input_grid is not None and self.input_grid.grid.bits <= 8
        return has_integers and self.weight.dtype == torch.int8 and self.weight_zero_point is None

    def suits_torch_kernels(self, weight: Tensor, run: int) -> bool:
        """Whether torch's uint8 kernels compute it exactly on any x86 CPU, if they pair `weight` along `run` columns.

        Unlike ONNX Runtime's and oneDNN's, FBGEMM's depthwise kernel adds pairs too.
        """
        grid = self.input_grid
        if self.is_helper or self.geometry.is_transposed or not (self.is_plain_int8 and grid and grid.is_uint8):
            return False
        first, second = PairLimit(128, run).pairs(weight.movedim(1, -1).flatten(1).int())
        return bool(((first + second).abs() <= 128).all())

    def forward(self, x: Tensor) -> Tensor:
        geometry = self.geometry
        if geometry.kernel or x.dim() == 2 or (self.takes_any_rank and x.dim() > 2):
            return self.primitives.compute(self._on_grid(geometry.pad(x)) if geometry.pads_first else x, self)
        # Integer kernels take a Linear only as a 2-D product.
        rows = self.primitives.compute(self._on_grid(x.reshape(-1, geometry.in_channels)), self)
        return rows.reshape(*x.shape[:-1], geometry.out_channels)

    def _on_grid(self, x: Tensor) -> Tensor:
        return x if self.input_grid is None else self.input_grid(x)
