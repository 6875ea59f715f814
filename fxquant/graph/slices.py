"""Turns the slices among a graph's arguments into nodes, and back. Before Python 3.12, a `slice` has no hash."""

from typing import Any

from torch import fx


def slices_to_nodes(graph: fx.Graph) -> None:
    for node in graph.nodes:
        with graph.inserting_before(node):
            node.args = _with_slice_nodes(node.args, graph)


def _with_slice_nodes(argument: Any, graph: fx.Graph) -> Any:
    if isinstance(argument, slice):
        return graph.call_function(slice, (argument.start, argument.stop, argument.step))
    if type(argument) is tuple:
        return tuple(_with_slice_nodes(item, graph) for item in argument)
    return argument


def nodes_to_slices(graph: fx.Graph) -> None:
    def with_slice(source: fx.Node) -> Any:
        return slice(*source.args) if source.target is slice else source

    for node in graph.find_nodes(op="call_function", target=slice):
        for user in list(node.users):
            user.args = fx.node.map_arg(user.args, with_slice)
        graph.erase_node(node)
