"""Runs the data to measure each channel of the sites' tensors: its peak, and how much the outputs depend on it."""

import math
from collections.abc import Iterator
from contextlib import closing

import torch
from torch import Tensor, fx

from fxquant.algorithms.kinds import Kind
from fxquant.equalization import clipping
from fxquant.equalization.channels import Channels, ChannelsByNode
from fxquant.equalization.sites import Site
from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured
from fxquant.graph.ops import ops
from fxquant.running.batches import share_of
from fxquant.running.cache import Cache, SpillList
from fxquant.running.dead_values import without_dead_values
from fxquant.running.evaluation import EVERY_NODE, Evaluator
from fxquant.running.gradients import MEMORY_FOR_BACKWARD, DifferentiableRun
from fxquant.running.heap import trimming
from fxquant.running.outputs import Outputs
from fxquant.running.progress import progress
from fxquant.running.reading import GraphBatches

# A conv has channels that fire for few images, so its peaks need all the data. Over tokens, fewer samples tell as much.
_MOSTLY_TOKENS = 0.8  # A graph runs over tokens if more than this share of its measured tensors do.
_TOKEN_SHARE_FOR_PEAKS = 0.6
# A backward pass costs far more than a forward pass, so gradients come from few samples of few batches.
_SHARE_FOR_GRADIENTS = 1 / 5
_TOKEN_SHARE_FOR_GRADIENTS = 1 / 24
_BATCHES_FOR_GRADIENTS = 8
_STEP_OVER_WHOLE_CALLS = 8  # Calls that cannot be cut to fewer samples are thinned out by at least this step.


def measure_sites(
    graph: Captured, sites: list[Site], calls: SpillList, data: GraphBatches, is_whole_model: bool
) -> ChannelsByNode:
    """The settled statistics of every tensor on which the sites' factors depend. `calls` are the inputs of `graph`."""
    peaked = {op.node for site in sites for op in (*site.rounded(), *site.clips())}
    tensors = _empty_statistics(sites, peaked)
    if _runs_over_tokens(tensors):
        peak_share, gradient_share = _TOKEN_SHARE_FOR_PEAKS, _TOKEN_SHARE_FOR_GRADIENTS
    else:
        peak_share, gradient_share = 1.0, _SHARE_FOR_GRADIENTS

    watchers = without_dead_values(ops(graph), {node: tensors[node].see for node in peaked})
    evaluator = Evaluator(in_float=EVERY_NODE)
    outputs = Outputs(graph, trusts_python=True)
    indices = share_of(range(len(calls)), peak_share)
    for count, index in enumerate(progress(indices, "measuring channels"), 1):
        analysis.run(graph, calls[index], analysis.watching(watchers), evaluator)
        if count % data.calls_per_batch == 0 or count == len(indices):
            for node in peaked:
                tensors[node].end_batch()

    for call in _calls_for_gradients(calls, data, gradient_share, is_whole_model):
        with closing(Cache(MEMORY_FOR_BACKWARD)) as cache:
            _add_sensitivities(DifferentiableRun(graph, call, tensors, evaluator, outputs, cache), tensors, cache)
    for channels in tensors.values():
        channels.settle(data.ranks.add_up, data.ranks.gather)
    return tensors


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


def _runs_over_tokens(tensors: ChannelsByNode) -> bool:
    sequences = [node for node, channels in tensors.items() if channels.axis == -1 and len(node.meta["shape"]) > 2]
    return len(sequences) > _MOSTLY_TOKENS * len(tensors)


def _calls_for_gradients(calls: SpillList, data: GraphBatches, share: float, is_whole_model: bool) -> Iterator[Call]:
    """A few calls, cut to `share` of all the samples. The batch axes are known only for the whole model's inputs."""
    axes = data.axes if is_whole_model else None
    least_step = 1 if axes else _STEP_OVER_WHOLE_CALLS
    step = max(least_step, len(calls) // (_BATCHES_FOR_GRADIENTS * data.calls_per_batch))
    indices = range(0, len(calls), step)
    for call in trimming(calls[index] for index in indices):
        if axes:
            samples = math.ceil(call.batch_size(axes) * len(calls) * share / len(indices))
            call = call.first(axes, max(2, samples))
        yield call


def _add_sensitivities(run: DifferentiableRun, tensors: ChannelsByNode, cache: Cache) -> None:
    def see(node: fx.Node, gradient: Tensor) -> None:
        tensors[node].see_gradient(cache.get(run.values.pop(node)), gradient)

    has_gradients = run.draw(_by_size, see)
    # A tensor that no gradient reached does not matter. If there are no gradients at all, every channel counts alike.
    missing_gradient = 0.0 if has_gradients else 1.0
    for node, kept in run.values.items():
        x = cache.get(kept)
        tensors[node].see_gradient(x, torch.full_like(x, missing_gradient))


def _by_size(y: Tensor, _: Kind) -> Tensor:
    """A weight with which each output counts the same, whatever its magnitude."""
    return y.square().mean().sqrt().add(1e-6).reciprocal()
