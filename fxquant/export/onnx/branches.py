"""Writes `torch.cond` as an If. Both branches are traced side by side, and then each moves into a graph of its own."""

import onnx_ir as ir

from fxquant.export.onnx.nodes import DOMAIN

CHOICE = f"{DOMAIN}::Choice"
"""The node that stands for an If during tracing. It takes a condition, and then the results of each branch."""


def separate_branches(graph: ir.Graph) -> None:
    positions = {node: position for position, node in enumerate(graph)}
    # An outer choice comes after the choices inside it, and must take them along into its branches.
    for choice in reversed(graph):
        if f"{choice.domain}::{choice.op_type}" != CHOICE:
            continue
        count = len(choice.outputs)
        branches = {
            "then_branch": _extract_branch(graph, positions, choice, range(1, count + 1)),
            "else_branch": _extract_branch(graph, positions, choice, range(count + 1, 2 * count + 1)),
        }
        node = ir.node("If", choice.inputs[:1], branches, num_outputs=count)
        ir.convenience.replace_nodes_and_values(graph, choice, [choice], [node], choice.outputs, node.outputs)


def _extract_branch(graph: ir.Graph, positions: dict[ir.Node, int], choice: ir.Node, indices: range) -> ir.Graph:
    """Move the nodes that only these inputs of `choice` need out of `graph`, into a new graph."""
    ends = [ir.node("Identity", [choice.inputs[index]]) for index in indices]
    for index in indices:
        choice.replace_input_with(index, None)

    moved = dict.fromkeys(reversed(ends))  # This is an ordered set of the branch's nodes, from last to first.
    # Only what those nodes read is visited, since a mixture of experts has a thousand branches.
    pending = {source for end in ends for source in end.predecessors()}
    while pending := {node for node in pending if node in positions}:
        node = max(pending, key=positions.__getitem__)
        pending.remove(node)
        readers = [reader for value in node.outputs for reader in value.consumers()]
        is_output = any(value.is_graph_output() for value in node.outputs)
        if readers and not is_output and all(reader in moved for reader in readers):
            graph.remove(node)
            moved[node] = None
            pending.update(node.predecessors())
        elif node.op_type == "DequantizeLinear" and any(reader in moved for reader in readers):
            # A runtime picks an integer kernel only if the DequantizeLinear lies in the same graph as the layer.
            duplicate = ir.node(node.op_type, node.inputs, node.attributes)
            moved[duplicate] = None
            pending.update(node.predecessors())
            for use in list(node.outputs[0].uses()):
                if use.node in moved:
                    use.node.replace_input_with(use.idx, duplicate.outputs[0])

    for end in ends:
        end.outputs[0].type = end.inputs[0].type  # type: ignore[union-attr]
    branch = ir.Graph([], [end.outputs[0] for end in ends], nodes=reversed(moved), name="branch")
    separate_branches(branch)
    return branch
