"""`torch.cond` as an If. Both branches are traced side by side, and then each moves into a graph of its own."""

import onnx_ir as ir

from fxquant.export.onnx.nodes import DOMAIN

CHOICE = f"{DOMAIN}::Choice"
"""It takes a condition, the results of one branch, and those of the other."""


def separate_branches(graph: ir.Graph) -> None:
    for choice in reversed(graph):  # outer ones come later, and take the inner ones along
        if f"{choice.domain}::{choice.op_type}" == CHOICE:
            count = len(choice.outputs)
            sides = {"then_branch": range(1, count + 1), "else_branch": range(count + 1, 2 * count + 1)}
            branches = {name: _branch(graph, choice, places) for name, places in sides.items()}
            node = ir.node("If", choice.inputs[:1], branches, num_outputs=count)
            ir.convenience.replace_nodes_and_values(graph, choice, [choice], [node], choice.outputs, node.outputs)


def _branch(graph: ir.Graph, choice: ir.Node, places: range) -> ir.Graph:
    """Takes out of `graph` the nodes that only these inputs of `choice` need."""
    ends = [ir.node("Identity", [choice.inputs[place]]) for place in places]
    for place in places:
        choice.replace_input_with(place, None)
    moved = dict.fromkeys(reversed(ends))
    for node in reversed(graph):
        readers = [reader for value in node.outputs for reader in value.consumers()]
        is_output = any(value.is_graph_output() for value in node.outputs)
        if readers and not is_output and all(reader in moved for reader in readers):
            graph.remove(node)
            moved[node] = None
        elif node.op_type == "DequantizeLinear" and any(reader in moved for reader in readers):
            # An integer kernel needs it in its own graph.
            moved[twin := ir.node(node.op_type, node.inputs, node.attributes)] = None
            for use in [use for use in node.outputs[0].uses() if use.node in moved]:
                use.node.replace_input_with(use.idx, twin.outputs[0])
    for end in ends:
        end.outputs[0].type = end.inputs[0].type  # type: ignore[union-attr]
    branch = ir.Graph([], [end.outputs[0] for end in ends], nodes=reversed(moved), name="branch")
    separate_branches(branch)
    return branch
