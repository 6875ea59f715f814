"""A layer in training, whose codes come from a rounding and not from its own quantizer."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fxquant.algorithms.learned_rounding import LayerCodes, Rounding
from fxquant.distillation.asking import why_not_a_number
from fxquant.errors import PassError
from fxquant.nn import ActivationQuantizer, QuantLayer
from fxquant.running.ranks import Ranks


class SoftLayer:
    """`input_mean` is the mean of the layer's input, as `[groups, 1, channels]`."""

    def __init__(self, name: str, layer: QuantLayer, rounding: Rounding, input_mean: Tensor) -> None:
        self.name, self.layer, self._input_mean = name, layer, input_mean
        self.quantizer = layer.weight_quantizer
        layer.refold()
        self._pruned = layer.pruned()
        self._float_rows, bias = layer.float_rows()
        self._codes = codes_of(layer, self._float_rows)
        self._mean_at_start = self._output_mean(self._codes.solved)
        self._bias_with_mean = bias + self._mean_at_start
        self.rounding = started(rounding, self._codes, name)

    def weights(self, *_: ActivationQuantizer) -> tuple[Tensor, Tensor]:
        """In place of `QuantLayer.weights`."""
        codes = self.rounding()
        filters = self.layer.geometry.to_filters(self._scaled(codes))
        return filters, self._bias_with_mean + self.quantizer.bias_corrections - self._output_mean(codes)

    def float_bias(self) -> Tensor:
        return self._bias_with_mean - self._mean_at_start

    def commit(self, ranks: Ranks) -> None:
        """Store the final codes in the quantizer, as corrections of the master weights."""
        quantizer = self.quantizer
        codes = _checked(self.rounding.commit(), self._codes, self.rounding, "commit", self.name).detach().clone()
        ranks.follow_first(codes)  # A rounding may draw random numbers.
        # Codes that are not finite mean that training diverged, and the held-out batches will undo it.
        if codes.isfinite().all() and not torch.allclose(codes, self._codes.nearest(codes), atol=1e-6):
            raise _error(self.rounding, self.name, "`commit` returned codes off the grid; `codes.nearest` rounds them")
        quantizer.bias_corrections += self._mean_at_start - self._output_mean(codes)
        changes = self._scaled(codes) - self._float_rows
        quantizer.corrections.copy_(changes / quantizer.by_column(quantizer.base_steps))

    def _output_mean(self, codes: Tensor) -> Tensor:
        """The bias makes up for changes of this. Otherwise Adam's steps, which all share a sign, would shift it far."""
        groups, _, channels = self._input_mean.shape
        sums = self._scaled(codes).unflatten(1, (-1, channels)).sum(1).view(groups, -1, channels)
        return (sums * self._input_mean).sum(2).flatten()

    def _scaled(self, codes: Tensor) -> Tensor:
        if self._pruned is not None:
            codes = codes.masked_fill(self._pruned, 0)
        return codes * self.quantizer.by_column(self.quantizer.scales())


def codes_of(layer: QuantLayer, float_rows: Tensor) -> LayerCodes:
    quantizer = layer.weight_quantizer
    solved, scales = quantizer(float_rows)
    return LayerCodes(float_rows / quantizer.by_column(scales), solved, quantizer.grid, quantizer.zero_points)


def started(rounding: Rounding, codes: LayerCodes, name: str) -> Rounding:
    """A copy of `rounding` for the layer `name`, which has been seen to give codes that gradients can move."""
    own = copy.deepcopy(rounding).to(codes.solved.device)
    own.start(codes)
    with torch.enable_grad():
        soft = _checked(own(), codes, own, "forward", name)
    if not any(parameter.requires_grad for parameter in own.parameters()):
        raise _error(own, name, "`start` made no nn.Parameter, so there is nothing to train")
    if not soft.requires_grad:
        raise _error(own, name, "`forward` returned codes that have no gradient with respect to its parameters")
    return own


def penalty_of(roundings: Mapping[str, Rounding], step: int, steps: int) -> Tensor | float:
    """The sum of the penalties of these roundings, which are by the names of their layers."""
    total: Tensor | float = 0.0
    for name, rounding in roundings.items():
        penalty = rounding.penalty(step, steps)
        if problem := why_not_a_number(penalty):
            raise _error(rounding, name, f"`penalty` returned {problem}")
        total = total + penalty
    return total


def _checked(result: Any, codes: LayerCodes, rounding: Rounding, method: str, name: str) -> Tensor:
    wanted = list(codes.solved.shape)
    if not isinstance(result, Tensor):
        raise _error(rounding, name, f"`{method}` returned a {type(result).__name__}, and not codes of shape {wanted}")
    if list(result.shape) != wanted:
        raise _error(rounding, name, f"`{method}` returned codes of shape {list(result.shape)}, and not {wanted}")
    return result.to(codes.solved.dtype)


def _error(rounding: Rounding, name: str, problem: str) -> PassError:
    return PassError(f"the rounding {type(rounding).__name__} failed for `{name}`: {problem}")
