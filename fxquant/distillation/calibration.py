"""Gives an estimator the values of each range, and rounds the weights to nearest."""

import copy
import itertools
import math
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxquant.algorithms import RangeEstimator, fit_scales
from fxquant.algorithms.block_scales import settle_ties
from fxquant.errors import DataError, PassError
from fxquant.formats import Rounded
from fxquant.graph.calls import Call
from fxquant.graph.dataflow import readers
from fxquant.graph.info import info_of
from fxquant.graph.layers import widened
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, all_ops
from fxquant.graph.spread import Spread
from fxquant.graph.trees import tensors_in
from fxquant.nn import ActivationQuantizer, OwnWeightQuantizer, QuantEmbedding, Quantizer, QuantLayer, QuantRecurrent
from fxquant.nn.freezing import freeze_with_layers
from fxquant.placement.planning import SIGMOID_SATURATES
from fxquant.running.batches import Batches
from fxquant.running.data_checks import require_variation, warn_if_unlike_training
from fxquant.running.dead_values import Watchers, without_dead_values
from fxquant.running.float_runs import observe
from fxquant.running.ranks import Ranks

_BATCHES_FOR_SPREADS = 2  # An export needs only a rough spread of the inputs, to draw the inputs that verify its file.
_SMALL_LOGIT = -1.0  # If no logit is above this, a sigmoid's output uses little of the range from 0 to 1.


@torch.no_grad()
def calibrate(model: Captured, data: Batches, estimator: RangeEstimator, keep: Collection[Quantizer] = ()) -> None:
    """Set every quantizer that is not in `keep`, from one float pass. The quantizers that the data reaches turn on."""
    require_variation(model, data)
    if not keep:
        warn_if_unlike_training(model, data)
    found = all_ops(model)
    quantizers = [op for op in found if isinstance(op.module, ActivationQuantizer) and op.module not in keep]
    ranges = {op.module: _Range(op, estimator) for op in quantizers}
    layers = [op for op in found if isinstance(op.module, QuantLayer)]
    reached_layers: set[QuantLayer] = set()

    def note_reached(layer: QuantLayer, _: Any) -> None:
        reached_layers.add(layer)

    watchers = {op.node: partial(ranges[op.module].see, op.at(op.operands[0])) for op in quantizers}
    all_watchers: Watchers = {
        **without_dead_values(found, watchers),
        **{op.node: partial(note_reached, op.module) for op in layers},
    }
    if any(each.needs_values for each in ranges.values()):
        observe(model, data, all_watchers, "calibrating")
    else:
        # No range needs values, so it only matters what the data reaches. One batch usually reaches everything.
        batches = range(len(data.calls(model)))
        observe(model, data.part(model, batches[:1]), all_watchers, "calibrating")
        if any(op.module not in reached_layers for op in layers) or not all(x.is_reached for x in ranges.values()):
            observe(model, data.part(model, batches[1:]), all_watchers, "calibrating")

    info_of(model).input_spreads = _input_spreads(data.calls(model))
    for quantizer in list(ranges):
        ranges.pop(quantizer).settle(data.ranks)  # Each range's histograms are freed as soon as it is settled.
    for layer in dict.fromkeys(op.module for op in layers):
        if layer.weight_quantizer not in keep and data.ranks.total(layer in reached_layers):
            round_to_nearest(layer)
    _round_stored(model, keep)
    freeze_with_layers(model)


@torch.no_grad()
def calibrate_without_data(model: Captured) -> None:
    found = all_ops(model)
    quantizers = [op.module for op in found if isinstance(op.module, ActivationQuantizer)]
    layers = dict.fromkeys(op.module for op in found if isinstance(op.module, QuantLayer))
    if not all(quantizer.scheme.dynamic for quantizer in quantizers):
        is_narrow = any(layer.precision.is_narrow for layer in layers)
        cause = "below 8 bits they need real inputs" if is_narrow else "no trained BatchNorm tells what inputs are like"
        raise DataError(
            f"there is no data to fix the activations' ranges, and {cause}. "
            "The precisions 'w8a8-dynamic', 'w8g128' and 'w4g32' need none"
        )
    for quantizer in quantizers:
        quantizer.enabled = True
    for layer in layers:
        round_to_nearest(layer)
    _round_stored(model)
    freeze_with_layers(model)


def round_to_nearest(layer: QuantLayer) -> None:
    """The quantizer does the rounding, so that training starts from the master weights as they are."""
    scheme, pair_limit = layer.weight_quantizer.scheme, layer.weight_quantizer.binding_pair_limit
    if isinstance(layer.weight_quantizer, OwnWeightQuantizer):
        layer.weight_quantizer.own = None  # `store` makes a new module, which has learned nothing.
    rows, bias = layer.float_rows()
    scales, zero_points = fit_scales(layer.without_gains(rows), scheme, pair_limit)
    scales = layer.with_gains(scales)
    steps = settle_ties(rows, scales, scheme) if scheme.scale_format else rows.div_(scales)
    layer.store(Rounded(steps, scales, zero_points, bias))


def _round_stored(model: Captured, keep: Collection[Quantizer] = ()) -> None:
    """Embeddings and recurrent layers are rounded whether or not the data reaches them."""
    for module in model.modules():
        if isinstance(module, QuantEmbedding) and module.weight_quantizer not in keep:
            module.weight_quantizer.enabled = True
        if isinstance(module, QuantRecurrent):
            for layer in module.layers.values():
                if layer.weight_quantizer not in keep:
                    round_to_nearest(layer)


def _input_spreads(calls: Iterable[Call]) -> list[Spread]:
    first_batches = [tensors_in(call) for call in itertools.islice(calls, _BATCHES_FOR_SPREADS)]
    return [Spread.of(list(tensors)) for tensors in zip(*first_batches, strict=False)]


class _Range:
    """The range of the quantizer that `op` calls. It has one estimator for the tensor, or one for each channel."""

    def __init__(self, op: Op, estimator: RangeEstimator) -> None:
        quantizer: ActivationQuantizer = op.module
        self.is_reached = False
        self.needs_values = not quantizer.is_preset and quantizer.range_shape is not None
        self._shape = quantizer.range_shape or torch.Size()
        self._quantizer = quantizer
        self._name = op.at(op.operands[0]).name
        channels = self._shape.numel() if self.needs_values else 0
        self._estimators = [copy.deepcopy(estimator) for _ in range(channels)]

        reader_kinds = [op.at(node).kind for node in readers(op.node)]
        self._holds_logits = reader_kinds == ["sigmoid"] and quantizer.limits[0] < 0
        self._highest_logit = -math.inf
        if self._holds_logits and quantizer.limits[1] == SIGMOID_SATURATES:
            quantizer.limits = (-SIGMOID_SATURATES, SIGMOID_SATURATES)  # An earlier calibration may have moved them.

    def see(self, source: Op, x: Tensor) -> None:
        if not x.numel():
            return
        self.is_reached = True
        x = widened(x)
        low, high = self._quantizer.limits
        if self._holds_logits:
            self._highest_logit = max(self._highest_logit, float(x.max()))
            low += min(self._highest_logit, 0)
        if not x.sum().isfinite() and not x.isfinite().all():
            raise DataError(f"`{source.name}` gives NaN or Inf on this data, which cannot be quantized")
        if not source.bounds and (low > -math.inf or high < math.inf):
            x = x.clamp(low, high)
        parts = x.unbind(-len(self._shape)) if len(self._estimators) > 1 else [x]
        for estimator, part in zip(self._estimators, parts, strict=False):
            estimator.add(part)

    def settle(self, ranks: Ranks) -> None:
        """Set the range from what all ranks have seen, and turn the quantizer on if any rank reached it."""
        everyones = ranks.gather(self._estimators if self.is_reached else None)
        estimators_by_rank = [estimators for estimators in everyones if estimators is not None]
        if self._holds_logits:
            self._lower_limit_for_small_logits(max(ranks.gather(self._highest_logit)))
        ends = []
        for estimator, *others in zip(*estimators_by_rank, strict=True):
            for other in others:
                estimator.merge(other)
            ends.append(self._ends(estimator))
        if ends:
            lows, highs = torch.tensor(ends, dtype=torch.float64).T
            self._quantizer.set_range(lows.reshape(self._shape), highs.reshape(self._shape))
        if estimators_by_rank:
            self._quantizer.enabled = True

    def _lower_limit_for_small_logits(self, highest: float) -> None:
        """Where all probabilities are small, their own range is too, and it tells far smaller probabilities apart."""
        if -math.inf < highest < _SMALL_LOGIT:
            low, high = self._quantizer.limits
            self._quantizer.limits = (low + highest, high)

    def _ends(self, estimator: RangeEstimator) -> tuple[float, float]:
        """The estimator's range, widened to hold zero and kept within the quantizer's limits."""
        ends = [float(end) for end in torch.as_tensor(estimator.range(self._quantizer.scheme)).flatten()]
        if len(ends) != 2 or not -math.inf < ends[0] <= ends[1] < math.inf:
            raise PassError(f"{type(estimator).__name__} gave {ends} for `{self._name}`, and not a finite low and high")
        low, high = ends
        if low == high == 0:
            high = 1  # A range needs some width, or its scale would be zero.
        lowest, highest = self._quantizer.limits
        return max(min(low, 0), lowest), min(max(high, 0), highest)
