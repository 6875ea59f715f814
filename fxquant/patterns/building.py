"""Decompositions: rules that write one op as other ops, with ordinary torch calls on proxies of the graph's nodes."""

import operator
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, fx, nn

from fxquant.graph import nodes
from fxquant.graph.dataflow import nodes_in
from fxquant.graph.editing import Editor
from fxquant.graph.module import Scope, join
from fxquant.graph.ops import Op
from fxquant.patterns.core import OpPattern
from fxquant.patterns.rules import Decompose, Rule


class Builder(fx.proxy.GraphAppendingTracer):
    """Adds the nodes that take the place of `op`. A call of torch on one of its proxies becomes a node."""

    def __init__(self, op: Op, editor: Editor, shared: dict[Hashable, Any]) -> None:
        super().__init__(op.node.graph)
        self.op, self.editor = op, editor
        self.made: list[fx.Node] = []
        self._shared = shared

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any) -> fx.Node:
        self.made.append(self.graph.create_node(kind, target, args, kwargs))
        return self.made[-1]

    def read(self, argument: Any) -> Any:
        """The argument, with a proxy in place of each node."""
        return fx.node.map_arg(argument, self.proxy)  # type: ignore[arg-type]

    @property
    def x(self) -> Any:
        """The op's first operand."""
        return self.read(self.op.main_operands[0])

    def option(self, name: str) -> Any:
        return self.read(self.op.option(name))

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """What `make` gave for the first op that asked for `key`, in this round of the rule."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def stored(self, tensor: Tensor, name: str) -> Any:
        """A proxy of `tensor`, which the graph keeps as a buffer, or as the parameter that it is."""
        holder = Scope()
        if isinstance(tensor, nn.Parameter):
            holder.register_parameter("value", tensor)
        else:
            holder.register_buffer("value", tensor.to(next(self.op.graph.parameters(), tensor).device))
        return self.create_proxy("get_attr", join(self._add(holder, name), "value"), (), {})

    def call(self, module: nn.Module, name: str, *args: Any) -> Any:
        """A call of `module`, which joins the graph under the op's name and `name` when it is first called."""
        return self.create_proxy("call_module", self.once(module, lambda: self._add(module, name)), args, {})

    def _add(self, module: nn.Module, name: str) -> str:
        separator = "_" if self.op.module is None else "."
        return self.editor.add(module, f"{self.op.path}{separator}{name}")

    def require(self, holds: Any, condition: str) -> None:
        """Make the graph raise a `GuardError` at any sizes for which `holds` is false."""
        if holds is not True:  # A comparison of plain numbers needs no guard.
            nodes.guard(holds, f"for this target, `{self.op.name}` holds only while {condition}")
            self.made[-1].meta["only_checks"] = False

    def pinned_size(self, tensor: fx.Node, axis: int, reason: str) -> int:
        """A size as a plain number, under a guard that it stays the example's."""
        size = tensor.meta["shape"][axis]
        self.require(self.read(tensor).size(axis) == size, f"axis {axis} has the example's size {size}, since {reason}")
        return size

    @contextmanager
    def before(self, node: fx.Node) -> Iterator[None]:
        with self.graph.inserting_before(node):
            yield

    def replace_op(self, write: Callable[["Builder"], Any]) -> None:
        with self.before(self.op.node):
            result = self.create_arg(write(self))
        _hand_over(self.op.node, result)


def _hand_over(old: fx.Node, new: Any) -> None:
    """Make the readers of `old` read `new`, which is a node or nested tuples of nodes, and erase `old`."""
    if isinstance(new, fx.Node):
        for key in old.meta.keys() & {"shape", "dtype"}:  # The next match of this round may read them.
            new.meta.setdefault(key, old.meta[key])
    for user in list(old.users):
        if not isinstance(new, fx.Node) and user.target is nodes.unpack:
            _hand_over(user, nodes_in(new))
        elif not isinstance(new, fx.Node) and user.target is operator.getitem:
            _hand_over(user, new[user.args[1]])
        else:
            user.args, user.kwargs = fx.node.map_arg((user.args, user.kwargs), lambda x: new if x is old else x)
    old.graph.erase_node(old)


def decomposition(pattern: OpPattern, *, takes_writes: bool = False) -> Callable[[Callable[[Builder], Any]], Rule]:
    """Make a rule of a function that returns the result of the matched op, as proxies of its `Builder`.

    Unless it `takes_writes`, the rule leaves an op that writes in place as it is.
    """

    def make(write: Callable[[Builder], Any]) -> Rule:
        taken = pattern.where(lambda found: takes_writes or not found.writes_in_place)
        return Rule(taken("found"), lambda found: Decompose(write), write.__name__)

    return make
