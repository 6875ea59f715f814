"""Freezes the scales and the ranges that belong to the layers which the user froze."""

from collections.abc import Callable, Iterable

from torch import fx

from fxquant.graph.module import Captured, fetch, regions
from fxquant.graph.ops import Op, ops
from fxquant.nn.layer import QuantLayer
from fxquant.nn.quantizers import ActivationQuantizer


def freeze_with_layers(student: Captured) -> None:
    """A range belongs to frozen layers if its tensor comes only from such layers, or if one of them reads it."""
    for module in student.modules():
        if isinstance(module, QuantLayer) and module.is_from_model and not module.layer.weight.requires_grad:
            module.weight_quantizer.requires_grad_(False)
    for prefix, graph in regions(student):
        found = ops(graph, prefix)
        before = _nearest_states(found, lambda node: node.all_input_nodes)
        after = _nearest_states(found[::-1], lambda node: node.users)
        for op in found:
            # Before the first layer, as behind an input, only what follows can tell.
            states = before[op.node] or after[op.node]
            if isinstance(op.module, ActivationQuantizer) and states == {"frozen"}:
                op.module.requires_grad_(False)
            if _is_model_layer(op) and not op.module.layer.weight.requires_grad:
                for source in op.node.all_input_nodes:
                    if source.op == "get_attr" and _is_needed_by(op, source):
                        fetch(graph, str(source.target)).requires_grad_(False)


def _is_model_layer(op: Op) -> bool:
    return isinstance(op.module, QuantLayer) and op.module.is_from_model


def _is_needed_by(layer: Op, quantizer: fx.Node) -> bool:
    """The input's range sets the integers of a layer's bias, and the output's range tunes its scales."""
    is_of_input = layer.node.args[1:2] == (quantizer,)
    return is_of_input or (quantizer in layer.node.args[2:] and layer.module.is_frozen)


def _nearest_states(found: list[Op], neighbors: Callable[[fx.Node], Iterable[fx.Node]]) -> dict[fx.Node, set[str]]:
    """For each node, whether the parameters up to the nearest layers on one side are `"frozen"` or `"training"`."""
    states: dict[fx.Node, set[str]] = {}
    for op in found:
        if _is_model_layer(op):
            states[op.node] = {"frozen" if op.module.is_frozen else "training"}
            continue
        states[op.node] = set().union(*(states[node] for node in neighbors(op.node)))
        if op.module is not None and not isinstance(op.module, ActivationQuantizer | QuantLayer):
            states[op.node] |= {"training" if x.requires_grad else "frozen" for x in op.module.parameters()}
    return states
