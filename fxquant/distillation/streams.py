"""Running the data through a whole model: to watch its nodes, or to record what its graphs are given."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, fx
from tqdm import tqdm

from fxquant.distillation.cache import Cache, Shelf
from fxquant.distillation.data import Batches
from fxquant.errors import DataError, Error, summary
from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured, fetch, regions
from fxquant.graph.nodes import Observer
from fxquant.graph.state import ORIGIN, preserved
from fxquant.nn import QuantLayer, quantizers_off

Item = TypeVar("Item")


def progress(items: Iterable[Item], title: str) -> Iterable[Item]:
    is_follower = dist.is_available() and dist.is_initialized() and dist.get_rank()
    return tqdm(items, title, leave=False, disable=bool(is_follower) or None)  # None means quiet unless on a terminal


class FixedWeights:
    """Evaluates nodes, folding and rounding each layer's weights once and not for every batch."""

    def __init__(self, stand_ins: Mapping[QuantLayer, Callable[..., tuple[Tensor, Tensor]]] | None = None) -> None:
        self._stand_ins = stand_ins or {}
        self._weights: dict[tuple[Captured, str], tuple[Tensor, Tensor]] = {}

    def __call__(self, graph: Captured, node: fx.Node, values: analysis.Values) -> Any:
        layer = fetch(graph, str(node.target)) if node.op == "call_module" else None
        if not isinstance(layer, QuantLayer):
            return analysis.evaluate(graph, node, values)
        x, *grids = analysis.arguments(graph, node, values)[0]
        if (graph, node.name) not in self._weights:
            self._weights[graph, node.name] = self._stand_ins.get(layer, layer.weights)(*grids)
        return self.compute(layer, x, *self._weights[graph, node.name])

    def compute(self, layer: QuantLayer, x: Tensor, *weights: Tensor) -> Tensor:
        return layer.compute(x, *weights)

    def running(self, graph: Captured) -> Callable[..., Any]:
        return lambda *args, **kwargs: analysis.run(graph, Call(args, kwargs), step=self)


def stateless(model: Captured) -> Any:
    """The model's own Python, in opaque modules, leaves and hooks, may count calls or keep activations."""
    return preserved(module for module in model.modules() if ORIGIN in vars(module) or isinstance(module, Observer))


@contextmanager
def _redirected(model: Captured, handler: Callable[[Captured, Call], Any]) -> Iterator[None]:
    """Make each graph in `model` call `handler` in place of its forward."""
    graphs = [graph for _, graph in regions(model)]
    for graph in graphs:
        vars(graph)["forward"] = lambda *args, _graph=graph, **kwargs: handler(_graph, Call(args, kwargs))
    try:
        yield
    finally:
        for graph in graphs:
            vars(graph).pop("forward", None)


def _run_float(model: Captured, data: Batches, handler: Callable[[Captured, Call], Any], title: str) -> None:
    calls = data.calls(model)
    with torch.no_grad(), quantizers_off(model), _redirected(model, handler), stateless(model):
        for call in progress(calls, title):
            try:
                call.on(model)
            except Error:
                raise
            except Exception as error:
                raise DataError(f"the model fails on the data: {summary(error)}") from error


def observe(model: Captured, data: Batches, watchers: Mapping[fx.Node, Callable[[Any], None]], title: str) -> None:
    """Run the model in float on all the data, and show each watcher the values of its node."""

    def watch(node: fx.Node, value: Any) -> None:
        if node in watchers:
            watchers[node](value)

    step = FixedWeights()
    _run_float(model, data, lambda graph, call: analysis.run(graph, call, watch, step), title)


def calls_by_graph(model: Captured, data: Batches, cache: Cache) -> list[tuple[str, Captured, Shelf]]:
    """Each graph's path, the graph, and what it receives when the model runs in float. Inner graphs come first."""
    shelves = {graph: Shelf(cache) for prefix, graph in regions(model) if prefix}
    step = FixedWeights()

    def record(graph: Captured, call: Call) -> Any:
        if graph in shelves:
            shelves[graph].append(call.copy())
        return analysis.run(graph, call, step=step)

    if shelves:
        _run_float(model, data, record, "recording calls")
    return [(path, graph, shelves[graph] if path else data.calls(model)) for path, graph in regions(model)[::-1]]
