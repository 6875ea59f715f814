"""Giving a graph the example that its shapes, and the checks of later passes, come from."""

from contextlib import ExitStack
from typing import Any

from fxquant.graph.analysis import annotate
from fxquant.graph.batch_axes import find_batch_axes
from fxquant.graph.calls import BatchAxes, Call
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured, regions
from fxquant.graph.trees import tensors_in


def give_example(model: Captured, example: Call) -> None:
    """Each graph below an opaque module gets the first call that it receives, if the example reaches it."""
    received = _first_calls_of_inner_graphs(model, example)
    # The known axes are kept where they fit, since the data may have shown what the example alone does not.
    axes = model.batch_axes or ()
    model.set_example(example, axes if _axes_fit(axes, example) else find_batch_axes(model, example))
    for graph, call in received.items():
        graph.set_example(call)
    for _, graph in regions(model):
        if graph is model or graph in received:
            annotate_with_own_example(graph)


def annotate_again(model: Captured) -> None:
    """Record every shape anew. An edit of one graph may also have changed what the graphs after it receive."""
    if model.example is not None:
        for graph, call in _first_calls_of_inner_graphs(model, model.example).items():
            graph.set_example(call)
    for _, graph in regions(model):
        if example := graph.example:
            annotate(graph, example)


def is_annotated(graph: Captured) -> bool:
    return all("bases" in node.meta for node in graph.graph.nodes)


def annotate_new_nodes(model: Captured) -> None:
    """Run only the graphs that have a node without a shape."""
    for _, graph in regions(model):
        if not is_annotated(graph) and (example := graph.example):
            annotate(graph, example)


def _first_calls_of_inner_graphs(model: Captured, example: Call) -> dict[Captured, Call]:
    received: dict[Captured, Call] = {}
    inner_graphs = [graph for prefix, graph in regions(model) if prefix]
    if not inner_graphs:
        return received

    def record(graph: Any, args: Any, kwargs: Any) -> None:
        received.setdefault(graph, Call(args, kwargs).copy())

    with ExitStack() as stack:
        for graph in inner_graphs:
            stack.enter_context(graph.register_forward_pre_hook(record, with_kwargs=True))
        example.dry_run(model)
    return received


def _axes_fit(axes: BatchAxes, example: Call) -> bool:
    tensors = tensors_in(example)
    if len(axes) != len(tensors):
        return False
    return all(axis is None or axis < x.dim() for axis, x in zip(axes, tensors, strict=True))


def annotate_with_own_example(graph: Captured) -> None:
    if example := info_of(graph).example:
        annotate(graph, example)
