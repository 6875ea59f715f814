"""The one quantized layer: every conv rank, transposed convs and Linear."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.errors import ConfigError
from fxquant.formats import Precision, Rounded, round_through
from fxquant.graph.layers import Geometry, folded, norm_gain, widened
from fxquant.graph.nodes import Leaf, Wrapper
from fxquant.graph.state import MANY_WEIGHTS, ROUNDED
from fxquant.nn.blocks import BlockRotation
from fxquant.nn.own import OwnWeightQuantizer, require_usable
from fxquant.nn.quantizers import ActivationQuantizer
from fxquant.nn.weights import WeightQuantizer

_LARGEST_BIAS = 2.0**30  # Half of int32's range leaves room for the products that are added to the bias.
_LEAST_DENOMINATOR = 1000  # A multiplier's denominator is at least this, so that it moves by at most 0.1%.


class Integers(NamedTuple):
    """A layer as a runtime holds it. `bias` counts `bias_scales`, or is float if those are None."""

    codes: Tensor
    scales: Tensor
    bias: Tensor
    bias_scales: Tensor | None


def _away_from_ties(multipliers: Tensor) -> Tensor:
    """Factors within 0.1% of one that turn each multiplier into a fraction with an odd denominator.

    A runtime rounds `integer sum * multiplier`. That product is then never near a half, so float error cannot
    make the runtime round otherwise than the student, and no such flip can spread through later layers.
    """
    denominators = (multipliers * _LEAST_DENOMINATOR).ceil() / multipliers
    return denominators / ((denominators / 2).floor() * 2 + 1)


class QuantLayer(Wrapper, Leaf):
    """A layer and the BatchNorm after it, if any, computed from quantized, folded weights.

    The float weights stay the master copy. The norm's statistics are frozen, and its gamma and beta train.
    Channel equalization is applied on the fly: the layer takes `x / input_factors` and gives
    `(y + output_shift) / output_factors`.
    """

    fx_kind, wraps = "quant_layer", "layer"
    never_writes_buffers = True
    is_from_model = True
    """Whether the model has this layer too. Only such a layer counts in reports, and trains."""
    takes_any_input_grid = False
    """Whether it reads its input on the grid where that lies, and so needs no quantizer of its own scheme."""
    is_elementwise = False
    """Whether it only multiplies and adds by channel, which torch does faster without a conv kernel."""
    is_tied = False
    """Whether an embedding reads its codes too, which must therefore stay the nearest."""
    is_chosen = False
    """Whether the user set its precision, so that only `min_snr_db=NUMBER` may widen it."""
    input_factors: Tensor
    output_factors: Tensor

    def __init__(self, layer: Any, norm: nn.Module | None = None, precision: str | Precision = "w8a8") -> None:
        super().__init__()
        self.layer = layer
        self.norm = norm
        self.geometry = Geometry.of(layer)
        self.scales_before_norm = False
        """Whether, as in AMCT, the scheme's scale belongs to the weights before the norm, which stretches it by row."""
        self.output_shift: Any = 0.0
        self.output_floor: float | None = None
        """Outputs below this are all alike to what follows, so the range need not cover them."""
        rows = folded(layer)[0].detach()
        self.weight_quantizer = WeightQuantizer(rows, Precision.of(precision).weights)
        self.precision = Precision.of(precision)
        self.register_buffer("input_factors", rows.new_ones(self.geometry.in_channels))
        self.register_buffer("output_factors", rows.new_ones(self.geometry.out_channels))

    @property
    def precision(self) -> Precision:
        return self._precision

    @precision.setter
    def precision(self, precision: Precision) -> None:
        precision = precision.with_blocks_for(self.geometry)
        scheme = precision.weight_scheme
        for each in filter(None, (scheme, precision.input_scheme)):
            require_usable(each)
        size = None if scheme.scale_format else scheme.group_size
        channels = self.geometry.in_channels // self.geometry.groups
        if size and channels < size:
            precision = replace(precision, weights=replace(scheme, per="channel"))
        elif size and channels % size and math.prod(self.geometry.kernel) > 1:
            raise ConfigError(f"groups of {size} weights do not divide the {channels} input channels of {self.layer}")
        self._precision = precision
        quantizer_type = WeightQuantizer if scheme.quantizer is None else OwnWeightQuantizer
        if type(self.weight_quantizer) is not quantizer_type:
            rows = folded(self.layer)[0].detach()
            self.weight_quantizer = quantizer_type(rows, scheme, self.weight_quantizer.pair_limit).train(self.training)
        self.weight_quantizer.use(precision.weight_scheme)

    def share_scale_before_norm(self) -> None:
        """As in AMCT, give the weights one symmetric scale before the norm is folded in."""
        shared = replace(self.weight_quantizer.scheme, per="tensor", symmetric=True)
        self.precision = replace(self.precision, weights=shared)
        self.scales_before_norm = True

    @property
    def has_one_weight_scale(self) -> bool:
        """Whether all rows of the folded weights share a scale, so that a file stores one number."""
        return self.weight_quantizer.scheme.per == "tensor" and not self.scales_before_norm

    @property
    def is_shifted(self) -> bool:
        return isinstance(self.output_shift, Tensor) or bool(self.output_shift)

    def shift_outputs(self, shifts: Tensor) -> None:
        """Add a number to each output channel."""
        shifts = shifts + self.output_shift
        del self.output_shift  # It may be a plain number so far, whose name a buffer could not take.
        self.register_buffer("output_shift", shifts)

    @property
    def rotation(self) -> BlockRotation | None:
        """A copy of the module through which the layer's input has passed, ahead of any `input_factors`."""
        return getattr(self, "input_rotation", None)

    def float_rows(self) -> tuple[Tensor, Tensor]:
        """The weight matrix and bias before any rounding."""
        rows, bias = folded(self.layer, self.norm)
        if self.rotation:
            rows, bias = self.rotation.absorbed(self.geometry, rows, bias)
        rows = self.geometry.scale_inputs(rows, self.input_factors).div_(self.output_factors[:, None])
        return rows, (bias + self.output_shift) / self.output_factors

    def gains(self) -> Tensor:
        """By how much each row's scale exceeds the one that its scheme speaks of."""
        gains = (norm_gain(self.norm) / self.output_factors).abs()
        return gains.where((gains > 1e-12) & self.scales_before_norm, 1)

    def without_gains(self, rows: Tensor) -> Tensor:
        """The rows that the scheme's scales are fitted to. `with_gains` takes those scales back to `rows`."""
        return rows / self.gains()[:, None] if self.scales_before_norm else rows

    def with_gains(self, scales: Tensor) -> Tensor:
        return scales * self.gains()[:, None] if self.scales_before_norm else scales

    def output_without_gains(self, y: Tensor) -> Tensor:
        """What the layer would give in place of `y`, if its rows and its bias were divided by their gains."""
        return y / self.geometry.per_channel(self.gains()) if self.scales_before_norm else y

    @torch.no_grad()
    def store(self, rounded: Rounded) -> None:
        """From now on compute with these weights, which are given as rows. The master weights stay as they are."""
        quantizer = self.weight_quantizer
        rows, bias = self.float_rows()
        size = quantizer.scheme.group_size or rows.shape[1]

        def by_group(values: Tensor) -> Tensor:
            return values.expand_as(rows)[:, ::size].reshape_as(quantizer.base_steps)

        quantizer.base_steps.copy_(by_group(rounded.scales))
        quantizer.wts_scales.fill_(1)
        quantizer.wts_offsets.copy_(by_group(rounded.zero_points)[: len(quantizer.wts_offsets)])
        quantizer.corrections.copy_(torch.sub(rounded.codes, rows.div_(rounded.scales), out=rows))
        quantizer.bias_corrections.copy_(rounded.bias - bias)
        if isinstance(quantizer, OwnWeightQuantizer):
            quantizer.start_from(self.float_rows()[0])
        quantizer.enabled = True

    @property
    def takes_solved_weights(self) -> bool:
        """Whether a solver may choose its codes. Otherwise a solver only corrects its bias."""
        quantizer = self.weight_quantizer
        return not self.is_tied and (not isinstance(quantizer, OwnWeightQuantizer) or quantizer.keeps_solutions())

    def integers(self, source: ActivationQuantizer | None, sink: ActivationQuantizer | None = None) -> Integers:
        """`source` quantized the input, and sets the int32 grid of the bias. `sink` will quantize the output."""
        rows, bias = self.float_rows()
        bias = bias + self.weight_quantizer.bias_corrections
        if source is None or not source.enabled or not self.precision.is_integer:
            codes, scales = self.weight_quantizer(rows, may_overwrite=True)
            return Integers(codes, scales, bias, None)
        input_scale = source.scale_and_zero_point()[0].detach()
        smallest_scales = bias.detach().abs() / (input_scale * _LARGEST_BIAS)
        codes, scales = self.weight_quantizer(rows, smallest_scales, may_overwrite=True)
        if sink is not None and sink.enabled and self.weight_quantizer.scheme.takes_any_scale:
            output_scale = sink.scale_and_zero_point()[0].detach()
            scales = scales * _away_from_ties(scales.detach() * input_scale / output_scale)
        bias_scales = scales.detach() * input_scale
        return Integers(codes, scales, round_through(bias / bias_scales), bias_scales)

    def weights(
        self, source: ActivationQuantizer | None = None, sink: ActivationQuantizer | None = None
    ) -> tuple[Tensor, Tensor]:
        """The filters and bias that the layer computes with."""
        if not self.weight_quantizer.enabled:
            rows, bias = self.float_rows()
            return self.geometry.to_filters(rows), bias
        codes, scales, bias, bias_scales = self.integers(source, sink)
        steps = self.weight_quantizer.by_column(scales)
        rows = codes * steps if codes.requires_grad else codes.mul_(steps)
        if bias_scales is not None:
            bias = bias * bias_scales
        return self.geometry.to_filters(rows), bias

    def _weights_once(self, *quantizers: ActivationQuantizer | None) -> tuple[Tensor, Tensor]:
        """As `weights`, but kept inside `rounding_once`. For a small input, rounding is most of the work."""
        kept = (ROUNDED.get() or {}).get(self)
        if kept is None or not self.weight_quantizer.enabled:
            return self.weights(*quantizers)
        if quantizers not in kept:
            kept[quantizers] = self.weights(*quantizers)
        return kept[quantizers]

    def computes_from_master(self, x: Tensor) -> bool:
        """Whether, in float, scaling its input and output is less work than scaling its weights."""
        is_plain_linear = not self.geometry.kernel and self.norm is None
        is_float32 = x.dtype == self.layer.weight.dtype == torch.float32
        return is_plain_linear and is_float32 and self.layer.weight.numel() >= MANY_WEIGHTS

    def from_master(self, x: Tensor) -> Tensor:
        """The float result of a Linear, computed without a copy of its weights."""
        x = x * self.input_factors
        if self.rotation:
            x = self.rotation.undo(x)
        y = F.linear(x, self.layer.weight, self.layer.bias)
        # A compiler cannot branch on the values of the factors.
        if self.is_shifted or torch.compiler.is_compiling() or (self.output_factors != 1).any():
            return (y + self.output_shift) / self.output_factors
        return y

    def compute(self, x: Tensor, filters: Tensor, bias: Tensor) -> Tensor:
        if self.geometry.pads_first:
            x = self.geometry.pad(x)
        if x.element_size() < 4 and not torch.is_autocast_enabled(x.device.type):
            # Half precision cannot hold the values of the grid.
            return self.geometry.apply(widened(x), filters, bias).to(x.dtype)
        return self.geometry.apply(x, filters, bias)

    def forward(
        self, x: Tensor, source: ActivationQuantizer | None = None, sink: ActivationQuantizer | None = None
    ) -> Tensor:
        if not self.weight_quantizer.enabled and self.computes_from_master(x):
            return self.from_master(x)
        return self.compute(x, *self._weights_once(source, sink))

    def extra_repr(self) -> str:
        return str(self.precision)
