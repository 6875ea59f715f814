"""The float pass that finds each channel's peaks, and with them the extremes that the ranges will need."""

import math
from collections.abc import Collection, Sequence
from functools import partial

import torch
from torch import Tensor, fx

from fxquant.equalization.channels import ChannelsByNode
from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.dataflow import readers
from fxquant.graph.module import Captured, first_float
from fxquant.graph.ops import Op, ops
from fxquant.nn import QuantLayer
from fxquant.running.batches import share_of
from fxquant.running.cache import SpillList
from fxquant.running.dead_values import Watchers, floor_of, without_dead_values
from fxquant.running.evaluation import EVERY_NODE, Evaluator
from fxquant.running.extremes import Extremes, SeenExtremes, first_parts, needs_range
from fxquant.running.integer_kernels import RoughEvaluator, gains_by_integers, has_exact_kernels
from fxquant.running.overwriting import OverwritingEvaluator, is_idle_gain
from fxquant.running.progress import progress
from fxquant.running.work import multiply_adds

_MOST_PARTS = 128  # Each part keeps two numbers for each channel, so further batches are pooled.
# Integer kernels are tried where they would take this share of the products, and so many of them on the example.
_LEAST_SHARE_OF_PRODUCTS = 0.85
_LEAST_PRODUCTS = 100_000_000
_MOST_ROUGH_ERROR = 0.1  # A channel's extremes may be off by this share of its peak. Between batches they vary more.
_LEAST_PEAK = 1 / 64  # A channel that has hardly fired counts as if it had reached this share of the largest peak.


class PeakPass:
    """Shows the `tensors` at the `peaked` nodes their peaks.

    With `for_ranges`, it also watches the other quantizers whose ranges come from data.
    """

    def __init__(self, graph: Captured, tensors: ChannelsByNode, peaked: Collection[fx.Node], for_ranges: bool) -> None:
        self._graph, self._ops = graph, ops(graph)
        self._tensors, self._peaked = tensors, peaked
        self._ranged = {op.node for op in self._ops if for_ranges and needs_range(op)}
        self._extremes: dict[fx.Node, Extremes] = {}
        """Nodes with the same values share theirs."""
        self._floors: dict[fx.Node, Tensor] = {}
        self._parts: list[list[int]] = []
        self._part = 0
        self._is_rough = False
        self._whole = analysis.Segment(graph.graph.nodes)

    def run(self, calls: SpillList, batches: Sequence[int], calls_per_batch: int) -> None:
        """Run the calls at `batches`, of which `calls_per_batch` count as one batch."""
        indices = share_of(batches)
        size = max(calls_per_batch, math.ceil(len(indices) / _MOST_PARTS))
        self._parts = [indices[start : start + size] for start in range(0, len(indices), size)]
        watch = analysis.watching(self._watchers())
        evaluator: Evaluator = OverwritingEvaluator(kept=(), in_float=EVERY_NODE)
        for count, index in enumerate(progress(indices, "measuring channels")):
            self._part, place_in_part = divmod(count, size)
            if self._part == first_parts(len(self._parts)) and not place_in_part:
                evaluator = self._rough_evaluator(calls, watch) or evaluator
                self._part = count // size
            self._run(calls[index], watch, evaluator)
        for node in self._peaked:
            self._tensors[node].see_peaks(self._ends(node).abs().amax(1))

    def _run(self, call: Call, watch: analysis.Watcher, evaluator: Evaluator) -> None:
        self._whole.run(self._graph, analysis.bind(self._graph, call), watch, evaluator)

    def _rough_evaluator(self, calls: SpillList, watch: analysis.Watcher) -> Evaluator | None:
        """An evaluator on integer kernels, if it saves much and finds the first part's extremes nearly as they are."""
        if not _is_mostly_large_layers(self._ops) or any(self._tensors[node].magnitudes for node in self._peaked):
            return None
        evaluator = RoughEvaluator()
        self._part = len(self._parts)  # This place is kept free for the trial.
        for index in self._parts[0]:
            self._run(calls[index], watch, evaluator)
        self._is_rough = all(_is_near(each.ends[-1], each.ends[:-1]) for each in self._extremes.values())
        return evaluator if self._is_rough else None

    def _watchers(self) -> Watchers:
        device = first_float(self._graph).device
        watched = [op for op in self._ops if op.node in self._peaked or op.node in self._ranged]
        twins = {op.node: twin for op in watched if (twin := self._twin_of(op))}
        of_values, of_extremes = {}, {}
        for op in watched:
            if op.node in twins:
                continue
            channels = self._tensors[op.node] if op.node in self._peaked else None
            axis, size = (channels.axis, len(channels.peaks)) if channels else (None, 0)
            self._extremes[op.node] = Extremes(len(self._parts) + 1, axis, size, device, not _is_never_negative(op))
            floor = floor_of(op)
            if floor is not None and channels and not channels.magnitudes:
                self._floors[op.node] = floor.flatten()  # That is cheaper on the extremes than on all the values.
                of_extremes[op.node] = partial(self._see, op.node)
            else:
                of_values[op.node] = partial(self._see, op.node)
        self._extremes |= {node: self._extremes[twin] for node, twin in twins.items()}
        return {**without_dead_values(self._ops, of_values), **of_extremes}

    def _twin_of(self, op: Op) -> fx.Node | None:
        """A quantizer that has the op's values in float: behind a ReLU6, or ahead of a gain that is still one."""
        if op.kind != "quantize":
            following = readers(op.node)
            twin = following[0] if _is_never_negative(op) and len(following) == 1 else None
        elif op.node not in self._peaked and is_idle_gain(gain := op.at(op.operands[0])):
            twin = gain.operands[0]
        else:
            return None
        is_measured = twin is not None and twin in self._peaked and op.at(twin).kind == "quantize"
        return twin if is_measured else None

    def _ends(self, node: fx.Node) -> Tensor:
        ends = self._extremes[node].ends[:-1]
        return torch.maximum(ends, self._floors[node]) if node in self._floors else ends

    def _see(self, node: fx.Node, x: Tensor) -> None:
        self._extremes[node].see(self._part, x)
        if node in self._peaked:
            self._tensors[node].see_values(x)

    def after_equalizing(self, calls: SpillList) -> SeenExtremes:
        """What the quantizers would have seen, had the channels been divided as they now are."""
        ends = {}
        for node in self._ranged:
            divisors = self._tensors[node].divisors if node in self._peaked else 1
            ends[node.name] = self._ends(node) / divisors
            del self._extremes[node]
        return SeenExtremes(calls, self._parts, not self._is_rough, ends)


def _is_mostly_large_layers(found: list[Op]) -> bool:
    layers = [op for op in found if isinstance(op.module, QuantLayer) and op.shape and op.module.layer.weight.is_cpu]
    products = {op: multiply_adds(op) for op in layers}
    large = sum(count for op, count in products.items() if gains_by_integers(op.module))
    return large > max(_LEAST_PRODUCTS, _LEAST_SHARE_OF_PRODUCTS * sum(products.values())) and has_exact_kernels()


def _is_near(rough: Tensor, exact: Tensor) -> bool:
    """`rough` has the ends of the first part, and `exact` those of all parts so far."""
    peaks = exact.abs().amax((0, 1))
    errors = (rough - exact[0]).abs().amax(0) / peaks.clamp(min=peaks.max() * _LEAST_PEAK).clamp(min=1e-30)
    return bool(errors.mean() <= _MOST_ROUGH_ERROR)


def _is_never_negative(op: Op) -> bool:
    bounds = op.module.limits if op.kind == "quantize" else op.bounds
    return bounds is not None and bounds[0] >= 0
