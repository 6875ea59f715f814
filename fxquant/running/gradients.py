"""How much a model's outputs depend on its tensors, from the gradients of random projections of the outputs."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.algorithms.kinds import Kind
from fxquant.algorithms.metrics import are_masked, by_sample
from fxquant.algorithms.signals import error_weights
from fxquant.errors import unless_out_of_memory
from fxquant.graph import analysis, dataflow
from fxquant.graph.calls import Call
from fxquant.graph.cuda_settings import differentiable_in_eval_mode
from fxquant.graph.layers import widened
from fxquant.graph.module import Captured, first_float
from fxquant.graph.ops import Op
from fxquant.graph.state import frozen
from fxquant.internals.torch import child_dict, has_hooks
from fxquant.nn import Quantizer, QuantLayer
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
        # Python cannot collect a cycle through autograd's hooks. So they hold only this list, which `draw` empties.
        self._watchers: list[Callable[[fx.Node, Tensor], None]] = []
        self.values: dict[fx.Node, Cached] = {}
        """Two nodes may share their memory, so these must not be written to."""
        keep = cache.put if _may_write_in_place(graph) else cache.adopt

        def evaluate(graph: Captured, node: fx.Node, values: analysis.Values) -> Any:
            x = evaluator(graph, node, values)
            if node in nodes and x.numel():
                if not x.requires_grad:
                    x = x + self._anchor
                self.values[node] = keep(x.detach())
                x.register_hook(partial(_show, self._watchers, node))
            return x

        with frozen(graph), differentiable_in_eval_mode(graph), _saving_to(cache, keep, graph):
            results = outputs.run(graph, call, evaluate)
        self.outputs: dict[str, Tensor] = {}
        for name, y in results.items():
            if y.requires_grad and y.numel():
                self.outputs[name] = torch.view_as_real(y) if y.is_complex() else y

    def draw(self, weigh: Callable[[Tensor, Kind], Tensor], see: Callable[[fx.Node, Tensor], None]) -> bool:
        """Call `see` with each node's gradient, for one random projection of the outputs.

        The squares of the gradients estimate the Gauss-Newton matrix.
        The result is False if there are no gradients, as after an in-place write.
        """
        if not self.outputs:
            return False
        directions = []
        for name, output in self.outputs.items():
            y = output.detach()
            kind = self._kind_of(name)
            weights = weigh(widened(y).masked_fill(are_masked(y), 0), kind)
            directions.append((kind.direction(y) * weights).to(y.dtype))
        with unless_out_of_memory(), ExitStack() as stack:
            self._watchers.append(see)
            stack.callback(self._watchers.clear)
            outputs = list(self.outputs.values())
            torch.autograd.grad(outputs, self._anchor, directions, retain_graph=True, allow_unused=True)
            return True
        return False


def _show(watchers: list[Callable[[fx.Node, Tensor], None]], node: fx.Node, gradient: Tensor | None) -> None:
    if gradient is not None:
        for see in watchers:
            see(node, gradient)


def _may_write_in_place(graph: Captured) -> bool:
    """The code of the model's own modules is not known."""
    for node in graph.graph.nodes:
        module = Op(graph, node).module
        is_known = module is None or isinstance(module, (QuantLayer, Quantizer)) or _is_plain_module(module)
        if not is_known or dataflow.writes_in_place(graph, node):
            return True
    return False


def _is_plain_module(module: nn.Module) -> bool:
    is_from_library = type(module).__module__.startswith(("torch.nn.", "fxquant."))
    return is_from_library and not child_dict(module) and not has_hooks(module)


def _saving_to(cache: Cache, keep: Callable[[Tensor], Cached], graph: Captured) -> Any:
    """A context in which autograd keeps its activations in `cache`. Weights are in memory anyway."""
    weights = {analysis.storage_of(x) for x in graph.parameters()}
    return torch.autograd.graph.saved_tensors_hooks(
        lambda x: x if analysis.storage_of(x) in weights else keep(x.detach()),
        lambda kept: kept if isinstance(kept, Tensor) else cache.peek(kept),
    )


def noise_alone(
    graph: Captured,
    calls: Iterable[Call],
    rounded: Mapping[fx.Node, Op],
    error_of: Callable[[Op, Tensor, Tensor], Tensor],
    outputs: Collection[str] = (),
    by_token: bool = False,
) -> dict[fx.Node, float]:
    """For each op: the noise in the outputs, as a share of their signal, if `error_of(op, input, result)` were added.

    The noise is the first-order effect, so one run serves all ops. Without gradients it is the noise at the op itself.
    `outputs` names the outputs that count. If the graph has none of them, all count.
    With `by_token`, the effects of a text's tokens count as independent. One backward pass is then steady enough.
    """
    evaluator = Evaluator(in_float=EVERY_NODE)
    judged = Outputs(graph, trusts_python=True)
    noises: dict[fx.Node, list[float]] = defaultdict(list)
    errors: dict[fx.Node, Cached] = {}
    projections = 1 if by_token else _PROJECTIONS_PER_SAMPLE

    def evaluate(graph: Captured, node: fx.Node, values: analysis.Values) -> Any:
        y = evaluator(graph, node, values)
        if node not in rounded:
            return y
        with torch.no_grad():
            args, _ = analysis.arguments(graph, node, values)
            errors[node] = cache.put(widened(error_of(rounded[node], args[0], y)))
        return y.view_as(y)  # A quantizer that is off hands on its input, which other nodes may read too.

    def see(node: fx.Node, gradient: Tensor) -> None:
        products = gradient * cache.peek(errors[node])
        effects = (products if by_token else by_sample(products)).nan_to_num_(0).sum(-1)
        noises[node].append(float(effects.square().sum()))

    for call in calls:
        with closing(Cache(MEMORY_FOR_BACKWARD)) as cache:
            run = DifferentiableRun(graph, call, rounded, evaluate, judged, cache)
            if not run.outputs.keys().isdisjoint(outputs):
                run.outputs = {name: y for name, y in run.outputs.items() if name in outputs}
            has_gradients = all(run.draw(error_weights, see) for _ in range(projections))
            if not has_gradients:
                for node, kept in run.values.items():
                    signal = widened(cache.get(kept)).square().sum().clamp(min=1e-30)
                    noises[node].append(float(cache.get(errors[node]).square().sum() / signal))
    return {node: statistics.fmean(noises[node] or [0]) for node in errors}
