"""Which tensors depend on no input's values. A file of fixed sizes holds them as constants."""

from typing import Any

from torch import Tensor, fx

from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.dataflow import is_impure, is_random, reads_only_size, target_name
from fxquant.graph.nodes import unpack
from fxquant.graph.op_table import Trait
from fxquant.graph.ops import Op, ops


def fixed_by_sizes(found: list[Op]) -> set[fx.Node]:
    """The nodes of one graph that depend on no quantizer and on no input's values, such as a grid of positions.

    A new tensor may be written in place, as long as all that is written into it is fixed too.
    """
    stored = {op.node.name for op in found if op.node.op == "get_attr"}
    varying_memory = stored.intersection(base for op in found for base in op.written_bases)
    while True:
        fixed: set[fx.Node] = set()
        for op in found:
            has_fixed_inputs = fixed.issuperset(op.node.all_input_nodes) and varying_memory.isdisjoint(op.bases)
            if reads_only_size(op.node) or (has_fixed_inputs and is_repeatable(op)):
                fixed.add(op.node)
        written = {base for op in found if op.node not in fixed for base in op.written_bases}
        if written <= varying_memory:
            return fixed
        varying_memory |= written


def is_repeatable(op: Op) -> bool:
    """Whether the op gives the same result for the same arguments, in eval mode."""
    if op.module is not None:
        is_stock = op.spelling.__module__.startswith("torch.nn.") and op.has(Trait.PURE_MODULE | Trait.IDENTITY)
        return (is_stock or op.kind == "quant_embedding") and not op.has_hooks
    if op.writes_in_place:
        return not is_random(target_name(op.node))
    return not is_impure(op.graph, op.node)


def is_fixed(op: Op) -> bool:
    """Whether the op is among its graph's `fixed_by_sizes`."""
    return op.node in op.analysis("fixed", lambda: fixed_by_sizes(ops(op.graph)))


def is_input(op: Op) -> bool:
    """Whether the op hands over one of the tensors that the graph is called with."""
    if op.kind == "getitem" and op.source is not None and op.source.spelling is unpack:
        return op.source.node.all_input_nodes[0].op == "placeholder"
    return op.node.op == "placeholder"


def value_on_example(op: Op) -> Any:
    """What an input or a fixed node holds for the graph's example. None for any other node, and without an example."""
    return op.analysis("values", lambda: _values_on_example(op)).get(op.node)


def _values_on_example(op: Op) -> dict[fx.Node, Any]:
    graph: Any = op.graph
    values: dict[fx.Node, Any] = {}

    def keep(node: fx.Node, value: Any) -> None:
        if is_fixed(op.at(node)) or is_input(op.at(node)):
            values[node] = value.detach() if isinstance(value, Tensor) else value

    if graph.example is not None:
        graph.example.dry_run(graph, lambda *args, **kwargs: analysis.run(graph, Call(args, kwargs), keep))
    return values
