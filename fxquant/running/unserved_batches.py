"""Looks through the data for batches that a captured graph does not serve."""

import functools
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from fxquant.errors import GuardError, unless_out_of_memory
from fxquant.graph import nodes
from fxquant.graph.calls import Call
from fxquant.graph.layers import WEIGHTED
from fxquant.graph.module import Captured, first_float, outside_graphs, regions
from fxquant.graph.trees import leaves, map_tensors, tensors_in
from fxquant.running.batches import Batches
from fxquant.running.ranks import Ranks
from fxquant.running.reading import call_signature
from fxquant.tracing.prepare import working_copy

_MOST_FOUND = 4  # Capture runs again on each batch that is found, and a few batches usually stand for the rest.


def unserved(graph: Captured, model: nn.Module, example: Call, data: Batches, seen: list[Call]) -> list[Call]:
    """A few batches that break a guard, or that reach a layer on a branch that no call in `seen` took."""
    uncaptured: set[nn.Module] = {layer for _, _, layer in outside_graphs(graph) if isinstance(layer, WEIGHTED)}
    has_guards = any(region.graph.find_nodes(op="call_function", target=nodes.guard) for _, region in regions(graph))
    has_settings = len(leaves(example)) > len(tensors_in(example))
    has_hooks = any(isinstance(module, nodes.Observer) for module in graph.modules())
    if not (uncaptured or has_guards or has_settings or has_hooks):
        return []

    reached: set[nn.Module] = set()
    original = functools.cache(lambda: working_copy(model))

    def is_unserved(call: Call) -> bool:
        reached_before = len(reached)
        with unless_out_of_memory():  # If a batch is wrong, the reading of the data will say how.
            try:
                call.dry_run(graph)
            except GuardError:
                return call.is_accepted_by(original())
        return len(reached) > reached_before

    found: list[Call] = []
    tried: set[Any] = set()
    axes = graph.batch_axes
    with ExitStack() as stack:
        for layer in uncaptured:
            stack.enter_context(layer.register_forward_pre_hook(lambda module, _: reached.add(module)))
        if uncaptured:
            for call in seen:
                is_unserved(call)  # The layers that capture has already seen run are not news.
        for call in data.as_given(model, example):
            values_matter = has_hooks or reached != uncaptured
            if axes and len(axes) == len(tensors_in(call)) and not values_matter:
                call = call.first(axes, 2)
            signature = call_signature(call)
            if len(found) < _MOST_FOUND and (values_matter or signature not in tried) and is_unserved(call):
                found.append(call)
            tried.add(signature)
    return _of_all_ranks(found, graph, data.ranks)


def _of_all_ranks(own: list[Call], graph: Captured, ranks: Ranks) -> list[Call]:
    """All ranks must capture the same graph."""
    if ranks.size == 1:
        return own
    everyones = [call for calls in ranks.gather(map_tensors(Tensor.cpu, own)) for call in calls]
    return map_tensors(lambda x: x.to(first_float(graph).device), everyones[:_MOST_FOUND])
