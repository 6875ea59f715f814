"""How much the model's outputs depend on its tensors, from gradients of random projections of the outputs."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.algorithms.equalization import Channels
from fxquant.algorithms.kinds import Kind
from fxquant.algorithms.metrics import are_masked, by_sample
from fxquant.algorithms.signals import error_weights
from fxquant.errors import unless_out_of_memory
from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.layers import widened
from fxquant.graph.module import Captured, first_float
from fxquant.graph.ops import Op, ops
from fxquant.graph.state import frozen
from fxquant.running.batches import Batches, share_of
from fxquant.running.cache import Cache, Cached, SpillList
from fxquant.running.dead_values import without_dead_values
from fxquant.running.evaluator import Evaluator, progress
from fxquant.running.heap import trimming
from fxquant.running.outputs import Outputs

_BATCHES_WITH_GRADIENTS = 8
_PROJECTIONS = 4  # for each sample
_MEMORY = 1 << 27


class _Gradients:
    """One float run of a graph, whose `outputs` can be differentiated by the values of some nodes.

    What a backward pass needs lies in `cache`, and each gradient is shown once and dropped, so depth takes no memory.
    """

    @torch.enable_grad()
    def __init__(
        self,
        graph: Captured,
        call: Call,
        nodes: Collection[fx.Node],
        evaluator: Callable[..., Any],
        outputs: Outputs,
        cache: Cache,
    ) -> None:
        self._anchor = torch.zeros((), device=first_float(graph).device, requires_grad=True)
        self._kind = outputs.kind
        self._see: Callable[[fx.Node, Tensor], None]
        self.values: dict[fx.Node, Cached] = {}

        def evaluate(graph: Captured, node: fx.Node, values: analysis.Values) -> Any:
            x = evaluator(graph, node, values)
            if node in nodes and x.numel():
                x = x if x.requires_grad else x + self._anchor
                self.values[node] = cache.put(x.detach())
                x.register_hook(lambda gradient: None if gradient is None else self._see(node, gradient))
            return x

        with frozen(graph), _saving_to(cache, graph):
            found = outputs.run(graph, call, evaluate).items()
        self.outputs = {
            name: torch.view_as_real(y) if y.is_complex() else y for name, y in found if y.requires_grad and y.numel()
        }

    def draw(self, weigh: Callable[[Tensor, Kind], Tensor], see: Callable[[fx.Node, Tensor], None]) -> bool:
        """Its squares estimate the Gauss-Newton matrix. False if an in-place write has left no gradients."""
        outputs, self._see = list(self.outputs.values()), see
        directions = []
        for y, kind in zip(map(Tensor.detach, outputs), map(self._kind, self.outputs), strict=True):
            weights = weigh(widened(y).masked_fill(are_masked(y), 0), kind)
            directions.append((kind.direction(y) * weights).to(y.dtype))
        with unless_out_of_memory():
            return bool(outputs and torch.autograd.grad(outputs, self._anchor, directions, True, allow_unused=True))
        return False


def _saving_to(cache: Cache, graph: Captured) -> Any:
    weights = {analysis.storage_of(x) for x in graph.parameters()}
    return torch.autograd.graph.saved_tensors_hooks(
        lambda x: x if analysis.storage_of(x) in weights else cache.put(x.detach()),
        lambda kept: kept if isinstance(kept, Tensor) else cache.get(kept),
    )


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
        with closing(Cache(_MEMORY)) as cache:
            _add_sensitivities(_Gradients(graph, call, tensors, evaluator, outputs, cache), tensors, cache)
    for channels in tensors.values():
        channels.settle(data.ranks.add_up, data.ranks.gather)


def _add_sensitivities(run: _Gradients, tensors: Mapping[fx.Node, Channels], cache: Cache) -> None:
    has_gradients = run.draw(
        _by_size, lambda node, gradient: tensors[node].see_gradient(cache.get(run.values.pop(node)), gradient)
    )
    for node, x in ((node, cache.get(kept)) for node, kept in run.values.items()):
        tensors[node].see_gradient(x, torch.full_like(x, not has_gradients))  # without any, all channels count the same


def noise_alone(
    graph: Captured,
    calls: Iterable[Call],
    rounded: Mapping[fx.Node, Op],
    error_of: Callable[[Op, Tensor, Tensor], Tensor],
    outputs: Collection[str] = (),
) -> dict[fx.Node, float]:
    """For each op: the noise in the outputs, as a share of their signal, if `error_of(op, input, result)` were added.

    It is the first-order effect, so one run serves all ops. Without gradients it is the noise at the op itself.
    `outputs` names those that count; if the graph has none of them, all do.
    """
    evaluator, judged = Evaluator(in_float=set(graph.graph.nodes)), Outputs(graph, trusts_python=True)
    noises: dict[fx.Node, list[float]] = defaultdict(list)
    errors: dict[fx.Node, Cached] = {}

    def evaluate(graph: Captured, node: fx.Node, values: analysis.Values) -> Any:
        y = evaluator(graph, node, values)
        if node not in rounded:
            return y
        with torch.no_grad():
            errors[node] = cache.put(widened(error_of(rounded[node], analysis.arguments(graph, node, values)[0][0], y)))
        return y.view_as(y)  # a quantizer that is off hands on its input, which others may read too

    def see(node: fx.Node, gradient: Tensor) -> None:
        noises[node].append(float(by_sample(gradient * cache.get(errors[node])).nan_to_num(0).sum(1).square().sum()))

    for call in calls:
        with closing(Cache(_MEMORY)) as cache:
            run = _Gradients(graph, call, rounded, evaluate, judged, cache)
            run.outputs = {name: y for name, y in run.outputs.items() if name in outputs} or run.outputs
            if not all(run.draw(error_weights, see) for _ in range(_PROJECTIONS)):
                for node, kept in run.values.items():
                    signal = widened(cache.get(kept)).square().sum().clamp(min=1e-30)
                    noises[node].append(float(cache.get(errors[node]).square().sum() / signal))
    return {node: statistics.fmean(noises[node] or [0]) for node in errors}
