"""Gives an estimator the values of each range, and rounds the weights to nearest."""

import copy
import itertools
import math
from collections.abc import Collection
from functools import partial

import torch
from torch import Tensor

from fxquant.algorithms import RangeEstimator, fit_scales
from fxquant.errors import DataError, PassError
from fxquant.formats import Rounded
from fxquant.graph.analysis import readers
from fxquant.graph.info import info_of
from fxquant.graph.layers import widened
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, all_ops
from fxquant.graph.stand_ins import Spread
from fxquant.graph.trees import tensors_in
from fxquant.nn import ActivationQuantizer, QuantEmbedding, Quantizer, QuantLayer, QuantRecurrent
from fxquant.placement.planning import SIGMOID_SATURATES
from fxquant.running.batches import Batches
from fxquant.running.data_checks import require_variation, warn_if_unlike_training
from fxquant.running.dead_values import without_dead_values
from fxquant.running.evaluator import observe
from fxquant.running.ranks import Ranks

_BATCHES_FOR_SPREADS = 2  # from which an export draws inputs to verify its file on
_SMALL_LOGIT = -1.0


class _Range:
    """One estimator for the tensor, or one for each channel."""

    def __init__(self, quantizer: ActivationQuantizer, estimator: RangeEstimator, feeds_sigmoid: bool) -> None:
        self.quantizer, self.is_reached = quantizer, False
        self.feeds_sigmoid, self.peak = feeds_sigmoid and quantizer.limits[0] < 0, -math.inf
        if self.feeds_sigmoid and quantizer.limits[1] == SIGMOID_SATURATES:
            quantizer.limits = (-SIGMOID_SATURATES, SIGMOID_SATURATES)  # An earlier calibration may have moved it.
        self.clips = [] if quantizer.is_preset else quantizer.clips
        self.estimators = [copy.deepcopy(estimator) for _ in range(self.clips[0].numel() if self.clips else 0)]

    def see(self, source: Op, x: Tensor) -> None:
        if not x.numel():
            return
        x, self.is_reached, (low, high) = widened(x), True, self.quantizer.limits
        if self.feeds_sigmoid:
            self.peak = max(self.peak, float(x.max()))
            low += min(self.peak, 0)
        if not x.sum().isfinite() and not x.isfinite().all():
            raise DataError(f"`{source.name}` gives NaN or Inf on this data, which cannot be quantized")
        if not source.bounds and (low > -torch.inf or high < torch.inf):
            x = x.clamp(low, high)
        parts = x.unbind(-self.clips[0].dim()) if len(self.estimators) > 1 else [x]
        for estimator, part in zip(self.estimators, parts, strict=False):
            estimator.add(part)

    def settle(self, name: str, ranks: Ranks) -> None:
        seen = [
            estimators
            for estimators in ranks.gather(self.estimators if self.is_reached else None)
            if estimators is not None
        ]
        if self.feeds_sigmoid and -math.inf < (peak := max(ranks.gather(self.peak))) < _SMALL_LOGIT:
            # Where all probabilities are small, their own range is too, and it tells far smaller ones apart.
            self.quantizer.limits = (self.quantizer.limits[0] + peak, self.quantizer.limits[1])
        for index, (first, *others) in enumerate(zip(*seen, strict=True)):
            for other in others:
                first.merge(other)
            ends = [float(end) for end in torch.as_tensor(first.range(self.quantizer.scheme)).flatten()]
            if len(ends) != 2 or not -torch.inf < ends[0] <= ends[1] < torch.inf:
                raise PassError(f"{type(first).__name__} gave {ends} for `{name}`, and not a finite low and high")
            low, high = ends
            low, high = max(min(low, 0), self.quantizer.limits[0]), max(high, 0) if low or high else 1
            for clip, end in zip(self.clips, (low, min(high, self.quantizer.limits[1])), strict=True):
                clip.view(-1)[index] = end
        self.quantizer.enabled |= bool(seen)


def _feeds_sigmoid(quantizer: Op) -> bool:
    return [quantizer.at(node).kind for node in readers(quantizer.node)] == ["sigmoid"]


@torch.no_grad()
def calibrate(model: Captured, data: Batches, estimator: RangeEstimator, keep: Collection[Quantizer] = ()) -> None:
    """Set every quantizer, but for those to `keep`, from one float pass. Those that the data reaches turn on."""
    require_variation(model, data)
    if not keep:
        warn_if_unlike_training(model, data)
    found = all_ops(model)
    quantizers = [op for op in found if isinstance(op.module, ActivationQuantizer) and op.module not in keep]
    ranges = {op.module: _Range(op.module, estimator, _feeds_sigmoid(op)) for op in quantizers}
    watchers = without_dead_values(
        found, {op.node: partial(ranges[op.module].see, op.at(op.operands[0])) for op in quantizers}
    )
    layers, reached = [op for op in found if isinstance(op.module, QuantLayer)], set()
    marks = {op.node: lambda _, op=op: reached.add(op.module) for op in layers}
    if not (needs_all := any(each.clips for each in ranges.values())):  # one batch usually reaches everything
        observe(model, data.part(model, range(min(1, len(data.calls(model))))), {**watchers, **marks}, "calibrating")
    if needs_all or not (all(op.module in reached for op in layers) and all(x.is_reached for x in ranges.values())):
        observe(model, data, {**watchers, **marks}, "calibrating")
    few = itertools.islice(map(tensors_in, data.calls(model)), _BATCHES_FOR_SPREADS)
    info_of(model).input_spreads = [Spread.of(list(tensors)) for tensors in zip(*few, strict=False)]
    for quantizer, op in {op.module: op for op in quantizers}.items():
        ranges.pop(quantizer).settle(op.at(op.operands[0]).name, data.ranks)
    for layer in dict.fromkeys(op.module for op in layers):
        if layer.weight_quantizer not in keep and data.ranks.total(layer in reached):
            round_to_nearest(layer)
    _round_stored(model, keep)


def _round_stored(model: Captured, keep: Collection[Quantizer] = ()) -> None:
    for module in model.modules():
        if isinstance(module, QuantEmbedding) and module.weight_quantizer not in keep:
            module.weight_quantizer.enabled = True
        for layer in module.layers.values() if isinstance(module, QuantRecurrent) else ():
            if layer.weight_quantizer not in keep:
                round_to_nearest(layer)


@torch.no_grad()
def calibrate_without_data(model: Captured) -> None:
    found = all_ops(model)
    quantizers = [op.module for op in found if isinstance(op.module, ActivationQuantizer)]
    if not all(quantizer.scheme.dynamic for quantizer in quantizers):
        is_narrow = any(op.module.precision.is_narrow for op in found if isinstance(op.module, QuantLayer))
        cause = "below 8 bits they need real inputs" if is_narrow else "no trained BatchNorm tells what inputs are like"
        raise DataError(
            f"there is no data to fix the activations' ranges, and {cause}. "
            "The precisions 'w8a8-dynamic', 'w8g128' and 'w4g32' need none"
        )
    for quantizer in quantizers:
        quantizer.enabled = True
    for layer in dict.fromkeys(op.module for op in found if isinstance(op.module, QuantLayer)):
        round_to_nearest(layer)
    _round_stored(model)


def round_to_nearest(layer: QuantLayer) -> None:
    """The quantizer does the rounding, so that training starts from the master weights as they are."""
    quantizer, (rows, bias), gains = layer.weight_quantizer, layer.float_rows(), layer.gains()[:, None]
    unstretched = rows / gains if layer.scales_before_norm else rows
    scales, zero_points = fit_scales(unstretched, quantizer.scheme, quantizer.binding_pair_limit)
    scales = scales * gains if layer.scales_before_norm else scales
    layer.store(Rounded(rows.div_(scales), scales, zero_points, bias))
