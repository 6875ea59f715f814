"""One graph for the start of a model whose later Python cannot be traced. The graphs of its children are inlined."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import fx, nn

from fxquant.errors import ModelError
from fxquant.graph import analysis, nodes
from fxquant.graph.calls import Call
from fxquant.graph.dataflow import nodes_in
from fxquant.graph.info import info_of
from fxquant.graph.module import OPAQUE, Captured, Scope, fetch, join, opaque_modules, regions, shallow_copy
from fxquant.internals.torch import child_dict
from fxquant.tracing.symbols import Untraceable
from fxquant.tracing.tracer import Tracer, intercepted


def holds(outer: str, inner: str) -> bool:
    """Whether the module at the path `inner` is the one at `outer`, or lies below it."""
    return not outer or f"{inner}.".startswith(f"{outer}.")


def flattened(model: Captured, example: Call, names: Sequence[str]) -> tuple[Captured, dict[str, Any]]:
    """A graph in which these modules have run, and by path the results of the graphs that were inlined."""
    opened = {path for path in opaque_modules(model) if any(holds(path, name) for name in names)}
    if not opened:
        return model, {}
    graphs = {path: graph for path, graph in regions(model) if path and not any(holds(path, each) for each in opened)}
    root: nn.Module = model
    model_class = info_of(model).stands_for
    if model.is_opaque and model_class is not None:
        root = shallow_copy(model, model_class, hooks=True)
    # The trace ends when the last of these has returned for the last time.
    awaited = {next((path for path in graphs if holds(path, name)), name) for name in names}
    tracer = Tracer(root, True, kept_whole={*graphs, *opaque_modules(model)} - opened)
    tracer.awaited = _count_calls(root, example, awaited)
    if not tracer.awaited:
        return model, {}
    try:
        result = tracer.trace(example)
    except Untraceable as refusal:
        raise ModelError(
            f"`{refusal.path or 'the model'}` cannot be part of a graph, since {refusal.reason}. Name earlier modules"
        ) from None
    info_of(result).inherit(info_of(model))
    for path in opened:
        vars(fetch(result, path)).pop(OPAQUE, None)
    results: dict[str, list[Any]] = {}
    for node in result.graph.find_nodes(op="call_module"):
        if node.target in graphs:
            results.setdefault(node.target, []).append(_inline(result, node, graphs[node.target]))
    for path in results:
        outer, _, name = path.rpartition(".")
        child_dict(fetch(result, outer))[name] = shallow_copy(graphs[path], Scope)
    result.recompile()
    return result, {path: found[0] if len(found) == 1 else found for path, found in results.items()}


def _count_calls(root: nn.Module, example: Call, paths: set[str]) -> Counter[str]:
    counts = Counter[str]()

    def count(path: str, _: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if path in paths:
            counts[path] += 1
        return forward(*args, **kwargs)

    with intercepted(root, count):
        example.dry_run(root)
    return counts


def _tensor_nodes(value: Any) -> list[fx.Node]:
    """The nodes of a nested value, in the order of its tensors."""
    found = []
    for node in nodes_in(value):
        found += _tensor_nodes(node.args) if node.meta.get("assembles") else [node]
    return found


def _inline(outer: Captured, call: fx.Node, inner: Captured) -> Any:
    """Replace a call of `inner` by its nodes, and return its result."""
    path = str(call.target)
    graph = outer.graph
    given = analysis.bind(inner, Call(call.args, dict(call.kwargs)))
    copies: dict[fx.Node, Any] = {node: given[node.name] for node in inner.graph.find_nodes(op="placeholder")}
    with graph.inserting_before(call):
        for node in inner.graph.nodes:
            if node.op in ("placeholder", "output"):
                continue
            copy = copies[node] = graph.node_copy(node, copies.__getitem__)
            if node.op in ("call_module", "get_attr"):
                copy.target = join(path, str(node.target))
            module = fetch(inner, str(node.target)) if node.op == "call_module" else None
            copy.meta["owner"] = join(path, node.meta.get("owner", ""))
            copy.meta["assembles"] = isinstance(module, nodes.Assemble)
    result = fx.node.map_arg(inner.graph.output_node().args[0], copies.__getitem__)
    for user in list(call.users):
        user.args, user.kwargs = fx.node.map_arg((user.args, user.kwargs), lambda x: result if x is call else x)
    graph.erase_node(call)
    _remove_unpacking(graph, result)
    return result


def _remove_unpacking(graph: fx.Graph, result: Any) -> None:
    """Some tensors were packed only to pass from one graph to the other. Their readers now read them directly."""
    for unpacking in graph.find_nodes(op="call_function", target=nodes.unpack):
        value = unpacking.args[0]
        if not isinstance(value, fx.Node) or value.meta.get("assembles") or value is result:
            for item in list(unpacking.users):
                item.replace_all_uses_with(_tensor_nodes(value)[item.args[1]])
                graph.erase_node(item)
            graph.erase_node(unpacking)
