"""Runs the data to measure each channel of the sites' tensors: its peak, and how much the outputs depend on it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.algorithms.kinds import Kind
from fxquant.equalization import clipping
from fxquant.equalization.channels import Channels, ChannelsByNode
from fxquant.equalization.peaks import PeakPass
from fxquant.equalization.sites import Site
from fxquant.graph.analysis import Values
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured
from fxquant.graph.ops import ops
from fxquant.running.batches import share_of
from fxquant.running.cache import Cache, SpillList
from fxquant.running.evaluation import EVERY_NODE, Evaluate, Evaluator
from fxquant.running.gradients import MEMORY_FOR_BACKWARD, DifferentiableRun
from fxquant.running.outputs import Outputs
from fxquant.running.overwriting import is_idle_gain
from fxquant.running.portions import Portion, Sizes
from fxquant.running.progress import progress
from fxquant.running.reading import FEWEST_BATCHES, GraphBatches

# A conv has channels that fire for few images, so its peaks need all the data. Over tokens, fewer samples tell as much.
_TOKENS_FOR_PEAKS = Portion(positions=8_000, samples=0, sequences=8, batches=FEWEST_BATCHES)
# A backward pass costs far more than a forward pass, so gradients come from few samples of few batches.
_FOR_GRADIENTS = Portion(positions=600, samples=16, sequences=2)
_BATCHES_FOR_GRADIENTS = 8


def measure_sites(
    graph: Captured, sites: list[Site], calls: SpillList, data: GraphBatches, is_whole_model: bool, for_ranges: bool
) -> tuple[ChannelsByNode, PeakPass]:
    """The settled statistics of every tensor on which the sites' factors depend. `calls` are the inputs of `graph`."""
    peaked = {op.node for site in sites for op in (*site.rounded(), *site.clips())}
    tensors = _empty_statistics(sites, peaked)
    sizes = Sizes(graph, calls)
    batches: Sequence[int] = range(len(calls))
    if sizes.runs_over_tokens and not for_ranges:
        batches = sizes.portion(batches, _TOKENS_FOR_PEAKS)
    peak_pass = PeakPass(graph, tensors, peaked, for_ranges)
    peak_pass.run(calls, batches, data.calls_per_batch)

    evaluator = _float_evaluator(graph)
    outputs = Outputs(graph, trusts_python=True)
    for call in _calls_for_gradients(calls, sizes, data, is_whole_model):
        with closing(Cache(MEMORY_FOR_BACKWARD)) as cache:
            _add_sensitivities(DifferentiableRun(graph, call, tensors, evaluator, outputs, cache), tensors, cache)
    for channels in tensors.values():
        channels.settle(data.ranks.add_up, data.ranks.gather)
    return tensors, peak_pass


def _float_evaluator(graph: Captured) -> Evaluate:
    """A gain that is still one gives a view of its input, which has a gradient of its own and takes no memory."""
    evaluator = Evaluator(in_float=EVERY_NODE)
    idle_inputs = {op.node: op.operands[0].name for op in ops(graph) if is_idle_gain(op)}

    def evaluate(graph: Captured, node: fx.Node, values: Values) -> Any:
        if node not in idle_inputs:
            return evaluator(graph, node, values)
        x = values[idle_inputs[node]]
        return x.view_as(x)

    return evaluate


def _empty_statistics(sites: list[Site], peaked: set[fx.Node]) -> ChannelsByNode:
    """A `Channels` for each node of `peaked`, and for both sides of each layer whose weights' noise counts."""
    carried = {node: axis for site in sites for node, axis in site.reach.carriers.items()}
    axes = {node: carried[node] - len(node.meta["shape"]) for node in peaked}
    for site in sites:
        for layer in (*site.reach.layers, *site.producers_with_one_scale()):
            axes[layer.operands[0]] = axes[layer.node] = layer.module.geometry.channel_axis
    device = sites[0].factors.device
    tensors = {node: Channels(node.meta["shape"][axes[node]], axes[node], device) for node in sorted(axes)}

    for site in sites:
        if site.needs_product:
            is_head = site.is_head()
            for op in site.rounded():
                tensors[op.node].is_dense = True
                tensors[op.node].is_head = is_head
    for site in sites:
        for op in site.rounded():
            channels, scheme = tensors[op.node], site.scheme_at(op)
            if scheme.bits <= clipping.MOST_BITS and not scheme.dynamic and not channels.is_head:
                channels.magnitudes = clipping.Magnitudes(len(channels.peaks), scheme.bits)
    return tensors


def _calls_for_gradients(calls: SpillList, sizes: Sizes, data: GraphBatches, is_whole_model: bool) -> Iterator[Call]:
    """A few calls, cut to a few samples. The batch axes are known only for the whole model's inputs."""
    if not len(calls):
        return
    axes = data.axes if is_whole_model else None
    positions_per_sample = sizes.positions(0) / sizes.samples(0)
    samples = max(2, math.ceil(_FOR_GRADIENTS.positions / _BATCHES_FOR_GRADIENTS / positions_per_sample))
    batches = sizes.portion(range(len(calls)), _FOR_GRADIENTS, samples if axes else math.inf)
    most_calls = _BATCHES_FOR_GRADIENTS * data.calls_per_batch
    for batch in progress(share_of(batches)[:most_calls], "weighing channels"):
        yield calls[batch].first(axes, samples) if axes else calls[batch]


def _add_sensitivities(run: DifferentiableRun, tensors: ChannelsByNode, cache: Cache) -> None:
    def see(node: fx.Node, gradient: Tensor) -> None:
        tensors[node].see_gradient(cache.take(run.values.pop(node)), gradient)

    has_gradients = run.draw(_by_size, see)
    # A tensor that no gradient reached does not matter. If there are no gradients at all, every channel counts alike.
    missing_gradient = 0.0 if has_gradients else 1.0
    for node, kept in run.values.items():
        x = cache.get(kept)
        tensors[node].see_gradient(x, torch.full_like(x, missing_gradient))


def _by_size(y: Tensor, _: Kind) -> Tensor:
    """A weight with which each output counts the same, whatever its magnitude."""
    return y.square().mean().sqrt().add(1e-6).reciprocal()
