"""Copies a graph's nodes, or writes them as rows that `pickle` can take. fx itself would trace the code again."""

import copy
import functools
import pkgutil
from typing import Any, NamedTuple

from torch import fx

from fxquant.graph.operator_libraries import import_library_of
from fxquant.internals.torch import dotted_name

_IMMUTABLE_META = frozenset({"shape", "dtype", "bases", "writes", "owner", "source", "group"})
"""Copies share these values, since `deepcopy` takes longer over them than over all the rest of a node."""


def copy_nodes(source: fx.Graph, destination: fx.Graph, memo: dict[int, Any]) -> None:
    """Add a deep copy of each node to `destination`. `memo` is that of `copy.deepcopy`."""
    nodes: dict[fx.Node, fx.Node] = {}

    def copied(item: Any) -> Any:
        return nodes[item] if isinstance(item, fx.Node) else copy.deepcopy(item, memo)

    for node in source.nodes:
        args = fx.node.map_aggregate(node.args, copied)
        kwargs = fx.node.map_aggregate(node.kwargs, copied) if node.kwargs else None
        nodes[node] = destination.create_node(node.op, copied(node.target), args, kwargs, node.name)
        nodes[node].meta.update(
            {key: item if key in _IMMUTABLE_META else copy.deepcopy(item, memo) for key, item in node.meta.items()}
        )


class NodeRow(NamedTuple):
    name: str
    op: str
    target: Any
    arguments: Any
    """The node's `args` and `kwargs`, with a `_NodeName` in place of each node."""
    meta: dict[str, Any]


class _NodeName:
    def __init__(self, name: str) -> None:
        self.name = name


def rows_of(graph: fx.Graph) -> list[NodeRow]:
    return [
        NodeRow(node.name, node.op, _by_name(node.target), _without_nodes((node.args, node.kwargs)), dict(node.meta))
        for node in graph.nodes
    ]


def add_rows(graph: fx.Graph, rows: list[NodeRow]) -> None:
    nodes: dict[str, fx.Node] = {}

    def with_node(argument: Any) -> Any:
        return nodes[argument.name] if isinstance(argument, _NodeName) else argument

    for name, op, target, arguments, meta in rows:
        args, kwargs = fx.node.map_aggregate(arguments, with_node)
        if op == "call_function" and isinstance(target, str):
            import_library_of(target)
            target = pkgutil.resolve_name(target)
        nodes[name] = graph.create_node(op, target, args, kwargs, name)
        nodes[name].meta = dict(meta)


def _without_nodes(arguments: Any) -> Any:
    return fx.node.map_arg(arguments, lambda node: _NodeName(node.name))  # type: ignore[arg-type,return-value]


def _by_name(target: Any) -> Any:
    """Some of torch's functions are closures or operator handles, which pickle cannot find for itself."""
    if isinstance(target, str):
        return target
    name = dotted_name(target)
    return name if _resolve(name) is target else target


@functools.cache
def _resolve(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError):
        return None
