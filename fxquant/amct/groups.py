"""AMCT's view of a graph: its quantizable layers, and the groups that are distilled together."""

from collections import Counter
from collections.abc import Collection, Iterable

from torch import fx

from fxquant.amct.arguments import require_known
from fxquant.errors import ConfigError
from fxquant.graph.dataflow import ancestors, readers
from fxquant.graph.layers import Geometry
from fxquant.graph.module import Captured
from fxquant.graph.op_table import Trait, kinds_with
from fxquant.graph.ops import Op, all_ops
from fxquant.patterns import why_not_absorbable

_ACTIVATIONS = kinds_with(Trait.ACTIVATION) | {"softmax"}
_MEMBERS = _ACTIVATIONS | {"conv", "linear", "batch_norm"}


class Outline:
    """The layers of a captured and normalized model, by AMCT's rules.

    A *unit* is a layer with the BatchNorm and the activation after it, if it has them. A group is a chain of units.
    """

    def __init__(self, model: Captured) -> None:
        self.ops = {op.node: op for op in all_ops(model)}
        modules = [op for op in self.ops.values() if op.module is not None]
        self._calls = Counter(op.module for op in modules)
        weight_uses = Counter(op.module.weight for op in modules if op.is_layer)
        self.members = {op.name for op in modules if op.kind in _MEMBERS}
        """The names that a group may hold."""
        self.layers = {op.name: op for op in modules if _is_quantizable(op) and weight_uses[op.module.weight] == 1}
        """The quantizable layers, by name."""
        if not self.layers:
            raise ConfigError(
                "the model has no quantizable layer: a Conv2d or Linear that runs once and shares no weight"
            )

    def type_of(self, layer: str) -> str:
        return "Linear" if self.layers[layer].kind == "linear" else "Conv2d"

    def groups(self, size: int, spans: Iterable[tuple[str, str]]) -> list[list[str]]:
        """The user's spans, and chains of up to `size` units of the other layers, in the graph's order."""
        groups = [self._span(*span) for span in spans]
        taken = Counter(op.node for group in groups for op in group)
        for node, count in taken.items():
            if count > 1:
                raise ConfigError(f"two groups overlap in `{self.ops[node].name}`")
        groups += self._chains(size, taken)
        order = {node: index for index, node in enumerate(self.ops)}
        groups.sort(key=lambda group: order[group[0].node])
        return [[op.name for op in group if op.module is not None and op.kind in _MEMBERS] for group in groups]

    def _chains(self, size: int, taken: Collection[fx.Node]) -> list[list[Op]]:
        """Join the units that are not `taken`, up to `size` at a time, where each alone reads the unit before it."""
        units = {op.node: self._unit(op, taken) for op in self.layers.values() if op.node not in taken}
        chains = []
        for node in list(units):
            chain = units.pop(node, [])
            if not chain:
                continue
            for _ in range(size - 1):
                following = self._only_reader(chain[-1])
                if following:
                    chain += units.pop(following.node, [])
            chains.append(chain)
        return chains

    def _only_reader(self, op: Op) -> Op | None:
        following = readers(op.node)
        return self.ops[following[0]] if len(following) == 1 else None

    def _unit(self, layer: Op, taken: Collection[fx.Node]) -> list[Op]:
        """The ops of the layer's unit. It is empty if the layer's BatchNorm runs more than once."""
        unit = [layer]
        for kinds in ({"batch_norm"}, _ACTIVATIONS):
            following = self._only_reader(unit[-1])
            if following and following.kind in kinds and following.node not in taken:
                if following.kind == "batch_norm" and self._calls[following.module] > 1:
                    return []
                unit.append(following)
        return unit

    def _span(self, start: str, end: str) -> list[Op]:
        """The ops that lie on a path from `start` to the first call of `end` after it."""
        for name in (start, end):
            require_known(name, self.members, f"the group's `{name}` is not a conv, Linear, norm or activation")
        first, *again = (op for op in self.ops.values() if op.name == start)
        if again:
            raise ConfigError(f"a group cannot start at `{start}`, which runs more than once")
        downstream = {first.node}
        for node, op in self.ops.items():
            if node is first.node or not downstream.isdisjoint(node.all_input_nodes):
                downstream.add(node)
                if op.name == end:
                    return [self.ops[ancestor] for ancestor in ancestors(node) if ancestor in downstream]
        raise ConfigError(f"no path leads from `{start}` to `{end}`")


def _is_quantizable(op: Op) -> bool:
    if not op.is_layer or why_not_absorbable(op, None):
        return False
    geometry = Geometry.of(op.module)
    is_conv2d = len(geometry.kernel) == 2 and not geometry.is_transposed and len(op.shape or ()) == 4
    return op.kind == "linear" or (is_conv2d and geometry.padding_mode == "zeros")
