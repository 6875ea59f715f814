"""Looks through the data for batches that a captured graph does not serve."""

import functools
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from fxquant.errors import GuardError, unless_out_of_memory
from fxquant.graph import nodes
from fxquant.graph.arguments import settings_of
from fxquant.graph.calls import Call
from fxquant.graph.layers import WEIGHTED
from fxquant.graph.module import Captured, first_float, outside_graphs, regions
from fxquant.graph.trees import leaves, map_tensors, tensors_in
from fxquant.running.batches import Batches
from fxquant.tracing.prepare import working_copy

_MOST_FOUND = 4


def unserved(graph: Captured, model: nn.Module, example: Call, data: Batches, seen: list[Call]) -> list[Call]:
    """A few that break a guard, or that reach a layer on a branch that those `seen` did not take."""
    idle: set[nn.Module] = {layer for _, _, layer in outside_graphs(graph) if isinstance(layer, WEIGHTED)}
    axes = graph.batch_axes
    has_guards = any(region.graph.find_nodes(op="call_function", target=nodes.guard) for _, region in regions(graph))
    has_settings = len(leaves(example)) > len(tensors_in(example))
    has_hooks = any(isinstance(module, nodes.Observer) for module in graph.modules())
    if not (idle or has_guards or has_settings or has_hooks):
        return []
    found: list[Call] = []
    tried, reached = set[Any](), set[nn.Module]()

    original = functools.cache(lambda: working_copy(model))

    def is_new(call: Call) -> bool:
        before = len(reached)
        with unless_out_of_memory():  # the reading of the data says what is wrong with a batch
            try:
                call.dry_run(graph)
            except GuardError:
                return call.is_accepted_by(original())
        return len(reached) > before

    with ExitStack() as stack:
        for layer in idle:
            stack.enter_context(layer.register_forward_pre_hook(lambda module, _: reached.add(module)))
        for call in seen if idle else ():
            is_new(call)
        for call in data.as_given(model, example):
            values_matter = has_hooks or reached != idle
            trial = call.first(axes, 2) if axes and len(axes) == len(tensors_in(call)) and not values_matter else call
            form = (settings_of(trial), *(x.shape for x in tensors_in(trial)))
            if len(found) < _MOST_FOUND and (values_matter or form not in tried) and is_new(trial):
                found.append(trial)
            tried.add(form)
    if data.ranks.size == 1:
        return found
    shared = [call for each in data.ranks.gather(map_tensors(Tensor.cpu, found)) for call in each]
    return map_tensors(lambda x: x.to(first_float(graph).device), shared[:_MOST_FOUND])
