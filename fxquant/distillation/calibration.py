"""Gives an estimator the values of each range, and rounds the weights to nearest."""

import copy
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.algorithms import RangeEstimator, fit_scales
from fxquant.algorithms.block_scales import settle_ties
from fxquant.algorithms.histogram import in_memory_order
from fxquant.algorithms.ranges import MinMax, Mse
from fxquant.errors import DataError, PassError
from fxquant.formats import Rounded
from fxquant.graph.calls import Call
from fxquant.graph.dataflow import readers
from fxquant.graph.fixed import is_input
from fxquant.graph.info import info_of
from fxquant.graph.layers import widened
from fxquant.graph.module import Captured, regions
from fxquant.graph.ops import Op, all_ops
from fxquant.graph.spread import Spread
from fxquant.graph.trees import tensors_in
from fxquant.nn import ActivationQuantizer, OwnWeightQuantizer, QuantEmbedding, Quantizer, QuantLayer, QuantRecurrent
from fxquant.nn.floor import LogitFloor
from fxquant.nn.freezing import freeze_with_layers
from fxquant.placement.planning import SIGMOID_SATURATES
from fxquant.running.batches import Batches
from fxquant.running.data_checks import require_variation, warn_if_unlike_training
from fxquant.running.dead_values import Watchers, without_dead_values
from fxquant.running.extremes import can_stand_for_values, first_parts, needs_range
from fxquant.running.float_runs import observe
from fxquant.running.ranks import Ranks

_BATCHES_FOR_SPREADS = 2  # An export needs only a rough spread of the inputs, to draw the inputs that verify its file.
_TOLERANCE = 1e-3  # Factors change a float result by a rounding error, which later layers may magnify.
_SMALL_LOGIT = -1.0  # If no logit is above this, a sigmoid's output uses little of the range from 0 to 1.


@torch.no_grad()
def calibrate(model: Captured, data: Batches, estimator: RangeEstimator, keep: Collection[Quantizer] = ()) -> None:
    """Set every quantizer that is not in `keep`, from one float pass. The quantizers that the data reaches turn on."""
    require_variation(model, data)
    if not keep:
        warn_if_unlike_training(model, data)
    found = all_ops(model)
    observation = _with_known_extremes(model, data, _Observation(found, estimator, keep))
    if observation is None:
        observation = _Observation(found, estimator, keep)
        observation.see_all(model, data)

    info_of(model).input_spreads = _input_spreads(data.calls(model))
    ranges = observation.ranges
    for quantizer in list(ranges):
        ranges.pop(quantizer).settle(data.ranks)  # Each range's histograms are freed as soon as it is settled.
    for layer in dict.fromkeys(op.module for op in observation.layers):
        if data.ranks.total(layer in observation.reached_layers):
            round_to_nearest(layer)
    _round_stored(model, keep)
    freeze_with_layers(model)


class _Observation:
    """Watches the ranges and the layers that are not kept."""

    def __init__(self, found: list[Op], estimator: RangeEstimator, keep: Collection[Quantizer]) -> None:
        self.estimator = estimator
        self.quantizers = [op for op in found if isinstance(op.module, ActivationQuantizer) and op.module not in keep]
        self.layers = [
            op for op in found if isinstance(op.module, QuantLayer) and op.module.weight_quantizer not in keep
        ]
        self.ranges = {op.module: _Range(op, estimator) for op in self.quantizers}
        self.reached_layers: set[QuantLayer] = set()
        self._found = found

    def see_all(self, model: Captured, data: Batches) -> None:
        """One batch usually reaches everything. The others then run only as far as some range needs values."""
        batches = range(len(data.calls(model)))
        parts = [data.part(model, batches[:1]), data.part(model, batches[1:])]
        if not any(map(needs_range, self.quantizers)):  # One sample then usually does all that is needed.
            parts.insert(0, data.part(model, batches[:1], most_values=1))
        for part in parts:
            self.see(model, part)
            if not self.watchers():
                return

    def see(self, model: Captured, data: Batches) -> None:
        observe(model, data, self.watchers(), "calibrating")

    def watchers(self) -> Watchers:
        """For the ranges that need values, and for all that the data has not reached yet."""
        of_ranges = {
            op.node: partial(self.ranges[op.module].see, op.node, op.at(op.operands[0]))
            for op in self.quantizers
            if needs_range(op) or not self.ranges[op.module].is_reached
        }
        unreached = [op for op in self.layers if op.module not in self.reached_layers]
        of_layers = {op.node: partial(self._note_reached, op.module) for op in unreached}
        return {**without_dead_values(self._found, of_ranges), **of_layers}

    def _note_reached(self, layer: QuantLayer, _: Any) -> None:
        self.reached_layers.add(layer)


def _with_known_extremes(model: Captured, data: Batches, observation: _Observation) -> _Observation | None:
    """Where an earlier pass has found the extremes of all the data, a part of the data is enough for the other values.

    That part must show the extremes that were found for it, or the model has changed since, and the result is None.
    """
    known = data.take_extremes(model)
    if known is None or type(observation.estimator) not in ((Mse, MinMax) if known.is_exact else (Mse,)):
        return None
    count = first_parts(len(known.parts))
    if count == len(known.parts):
        return None
    ranged = [op for op in observation.quantizers if needs_range(op)]
    if len(regions(model)) > 1 or not can_stand_for_values(ranged):
        return None
    if not all(op.node.name in known.ends and known.ends[op.node.name].isfinite().all() for op in ranged):
        return None
    batches = [index for part in known.parts[:count] for index in part]
    observation.see(model, data.part(model, batches))
    if not all(observation.ranges[op.module].has_seen(op.node, known.ends[op.node.name][:count]) for op in ranged):
        return None
    factor = len(known.calls) / len(batches)
    for quantizer, calls in _by_module(ranged).items():
        observation.ranges[quantizer].extrapolate(factor, [known.ends.pop(op.node.name)[count:] for op in calls])
    return observation


def _by_module(found: list[Op]) -> dict[Any, list[Op]]:
    result = defaultdict(list)
    for op in found:
        result[op.module].append(op)
    return result


@torch.no_grad()
def calibrate_without_data(model: Captured) -> None:
    found = all_ops(model)
    quantizers = [op.module for op in found if isinstance(op.module, ActivationQuantizer)]
    layers = dict.fromkeys(op.module for op in found if isinstance(op.module, QuantLayer))
    if not all(quantizer.scheme.dynamic for quantizer in quantizers):
        is_narrow = any(layer.precision.is_narrow for layer in layers)
        cause = "the model has no trained BatchNorm to make synthetic inputs from"
        if is_narrow:
            cause = "below 8 bits the ranges need real inputs"
        raise DataError(
            f"there is no data to fix the activations' ranges, and {cause}. "
            "Give data, or use a precision that needs none: 'w8a8-dynamic', 'w8g128' or 'w4g32'"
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
        self._shape = quantizer.range_shape or torch.Size()
        self._quantizer = quantizer
        self._name = op.at(op.operands[0]).name
        channels = self._shape.numel() if needs_range(op) else 0
        self._estimators = [copy.deepcopy(estimator) for _ in range(channels)]
        self._ends_by_node: dict[fx.Node, tuple[float, float]] = {}
        """The lowest and the highest value at each node that calls the quantizer."""

        reader_kinds = [op.at(node).kind for node in readers(op.node)]
        self._holds_logits = reader_kinds == ["sigmoid"] and quantizer.limits[0] < 0
        self._highest_logit = -math.inf
        self._floor = 0.0 if isinstance(op.at(op.operands[0]).module, LogitFloor) else None
        """How far down a range of masked logits must reach, even if no sample has any that are masked."""
        if self._holds_logits and quantizer.limits[1] == SIGMOID_SATURATES:
            quantizer.limits = (-SIGMOID_SATURATES, SIGMOID_SATURATES)  # An earlier calibration may have moved them.

    def see(self, node: fx.Node, source: Op, x: Tensor) -> None:
        if not x.numel():
            return
        self.is_reached = True
        x = widened(x)
        if is_input(source) and self._quantizer.limits[0] > -math.inf:  # A mask that is an input holds -inf.
            x = x.clamp(min=self._quantizer.limits[0])
        if self._floor is not None:
            self._floor = min(self._floor, source.module.lowest_floor(x))
        lowest, highest = map(float, torch.aminmax(in_memory_order(x)))
        if not math.isfinite(highest - lowest):
            raise DataError(f"`{source.name}` gives NaN or Inf on this data, which cannot be quantized")
        earlier_low, earlier_high = self._ends_by_node.get(node, (lowest, highest))
        self._ends_by_node[node] = min(lowest, earlier_low), max(highest, earlier_high)
        low, high = self._limits_after(highest)
        if not source.bounds and (lowest < low or highest > high):
            x = x.clamp(low, high)
        parts = x.unbind(-len(self._shape)) if len(self._estimators) > 1 else [x]
        for estimator, part in zip(self._estimators, parts, strict=False):
            estimator.add(part)

    def _limits_after(self, highest: float) -> tuple[float, float]:
        """The limits that values are clamped to, now that `highest` has been seen."""
        low, high = self._quantizer.limits
        if self._holds_logits:
            self._highest_logit = max(self._highest_logit, highest)
            low += min(self._highest_logit, 0)
        return low, high

    def has_seen(self, node: fx.Node, ends: Tensor) -> bool:
        """Whether the values at `node` had these `Extremes.ends`, as far as they matter to a range."""
        if node not in self._ends_by_node:
            return False
        lowest = 0 if self._quantizer.limits[0] >= 0 else -math.inf
        seen = torch.tensor([self._ends_by_node[node], (float(ends.min()), float(ends.max()))]).clamp(min=lowest)
        seen[:, 0].clamp_(max=0)
        return bool((seen[0] - seen[1]).abs().max() <= _TOLERANCE * seen.abs().max())

    def extrapolate(self, factor: float, ends_by_node: list[Tensor]) -> None:
        """Take in the `Extremes.ends` of the batches that did not run, which make the data `factor` times as much."""
        estimator: Any = self._estimators[0]
        estimator.weigh(factor)
        for ends in ends_by_node:
            estimator.add_extremes(ends.clamp(*self._limits_after(float(ends.max()))))

    def settle(self, ranks: Ranks) -> None:
        """Set the range from what all ranks have seen, and turn the quantizer on if any rank reached it."""
        everyones = ranks.gather(self._estimators if self.is_reached else None)
        estimators_by_rank = [estimators for estimators in everyones if estimators is not None]
        if self._holds_logits:
            self._lower_limit_for_small_logits(max(ranks.gather(self._highest_logit)))
        if self._floor is not None:
            self._floor = min(ranks.gather(self._floor))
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
        return max(min(low, self._floor or 0), lowest), min(max(high, 0), highest)
