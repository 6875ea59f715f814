"""Where in a graph one call can stand for several nodes. The `nodes` of each function are in graph order."""

from torch import fx

from fxquant.graph.dataflow import is_impure, writes_in_place


def inputs_of(nodes: list[fx.Node]) -> list[fx.Node]:
    """What flows into `nodes` from outside, in the order in which they first read it."""
    inside = set(nodes)
    return list(dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside))


def insertion_point(nodes: list[fx.Node]) -> fx.Node:
    """The earliest of `nodes` at which all that flows into them has been computed."""
    inside = set(nodes)
    return next((node for node in reversed(nodes) if not inside.issuperset(node.all_input_nodes)), nodes[0])


def late_sources(nodes: list[fx.Node], inputs: list[fx.Node]) -> list[fx.Node]:
    """Those of `inputs` and of their ancestors that do not precede all of `nodes`, in graph order."""
    late = set()
    pending = list(inputs)
    while pending:
        node = pending.pop()
        if node >= nodes[0] and node not in late:
            late.add(node)
            pending += node.all_input_nodes
    return sorted(late)


def why_not_movable(graph: fx.GraphModule, late: list[fx.Node], nodes: list[fx.Node]) -> str | None:
    """Why the `late` nodes cannot be computed before all of `nodes`, or None if they can."""
    for node in late:
        if node in nodes:
            return f"an input of the group is computed from its own `{node.name}`"
        if is_impure(graph, node):
            return f"`{node.name}` has a side effect, and so cannot run before `{nodes[0].name}`"
    computed = [node for node in late if node.op != "get_attr"]
    node = nodes[0]
    while computed and node < computed[-1]:
        if writes_in_place(graph, node):
            return f"`{node.name}` writes in place before `{computed[-1].name}`, which the group needs, is computed"
        node = node.next
    return None
