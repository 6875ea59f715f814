"""Giving a graph the example that its shapes, and the checks of later passes, come from."""

from contextlib import ExitStack
from typing import Any

from torch import nn

from fxquant.graph.analysis import annotate
from fxquant.graph.calls import Call, find_batch_axes
from fxquant.graph.module import Captured, regions


def give_example(model: Captured, example: Call) -> None:
    """Each graph below an opaque module gets the first call that it receives, if the example reaches it."""
    received: dict[nn.Module, Call] = {}

    def record(graph: nn.Module, args: Any, kwargs: Any) -> None:
        received.setdefault(graph, Call(args, kwargs).copy())

    inner = [graph for prefix, graph in regions(model) if prefix]
    with ExitStack() as stack:
        for graph in inner:
            stack.enter_context(graph.register_forward_pre_hook(record, with_kwargs=True))
        example.dry_run(model)
    model.set_example(example, find_batch_axes(model, example))
    for graph in inner:
        if graph in received:
            graph.set_example(received[graph])
    for _, graph in regions(model):
        if graph is model or graph in received:
            annotate(graph, graph.meta["example"])
