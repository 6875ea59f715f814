"""Giving a graph the example that its shapes, and the checks of later passes, come from."""

from contextlib import ExitStack
from typing import Any

from torch import nn

from fxquant.graph.analysis import annotate
from fxquant.graph.batch_axes import find_batch_axes
from fxquant.graph.calls import BatchAxes, Call
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured, regions
from fxquant.graph.trees import tensors_in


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
    # The known axes are kept where they fit, since the data may have shown what the example alone does not.
    axes = model.batch_axes or ()
    model.set_example(example, axes if _axes_fit(axes, example) else find_batch_axes(model, example))
    for graph in inner:
        if graph in received:
            graph.set_example(received[graph])
    for _, graph in regions(model):
        if graph is model or graph in received:
            annotate_with_own_example(graph)


def _axes_fit(axes: BatchAxes, example: Call) -> bool:
    tensors = tensors_in(example)
    if len(axes) != len(tensors):
        return False
    return all(axis is None or axis < x.dim() for axis, x in zip(axes, tensors, strict=True))


def annotate_with_own_example(graph: Captured) -> None:
    if example := info_of(graph).example:
        annotate(graph, example)
