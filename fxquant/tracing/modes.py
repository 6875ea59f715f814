"""One graph for both modes: trace in each, and let whatever differs read the flag at run time."""

from collections import defaultdict, deque
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.graph import nodes
from fxquant.graph.dataflow import target_name
from fxquant.graph.module import Captured, fetch, join
from fxquant.graph.trees import describe


def _operations(graph: Captured) -> list[fx.Node]:
    return [node for node in graph.graph.nodes if node.op != "get_attr"]


def _flag(graph: fx.Graph, path: str) -> fx.Node:
    return graph.create_node("get_attr", join(path, "training"))


def _is_dropout(node: fx.Node) -> bool:
    return node.op == "call_function" and "dropout" in target_name(node) and "training" in node.kwargs


def _is_bookkeeping(node: fx.Node) -> bool:
    """Whether the node only updates a module's state, as a BatchNorm counts its batches."""
    on_state = all(source.op == "get_attr" for source in node.all_input_nodes)
    return node.op == "call_method" and bool(node.meta.get("writes")) and on_state and not (node.users or node.kwargs)


def _flat_arguments(node: fx.Node) -> list[Any]:
    found: list[Any] = []
    fx.node.map_aggregate((node.args, node.kwargs), found.append)
    return found


def _kind(graph: Captured, node: fx.Node) -> Any:
    """What must be the same in both modes. Helper modules are numbered, so compare what they hold."""
    module = fetch(graph, str(node.target)) if node.op == "call_module" else None
    if isinstance(module, nodes.Assemble):
        return describe(module.template)
    target = module.watch[0] if isinstance(module, nodes.Observer) else node.target
    layout = repr(fx.node.map_aggregate((node.args, node.kwargs), lambda argument: isinstance(argument, fx.Node)))
    return node.op, target, layout


def merge(in_eval: Captured, in_training: Captured) -> bool:
    """Edit `in_training` to serve both modes. False, with nothing edited, if they differ in more than literals."""
    twins = _match(in_eval, in_training)
    if twins is None:
        return False
    for node, twin in twins.items():
        with in_training.graph.inserting_before(node):
            if twin is None:
                _run_only_in_training(node)
            else:
                _choose_literals_by_mode(node, twin)
    in_training.recompile()
    return True


def _match(in_eval: Captured, in_training: Captured) -> dict[fx.Node, fx.Node | None] | None:
    """Each operation of train mode with its twin in eval mode, or with None if eval mode may skip it."""
    twins: dict[fx.Node, fx.Node | None] = {}
    values: dict[Any, fx.Node] = {}  # From a node of train mode to the node that gives its value in eval mode.

    def is_same_input(trained: fx.Node, evaluated: fx.Node) -> bool:
        if trained.op != "get_attr" or evaluated.op != "get_attr":
            return values.get(trained) is evaluated
        if trained.target != evaluated.target:
            return False
        left = fetch(in_training, str(trained.target))
        right = fetch(in_eval, str(evaluated.target))
        return left is right or not isinstance(left, Tensor) or torch.equal(left, right)

    def are_twins(trained: fx.Node, evaluated: fx.Node) -> bool:
        if _kind(in_training, trained) != _kind(in_eval, evaluated):
            return False
        pairs = zip(_flat_arguments(trained), _flat_arguments(evaluated), strict=True)
        return all(is_same_input(left, right) for left, right in pairs if isinstance(left, fx.Node))

    unmatched = deque(_operations(in_eval))
    for node in _operations(in_training):
        if are_twins(node, unmatched[0]):
            twins[node] = values[node] = unmatched.popleft()
        elif _is_dropout(node) and node.args[0] in values:
            twins[node] = None
            values[node] = values[node.args[0]]
        elif _is_bookkeeping(node):
            twins[node] = None
        else:
            return None
    return twins


def _run_only_in_training(node: fx.Node) -> None:
    graph = node.graph
    owner = node.meta["owner"]
    if _is_dropout(node):
        node.update_kwarg("training", _flag(graph, owner) if node.kwargs["training"] else False)
        return
    call = graph.call_function(nodes.when_training, (_flag(graph, owner), str(node.target), *node.args))
    call.meta["owner"] = owner
    graph.erase_node(node)


def _choose_literals_by_mode(node: fx.Node, twin: fx.Node) -> None:
    if node.target is nodes.guard:
        node.update_arg(1, twin.args[1])  # Only the message can differ, and that of eval mode serves both.
        return
    eval_arguments = iter(_flat_arguments(twin))

    def choose(in_training: Any) -> Any:
        in_eval = next(eval_arguments)
        if isinstance(in_training, fx.Node) or repr(in_training) == repr(in_eval):
            return in_training
        flag = _flag(node.graph, node.meta["owner"])
        if in_training is True and in_eval is False:
            return flag
        return node.graph.call_function(nodes.by_mode, (flag, in_training, in_eval))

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
    """Make the graph raise an error if one of these modules is in train mode."""
    first = next(node for node in graph.graph.nodes if node.op != "placeholder")
    with graph.graph.inserting_before(first):
        for path in paths:
            subject = f"`{path}`" if path else "the model"
            message = (
                f"{subject} takes another path in train mode, and this graph holds only the eval path. "
                "Call .eval(), or pass trainable=True to capture or quantize"
            )
            graph.graph.call_function(nodes.guard_eval_mode, (_flag(graph.graph, path), message))
    graph.recompile()
