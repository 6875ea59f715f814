"""Gives what a user's passes have added the form that capture gives to the same things in a model."""

from torch import fx, nn

from fxquant.graph.editing import PLACE_IN_MODEL, Editor
from fxquant.graph.module import Captured, fetch, join, regions
from fxquant.graph.state import ORIGIN
from fxquant.internals.torch import child_dict, has_hooks
from fxquant.tracing.prepare import bake_weights


def absorb_additions(model: Captured) -> None:
    """Without this, a layer with a pruning mask, with a parametrization or inside a Sequential would stay float."""
    bake_weights(model)
    for _, graph in regions(model):
        if not _sequential_calls(graph):
            continue
        editor = Editor(graph)
        while calls := _sequential_calls(graph):
            for call in calls:
                _call_children(graph, call)
        editor.finish()


def _sequential_calls(graph: Captured) -> list[fx.Node]:
    calls = graph.graph.find_nodes(op="call_module")
    return [call for call in calls if len(call.args) == 1 and _is_added_sequential(fetch(graph, str(call.target)))]


def _is_added_sequential(module: nn.Module) -> bool:
    return type(module) is nn.Sequential and ORIGIN not in vars(module) and not has_hooks(module)


def _call_children(graph: Captured, call: fx.Node) -> None:
    path = str(call.target)
    (x,) = call.args
    with graph.graph.inserting_before(call):
        for name in child_dict(fetch(graph, path)):
            x = graph.graph.call_module(join(path, name), (x,))
            x.meta.update({key: call.meta[key] for key in PLACE_IN_MODEL if key in call.meta})
    call.replace_all_uses_with(x)  # type: ignore[arg-type]
    graph.graph.erase_node(call)
