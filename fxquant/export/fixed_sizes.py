"""A graph for the example's sizes alone. Only the ops that a file must compute are left in it."""

import operator
from typing import Any

from torch import Tensor, fx

from fxquant.graph import analysis, dataflow, nodes
from fxquant.graph.calls import Call
from fxquant.graph.dataflow import nodes_in
from fxquant.graph.module import Captured, CapturedGraph, Scope, shallow_copy
from fxquant.graph.ops import Op, ops
from fxquant.graph.trees import map_tensors, tensors_in


def at_fixed_sizes(model: Captured, example: Call) -> Captured:
    """The result takes the example's tensors one by one, and returns a flat tuple. Its ops have their shapes.

    Guards, the mode and arithmetic on sizes are worked out here, and their results are written in as numbers.
    """
    example = example.copy()
    values: dict[fx.Node, Any] = {}
    analysis.run(model, example, values.__setitem__)
    rewriter = _Rewriter(example, values)
    for op in ops(model):
        rewriter.known[op.node] = rewriter.replacement_of(op)
    result = Captured.around(shallow_copy(model, Scope), rewriter.graph)
    dataflow.remove_dead_code(result)
    result.recompile()
    analysis.annotate(result, Call(tuple(tensors_in(example))))
    return result


class _Rewriter:
    def __init__(self, example: Call, values: dict[fx.Node, Any]) -> None:
        self.graph = CapturedGraph()
        self.known: dict[fx.Node, Any] = {}
        """For each old node, a new node, a plain value, or a container of those."""
        self._values = values
        self._inputs = {id(x): self.graph.placeholder(f"input_{i}") for i, x in enumerate(tensors_in(example))}

    def replacement_of(self, op: Op) -> Any:
        node, value = op.node, self._values[op.node]
        if node.op == "placeholder" or node.target is nodes.unpack:
            return map_tensors(lambda x: self._inputs.get(id(x), x), value)
        args: Any = fx.node.map_arg(node.args, self.known.__getitem__)
        if node.op == "output":
            return self.graph.output(tuple(nodes_in(args)))
        if isinstance(op.module, nodes.Assemble):
            return args
        if node.target is nodes.by_mode:
            return args[2]
        if node.target in (operator.getitem, getattr) and not isinstance(args[0], fx.Node) and not nodes_in(args[1]):
            return node.target(*args)
        if not tensors_in(value) and self._is_settled(node):
            return value
        copy = self.graph.node_copy(node, self.known.__getitem__)
        if not isinstance(value, (tuple, list)) or not all(isinstance(part, Tensor) for part in value):
            return copy
        parts = [self.graph.call_function(operator.getitem, (copy, index)) for index in range(len(value))]
        return type(value)(parts)

    def _is_settled(self, node: fx.Node) -> bool:
        """Whether its result is the same for all inputs of these sizes."""
        if dataflow.reads_only_size(node) or node.target in (len, nodes.when_training):
            return True
        return not any(nodes_in(self.known[source]) for source in node.all_input_nodes)
