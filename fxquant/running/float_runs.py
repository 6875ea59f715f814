"""Runs all the data through a whole model in float: to watch its nodes, or to record what its graphs receive."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxquant.errors import DataError, Error, summary
from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured, regions
from fxquant.nn import quantizers_off
from fxquant.running.batches import Batches
from fxquant.running.cache import Cache, SpillList
from fxquant.running.evaluation import EVERY_NODE, Evaluator
from fxquant.running.paired import PairedRun, Side, Teacher, seeded, stateless
from fxquant.running.progress import progress

Handler = Callable[[Captured, Call], Any]
"""Runs in place of a graph's forward."""


@contextmanager
def redirected(model: fx.GraphModule, handler: Handler) -> Iterator[None]:
    """Make each graph in `model` call `handler` in place of its forward."""

    def forward_of(graph: Captured) -> Callable[..., Any]:
        return lambda *args, **kwargs: handler(graph, Call(args, kwargs))

    graphs = [graph for _, graph in regions(model)]
    for graph in graphs:
        vars(graph)["forward"] = forward_of(graph)
    try:
        yield
    finally:
        for graph in graphs:
            vars(graph).pop("forward", None)


def observe(model: Captured, data: Batches, watchers: Mapping[fx.Node, Callable[[Any], None]], title: str) -> None:
    """Run the model in float on all the data, as far as the last watched node, and show each watcher its values."""
    calls = data.calls(model)
    watch = analysis.watching(watchers)
    evaluator = Evaluator(in_float=EVERY_NODE)
    segments = {graph: analysis.Segment(graph.graph.nodes) for _, graph in regions(model)}
    if model in segments and watchers and all(node.graph is model.graph for node in watchers):
        last = max(watchers)
        segments[model] = analysis.Segment(node for node in model.graph.nodes if node <= last)

    def run_graph(graph: Captured, call: Call) -> Any:
        values = segments[graph].run(graph, analysis.bind(graph, call), watch, evaluator)
        return values.get(graph.graph.output_node().name)

    with _in_float(model, run_graph):
        for call in progress(calls, title):
            _run_on_data(model, call)


@dataclass(frozen=True)
class Recording:
    """What the graphs below a model's opaque modules receive when the model runs in float. Keys are their paths."""

    calls: dict[str, SpillList]
    places: dict[str, dict[int, list[int]]]
    """For each graph and batch, where the batch's calls lie in `calls`."""
    order: list[str]
    """The graphs that the data reached, in the order in which they first finished."""


def record_calls(teacher: Side[Captured], data: Batches, cache: Cache) -> Recording:
    model = teacher.model
    paths = {graph: path for path, graph in regions(model) if path}
    calls = {path: SpillList(cache) for path in paths.values()}
    places: dict[str, dict[int, list[int]]] = {path: defaultdict(list) for path in paths.values()}
    finished: dict[str, None] = {}
    evaluator = teacher.evaluator()
    batch = 0

    def record(graph: Captured, call: Call) -> Any:
        evaluate = seeded(evaluator, batch)
        if graph not in paths:
            return analysis.run(graph, call, evaluate=evaluate)
        path = paths[graph]
        places[path][batch].append(len(calls[path]))
        calls[path].append(call)
        result = analysis.run(graph, call, evaluate=evaluate)
        finished.setdefault(path)
        return result

    if paths:
        batches = data.calls(model)
        with _in_float(model, record):
            for batch, call in enumerate(progress(batches, "recording calls")):
                with teacher.turn(batch):
                    _run_on_data(model, call)
    return Recording(calls, places, list(finished))


def calls_by_graph(teacher: Captured | Teacher, data: Batches, cache: Cache) -> list[tuple[str, Captured, SpillList]]:
    """Each graph's path, the graph, and what it receives when the model runs in float. Inner graphs come first."""
    model = teacher.graph if isinstance(teacher, Teacher) else teacher
    received = record_calls(PairedRun(model, teacher).teacher, data, cache).calls
    return [(path, graph, received[path] if path else data.calls(model)) for path, graph in reversed(regions(model))]


@contextmanager
def _in_float(model: Captured, handler: Handler) -> Iterator[None]:
    with torch.no_grad(), quantizers_off(model), redirected(model, handler), stateless(model):
        yield


def _run_on_data(model: Captured, call: Call) -> None:
    try:
        model(*call.args, **call.kwargs)
    except Error:
        raise
    except Exception as error:
        raise DataError(f"the model fails on the data: {summary(error)}") from error
