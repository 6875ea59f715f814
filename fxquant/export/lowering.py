"""Quantizers and layers with their integers fixed. A file format only has to write them.

Lowering swaps a student's activation quantizers for `FixedGrid`s and `DynamicGrid`s, and its convs and Linears for
`IntegerLayer`s. These modules hold numbers and leave all computing to one `Primitives` object. A writer subclasses
`Primitives`, or reads the modules' attributes from the lowered graph.

A *code* is a value as the file stores it. The real value is `(code - zero_point) * scale`.
"""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxquant.errors import ExportError
from fxquant.formats import Float8Format, Format, PairLimit, Precision, Scheme
from fxquant.graph.layers import Geometry
from fxquant.graph.nodes import Leaf
from fxquant.graph.ops import Op
from fxquant.internals.torch import buffer_dict, set_member_dicts
from fxquant.nn import ActivationQuantizer, BlockQuantizer, DynamicQuantizer, QuantLayer
from fxquant.nn.layer import Integers
from fxquant.placement.grids import RUNS_IN_FLOAT
from fxquant.targets.kernel import X86_PAIR_LIMIT


class Primitives:
    """How a file format computes quantization. The defaults need nothing but torch's ordinary operators.

    `prepare`, `rounds_own_input` and `takes_any_rank` are called once for each layer, during lowering. The other
    methods are called whenever the lowered graph runs or is traced. They all return float tensors.
    """

    drops_implied_clips: bool = True
    """Whether to leave out a clip, such as a ReLU, whose work the quantizer after it does."""
    widest_clipping_grid: int = 8
    """A quantizer of more bits than this keeps the clip before it, since OpenVINO strips wider quantizers."""
    joins_siblings: bool = False
    """Whether Linear layers that read one tensor, as Q, K and V do, become one `IntegerLayer`."""
    may_round_float_inputs: bool = False
    """Whether the file may use kernels that round a float input to 8 bits, although the student does not."""
    holds_block_formats: bool = False
    """Whether the file stores MXFP4 and its kin at their own width. Otherwise a student with them is refused."""

    def prepare(self, layer: "IntegerLayer") -> Any:
        """Look at a layer, or replace its tensors, before tracing hides their values. The result is `layer.note`."""

    def rounds_own_input(self, layer: "IntegerLayer") -> bool:
        """Whether the layer's kernel quantizes a dynamic input itself. Then `compute` gets the input unrounded."""
        return False

    def takes_any_rank(self, layer: "IntegerLayer") -> bool:
        """Whether this Linear's kernel takes more than two dimensions. Otherwise `compute` gets a 2-D input."""
        return False

    def round(self, x: Tensor, grid: "FixedGrid") -> Tensor:
        """Round `x` to a fixed grid. Override this in place of `requantize` to read the grid's other attributes."""
        return self.requantize(x, grid.scale, grid.zero_point, grid.grid)

    def requantize(self, x: Tensor, scale: Tensor, zero_point: Tensor, grid: Format) -> Tensor:
        """Quantize `x` to the codes of `grid`, and dequantize it again. `scale` and `zero_point` broadcast over `x`."""
        offset = zero_point.float()
        steps = (x / scale).clamp(grid.lowest - offset, grid.highest - offset)
        return _nearest(grid, steps) * scale

    def dequantize(self, codes: Tensor, scales: Tensor, zero_points: Tensor | None = None, group: int = 0) -> Tensor:
        """The real values of a weight or a bias.

        There is one scale, or one for each index of axis 0. If `group` is not 0, each `group` indices of axis 1 share
        a scale. `zero_points` has the shape of `scales`.
        """

        def spread(values: Tensor) -> Tensor:
            if group:
                return values.repeat_interleave(group, 1)[:, : codes.shape[1]]
            return values.reshape(-1, *[1] * (codes.dim() - 1))

        steps = codes.float()
        if zero_points is not None:
            steps = steps - spread(zero_points.float())
        return steps * spread(scales)

    def compute(self, x: Tensor, layer: "IntegerLayer") -> Tensor:
        """The layer's output, with its bias, before any activation or rounding.

        `x` is float, and lies on `layer.input_grid` if there is one. It is padded already if the geometry `pads_first`.
        """
        group = layer.precision.weight_scheme.group_size or 0
        weight = self.dequantize(layer.weight, layer.weight_scale, layer.weight_zero_point, group)
        bias = layer.bias if layer.bias_scale is None else self.dequantize(layer.bias, layer.bias_scale)
        return layer.geometry.apply(x, weight, bias)


def _storage(grid: Format) -> torch.dtype:
    """The type that holds the format's codes. A format that has none is refused."""
    if grid.storage is None:
        raise ExportError(
            f"a {grid.name} student cannot be exported: neither ONNX nor torch has a type for that format. "
            "fxquant.save keeps it, and fp8_e4m3 and fp8_e5m2 export"
        )
    return grid.storage


def _nearest(grid: Format, steps: Tensor) -> Tensor:
    """As `grid.nearest`, in operators that a file can hold."""
    return steps.to(_storage(grid)).float() if isinstance(grid, Float8Format) else grid.nearest(steps)


def require_held(layer: Op, primitives: Primitives) -> None:
    """Refuse a layer in a block format, unless the file holds those."""
    precision = layer.module.precision
    has_blocks = any(scheme and scheme.scale_format for scheme in (precision.weight_scheme, precision.input_scheme))
    if has_blocks and not primitives.holds_block_formats:
        raise ExportError(
            f"`{layer.name}` is {precision}, and this kind of file has no block formats. "
            "export_onnx writes them for the targets 'onnxruntime' and 'openvino', and fxquant.save keeps them"
        )


class FixedGrid(Leaf):
    """An activation quantizer whose range is final. It takes floats, and gives the nearest floats on its grid."""

    scheme: Scheme
    """`scheme.is_one_grid` says whether one scale serves the whole tensor."""
    grid: Format
    """The format of the codes, with their `bits`, their range from `lowest` to `highest`, and their `storage` type."""
    scale: Tensor
    """The float32 step between codes: a scalar, or one for each channel in a shape that broadcasts over the input."""
    zero_point: Tensor
    """The code that stands for 0.0. It has the shape of `scale` and the type `grid.storage`."""
    scale_value: float
    """`scale` as a Python number, which tracing does not hide. It is meaningful only if `scheme.is_one_grid`."""
    zero_point_value: int
    """`zero_point` as a Python number, on the same terms as `scale_value`."""

    def __init__(self, quantizer: ActivationQuantizer, primitives: Primitives) -> None:
        super().__init__()
        self.scheme = quantizer.scheme
        self.grid = quantizer.grid
        self.primitives = primitives
        scale, zero_point = quantizer.scale_and_zero_point()
        self.scale_value = float(scale.max())
        self.zero_point_value = int(zero_point.max())
        self.register_buffer("scale", scale.float())
        self.register_buffer("zero_point", zero_point.to(_storage(self.grid)))

    def forward(self, x: Tensor) -> Tensor:
        return self.primitives.round(x, self)

    @property
    def is_uint8(self) -> bool:
        """Whether the codes are evenly spaced uint8 with one scale, as in torch's quantized tensors."""
        return self.scheme.is_one_grid and self.grid.is_uniform and self.grid.storage == torch.uint8

    def clips_within(self, bounds: tuple[float, float]) -> list[bool]:
        """For the low bound and for the high one, whether clipping the input to that bound changes no code."""
        zero_point = self.zero_point.float()
        codes = self.grid.snap(torch.tensor(bounds) / self.scale, zero_point) + zero_point
        return (codes == torch.tensor([self.grid.lowest, self.grid.highest])).tolist()


class DynamicGrid(Leaf):
    """An activation quantizer that takes its range from each input, or from each token of it.

    It finds the range with torch's ordinary operators. Then it calls `Primitives.requantize` on the input as a matrix
    `[tokens, channels]`, with a float scale and zero point that are scalars or have the shape `[tokens, 1]`.
    """

    quantizer: DynamicQuantizer
    """The student's quantizer, with its `scheme`, its `grid` and the `axis` of the channels."""

    def __init__(self, quantizer: DynamicQuantizer, primitives: Primitives) -> None:
        super().__init__()
        _storage(quantizer.grid)  # This refuses a format that no file can hold.
        self.quantizer = quantizer
        self.primitives = primitives

    def forward(self, x: Tensor) -> Tensor:
        return self.quantizer(x, self.primitives.requantize)


class BlockGrid(Leaf):
    """An activation quantizer in a block format. It finds the scales and rounds with torch's ordinary operators."""

    def __init__(self, quantizer: BlockQuantizer) -> None:
        super().__init__()
        self.quantizer = quantizer

    def forward(self, x: Tensor) -> Tensor:
        return self.quantizer.rounded(x, partial(self.quantizer.scheme.round, nearest=_nearest))


class IntegerLayer(Leaf):
    """A conv, a transposed conv or a Linear, as codes and scales. BatchNorm and equalization are folded in.

    It takes floats and gives floats. The activation and the output's quantizer are later nodes of the graph.
    """

    never_writes_buffers = True

    name: str
    """The layer's name in the user's model."""
    precision: Precision
    """`precision.weights` is the format of the codes, and `precision.weight_scheme` says which codes share a scale."""
    geometry: Geometry
    """The channels, groups, kernel size, stride, dilation and padding. A Linear has an empty `kernel`."""
    weight: Tensor
    """The codes, `[out_channels, in_channels // groups, *kernel]`, in the `storage` type of their format.

    A transposed conv has this layout too; `geometry.to_weight` gives torch's. Narrow codes are not packed.
    The codes of a block format are float32.
    """
    weight_scale: Tensor
    """Float32: a scalar, or `[out_channels]`. With a `group_size`, it has the shape of `weight`, but for one entry for
    each group along axis 1."""
    weight_zero_point: Tensor | None
    """The code that stands for 0.0, with the shape of `weight_scale` and the type of `weight`.

    It is None if that code is 0. Integer kernels want no zero point, so it is subtracted from the codes wherever their
    type has room for the result.
    """
    bias: Tensor
    """`[out_channels]`, and zeros for a layer without a bias. It is int32 if there is a `bias_scale`, else float32."""
    bias_scale: Tensor | None
    """`weight_scale * input_grid.scale`, so that `bias` adds straight to the integer sums. None for a float bias."""
    input_grid: FixedGrid | None
    """The grid that the input lies on. None if the input is float or dynamic, or has a scale for each channel."""
    output_grid: FixedGrid | None
    """The grid through which alone the output is read, perhaps after a clip. A kernel may round straight to it."""
    note: Any
    """Whatever `Primitives.prepare` returned for this layer, kept for the writer's own use."""
    runs_in_float: bool
    """Whether the input is quantized, and the target nevertheless computes this layer in float."""
    reads_tokens: bool
    """Whether it is a Linear whose input has more than two dimensions."""
    takes_any_rank: bool
    """What `Primitives.takes_any_rank` returned for this layer."""
    has_pair_limit: bool
    """Whether the codes were held to a pair limit, so that they cannot saturate an integer kernel."""
    is_tied: bool
    """Whether an embedding reads these codes too."""
    is_from_model: bool
    """False for a layer that a target's rule added, such as a gain for each channel."""
    is_elementwise: bool
    """Whether the layer only scales and shifts each channel."""

    def __init__(
        self,
        op: Op,
        integers: Integers,
        input_grid: FixedGrid | DynamicGrid | BlockGrid | None,
        output_grid: FixedGrid | None,
        primitives: Primitives,
    ) -> None:
        super().__init__()
        layer: QuantLayer = op.module
        self.name = op.name
        self.precision = layer.precision
        self.geometry = layer.geometry
        self.primitives = primitives
        self.is_from_model = layer.is_from_model
        self.is_elementwise = layer.is_elementwise
        self.is_tied = layer.is_tied
        self.has_pair_limit = layer.weight_quantizer.pair_limit is not None
        self.runs_in_float = bool(input_grid and op.node.meta.get(RUNS_IN_FLOAT))
        self.reads_tokens = not self.geometry.kernel and len(op.shape or ()) > 2
        self.input_grid = input_grid if isinstance(input_grid, FixedGrid) and input_grid.scheme.is_one_grid else None
        # The output grid is not registered as a child, so that its buffers keep their own names in the file.
        vars(self)["output_grid"] = output_grid
        self._register_tensors(layer, integers)
        self.note = primitives.prepare(self)
        self.takes_any_rank = primitives.takes_any_rank(self)

    def _register_tensors(self, layer: QuantLayer, integers: Integers) -> None:
        quantizer = layer.weight_quantizer
        codes, scales, bias, bias_scales = integers

        def as_stored(values: Tensor) -> Tensor:
            if quantizer.scheme.group_size:
                return self.geometry.to_filters(values)
            if layer.has_one_weight_scale:
                return values[0].clone()
            return values

        storage = torch.float32 if quantizer.scheme.scale_format else _storage(quantizer.grid)
        zero_points = quantizer.wts_offsets.round().expand_as(scales)
        has_room_to_subtract = storage.is_signed and quantizer.grid.bits < 8 * storage.itemsize
        needs_zero_points = bool(zero_points.any()) and not has_room_to_subtract
        if needs_zero_points:
            codes = codes + quantizer.zero_points
        self.register_buffer("weight", self.geometry.to_filters(codes).to(storage))
        self.register_buffer("weight_scale", as_stored(scales))
        self.register_buffer("weight_zero_point", as_stored(zero_points).to(storage) if needs_zero_points else None)
        self.register_buffer("bias", bias if bias_scales is None else bias.to(torch.int32))
        self.register_buffer("bias_scale", None if bias_scales is None else as_stored(bias_scales))

    @property
    def sibling_kind(self) -> Any:
        """A key that is equal for layers that can be `joined`, and None for a layer that cannot be."""
        if self.geometry.kernel or self.is_tied or self.output_grid or self.weight_scale.dim() == 0:
            return None
        if self.precision.weight_scheme.has_tensor_scale:  # Each of the layers has its own.
            return None
        return self.precision, self.runs_in_float, self.has_pair_limit, self.input_grid, self.weight_zero_point is None

    @staticmethod
    def joined(layers: list["IntegerLayer"]) -> "IntegerLayer":
        """One Linear whose output channels are those of all the `layers`, in order."""
        buffers: dict[str, Tensor | None] = {}
        for name, first in buffer_dict(layers[0]).items():
            buffers[name] = None if first is None else torch.cat([getattr(layer, name) for layer in layers])
        result = copy.copy(layers[0])
        set_member_dicts(result, buffers=buffers)
        result.geometry = replace(result.geometry, out_channels=len(result.weight))
        return result

    def row_scales(self) -> Tensor:
        """`weight_scale` as `[out_channels]`, even if it is a scalar. The weights must have no `group_size`."""
        return self.weight_scale.expand(len(self.weight)).contiguous()

    def without_groups(self) -> Tensor:
        """The codes of an equal conv with `groups=1`: `[out_channels, in_channels, *kernel]`, zero between groups.

        In torch's layout, a grouped transposed conv has no axis of output channels for its scales to lie along.
        """
        groups = self.geometry.groups
        rows, width, *kernel = self.weight.shape
        dense = self.weight.new_zeros(rows, groups * width, *kernel)
        for index, (part, codes) in enumerate(zip(dense.chunk(groups), self.weight.chunk(groups), strict=True)):
            part[:, index * width : (index + 1) * width] = codes
        return dense

    def float_bias(self) -> Tensor:
        """The real values of the bias, `[out_channels]`."""
        return self.bias if self.bias_scale is None else self.bias * self.bias_scale

    @property
    def is_plain_int8(self) -> bool:
        """Whether it has int8 weights with no zero point, an int32 bias, and an input grid of at most 8 bits."""
        has_integers = self.bias_scale is not None and self.input_grid is not None and self.input_grid.grid.bits <= 8
        return has_integers and self.weight.dtype == torch.int8 and self.weight_zero_point is None

    def suits_torch_kernels(self, weight: Tensor, run: int) -> bool:
        """Whether torch's uint8 kernels compute it exactly on any x86 CPU, if they pair `weight` along `run` columns.

        Depthwise convs are checked too, because FBGEMM's depthwise kernel also adds pairs of products in 16 bits.
        """
        reads_uint8 = self.input_grid is not None and self.input_grid.is_uint8
        if self.is_elementwise or self.geometry.is_transposed or not self.is_plain_int8 or not reads_uint8:
            return False
        first, second = PairLimit(X86_PAIR_LIMIT, run).pairs(weight.movedim(1, -1).flatten(1).int())
        return bool(((first + second).abs() <= X86_PAIR_LIMIT).all())

    def forward(self, x: Tensor) -> Tensor:
        geometry = self.geometry
        if geometry.kernel or x.dim() == 2 or (self.takes_any_rank and x.dim() > 2):
            if geometry.pads_first:
                x = self._on_input_grid(geometry.pad(x))
            return self.primitives.compute(x, self)
        # Integer kernels take a Linear only as a 2-D product.
        rows = self.primitives.compute(self._on_input_grid(x.reshape(-1, geometry.in_channels)), self)
        return rows.reshape(*x.shape[:-1], geometry.out_channels)

    def _on_input_grid(self, x: Tensor) -> Tensor:
        """This changes no value. A runtime picks an integer kernel only if a quantizer stands right before it."""
        return x if self.input_grid is None else self.input_grid(x)
