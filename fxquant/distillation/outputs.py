"""The tensors by which a graph is judged: its float outputs, or the last float tensors before a decision."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.module import OPAQUE, Captured
from fxquant.graph.ops import Op, ops
from fxquant.graph.trees import named_tensors, without_caches
from fxquant.nn import QuantLayer

_STEP_FUNCTIONS = ("round", "floor", "ceil", "trunc", "sign", "heaviside", "bernoulli")


def _is_discrete(op: Op) -> bool:
    return (
        op.node.meta.get("dtype") is not None and not (op.is_float or op.node.meta["dtype"].is_complex)
    ) or op.kind in _STEP_FUNCTIONS


def _has_layers(op: Op) -> bool:
    return op.module is not None and any(isinstance(inner, QuantLayer) for inner in op.module.modules())


class Outputs:
    """A small error can change an argmax, a threshold or NMS altogether, so what follows them says nothing.

    With `trusts_python` false, an opaque module after the last layer counts as such a decision.
    """

    def __init__(self, graph: Captured, trusts_python: bool = False) -> None:
        found, output = ops(graph), graph.graph.output_node()
        noisy, feeds_layer, decided = set[fx.Node](), set[fx.Node](), set[fx.Node]()
        for op in reversed(found):
            if any(user in feeds_layer or _has_layers(op.at(user)) for user in analysis.readers(op.node)):
                feeds_layer.add(op.node)
        for op in found:
            sources = [] if analysis.reads_only_size(op.node) else op.node.all_input_nodes
            if _has_layers(op) or not noisy.isdisjoint(sources):
                noisy.add(op.node)
            parts = [op, *(op.at(user) for user in op.node.users if op.shape is None and user.op != "output")]
            is_python = op.module is not None and OPAQUE in vars(op.module) and not trusts_python
            is_last = op.node in noisy and op.node not in feeds_layer and not isinstance(op.module, QuantLayer)
            if is_last and (is_python or any(map(_is_discrete, parts)) or not decided.isdisjoint(sources)):
                decided.add(op.node)
        self.is_direct = output not in decided
        before = {source for node in decided for source in node.all_input_nodes if source in noisy - decided}
        self.nodes = [output] if self.is_direct else sorted(before)
        self._names = ["output" if self.is_direct else Op(graph, node).path for node in self.nodes]
        self._whole = analysis.Segment(graph.graph.nodes, self.nodes)

    def among(self, values: analysis.Values) -> dict[str, Tensor]:
        """By name, from the values that are left when a run has kept `nodes`."""
        pairs = zip(self._names, self.nodes, strict=True)
        found = {
            label: x
            for name, node in pairs
            for label, x in named_tensors(without_caches(values[node.name]), name).items()
        }
        return {label: x for label, x in found.items() if x.is_floating_point() or x.is_complex()}

    def values(self, graph: Captured, call: Call, evaluate: Callable[..., Any]) -> analysis.Values:
        return self._whole.run(graph, analysis.bind(graph, call), evaluate=evaluate)

    def run(self, graph: Captured, call: Call, evaluate: Callable[..., Any]) -> dict[str, Tensor]:
        return self.among(self.values(graph, call, evaluate))
