"""What becomes of the nodes that read the size of a group's inner value, once a replacement no longer computes it."""

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import fx

from fxquant.graph.dataflow import is_impure, reads_only_size
from fxquant.graph.nodes import guard
from fxquant.graph.op_table import Trait
from fxquant.graph.ops import Op
from fxquant.patterns.ordering import insertion_point
from fxquant.patterns.sizes import SIZE, as_size, is_padding, reads_only_type

_MOVES_AXES = Trait.RESHAPE | Trait.TRANSPOSE | Trait.SLICE | Trait.SPLIT | Trait.REPEAT
_PRODUCTS = ("matmul", "bmm", "baddbmm", "einsum")
_FIRST_SPATIAL_AXIS = 2


@dataclass
class InnerSizes:
    nodes: list[fx.Node]
    """The group's nodes, and those that compute sizes for it alone, in graph order. A replacement stands for all."""
    sources: dict[fx.Node, fx.Node] = field(default_factory=dict)
    """For a node that reads a size for others too, an input or a result of the group that always has that size."""

    @cached_property
    def _inside(self) -> set[fx.Node]:
        return set(self.nodes)

    def serves(self, user: fx.Node) -> bool:
        """Whether `user` can do without the inner value that it reads."""
        return user in self.sources or user in self._inside


def inner_sizes(group: list[Op], results: Collection[fx.Node]) -> InnerSizes:
    """The ops of `group` are in graph order. All but its `results` are inner values."""
    members = {op.node: op for op in group}
    own = set(members)
    for_others = []
    for node in members:
        if node in results:
            continue
        own.update(length_checks(node))
        for user in node.users:
            if user not in own and reads_only_size(user):
                if arithmetic := _arithmetic_for_group(user, members):
                    own |= arithmetic
                else:
                    for_others.append((user, members[node]))
    found = InnerSizes(sorted(own))
    for user, op in for_others:
        is_after_results = user > insertion_point(found.nodes)
        source = _result_of_same_size(op, user, members, results) if is_after_results else None
        source = source or _input_of_same_size(op, user, members)
        if source is not None:
            found.sources[user] = source
    return found


def length_checks(node: fx.Node) -> set[fx.Node]:
    """The nodes that only guard the length of a tuple, as capture does for `a, b = x.chunk(2)`."""
    checks: set[fx.Node] = set()
    pending = [user for user in node.users if user.target is len and node.meta.get("shape") is None]
    while pending:
        check = pending.pop()
        if check.target not in (len, operator.eq, guard):
            return set()
        checks.add(check)
        pending += check.users
    return checks


def _arithmetic_for_group(reader: fx.Node, members: dict[fx.Node, Op]) -> set[fx.Node]:
    """`reader` and the sizes that are computed from it. It is empty if a guard or another op needs one of them."""
    graph = next(iter(members.values())).graph
    found = {reader}
    pending = list(reader.users)
    while pending:
        node = pending.pop()
        if node in members or node in found:
            continue
        is_size = not node.meta["bases"] if "bases" in node.meta else found.issuperset(node.all_input_nodes)
        if not is_size or is_impure(graph, node):
            return set()
        found.add(node)
        pending += node.users
    return found


def _result_of_same_size(
    inner: Op, reader: fx.Node, members: dict[fx.Node, Op], results: Collection[fx.Node]
) -> fx.Node | None:
    followers = {inner.node: inner}
    for node, op in members.items():
        sources = [followers[source] for source in node.all_input_nodes if source in followers]
        if any(_follows_size(op, source, reader) for source in sources):
            if node in results and _read(op, reader) == _read(inner, reader):
                return node
            followers[node] = op
    return None


def _input_of_same_size(inner: Op, reader: fx.Node, members: dict[fx.Node, Op]) -> fx.Node | None:
    op = inner
    while op.node in members:
        source = op.source
        if source is None or not _follows_size(op, source, reader):
            return None
        op = source
    return op.node if _read(op, reader) == _read(inner, reader) else None


def _axes_read(reader: fx.Node, rank: int) -> Sequence[int]:
    size = as_size(reader)
    if size.operation == SIZE and isinstance(size.arguments[1], int):
        return [size.arguments[1] % rank]
    return () if size.operation in ("dtype", "device", "dim") else range(rank)


def _read(op: Op, reader: fx.Node) -> Any:
    """What `reader` would get from `op` on the example."""
    shape = op.shape or ()
    return op.dtype if reads_only_type(reader) else [shape[axis] for axis in _axes_read(reader, len(shape))]


def _follows_size(op: Op, source: Op, reader: fx.Node) -> bool:
    """Whether, for any input, the sizes that `reader` reads differ by a constant between `op` and its operand.

    Two sizes that are linked by such ops, and are equal on the example, are always equal.
    """
    if op.shape is None or source.shape is None or len(op.shape) != len(source.shape):
        return False
    if source.node not in op.main_operands or (reads_only_type(reader) and op.has(Trait.CAST)):
        return False
    axes = _axes_read(reader, len(op.shape))
    if any(_may_be_equal_by_chance(op, axis) for axis in axes):
        return False
    return op.is_layer or is_padding(op) or all(op.shape[axis] == source.shape[axis] for axis in axes)


def _may_be_equal_by_chance(op: Op, axis: int) -> bool:
    if op.has(_MOVES_AXES) or op.kind in _PRODUCTS or "keepdim" in op.row.options:
        return True
    if op.has(Trait.SPATIAL) or "pool" in op.kind.lower() or _is_strided(op):
        return axis >= _FIRST_SPATIAL_AXIS
    inputs = [op.at(node) for node in op.node.all_input_nodes]
    if op.has(Trait.BINARY):  # An operand of size 1 is broadcast once the other is larger.
        return (op.shape or ())[axis] == 1 and sum(not each.is_constant for each in inputs) > 1
    return is_padding(op) and len(inputs) > 1  # Its widths are computed.


def _is_strided(op: Op) -> bool:
    stride = op.option("stride") if op.kind == "conv" else getattr(op.module, "stride", 1)
    return any(step != 1 for step in (stride if isinstance(stride, (tuple, list)) else [stride]))
