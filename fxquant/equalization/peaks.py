"""The float pass that finds each channel's peaks, and with them the extremes that the ranges will need."""

import math
from collections.abc import Collection, Sequence
from functools import partial

from torch import Tensor, fx

from fxquant.equalization.channels import ChannelsByNode
from fxquant.graph import analysis
from fxquant.graph.dataflow import readers
from fxquant.graph.module import Captured, first_float
from fxquant.graph.ops import Op, ops
from fxquant.running.batches import share_of
from fxquant.running.cache import SpillList
from fxquant.running.dead_values import Watchers, floor_of, without_dead_values
from fxquant.running.evaluation import EVERY_NODE
from fxquant.running.extremes import Extremes, SeenExtremes, needs_range
from fxquant.running.overwriting import OverwritingEvaluator
from fxquant.running.progress import progress

_MOST_PARTS = 128  # Each part keeps two numbers for each channel, so further batches are pooled.


class PeakPass:
    """Shows the `tensors` at the `peaked` nodes their peaks.

    With `for_ranges`, it also watches the other quantizers whose ranges come from data.
    """

    def __init__(self, graph: Captured, tensors: ChannelsByNode, peaked: Collection[fx.Node], for_ranges: bool) -> None:
        self._graph, self._ops = graph, ops(graph)
        self._tensors, self._peaked = tensors, peaked
        self._ranged = [op.node for op in self._ops if for_ranges and needs_range(op)]
        self._extremes: dict[fx.Node, Extremes] = {}
        self._parts: list[list[int]] = []
        self._part = 0

    def run(self, calls: SpillList, batches: Sequence[int], calls_per_batch: int) -> None:
        """Run the calls at `batches`, of which `calls_per_batch` count as one batch."""
        indices = share_of(batches)
        size = max(calls_per_batch, math.ceil(len(indices) / _MOST_PARTS))
        self._parts = [indices[start : start + size] for start in range(0, len(indices), size)]
        watch = analysis.watching(self._watchers())
        whole = analysis.Segment(self._graph.graph.nodes)
        evaluator = OverwritingEvaluator(kept=(), in_float=EVERY_NODE)
        for count, index in enumerate(progress(indices, "measuring channels")):
            self._part = count // size
            whole.run(self._graph, analysis.bind(self._graph, calls[index]), watch, evaluator)
        for node in self._peaked:
            self._tensors[node].see_peaks(self._extremes[node].peaks())

    def _watchers(self) -> Watchers:
        plain, floored = {}, {}
        device = first_float(self._graph).device
        watched = {*self._peaked, *self._ranged}
        for op in reversed(self._ops):
            if op.node not in watched:
                continue
            channels = self._tensors[op.node] if op.node in self._peaked else None
            if same := self._measured_next(op):
                self._extremes[op.node] = same
                continue
            # A floor is cheaper on the extremes than on all the values.
            floor = floor_of(op) if channels and not channels.magnitudes else None
            lowest = floor.flatten() if floor is not None else 0.0 if _is_never_negative(op) else -math.inf
            axis, size = (channels.axis, len(channels.peaks)) if channels else (None, 0)
            self._extremes[op.node] = Extremes(len(self._parts), axis, size, device, lowest)
            (plain if floor is None else floored)[op.node] = partial(self._see, op.node)
        return {**without_dead_values(self._ops, plain), **floored}

    def _measured_next(self, op: Op) -> Extremes | None:
        """The extremes of the quantizer that alone reads a ReLU6. In float, they are the ReLU6's own."""
        following = readers(op.node)
        is_rectifier = op.kind != "quantize" and _is_never_negative(op)
        if is_rectifier and len(following) == 1 and following[0] in self._peaked:
            return self._extremes[following[0]] if op.at(following[0]).kind == "quantize" else None
        return None

    def _see(self, node: fx.Node, x: Tensor) -> None:
        self._extremes[node].see(self._part, x)
        if node in self._peaked:
            self._tensors[node].see_values(x)

    def after_equalizing(self, calls: SpillList) -> SeenExtremes:
        """What the quantizers would have seen, had the channels been divided as they now are."""
        ends = {}
        for node in self._ranged:
            ends[node.name] = self._extremes[node].ends
            if node in self._peaked:
                ends[node.name] /= self._tensors[node].divisors
        return SeenExtremes(calls, self._parts, ends)


def _is_never_negative(op: Op) -> bool:
    bounds = op.module.limits if op.kind == "quantize" else op.bounds
    return bounds is not None and bounds[0] >= 0
