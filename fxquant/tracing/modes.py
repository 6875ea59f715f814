"""One graph for both modes: trace in each, and let whatever differs read the flag at run time."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.graph import nodes
from fxquant.graph.analysis import target_name
from fxquant.graph.module import Captured, fetch, join
from fxquant.graph.trees import describe


def _operations(graph: Captured) -> list[fx.Node]:
    return [node for node in graph.graph.nodes if node.op != "get_attr"]


def _flag(graph: fx.Graph, path: str) -> fx.Node:
    return graph.create_node("get_attr", join(path, "training"))


def _is_dropout(node: fx.Node) -> bool:
    return node.op == "call_function" and "dropout" in target_name(node) and "training" in node.kwargs


def _is_bookkeeping(node: fx.Node) -> bool:
    on_state = all(source.op == "get_attr" for source in node.all_input_nodes)
    return node.op == "call_method" and bool(node.meta.get("writes")) and on_state and not (node.users or node.kwargs)


def _flat(node: fx.Node) -> list[Any]:
    found: list[Any] = []
    fx.node.map_aggregate((node.args, node.kwargs), found.append)
    return found


def _kind(graph: Captured, node: fx.Node) -> Any:
    """What must be the same in both modes. Helper modules are numbered, so compare what they hold."""
    module = fetch(graph, str(node.target)) if node.op == "call_module" else None
    if isinstance(module, nodes.Assemble):
        return describe(module.template)
    layout = repr(fx.node.map_aggregate((node.args, node.kwargs), lambda a: isinstance(a, fx.Node)))
    return (node.op, module.watch[0] if isinstance(module, nodes.Observer) else node.target, layout)


def merge(in_eval: Captured, in_training: Captured) -> bool:
    """Edit `in_training` to serve both modes. False, with nothing edited, if they differ in more than literals."""
    twins: dict[fx.Node, fx.Node] = {}
    pairs: dict[fx.Node, fx.Node | None] = {}

    def same_input(trained: fx.Node, evaluated: fx.Node) -> bool:
        if trained.op != "get_attr" or evaluated.op != "get_attr":
            return twins.get(trained) is evaluated
        left, right = fetch(in_training, str(trained.target)), fetch(in_eval, str(evaluated.target))
        return trained.target == evaluated.target and (
            left is right or not isinstance(left, Tensor) or torch.equal(left, right)
        )

    pending = _operations(in_eval)[::-1]
    for node in _operations(in_training):
        other = pending[-1]
        if _kind(in_training, node) == _kind(in_eval, other) and all(
            same_input(a, b) for a, b in zip(_flat(node), _flat(other), strict=True) if isinstance(a, fx.Node)
        ):
            twins[node] = pairs[node] = pending.pop()
        elif _is_dropout(node) and node.args[0] in twins:
            twins[node], pairs[node] = twins[node.args[0]], None  # type: ignore[index]
        elif _is_bookkeeping(node):
            pairs[node] = None
        else:
            return False
    for node, twin in pairs.items():
        with in_training.graph.inserting_before(node):
            _follow_flag(node, twin)
    in_training.recompile()
    return True


def _follow_flag(node: fx.Node, twin: fx.Node | None) -> None:
    graph, owner = node.graph, node.meta["owner"]
    if twin is None and _is_dropout(node):
        node.update_kwarg("training", _flag(graph, owner) if node.kwargs["training"] else False)
    elif twin is None:
        call = graph.call_function(nodes.when_training, (_flag(graph, owner), str(node.target), *node.args))
        call.meta["owner"] = owner
        graph.erase_node(node)
    elif node.target is nodes.guard:
        node.update_arg(1, twin.args[1])
    else:
        others = iter(_flat(twin))

        def choose(value: Any) -> Any:
            other = next(others)
            if isinstance(value, fx.Node) or repr(value) == repr(other):
                return value
            flag = _flag(graph, owner)
            return (
                flag if value is True and other is False else graph.call_function(nodes.by_mode, (flag, value, other))
            )

        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), choose)


def differing_modules(in_eval: Captured, in_training: Captured) -> list[str]:
    """The modules whose own code does other operations in train mode."""

    def by_owner(graph: Captured) -> dict[str, list[Any]]:
        found = defaultdict(list)
        for node in _operations(graph):
            if not (_is_dropout(node) or _is_bookkeeping(node) or node.target in ("size", getattr)):
                found[node.meta["owner"]].append(_kind(graph, node))
        return found

    left, right = by_owner(in_eval), by_owner(in_training)
    return [path for path in left | right if left.get(path) != right.get(path)] or [""]


def forbid_training(graph: Captured, paths: list[str]) -> None:
    first = next(node for node in graph.graph.nodes if node.op != "placeholder")
    with graph.graph.inserting_before(first):
        for path in paths:
            message = (
                f"{f'`{path}`' if path else 'the model'} takes another path in train mode, and this graph holds only "
                "the eval path. Call .eval(), or pass trainable=True to capture or quantize"
            )
            graph.graph.call_function(nodes.guard_eval_mode, (_flag(graph.graph, path), message))
    graph.recompile()
