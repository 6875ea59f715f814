"""How much the model's outputs depend on its tensors, from gradients of random projections of the outputs."""

import math
from collections.abc import Mapping
from contextlib import closing

import torch
from torch import Tensor, fx

from fxquant.algorithms.equalization import Channels
from fxquant.algorithms.kinds import Kind
from fxquant.graph import analysis
from fxquant.graph.module import Captured
from fxquant.graph.ops import ops
from fxquant.running.batches import Batches, share_of
from fxquant.running.cache import Cache, SpillList
from fxquant.running.dead_values import without_dead_values
from fxquant.running.evaluator import Evaluator, progress
from fxquant.running.gradients import MEMORY_FOR_BACKWARD, DifferentiableRun
from fxquant.running.heap import trimming
from fxquant.running.outputs import Outputs

_BATCHES_WITH_GRADIENTS = 8


def _by_size(y: Tensor, _: Kind) -> Tensor:
    return y.square().mean().sqrt().add(1e-6).reciprocal()


def measure_channels(
    graph: Captured,
    calls: SpillList,
    data: Batches,
    is_whole: bool,
    tensors: Mapping[fx.Node, Channels],
    peaked: set[fx.Node],
) -> None:
    """The peaks of the nodes in `peaked` come from all the calls, and the rest from a few samples.

    A conv has channels that fire for few images. Over tokens, fewer samples tell as much.
    """
    watchers = without_dead_values(ops(graph), {node: tensors[node].see for node in peaked})
    evaluator, outputs, axes = (
        Evaluator(in_float=set(graph.graph.nodes)),
        Outputs(graph, trusts_python=True),
        data.axes if is_whole else None,
    )
    few = range(len(calls))[:: max(1 if axes else 8, len(calls) // (_BATCHES_WITH_GRADIENTS * data.calls_per_batch))]
    over_tokens = sum(channels.axis == -1 and len(node.meta["shape"]) > 2 for node, channels in tensors.items())
    peak_share, gradient_share = (0.6, 1 / 24) if over_tokens > 0.8 * len(tensors) else (1, 1 / 5)
    sample = share_of(range(len(calls)), peak_share)
    for count, index in enumerate(progress(sample, "measuring channels"), 1):
        analysis.run(graph, calls[index], analysis.watching(watchers), evaluator)
        for node in peaked if not count % data.calls_per_batch or count == len(sample) else ():
            tensors[node].end_batch()
    for call in trimming(calls[index] for index in few):
        if axes:
            size = call.batch_size(axes)
            call = call.first(axes, max(2, math.ceil(size * len(calls) * gradient_share / len(few))))
        with closing(Cache(MEMORY_FOR_BACKWARD)) as cache:
            _add_sensitivities(DifferentiableRun(graph, call, tensors, evaluator, outputs, cache), tensors, cache)
    for channels in tensors.values():
        channels.settle(data.ranks.add_up, data.ranks.gather)


def _add_sensitivities(run: DifferentiableRun, tensors: Mapping[fx.Node, Channels], cache: Cache) -> None:
    has_gradients = run.draw(
        _by_size, lambda node, gradient: tensors[node].see_gradient(cache.get(run.values.pop(node)), gradient)
    )
    for node, x in ((node, cache.get(kept)) for node, kept in run.values.items()):
        tensors[node].see_gradient(x, torch.full_like(x, not has_gradients))  # without any, all channels count the same
