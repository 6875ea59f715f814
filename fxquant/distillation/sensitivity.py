"""How much the model's outputs depend on its tensors, from gradients of random projections of the outputs."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.algorithms.equalization import Channels
from fxquant.algorithms.metrics import are_masked, by_sample, sample_weights, without_offset
from fxquant.distillation.cache import SpillList
from fxquant.distillation.data import Batches, share_of
from fxquant.distillation.dead_values import without_dead_values
from fxquant.distillation.evaluation import Evaluator, progress
from fxquant.distillation.outputs import Outputs
from fxquant.errors import unless_out_of_memory
from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.layers import widened
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, ops

_BATCHES_WITH_GRADIENTS = 8
_PROJECTIONS = 4  # for each sample


class _Gradients:
    """One float run of a graph, which keeps the `values` of some nodes and can differentiate its `outputs` by them."""

    @torch.enable_grad()
    def __init__(
        self, graph: Captured, call: Call, nodes: Collection[fx.Node], evaluator: Callable[..., Any], outputs: Outputs
    ) -> None:
        self.values: dict[fx.Node, Tensor] = {}

        def evaluate(graph: Captured, node: fx.Node, values: analysis.Values) -> Any:
            x = evaluator(graph, node, values)
            if node in nodes and x.numel():
                x = self.values[node] = x if x.requires_grad else x.detach().requires_grad_().clone()
            return x

        found = outputs.run(graph, call, evaluate).items()
        self.outputs = {
            name: torch.view_as_real(y) if y.is_complex() else y for name, y in found if y.requires_grad and y.numel()
        }

    def draws(self, count: int, weigh: Callable[[Tensor], Tensor]) -> Iterator[dict[fx.Node, Tensor]]:
        """Their squares estimate the Gauss-Newton matrix. Some in-place writes leave no gradients, and so no draws."""
        outputs, inputs = list(self.outputs.values()), list(self.values.values())
        weights = [weigh(widened(y.detach()).masked_fill(are_masked(y), 0)) for y in outputs]
        for left in reversed(range(count if outputs and inputs else 0)):
            directions = [
                (without_offset(torch.randn_like(y)) * w).to(y.dtype) for y, w in zip(outputs, weights, strict=True)
            ]
            gradients: Any = None
            with unless_out_of_memory():
                gradients = torch.autograd.grad(outputs, inputs, directions, bool(left), materialize_grads=True)
            if gradients is None:
                return
            yield dict(zip(self.values, gradients, strict=True))


def _by_size(y: Tensor) -> Tensor:
    return y.square().mean().sqrt().add(1e-6).reciprocal()


def _as_judged(y: Tensor) -> Tensor:
    """Each output counts the same, and no sample for more than a typical one."""
    weights = sample_weights(energies := by_sample(y).square().sum(1))
    return (
        (weights / (weights @ energies).clamp(min=1e-30))
        .sqrt()
        .view(-1, *[1] * (y.dim() - 1))
        .squeeze(() if y.dim() else 0)
    )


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
    for call in (calls[index] for index in few):
        if axes:
            size = call.batch_size(axes)
            call = call.first(axes, max(2, math.ceil(size * len(calls) * gradient_share / len(few))))
        run = _Gradients(graph, call, tensors, evaluator, outputs)
        gradients = next(run.draws(1, _by_size), {})
        while run.values:  # without gradients all channels count the same
            node, x = run.values.popitem()
            tensors[node].see_gradient(x, gradients.pop(node) if gradients else torch.ones_like(x))
    for channels in tensors.values():
        channels.settle(data.ranks.add_up, data.ranks.gather)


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
    errors: dict[fx.Node, Tensor] = {}

    def evaluate(graph: Captured, node: fx.Node, values: analysis.Values) -> Any:
        y = evaluator(graph, node, values)
        if node not in rounded:
            return y
        with torch.no_grad():
            errors[node] = widened(error_of(rounded[node], analysis.arguments(graph, node, values)[0][0], y))
        return y.view_as(y)  # a quantizer that is off hands on its input, which others may read too

    for call in calls:
        run, before = _Gradients(graph, call, rounded, evaluate, judged), sum(map(len, noises.values()))
        run.outputs = {name: y for name, y in run.outputs.items() if name in outputs} or run.outputs
        for gradients in run.draws(_PROJECTIONS, _as_judged):
            for node, gradient in gradients.items():
                noises[node].append(float(by_sample(gradient * errors[node]).nan_to_num(0).sum(1).square().sum()))
        for node, y in run.values.items() if before == sum(map(len, noises.values())) else ():
            noises[node].append(
                float(errors[node].square().sum() / widened(y.detach()).square().sum().clamp(min=1e-30))
            )
    return {node: statistics.fmean(found) for node, found in noises.items()}
