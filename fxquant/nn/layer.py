"""The one quantized layer: every conv rank, transposed convs and Linear."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxquant.formats import Precision, round_through
from fxquant.graph.layers import Geometry, folded, norm_gain, widened
from fxquant.graph.nodes import Leaf
from fxquant.nn.quantizers import ActivationQuantizer, WeightQuantizer

_LARGEST_BIAS = 2.0**30  # half of int32, which leaves room for the products


class Integers(NamedTuple):
    """A layer as a runtime holds it. `bias` counts `bias_steps`, or is float if those are None."""

    codes: Tensor
    steps: Tensor
    bias: Tensor
    bias_steps: Tensor | None


def _away_from_ties(multipliers: Tensor) -> Tensor:
    """Factors within 0.1% of one that turn each multiplier into a fraction with an odd denominator.

    A runtime rounds `integer sum * multiplier`. That product is then never near a half, so float error cannot
    make the runtime round otherwise than the student, and no such flip can spread through later layers.
    """
    denominators = (multipliers * 1000).ceil() / multipliers
    return denominators / ((denominators / 2).floor() * 2 + 1)


class QuantLayer(Leaf):
    """A layer and the BatchNorm after it, if any, computed from quantized, folded weights.

    The float weights stay the master copy. The norm's statistics are frozen, and its gamma and beta train.
    Channel equalization is applied on the fly: the layer takes `x / input_factors` and gives
    `(y + output_shift) / output_factors`.
    """

    fx_kind = "quant_layer"
    never_writes_buffers = True
    input_factors: Tensor
    output_factors: Tensor

    def __init__(self, layer: Any, norm: nn.Module | None = None, precision: str | Precision = "w8a8") -> None:
        super().__init__()
        self.layer, self.norm = layer, norm
        self.geometry = Geometry.of(layer)
        self.is_helper = False
        """True for a fixed gain per channel that a target's rule added, which is no layer of the model."""
        self.output_shift = 0.0
        self.output_floor: float | None = None
        """Outputs below this are all alike to what follows, so the range need not cover them."""
        rows = folded(layer)[0].detach()
        self.weight_quantizer = WeightQuantizer(rows, Precision.of(precision).weights)
        self.input_grid = Precision.of(precision).activations
        self.register_buffer("input_factors", rows.new_ones(self.geometry.in_channels))
        self.register_buffer("output_factors", rows.new_ones(self.geometry.out_channels))

    @property
    def precision(self) -> Precision:
        return Precision(self.weight_quantizer.grid, self.input_grid)

    @precision.setter
    def precision(self, precision: Precision) -> None:
        self.weight_quantizer.grid, self.input_grid = precision.weights, precision.activations

    def __getattr__(self, name: str) -> Any:
        """`weight`, `out_channels` and the like are the layer's, for code that reads them from its children."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "layer":
                raise
            return getattr(self.layer, name)

    def float_rows(self) -> tuple[Tensor, Tensor]:
        """The weight matrix and bias before any rounding."""
        rows, bias = folded(self.layer, self.norm)
        rows = self.geometry.scale_inputs(rows, self.input_factors) / self.output_factors[:, None]
        return rows, (bias + self.output_shift) / self.output_factors

    def gains(self) -> Tensor:
        """By how much the norm and the output factors stretch each row."""
        return (norm_gain(self.norm) / self.output_factors).abs()

    def integers(self, source: ActivationQuantizer | None, sink: ActivationQuantizer | None = None) -> Integers:
        """`source` quantized the input, and sets the int32 grid of the bias. `sink` will quantize the output."""
        rows, bias = self.float_rows()
        bias = bias + self.weight_quantizer.bias_corrections
        if source is None or not source.enabled or not self.precision.is_integer:
            codes, steps = self.weight_quantizer(rows)
            return Integers(codes, steps, bias, None)
        input_step = source.scale_and_zero_point()[0].detach()
        codes, steps = self.weight_quantizer(rows, bias.detach().abs() / (input_step * _LARGEST_BIAS))
        if sink is not None and sink.enabled:
            steps = steps * _away_from_ties(steps.detach() * input_step / sink.scale_and_zero_point()[0].detach())
        bias_steps = steps.detach() * input_step
        return Integers(codes, steps, round_through(bias / bias_steps), bias_steps)

    def weights(
        self, source: ActivationQuantizer | None = None, sink: ActivationQuantizer | None = None
    ) -> tuple[Tensor, Tensor]:
        """The filters and bias that the layer computes with."""
        if not self.weight_quantizer.enabled:
            rows, bias = self.float_rows()
            return self.geometry.to_filters(rows), bias
        codes, steps, bias, bias_steps = self.integers(source, sink)
        return self.geometry.to_filters(codes * steps[:, None]), bias if bias_steps is None else bias * bias_steps

    def compute(self, x: Tensor, filters: Tensor, bias: Tensor) -> Tensor:
        if self.is_helper:  # one weight per channel, for which a conv kernel is slow
            return torch.addcmul(self.geometry.per_channel(bias), x, self.geometry.per_channel(filters)).to(x.dtype)
        x = self.geometry.pad(x) if self.geometry.pads_first else x
        if x.element_size() < 4 and not torch.is_autocast_enabled(x.device.type):  # half precision cannot hold the grid
            return self.geometry.apply(widened(x), filters, bias).to(x.dtype)
        return self.geometry.apply(x, filters, bias)

    def forward(
        self, x: Tensor, source: ActivationQuantizer | None = None, sink: ActivationQuantizer | None = None
    ) -> Tensor:
        return self.compute(x, *self.weights(source, sink))

    def extra_repr(self) -> str:
        return str(self.precision)
