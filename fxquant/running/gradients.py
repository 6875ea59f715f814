"""How much a model's outputs depend on its tensors, from the gradients of random projections of the outputs."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.algorithms.kinds import Kind
from fxquant.algorithms.metrics import are_masked, by_sample
from fxquant.algorithms.signals import error_weights
from fxquant.errors import unless_out_of_memory
from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.cuda_settings import differentiable_in_eval_mode
from fxquant.graph.layers import widened
from fxquant.graph.module import Captured, first_float
from fxquant.graph.ops import Op
from fxquant.graph.state import frozen
from fxquant.running.cache import Cache, Cached
from fxquant.running.evaluation import EVERY_NODE, Evaluator
from fxquant.running.outputs import Outputs

MEMORY_FOR_BACKWARD = 1 << 27
"""The bytes that one run keeps in memory for its backward passes. The rest goes to disk."""
_PROJECTIONS_PER_SAMPLE = 4  # More projections give a steadier estimate, and each costs a backward pass.


class DifferentiableRun:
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
        # Every watched value depends on this zero, so one backward pass to it passes them all.
        self._anchor = torch.zeros((), device=first_float(graph).device, requires_grad=True)
        self._kind_of = outputs.kind
        self._see: Callable[[fx.Node, Tensor], None]
        self.values: dict[fx.Node, Cached] = {}

        def evaluate(graph: Captured, node: fx.Node, values: analysis.Values) -> Any:
            x = evaluator(graph, node, values)
            if node in nodes and x.numel():
                if not x.requires_grad:
                    x = x + self._anchor
                self.values[node] = cache.put(x.detach())
                x.register_hook(lambda gradient: self._show(node, gradient))
            return x

        with frozen(graph), differentiable_in_eval_mode(graph), _saving_to(cache, graph):
            results = outputs.run(graph, call, evaluate)
        self.outputs: dict[str, Tensor] = {}
        for name, y in results.items():
            if y.requires_grad and y.numel():
                self.outputs[name] = torch.view_as_real(y) if y.is_complex() else y

    def _show(self, node: fx.Node, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._see(node, gradient)

    def draw(self, weigh: Callable[[Tensor, Kind], Tensor], see: Callable[[fx.Node, Tensor], None]) -> bool:
        """Call `see` with each node's gradient, for one random projection of the outputs.

        The squares of the gradients estimate the Gauss-Newton matrix.
        The result is False if there are no gradients, as after an in-place write.
        """
        if not self.outputs:
            return False
        self._see = see
        directions = []
        for name, output in self.outputs.items():
            y = output.detach()
            kind = self._kind_of(name)
            weights = weigh(widened(y).masked_fill(are_masked(y), 0), kind)
            directions.append((kind.direction(y) * weights).to(y.dtype))
        with unless_out_of_memory():
            outputs = list(self.outputs.values())
            torch.autograd.grad(outputs, self._anchor, directions, retain_graph=True, allow_unused=True)
            return True
        return False


def _saving_to(cache: Cache, graph: Captured) -> Any:
    """A context in which autograd keeps its activations in `cache`. Weights are in memory anyway."""
    weights = {analysis.storage_of(x) for x in graph.parameters()}
    return torch.autograd.graph.saved_tensors_hooks(
        lambda x: x if analysis.storage_of(x) in weights else cache.put(x.detach()),
        lambda kept: kept if isinstance(kept, Tensor) else cache.get(kept),
    )


def noise_alone(
    graph: Captured,
    calls: Iterable[Call],
    rounded: Mapping[fx.Node, Op],
    error_of: Callable[[Op, Tensor, Tensor], Tensor],
    outputs: Collection[str] = (),
) -> dict[fx.Node, float]:
    """For each op: the noise in the outputs, as a share of their signal, if `error_of(op, input, result)` were added.

    The noise is the first-order effect, so one run serves all ops. Without gradients it is the noise at the op itself.
    `outputs` names the outputs that count. If the graph has none of them, all count.
    """
    evaluator = Evaluator(in_float=EVERY_NODE)
    judged = Outputs(graph, trusts_python=True)
    noises: dict[fx.Node, list[float]] = defaultdict(list)
    errors: dict[fx.Node, Cached] = {}

    def evaluate(graph: Captured, node: fx.Node, values: analysis.Values) -> Any:
        y = evaluator(graph, node, values)
        if node not in rounded:
            return y
        with torch.no_grad():
            args, _ = analysis.arguments(graph, node, values)
            errors[node] = cache.put(widened(error_of(rounded[node], args[0], y)))
        return y.view_as(y)  # A quantizer that is off hands on its input, which other nodes may read too.

    def see(node: fx.Node, gradient: Tensor) -> None:
        effects = by_sample(gradient * cache.get(errors[node])).nan_to_num(0).sum(1)
        noises[node].append(float(effects.square().sum()))

    for call in calls:
        with closing(Cache(MEMORY_FOR_BACKWARD)) as cache:
            run = DifferentiableRun(graph, call, rounded, evaluate, judged, cache)
            if not run.outputs.keys().isdisjoint(outputs):
                run.outputs = {name: y for name, y in run.outputs.items() if name in outputs}
            has_gradients = all(run.draw(error_weights, see) for _ in range(_PROJECTIONS_PER_SAMPLE))
            if not has_gradients:
                for node, kept in run.values.items():
                    signal = widened(cache.get(kept)).square().sum().clamp(min=1e-30)
                    noises[node].append(float(cache.get(errors[node]).square().sum() / signal))
    return {node: statistics.fmean(noises[node] or [0]) for node in errors}
