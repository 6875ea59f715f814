"""What a node reads, writes and depends on. Nothing here runs the graph."""

from typing import Any

from torch import fx

from fxquant.graph.module import OPAQUE, fetch
from fxquant.graph.nodes import SIDE_EFFECTS, Observer
from fxquant.graph.op_table import Trait, row_of


def nodes_in(arguments: Any) -> list[fx.Node]:
    """The nodes in nested arguments, in order, and as often as they occur."""
    found: list[fx.Node] = []
    fx.node.map_arg(arguments, found.append)
    return found


def is_mode_flag(node: fx.Node) -> bool:
    return node.op == "get_attr" and str(node.target).rpartition(".")[2] == "training"


def target_name(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def is_random(name: str) -> bool:
    """Whether the function or method of this name draws random numbers in eval mode too."""
    kind = name.partition(".")[0]  # An ATen overload has a name such as `rand.default`.
    return Trait.RANDOM in row_of(kind).traits


def writes_in_place(graph: fx.GraphModule, node: fx.Node) -> bool:
    """Like `Op.writes_in_place`, but in a graph without an example it goes by how the op is spelled."""
    if "writes" in node.meta:
        return bool(node.meta["writes"])
    if node.op == "call_module":
        return bool(getattr(fetch(graph, str(node.target)), "inplace", False))
    name = target_name(node) if node.op in ("call_function", "call_method") else ""
    by_name = name.endswith("_") and name not in ("and_", "or_", "is_", "not_")
    by_operator = name in ("setitem", "iadd", "isub", "imul", "itruediv")
    return by_name or by_operator or bool(node.kwargs.get("inplace")) or node.kwargs.get("out") is not None


def is_impure(graph: fx.GraphModule, node: fx.Node) -> bool:
    if node.op in ("placeholder", "output") or node.target in SIDE_EFFECTS or writes_in_place(graph, node):
        return True
    if node.op == "call_module":
        module = fetch(graph, str(node.target))
        return isinstance(module, Observer) or OPAQUE in vars(module)
    return node.op != "get_attr" and (is_random(target_name(node)) or node.is_impure())


def remove_dead_code(graph: fx.GraphModule) -> None:
    for node in reversed(graph.graph.nodes):
        if not node.users and not is_impure(graph, node):
            graph.graph.erase_node(node)


def reads_only_size(node: fx.Node) -> bool:
    if node.target is getattr:
        return node.args[1] in ("shape", "ndim", "dtype", "device")
    return node.op == "call_method" and node.target in ("size", "dim", "numel")


def readers(node: fx.Node) -> list[fx.Node]:
    """The users that read a node's values, not just its size."""
    return [user for user in node.users if not reads_only_size(user)]


def overwritten_nodes(graph: fx.GraphModule) -> set[fx.Node]:
    """Nodes whose memory some node writes in place."""
    written = {base for node in graph.graph.nodes for base in node.meta.get("writes", ())}
    return {node for node in graph.graph.nodes if not written.isdisjoint(node.meta.get("bases", ()))}


def ancestors(node: fx.Node) -> list[fx.Node]:
    """The node and all that it is computed from, in graph order."""
    found = {node}
    pending = [node]
    while pending:
        fresh = set(pending.pop().all_input_nodes) - found
        found |= fresh
        pending += fresh
    return sorted(found)
