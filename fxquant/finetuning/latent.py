"""The form in which a quantized layer trains: latent weights in units of its grid's steps, a gain and a shift.

A `QuantLayer` folds, equalizes and corrects its master weights on every call. This form does that once at the start,
and undoes it at the end, which halves the time of a small net's step.
"""

from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.formats import Rounded, round_through
from fxquant.graph.layers import norm_gain
from fxquant.graph.module import Captured
from fxquant.graph.ops import all_ops
from fxquant.nn import ActivationQuantizer, QuantLayer, WeightQuantizer

_NEAR_THE_EDGE = 0.45  # A latent weight starts at most so many steps from its code.
_MARGIN = 0.1  # In steps beyond the ends of the grid. What a weight learns out there is lost when it is fixed.
_RANGE_IN_DEVIATIONS = 6  # An activation's range spans about so many standard deviations.
_LEAST_DEVIATION = 1e-12
_EPSILON = 1e-5


def latent_layers(student: Captured, freedom: float) -> list["LatentLayer"]:
    """A form for each layer that can have one. Frozen and shared weights, and a user's quantizers, stay as they are."""
    holders = Counter(x for module in student.modules() for x in module.parameters(recurse=False))
    sources: dict[QuantLayer, Any] = {}
    for op in all_ops(student):
        layer = op.module
        if type(layer) is not QuantLayer or type(layer.weight_quantizer) is not WeightQuantizer:
            continue
        weight = layer.layer.weight
        if layer.weight_quantizer.enabled and weight.requires_grad and holders[weight] == 1 and not layer.is_tied:
            source: Any = op.node.args[1] if len(op.node.args) > 1 else op.node.kwargs.get("source")
            sources.setdefault(layer, source and op.graph.get_submodule(source.target))
    with torch.no_grad():
        return [LatentLayer(layer, source, freedom) for layer, source in sources.items()]


class LatentLayer(nn.Module):
    """It computes `shift + gain * standardized(x @ (round(latent) * steps))` for each output channel.

    In train mode it standardizes by the batch, as a BatchNorm does, and otherwise by its running statistics.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, layer: QuantLayer, source: ActivationQuantizer | None, freedom: float) -> None:
        super().__init__()
        self._layer = (layer,)  # The tuple keeps the layer from becoming a child module.
        quantizer = layer.weight_quantizer
        self.geometry, self.grid, self.pair_limit = layer.geometry, quantizer.grid, quantizer.binding_pair_limit
        self.zero_points, self.pruned = quantizer.zero_points, layer.pruned()
        self.gap = (self.grid.highest - self.grid.lowest) / (2**self.grid.bits - 1)
        """The mean distance between neighbouring codes."""
        self.lowest, self.highest = self.grid.lowest - self.zero_points, self.grid.highest - self.zero_points
        self.momentum = 0.1
        self.training = False
        self.is_rounded = True
        """Whether it computes with the codes. Otherwise it takes the latent weights as they are."""
        self.is_settled = False
        """Whether the codes are final, and the bias is rounded as in a file."""
        self.is_channels_last = False

        codes, scales, bias, bias_scales = layer.integers(source)
        if bias_scales is not None:
            bias = bias * bias_scales
        steps = quantizer.by_column(scales)
        self.latent = nn.Parameter(self._near(codes, layer.float_rows()[0] / steps, freedom))
        self.first_shift, self.deviation = self._mean_and_deviation(codes * steps, bias, source)
        self.scales = scales
        self.unit_steps = steps / self.deviation[:, None]
        """The steps that give the output a deviation of about one."""
        self.register_buffer("running_mean", (self.first_shift - bias) / self.deviation)
        self.register_buffer("running_var", torch.full_like(bias, 1 - _EPSILON))

        gains = 1 if quantizer.scheme.per == "tensor" else len(bias)
        has_free_gain = quantizer.scheme.takes_any_scale and quantizer.wts_scales.requires_grad
        self.log_gain = nn.Parameter(bias.new_zeros(gains), requires_grad=has_free_gain)
        own_bias = self._own_bias()
        self.shift = nn.Parameter(self.first_shift.clone(), requires_grad=own_bias is None or own_bias.requires_grad)

    @property
    def layer(self) -> QuantLayer:
        return self._layer[0]

    def codes(self) -> Tensor:
        codes = self.grid.nearest(self.latent.detach().clamp(self.lowest, self.highest))
        if self.pruned is not None:
            codes.masked_fill_(self.pruned, 0)
        if self.pair_limit:
            self.pair_limit.enforce(codes)
        return codes

    def forward(
        self, x: Tensor, source: ActivationQuantizer | None = None, sink: ActivationQuantizer | None = None
    ) -> Tensor:
        codes = self.codes() if self.is_settled else self._moving_codes()
        gain = self.deviation * self.log_gain.exp()
        if self.training:
            y = self._computed(x, codes * self.unit_steps, None)
            statistics = self.running_mean, self.running_var
            return F.batch_norm(y, *statistics, gain, self.shift, True, self.momentum, _EPSILON)
        factors, bias = self._folded(gain)
        steps = self.unit_steps * factors[:, None]
        if self.is_settled and source is not None and source.enabled and self.layer.precision.is_integer:
            bias_steps = (steps[:, 0] * source.scale_and_zero_point()[0]).detach()
            bias = round_through(bias / bias_steps) * bias_steps
        return self._computed(x, codes * steps, bias)

    def restrain(self, pull: float) -> None:
        """Keep the latent weights near the grid, and pull each by this share of the way to its code.

        This is the dampening of Nagel et al. (2022). It leaves less rounding error to each weight when that is fixed.
        """
        if pull:
            self.latent.lerp_(self.codes(), pull)
        self.latent.clamp_(self.lowest - _MARGIN * self.gap, self.highest + _MARGIN * self.gap)

    def write_back(self, has_new_statistics: bool) -> None:
        """Make the layer compute what this form does, with master weights and a norm that agree with that."""
        layer, own_bias = self.layer, self._own_bias()
        norm: Any = layer.norm
        factors, bias = self._folded(self.deviation * self.log_gain.exp())
        steps = layer.weight_quantizer.by_column(self.scales)
        if self.log_gain.requires_grad or has_new_statistics:  # A block format allows no other scales.
            steps = steps * (factors / self.deviation)[:, None]
        if own_bias is not None:
            own_bias += (self.shift - self.first_shift) * layer.output_factors
        if has_new_statistics:
            norm.weight *= self.log_gain.exp()
        self._move_master_weights(self.latent * steps)
        if has_new_statistics:
            excess = (layer.float_rows()[1] - bias) * layer.output_factors
            norm.running_mean += (excess / norm_gain(norm)).nan_to_num(0, 0, 0)
        layer.store(Rounded(self.codes(), steps, self.zero_points, bias))

    def _moving_codes(self) -> Tensor:
        """The gradient passes straight through any rounding."""
        latent = self.latent if self.pruned is None else self.latent.masked_fill(self.pruned, 0)
        return latent + (self.codes() - latent.detach()) if self.is_rounded else latent

    def _move_master_weights(self, wanted_rows: Tensor) -> None:
        """The float rows are `A @ weight`, where A scales, reorders and perhaps rotates. Autograd knows A.

        `A.T @ A` is diagonal, so the change is `A.T @ (wanted_rows - rows)` over `A.T @ A @ ones`.
        """
        weight = self.layer.layer.weight
        with torch.enable_grad():
            rows = self.layer.float_rows()[0]
            missing = (wanted_rows - rows).detach().requires_grad_()
            (change,) = torch.autograd.grad(rows, weight, missing, create_graph=True)
            (of_ones,) = torch.autograd.grad(change, missing, torch.ones_like(change), retain_graph=True)
            (diagonal,) = torch.autograd.grad(rows, weight, of_ones)
        weight += (change / diagonal).nan_to_num(0, 0, 0)

    def _folded(self, gain: Tensor) -> tuple[Tensor, Tensor]:
        """With the running statistics: the factor on each row's unit steps, and the bias."""
        if self.layer.norm is None:
            return gain, self.shift
        factors = gain * (self.running_var + _EPSILON).rsqrt()
        return factors, self.shift - factors * self.running_mean

    def _computed(self, x: Tensor, rows: Tensor, bias: Any) -> Tensor:
        y = self.layer.compute(x, self.geometry.to_filters(rows), bias)
        if self.is_channels_last and len(self.geometry.kernel) == 2 and y.dim() == 4:
            return y.contiguous(memory_format=torch.channels_last)
        return y

    def _near(self, codes: Tensor, exact: Tensor, freedom: float) -> Tensor:
        """The latent weights that give these codes, and lie towards the float weights.

        A weight near the edge soon flips, which undoes a solver's work. A run with little `freedom` cannot mend that.
        """
        reach = freedom * _NEAR_THE_EDGE * self.gap
        latent = codes + (exact - codes).nan_to_num(0).clamp(-reach, reach)
        return latent.where(self.grid.snap(latent, self.zero_points) == codes, codes).contiguous()

    def _mean_and_deviation(
        self, rows: Tensor, bias: Tensor, source: ActivationQuantizer | None
    ) -> tuple[Tensor, Tensor]:
        """Of each output channel. A norm knows them; otherwise the deviation is that for uncorrelated inputs."""
        layer = self.layer
        norm: Any = layer.norm
        if norm is None:
            low, high = source.ends() if source is not None and source.clips else (0, _RANGE_IN_DEVIATIONS)
            return bias, (rows.norm(dim=1) * (high - low) / _RANGE_IN_DEVIATIONS).clamp(min=_LEAST_DEVIATION)
        mean = layer.output_shift + (0 if norm.bias is None else norm.bias)
        deviation = norm_gain(norm).abs() * (norm.running_var + norm.eps).sqrt()
        return mean / layer.output_factors, (deviation / layer.output_factors).clamp(min=_LEAST_DEVIATION)

    def _own_bias(self) -> Tensor | None:
        """The model's parameter that is added to the output last."""
        layer: Any = self.layer
        bias: Tensor | None = layer.layer.bias if layer.norm is None else layer.norm.bias
        return bias
