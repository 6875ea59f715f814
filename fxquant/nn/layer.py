"""The one quantized layer: every conv rank, transposed convs and Linear."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.errors import ConfigError
from fxquant.formats import Precision, Rounded, round_through
from fxquant.graph.layers import Geometry, folded, norm_gain, widened
from fxquant.graph.nodes import Wrapper
from fxquant.graph.shortcuts import Shortcut
from fxquant.graph.state import MANY_WEIGHTS, ROUNDED, is_isolated
from fxquant.internals.torch import buffer_dict, child_dict, has_hooks
from fxquant.nn import absorbed
from fxquant.nn.blocks import BlockRotation
from fxquant.nn.caching import Caching, may_cache
from fxquant.nn.own import OwnWeightQuantizer, require_usable
from fxquant.nn.quantizers import ActivationQuantizer
from fxquant.nn.weights import WeightQuantizer

_LARGEST_BIAS = 2.0**30  # Half of int32's range leaves room for the products that are added to the bias.
_LEAST_PRUNED_SHARE = 0.01  # Weights that were stored in half precision have far fewer zeros.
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


def _scale_of(quantizer: ActivationQuantizer) -> Tensor:
    if torch.compiler.is_compiling():  # An exporter would record each switch of autograd.
        return quantizer.scale_and_zero_point()[0].detach()
    with torch.no_grad():
        return quantizer.scale_and_zero_point()[0].detach()


def is_pruned(weight: Tensor) -> bool:
    """Whether it has more zeros than chance gives. This also finds a mask that was made permanent."""
    zeros = weight.numel() - int(weight.detach().count_nonzero())
    return _LEAST_PRUNED_SHARE * weight.numel() <= zeros < weight.numel()


def _by_row(factors: Tensor, scales: Tensor) -> Tensor:
    """A factor for each row, made to broadcast over scales that may be those of groups."""
    return factors if scales.dim() == 1 else factors[:, None]


class QuantLayer(Wrapper, Caching):
    """A quantized conv or Linear, with the BatchNorm after it folded in, if there is one.

    The float weights stay the master copy, and are rounded when the layer runs. The norm's gamma and beta train, and
    its statistics are frozen unless the layer `is_live`. Channel equalization is applied on the fly: the layer takes
    `x / input_factors` and gives `(y + output_shift) / output_factors`.

    Methods speak of *rows*: the weights as a matrix with one row for each output channel.

    Args:
        layer: a conv of any rank, a transposed conv or a Linear.
        norm: the BatchNorm that follows the layer, or None.
        precision: a name such as `"w8a8"`, or a `Precision`.
    """

    fx_kind, wraps = "quant_layer", "layer"
    never_writes_buffers = True
    is_from_model = True
    """Whether the model has this layer too. Only such a layer counts in reports, and trains."""
    takes_any_input_grid = False
    """Whether it takes an input in any quantization scheme, and so needs no input quantizer of its own."""
    is_elementwise = False
    """Whether it only multiplies and adds by channel, which torch does faster without a conv kernel."""
    is_tied = False
    """Whether an embedding reads its codes too, which must therefore stay the nearest."""
    is_chosen = False
    """Whether the user set its precision, so that only `min_snr_db=NUMBER` may widen it."""
    is_live = False
    """Whether, in train mode, its BatchNorm normalizes by each batch."""
    kept_weights: Tensor
    """Only a pruned layer has this mask, in rows. It holds floats, since averages of weights take in all buffers."""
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
        self.note_norm()
        self.register_buffer("input_factors", rows.new_ones(self.geometry.in_channels))
        self.register_buffer("output_factors", rows.new_ones(self.geometry.out_channels))

    @property
    def precision(self) -> Precision:
        """The schemes of the layer's weights and input."""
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
            raise ConfigError(
                f"groups of {size} weights do not divide the {channels} input channels of {self.layer}; "
                "choose a group size that divides them, or give this layer another precision with overrides="
            )
        self._precision = precision
        quantizer_type = WeightQuantizer if scheme.quantizer is None else OwnWeightQuantizer
        if type(self.weight_quantizer) is not quantizer_type:
            rows = folded(self.layer)[0].detach()
            self.weight_quantizer = quantizer_type(rows, scheme, self.weight_quantizer.pair_limit).train(self.training)
            self.note_norm()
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
        """Whether `output_shift` adds anything to the output."""
        return isinstance(self.output_shift, Tensor) or bool(self.output_shift)

    def shift_outputs(self, shifts: Tensor) -> None:
        """Add a number to each output channel."""
        shifts = shifts + self.output_shift
        del self.output_shift  # It may be a plain number so far, whose name a buffer could not take.
        self.register_buffer("output_shift", shifts)

    @property
    def rotation(self) -> BlockRotation | None:
        """A copy of the module through which the layer's input has passed, ahead of any `input_factors`."""
        return child_dict(self).get("input_rotation")

    def float_rows(self, row_gains: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The weight matrix and bias before any rounding. `row_gains` go into the matrix in place of the norm's."""
        rows, bias = folded(self.layer, self.norm, row_gains)
        rows = self._without_pruned(rows)
        if self.rotation:
            rows, bias = self.rotation.absorbed(self.geometry, rows, bias)
        if self.is_shifted:
            bias = bias + self.output_shift
        return self._equalized(rows), bias / self.output_factors

    def _equalized(self, rows: Tensor) -> Tensor:
        rows, factors = self.geometry.scale_inputs(rows, self.input_factors), self.output_factors.unsqueeze(1)
        return rows / factors if rows.requires_grad else rows.div_(factors)  # Autograd copies a view to write to it.

    def keep_zeros(self) -> None:
        """From now on, the weights that are zero stay zero. A layer of only zeros counts as untrained, and is free."""
        is_kept = self.geometry.to_rows(self.layer.weight.detach()) != 0
        if is_kept.any() and not is_kept.all():
            self.register_buffer("kept_weights", is_kept.to(self.layer.weight.dtype))

    def pruned(self) -> Tensor | None:
        """Which weights of its rows must stay zero. It is None if the layer is not pruned."""
        kept = buffer_dict(self).get("kept_weights")
        return None if kept is None else kept == 0

    def _without_pruned(self, rows: Tensor) -> Tensor:
        pruned = self.pruned()
        return rows if pruned is None else rows.masked_fill(pruned, 0)

    @property
    def is_frozen(self) -> bool:
        """Whether all the float parameters of the layer and of its norm have `requires_grad=False`."""
        modules = [self.layer] if self.norm is None else [self.layer, self.norm]
        return not any(x.requires_grad for module in modules for x in module.parameters(recurse=False))

    @property
    def follows_norm(self) -> bool:
        """Whether each row has free scales of its own, which can take up a change of the norm's gain."""
        scheme = self.weight_quantizer.scheme
        is_free = scheme.per != "tensor" and scheme.takes_any_scale
        return is_free and not self.rotation and self._snapshot is not None

    @property
    def can_go_live(self) -> bool:
        """Whether `live_norms` can make the layer's BatchNorm use each batch's statistics."""
        return self.follows_norm and absorbed.can_measure(self.norm)

    @property
    def _snapshot(self) -> Any:
        return buffer_dict(self.weight_quantizer).get(absorbed.SNAPSHOT)

    @torch.no_grad()
    def note_norm(self) -> None:
        """Record the norm's present statistics and gamma as those that the weight scales were fitted with."""
        if self.norm is None:
            return
        absorbed.give_momentum(self.norm)
        if self._snapshot is None:
            self.weight_quantizer.register_buffer(absorbed.SNAPSHOT, absorbed.snapshot_of(self.norm))
        else:
            self._snapshot.copy_(absorbed.snapshot_of(self.norm))

    @torch.no_grad()
    def refold(self) -> None:
        """Move the norm's drift into the quantizer's own scales, so that these fit `float_rows` again."""
        _, _, drift = self.rows_to_round()
        if drift is not None:
            quantizer = self.weight_quantizer
            quantizer.base_steps.mul_(_by_row(drift, quantizer.base_steps))
            quantizer.bias_corrections.mul_(drift)
            self.note_norm()

    def rows_to_round(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The rows that the weight quantizer gets, the float bias, and a factor on each row's scale, if any."""
        if not self.follows_norm:
            return *self.float_rows(), None
        gains = absorbed.gains_since(self._snapshot, self.norm)
        return *self.float_rows(gains.rounded), gains.drift

    def gains(self) -> Tensor:
        """With `scales_before_norm`, the factor that folding the norm puts on each row's scale. Otherwise ones."""
        gains = (norm_gain(self.norm) / self.output_factors).abs()
        return gains.where((gains > 1e-12) & self.scales_before_norm, 1)

    def without_gains(self, rows: Tensor) -> Tensor:
        """The rows that the scheme's scales are fitted to. `with_gains` takes those scales back to `rows`."""
        return rows / self.gains()[:, None] if self.scales_before_norm else rows

    def with_gains(self, scales: Tensor) -> Tensor:
        """The scales of the folded rows, from scales that were fitted to `without_gains(rows)`."""
        return scales * self.gains()[:, None] if self.scales_before_norm else scales

    def output_without_gains(self, y: Tensor) -> Tensor:
        """What the layer would give in place of `y`, if its rows and its bias were divided by their gains."""
        return y / self.geometry.per_channel(self.gains()) if self.scales_before_norm else y

    @torch.no_grad()
    def store(self, rounded: Rounded) -> None:
        """From now on compute with these weights, which are given as rows. The master weights stay as they are."""
        quantizer = self.weight_quantizer
        self.note_norm()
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
        """The layer's codes, scales and bias, as a runtime holds them.

        `source` quantized the input, and sets the scale of the int32 bias. `sink` will quantize the output.
        """
        rows, bias, drift = self.rows_to_round()
        corrections = self.weight_quantizer.bias_corrections
        bias = bias + (corrections if drift is None else corrections * drift)
        if source is None or not source.enabled or not self.precision.is_integer:
            codes, scales = self._rounded(rows, drift)
            return Integers(codes, scales, bias, None)
        input_scale = _scale_of(source)
        smallest_scales = bias.detach().abs() / (input_scale * _LARGEST_BIAS)
        codes, scales = self._rounded(rows, drift, smallest_scales)
        if sink is not None and sink.enabled and self.weight_quantizer.scheme.takes_any_scale:
            output_scale = _scale_of(sink)
            scales = scales * _away_from_ties(scales.detach() * input_scale / output_scale)
        bias_scales = scales.detach() * input_scale
        return Integers(codes, scales, round_through(bias / bias_scales), bias_scales)

    def _rounded(self, rows: Tensor, drift: Tensor | None, smallest: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The codes and the scales. `rows` may be overwritten."""
        if drift is not None and smallest is not None:
            smallest = smallest / drift.detach()
        codes, scales = self.weight_quantizer(rows, smallest, may_overwrite=True)
        return self._without_pruned(codes), scales if drift is None else scales * _by_row(drift, scales)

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

    def _rounded_weights(self, x: Tensor, *quantizers: ActivationQuantizer | None) -> tuple[Tensor, Tensor]:
        """As `weights`, but kept from an earlier call if possible. For a small input, rounding is most of the work."""
        if torch.compiler.is_dynamo_compiling():  # In torch 2.11 it cannot read a context variable.
            return self.weights(*quantizers)
        kept = (ROUNDED.get() or {}).get(self)
        if kept is not None:
            if quantizers not in kept:
                kept[quantizers] = self.weights(*quantizers)
            return kept[quantizers]
        # fxquant's own jobs say when to keep weights, so that a cache never adds to their peak memory.
        if self.training or not may_cache(x) or is_isolated() or has_hooks(child_dict(self)["weight_quantizer"]):
            return self.weights(*quantizers)
        return self.cached(self.weights, *quantizers)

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
        """The conv or the matrix product of `x` with these weights and this bias."""
        if self.geometry.pads_first:
            x = self.geometry.pad(x)
        if x.element_size() < 4 and not torch.is_autocast_enabled(x.device.type):
            # Half precision cannot hold the values of the grid.
            return self.geometry.apply(widened(x), filters, bias, allows_tf32=self.training).to(x.dtype)
        return self.geometry.apply(x, filters, bias, allows_tf32=self.training)

    def forward(
        self, x: Tensor, source: ActivationQuantizer | None = None, sink: ActivationQuantizer | None = None
    ) -> Tensor:
        """`source` is the quantizer that rounded `x`, and `sink` is the quantizer that will round the result."""
        children = child_dict(self)  # Fetching a child as an attribute takes longer than a small layer does.
        norm = children.get("norm")
        if norm is not None and norm.training:
            was_reset = absorbed.was_reset(norm)
            if (self.is_live or was_reset) and self.can_go_live:
                return self._by_batch(x)
            if was_reset:  # Other statistics would take these weights off their grid.
                absorbed.restore_statistics(norm, self._snapshot)
        if children["weight_quantizer"].enabled:
            return self.compute(x, *self._rounded_weights(x, source, sink))
        if self.computes_from_master(x):
            return self.from_master(x)
        return self.compute(x, *self.weights())

    def shortcut(
        self, source: ActivationQuantizer | None = None, sink: ActivationQuantizer | None = None
    ) -> Shortcut | None:
        """The layer with its cached weights, for a graph in eval mode."""
        if self.norm is not None and self.norm.training:
            return None
        return self._shortcut(lambda weights: self._bound_to(*weights), source, sink)

    def _bound_to(self, filters: Tensor, bias: Tensor) -> Callable[[Tensor], Tensor]:
        """`compute` for float32 on the CPU."""
        if self.geometry.pads_first:
            return lambda x: self.compute(x, filters, bias)
        function, arguments = self.geometry.torch_call(filters, bias)
        return lambda x: function(x, *arguments)

    def _by_batch(self, x: Tensor) -> Tensor:
        """The layer with its rounded weights unfolded again, and then its norm in train mode."""
        norm: Any = self.norm
        quantizer = self.weight_quantizer
        rows, bias = folded(self.layer)
        rows = self._without_pruned(rows)
        if quantizer.enabled:
            with torch.no_grad():
                gain = absorbed.gains_since(self._snapshot, norm).rounded
                # The running mean takes over the work of these corrections, as fast as it forgets its past.
                quantizer.bias_corrections.mul_(0 if norm.momentum is None else 1 - norm.momentum)
            codes, scales = self._rounded(self._equalized(rows * gain[:, None]), None)
            unfolding = self.output_factors / gain.masked_fill(gain == 0, 1)
            rows = codes * quantizer.by_column(scales * _by_row(unfolding, scales))
        else:
            rows = self._equalized(rows) * self.output_factors[:, None]
        y = self.compute(x, self.geometry.to_filters(rows), bias)
        return absorbed.normalized(norm, y, self.output_shift, self.output_factors)

    def extra_repr(self) -> str:
        return str(self.precision)
