"""Turns each torch call on real tensors into a node."""

import functools
import json
import operator
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fxquant.graph import nodes
from fxquant.graph.analysis import storage_of
from fxquant.graph.dataflow import is_random
from fxquant.graph.devices import names_device
from fxquant.graph.module import ANCHOR, CapturedGraph, first_float
from fxquant.graph.trees import LITERALS, Place, describe, leaves, leaves_by_place, map_leaves, map_tensors, tensors_in
from fxquant.graph.unread import Unread
from fxquant.internals.torch import version_of
from fxquant.tracing import symbols, torch_calls
from fxquant.tracing.source_lines import current_line, only_checks, users_frame
from fxquant.tracing.symbols import Depends, Symbol, Untraceable, plain, text_of

_OTHERWISE_IF_EQUAL = {
    operator.lt: operator.le,
    operator.le: operator.lt,
    operator.gt: operator.ge,
    operator.ge: operator.gt,
}
"""For each comparison, the one that differs from it only where both sides are equal."""
_ARGUMENT_TYPES = (*LITERALS, torch.layout, torch.memory_format)


class Recorder(TorchFunctionMode):
    """Pairs each live tensor with its node. `path` is the module whose code is running."""

    def __init__(self, root: nn.Module, training: bool, unequal_at: Collection[str] = ()) -> None:
        super().__init__()
        self.graph = CapturedGraph()
        self.path = ""
        self.extras: dict[str, Tensor | nn.Module] = {}
        """The constants and helper modules that nodes refer to, and that the model does not hold."""
        self._training = training
        self._unequal_at = unequal_at
        self._paused = False
        members = (*root.named_modules(), *root.named_buffers(), *root.named_parameters())
        self._names = {id(member): name for name, member in members}
        self._first_float = first_float(root)
        self._dtypes_read: set[torch.dtype] = set()
        self._own_strings = [x for module in root.modules() for x in vars(module).values() if type(x) is str]
        self._known = WeakIdKeyDictionary()
        """The node of each tensor, and what the tensor depends on."""
        self._written: dict[int, tuple[Depends, Tensor]] = {}
        """By storage, what the last write to it depended on. The tensor is held so that its id is not reused."""
        self._given: dict[int, tuple[Any, fx.Node, Place]] = {}
        """By id, each string or unread value from outside the graph, the node that holds it, and its place there."""
        self._pure: dict[Any, fx.Node] = {}

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused = self._paused
        self._paused = True
        try:
            yield
        finally:
            self._paused = was_paused

    @property
    def is_paused(self) -> bool:
        return self._paused

    def refuse(self, what: str) -> Untraceable:
        return Untraceable(self.path, f"it {what} at {current_line()}")

    # Nodes

    def node(self, op: str, target: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None) -> fx.Node:
        args, kwargs = fx.node.map_aggregate((args, kwargs or {}), self._argument)
        node = self.graph.create_node(op, target, args, kwargs)
        node.meta.update(owner=self.path, source=current_line())
        return node

    def _once(self, op: str, target: Any, *args: Any) -> fx.Node:
        """A node without side effects is made only the first time."""
        args = fx.node.map_aggregate(args, self._argument)
        key = (op, target, args, tuple(map(type, args)))
        if key not in self._pure:
            self._pure[key] = self.node(op, target, args)
        return self._pure[key]

    def add_extra(self, stem: str, value: Tensor | nn.Module) -> str:
        name = f"_{stem}{len(self.extras)}"
        while name in self._names.values():
            name += "_"
        self.extras[name] = value
        return name

    def _argument(self, value: Any) -> Any:
        """`value` as a node's argument: another node, or a literal."""
        if isinstance(value, Symbol):
            return value.source
        if isinstance(value, Tensor) and value in self._known:
            return self._known[value][0]
        if isinstance(value, Tensor) and id(value) not in self._names:
            self._names[id(value)] = self.add_extra("constant", value)
        if isinstance(value, (Tensor, nn.Module)) and id(value) in self._names:
            return self._once("get_attr", self._names[id(value)])
        if value is self._first_float.dtype and value in self._dtypes_read:
            return self._from_anchor("dtype")
        if isinstance(value, torch.device) and names_device(value, self._first_float.device):
            return self._from_anchor("device")
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, range):
            return list(value)
        if isinstance(value, type) and value in (bool, int, float):
            return {bool: torch.bool, int: torch.int64, float: torch.float64}[value]
        if not isinstance(value, (fx.Node, *_ARGUMENT_TYPES)):
            raise self.refuse(f"passes on a {type(value).__name__}, which a graph cannot hold,")
        return value

    def _from_anchor(self, attribute: str) -> fx.Node:
        """The model's dtype or device, read at run time so that the graph follows `.to()`."""
        return self._once("call_function", getattr, self._once("get_attr", ANCHOR), attribute)

    def depends(self, tree: Any) -> Depends:
        found = [leaf.depends for leaf in leaves(tree) if isinstance(leaf, Symbol)]
        for tensor in tensors_in(tree):
            if tensor in self._known:
                found.append(self._known[tensor][1])
            if last_write := self._written.get(storage_of(tensor)):
                found.append(last_write[0])
        return max(found, default=Depends.WEIGHTS)

    def pair(self, value: Any, node: fx.Node, depends: Depends) -> None:
        if isinstance(value, Tensor):
            self._known[value] = (node, depends)
        elif isinstance(value, (tuple, list)):
            for index, item in enumerate(value):
                self.pair(item, self.node("call_function", operator.getitem, (node, index)), depends)

    def pair_checked(self, value: Any, node: fx.Node, depends: Depends, name: str) -> None:
        """Pair a value that code outside the graph made, under a guard on its structure."""
        found = leaves_by_place(value)
        arguments = [node, describe(value), name]
        if not isinstance(value, Tensor):  # The places are one literal, as they may differ between the two modes.
            arguments.append(json.dumps([place for place, leaf in found.items() if isinstance(leaf, Unread)]))
        unpacked = self.node("call_function", nodes.unpack, tuple(arguments))
        for place, leaf in found.items():
            if isinstance(leaf, (Unread, str)):
                self._given.setdefault(id(leaf), (leaf, node, place))
        if isinstance(value, Tensor):
            self.pair(value, node, depends)
        else:
            self.pair(tensors_in(value), unpacked, depends)

    def is_given(self, value: Any) -> bool:
        """Whether `value` is a string or an unread value that code outside the graph made."""
        return id(value) in self._given

    def source_of(self, given: Any) -> fx.Node:
        _, node, place = self._given[id(given)]
        return self._once("call_function", nodes.part_of, node, place) if place else node

    # Symbols

    def _symbol(self, value: Any, source: fx.Node, depends: Depends, text: str) -> Symbol:
        cls = symbols.FloatSymbol if isinstance(value, float) else symbols.IntSymbol
        return cls(self, value, source, depends, text)

    def compute(self, function: Callable[..., Any], operands: tuple[Any, ...], text: str) -> Any:
        value = function(*map(plain, operands))
        if self._paused:
            return value
        return self._symbol(value, self._once("call_function", function, *operands), self.depends(operands), text)

    def decide(self, comparison: Callable[..., Any], left: Symbol, right: Any, is_branch: bool = True) -> bool:
        """The outcome of a comparison, under a guard that it stays so."""
        outcome = bool(comparison(left.value, plain(right)))
        if self._paused or (isinstance(right, Symbol) and right.source is left.source):
            return outcome
        if self.depends((left, right)) >= Depends.VALUES:
            raise self.refuse("branches on tensor values")
        if is_branch and self._unequal_at and current_line() in self._unequal_at:
            if comparison in (operator.eq, operator.ne):
                return comparison is operator.ne
            comparison = _OTHERWISE_IF_EQUAL[comparison]
            outcome = bool(comparison(left.value, plain(right)))
        condition = f"{left.text} {symbols.COMPARISONS[comparison]} {text_of(right)}"
        holds = self._once("call_function", comparison, left, right)
        self._guard(holds if outcome else self._once("call_function", torch.sym_not, holds), condition, outcome)
        return outcome

    def _guard(self, holds: fx.Node, condition: str, outcome: bool = True) -> None:
        is_check = only_checks(users_frame())
        guards = [user for user in holds.users if user.target is nodes.guard]
        # A guard for a branch also serves an assertion, but not the other way round.
        is_guarded = any(is_check or not guard.meta["only_checks"] for guard in guards)
        if not is_guarded:
            message = (
                f"the graph holds only while `{condition}` is {outcome}, as it was for the example, "
                f"because of {current_line()}; capture the model with an example like this input"
            )
            self.node("call_function", nodes.guard, (holds, message)).meta["only_checks"] = is_check

    def _size(self, name: str, tensor: Tensor, result: Any, dim: Any) -> Any:
        """The result of a call such as `size` or `numel`, with a symbol in place of each number."""
        if self.depends(tensor) == Depends.WEIGHTS:
            return result
        depends = Depends.VALUES if self.depends(tensor) == Depends.COUNTS else Depends.SIZES
        source = self._argument(tensor)
        if name in ("numel", "nelement"):
            return self._symbol(result, self._once("call_method", "numel", source), depends, f"{source}.numel()")
        method = "stride" if name == "stride" else "size"

        def along(axis: int, size: int) -> Symbol:
            node = self._once("call_method", method, source, axis)
            return self._symbol(size, node, depends, f"{source}.{method}({axis})")

        if name == "__len__":
            symbols.ask_for_shadow("len")
            return along(0, result).pinned()
        if dim is not None:
            return along(dim, result)
        return type(result)([along(axis, size) for axis, size in enumerate(result)])

    def _read_values(self, name: str, add_node: Callable[[], fx.Node], args: Any, result: Any) -> Any:
        """Record a call that takes tensor values out into Python."""
        depends = self.depends(args)
        if name == "item" and not isinstance(result, bool):
            item = add_node()
            item.meta["is_static"] = depends < Depends.VALUES
            return self._symbol(result, item, depends, f"{item.args[0]}.item()")
        if depends >= Depends.VALUES:
            raise self.refuse("branches on tensor values" if isinstance(result, bool) else "reads tensor values")
        for tensor in tensors_in(args):
            values = self.node("call_method", "tolist", (tensor,))
            values.meta["is_static"] = True
            same = self.node("call_function", operator.eq, (values, tensor.tolist()))
            self._guard(same, f"{self._argument(tensor)} has its traced values")
        return result

    # Calls

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        real_args, real_kwargs = map_leaves(plain, (tuple(args), kwargs))
        if self._paused:
            return func(*real_args, **real_kwargs)
        if func is F.multi_head_attention_forward:
            with self:
                return torch_calls.attention_without_dispatch(*args, **kwargs)
        if func is F.batch_norm and args[1] is not None:
            real_kwargs["training"] = False  # Only the node matters, and a batch of one would be refused.
        name = torch_calls.name_of_call(func)
        if name == "split" and isinstance(args[0], nn.Parameter):  # The pieces of a weight must be weights too.
            args, kwargs = map_leaves(_pinned, (tuple(args), kwargs))
        if name in torch_calls.CHANGES_ATTRIBUTES:
            raise self.refuse("changes a tensor's attributes")
        inputs = tensors_in((args, kwargs))
        versions = versions_of(inputs)
        result = func(*real_args, **real_kwargs)
        dim = real_args[1] if len(real_args) > 1 else real_kwargs.get("dim")
        if name in torch_calls.SIZE_QUERIES and inputs:
            return self._size(name, inputs[0], result, dim)
        add_node = functools.partial(self._add_call, func, name, tuple(args), kwargs)
        if not tensors_in(result) and versions == versions_of(inputs):
            if name == "dtype":
                self._dtypes_read.add(result)
            if not inputs or torch_calls.is_static_query(name):
                return result
            return self._read_values(name, add_node, (args, kwargs), result)
        depends = self.depends((args, kwargs))
        if not inputs and depends == Depends.WEIGHTS and any(isinstance(leaf, np.ndarray) for leaf in leaves(args)):
            return result  # The tensor becomes a constant when it is first used.
        if not torch.is_grad_enabled() and any(self._has_gradient(tensor) for tensor in inputs):
            raise self.refuse("uses no_grad or a custom autograd function")
        if depends >= Depends.VALUES and torch_calls.is_sized_by_values(func, name, args, kwargs):
            depends = Depends.COUNTS
        elif is_random(name):
            depends = max(depends, Depends.VALUES)
        node = add_node()
        result = self.finish(node, inputs, versions, result, depends)
        if type(result) in (tuple, list) and depends > Depends.WEIGHTS and torch_calls.is_split(name):
            if depends == Depends.COUNTS and name == "unbind" and not dim:
                raise self.refuse("loops over a size that depends on tensor values")
            self._guard_length(node, len(result), name)
        self.pair(result, node, depends)
        return result

    def _guard_length(self, pieces: fx.Node, count: int, name: str) -> None:
        length = self._once("call_function", len, pieces)
        self._guard(self._once("call_function", operator.eq, length, count), f"{name} gives {count} pieces")

    def _add_call(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> fx.Node:
        """Add the node for a call. The model's device becomes a `torch.device`, which is then read from the anchor."""
        if torch_calls.is_property(func):
            return self.node("call_function", getattr, (args[0], name))
        op, target, args = torch_calls.as_node(func, name, args)
        device = self._first_float.device
        if target == device.type != "cpu":  # The call is like `x.cuda()`.
            return self.node(op, "to", (args[0], device))
        if target == "to" and len(args) > 1:
            # A literal `.to("cpu")` means the CPU wherever the model is, as for the lengths of a packed sequence.
            is_setting = any(args[1] is text for text in self._own_strings)
            if device.type != "cpu" or is_setting:
                args = (args[0], _as_device(args[1], device), *args[2:])
        if "device" in kwargs:
            kwargs = kwargs | {"device": _as_device(kwargs["device"], device)}
        return self.node(op, target, args, kwargs)

    def finish(self, node: fx.Node, inputs: list[Tensor], versions: list[int], result: Any, depends: Depends) -> Any:
        """Note what a call wrote to, and return its result with every tensor fit to be paired."""
        written = [tensor for tensor, version in zip(inputs, versions, strict=True) if version_of(tensor) != version]
        node.meta["writes"] = frozenset(self._argument(tensor).name for tensor in written)
        for tensor in written:
            self._written[storage_of(tensor)] = (depends, tensor)
            if tensor not in self._known and not self._training:
                raise self.refuse("writes to its own state")
        # Dropout in eval mode returns its argument, whose other readers must not be rewired to the dropout.
        unchanged = {id(tensor) for tensor in inputs} - {id(tensor) for tensor in written}
        if not any(id(tensor) in unchanged for tensor in tensors_in(result)):
            return result
        return map_tensors(lambda tensor: tensor.detach() if id(tensor) in unchanged else tensor, result)

    def _has_gradient(self, tensor: Tensor) -> bool:
        if not tensor.is_floating_point():
            return False
        return isinstance(tensor, nn.Parameter) or self.depends(tensor) >= Depends.VALUES


def versions_of(tensors: list[Tensor]) -> list[int]:
    return [version_of(tensor) for tensor in tensors]


def _pinned(leaf: Any) -> Any:
    return leaf.pinned() if isinstance(leaf, Symbol) else leaf


def _as_device(value: Any, device: torch.device) -> Any:
    """`device` if `value` means that device, as text or by its index. Otherwise `value`."""
    is_index = type(value) is int and value == device.index
    return device if is_index or names_device(value, device) else value
