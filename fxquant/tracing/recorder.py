"""Turns each torch call on real tensors into a node."""

import json
import operator
import types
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
from fxquant.graph.analysis import is_random, storage_of
from fxquant.graph.devices import names_device
from fxquant.graph.module import ANCHOR, CapturedGraph, first_float
from fxquant.graph.trees import LITERALS, Place, describe, leaves, leaves_by_place, map_leaves, map_tensors, tensors_in
from fxquant.graph.unread import Unread
from fxquant.tracing import symbols
from fxquant.tracing.symbols import Depends, Symbol, Untraceable, current_line, plain, text_of

_METHODS = {
    method: name
    for owner in (torch._C.TensorBase, Tensor)
    for name in dir(owner)
    if callable(method := getattr(owner, name, None)) and not isinstance(method, type)
}
_STATIC = frozenset(
    {"dim", "ndim", "ndimension", "dtype", "device", "layout", "type", "requires_grad", "grad_fn", "grad", "names"}
    | {"element_size", "itemsize", "get_device", "result_type", "_version", "_base", "_backward_hooks"}
    | {"__repr__", "__format__", "__hash__", "_is_view", "_is_zerotensor"}
)
_SIZES = frozenset({"size", "shape", "stride", "numel", "nelement", "__len__"})
_COUNTING = frozenset({"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"})
_OTHERWISE_IF_EQUAL = {
    operator.lt: operator.le,
    operator.le: operator.lt,
    operator.gt: operator.ge,
    operator.ge: operator.gt,
}
_ARGUMENT_TYPES = (*LITERALS, torch.layout, torch.memory_format)

# torch would hand attention to the recorder whole. Without that dispatch, its projections are seen.
_open_attention = types.FunctionType(
    F.multi_head_attention_forward.__code__,
    vars(F) | {"has_torch_function": lambda _: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)


class Recorder(TorchFunctionMode):
    """Pairs each live tensor with its node. `path` is the module whose code is running."""

    def __init__(self, root: nn.Module, training: bool, unequal_at: Collection[str] = ()) -> None:
        super().__init__()
        self.graph = CapturedGraph()
        self.path = ""
        self.extras: dict[str, Tensor | nn.Module] = {}
        self._training, self._unequal_at = training, unequal_at
        self._paused = False
        self._names = {
            id(x): name for name, x in (*root.named_modules(), *root.named_buffers(), *root.named_parameters())
        }
        self._like = first_float(root)
        self._dtypes_read: set[torch.dtype] = set()
        self._settings = [value for module in root.modules() for value in vars(module).values() if type(value) is str]
        self._known = WeakIdKeyDictionary()
        self._written: dict[int, tuple[Depends, Tensor]] = {}
        self._given: dict[int, tuple[Any, fx.Node, Place]] = {}
        self._pure: dict[Any, fx.Node] = {}

    @contextmanager
    def paused(self, paused: bool = True) -> Iterator[None]:
        before, self._paused = self._paused, paused
        try:
            yield
        finally:
            self._paused = before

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
        if isinstance(value, Symbol):
            return value.source
        if isinstance(value, Tensor) and value in self._known:
            return self._known[value][0]
        if isinstance(value, Tensor) and id(value) not in self._names:
            self._names[id(value)] = self.add_extra("constant", value)
        if isinstance(value, (Tensor, nn.Module)) and id(value) in self._names:
            return self._once("get_attr", self._names[id(value)])
        is_own_dtype = value is self._like.dtype and value in self._dtypes_read
        if is_own_dtype or (isinstance(value, torch.device) and names_device(value, self._like.device)):
            attribute = "dtype" if is_own_dtype else "device"
            return self._once("call_function", getattr, self._once("get_attr", ANCHOR), attribute)
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, range):
            return list(value)
        if isinstance(value, type) and value in (bool, int, float):
            return {bool: torch.bool, int: torch.int64, float: torch.float64}[value]
        if not isinstance(value, (fx.Node, *_ARGUMENT_TYPES)):
            raise self.refuse(f"passes on a {type(value).__name__}, which a graph cannot hold,")
        return value

    def depends(self, tree: Any) -> Depends:
        found = [leaf.depends for leaf in leaves(tree) if isinstance(leaf, Symbol)]
        for tensor in tensors_in(tree):
            found.append(self._known[tensor][1] if tensor in self._known else Depends.WEIGHTS)
            found.append(self._written.get(storage_of(tensor), (Depends.WEIGHTS,))[0])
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
        if not isinstance(value, Tensor):  # as one literal, which may differ between the two modes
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
        """Whether it is a string or an unread value that code outside the graph made."""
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
        is_check = symbols.only_checks(symbols.users_frame())
        if all(user.target is not nodes.guard or user.meta["only_checks"] > is_check for user in holds.users):
            message = (
                f"the graph holds only while `{condition}` is {outcome}, as it was for the example, "
                f"because of {current_line()}; capture the model with an example like this input"
            )
            self.node("call_function", nodes.guard, (holds, message)).meta["only_checks"] = is_check

    def _size(self, name: str, tensor: Tensor, result: Any, dim: Any) -> Any:
        if self.depends(tensor) == Depends.WEIGHTS:
            return result
        depends = Depends.VALUES if self.depends(tensor) == Depends.COUNTS else Depends.SIZES
        source = self._argument(tensor)
        if name in ("numel", "nelement"):
            return self._symbol(result, self._once("call_method", "numel", source), depends, f"{source}.numel()")
        method = "stride" if name == "stride" else "size"

        def along(axis: int, size: int) -> Symbol:
            return self._symbol(
                size, self._once("call_method", method, source, axis), depends, f"{source}.{method}({axis})"
            )

        if name == "__len__":
            symbols.ask_for_shadow("len")
            return along(0, result).pinned()
        if dim is not None:
            return along(dim, result)
        return type(result)([along(axis, size) for axis, size in enumerate(result)])

    def _read_values(self, name: str, node: Callable[[], fx.Node], args: Any, result: Any) -> Any:
        """A call that takes tensor values out into Python."""
        depends = self.depends(args)
        if name == "item" and not isinstance(result, bool):
            item = node()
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
                return _open_attention(*args, **kwargs)
        if func is F.batch_norm and args[1] is not None:
            real_kwargs["training"] = False  # only the node matters, and a batch of one would be refused
        name = _METHODS.get(func) or getattr(func, "__name__", "")
        if name == "split" and isinstance(args[0], nn.Parameter):  # the pieces of a weight are weights too
            args, kwargs = map_leaves(lambda a: a.pinned() if isinstance(a, Symbol) else a, (tuple(args), kwargs))
        is_property = name == "__get__"
        name = getattr(func.__self__, "fget", func.__self__).__name__ if is_property else name
        if name in ("__set__", "register_hook", "backward", "requires_grad_"):
            raise self.refuse("changes a tensor's attributes")

        def node() -> fx.Node:
            if is_property:
                return self.node("call_function", getattr, (args[0], name))
            return self.node(*self._with_device_objects(*_spelling(func, name, tuple(args)), kwargs))

        inputs = tensors_in((args, kwargs))
        versions = [tensor._version for tensor in inputs]
        result = func(*real_args, **real_kwargs)
        if name in _SIZES and inputs:
            return self._size(name, inputs[0], result, (*real_args[1:], real_kwargs.get("dim"))[0])
        if not tensors_in(result) and versions == [tensor._version for tensor in inputs]:
            if name == "dtype":
                self._dtypes_read.add(result)
            is_static = not inputs or name in _STATIC or (name.startswith("is_") and name != "is_nonzero")
            return result if is_static or name == "_assert" else self._read_values(name, node, (args, kwargs), result)
        depends = self.depends((args, kwargs))
        if not inputs and depends == Depends.WEIGHTS and any(isinstance(a, np.ndarray) for a in leaves(args)):
            return result  # becomes a constant when it is first used
        if not torch.is_grad_enabled() and any(self._has_gradient(tensor) for tensor in inputs):
            raise self.refuse("uses no_grad or a custom autograd function")
        if _counts(func, name, args, kwargs) and depends >= Depends.VALUES:
            depends = Depends.COUNTS
        elif is_random(name):
            depends = max(depends, Depends.VALUES)
        recorded = node()
        result = self.finish(recorded, inputs, versions, result, depends)
        if (
            type(result) in (tuple, list)
            and depends > Depends.WEIGHTS
            and ("split" in name or name in ("unbind", "chunk"))
        ):
            if depends == Depends.COUNTS and name == "unbind" and not (*real_args[1:], real_kwargs.get("dim"))[0]:
                raise self.refuse("loops over a size that depends on tensor values")
            count = self._once("call_function", operator.eq, self._once("call_function", len, recorded), len(result))
            self._guard(count, f"{name} gives {len(result)} pieces")
        self.pair(result, recorded, depends)
        return result

    def _with_device_objects(self, op: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Spell each mention of the model's device as a `torch.device`, which the graph reads from its anchor."""
        own = self._like.device

        def spelled(value: Any) -> Any:
            return own if names_device(value, own) or (type(value) is int and value == own.index) else value

        if target == own.type != "cpu":  # as in x.cuda()
            return op, "to", (args[0], own), {}
        # A plain `.to("cpu")` means the CPU wherever the model is, as for the lengths of a packed sequence.
        if target == "to" and args[1:] and (own.type != "cpu" or any(args[1] is text for text in self._settings)):
            args = (args[0], spelled(args[1]), *args[2:])
        return op, target, args, {key: spelled(value) if key == "device" else value for key, value in kwargs.items()}

    def finish(self, node: fx.Node, inputs: list[Tensor], versions: list[int], result: Any, depends: Depends) -> Any:
        """Note what a call wrote to, and return its result with every tensor fit to be paired."""
        written = [tensor for tensor, version in zip(inputs, versions, strict=True) if tensor._version != version]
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
        return tensor.is_floating_point() and (
            isinstance(tensor, nn.Parameter) or self.depends(tensor) >= Depends.VALUES
        )


def _spelling(func: Any, name: str, args: tuple[Any, ...]) -> tuple[str, Any, tuple[Any, ...]]:
    """Dunder methods become operators, which read better and can be scripted."""
    if func not in _METHODS:
        return "call_function", func, args
    name = {"__rdiv__": "__rtruediv__", "__div__": "__truediv__", "__idiv__": "__itruediv__"}.get(name, name)
    if name.startswith("__") and hasattr(operator, name):
        return "call_function", getattr(operator, name), args
    if name.startswith("__r") and hasattr(operator, f"__{name[3:]}"):
        return "call_function", getattr(operator, f"__{name[3:]}"), args[::-1]
    return "call_method", name, args


def _counts(func: Any, name: str, args: Any, kwargs: Any) -> bool:
    """Whether the size of the result may depend on the values of the arguments."""
    if name == "__getitem__" and any(index.dtype == torch.bool for index in tensors_in(args[1])):
        return True
    numbers = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, symbols.IntSymbol)]
    is_extension = isinstance(func, torch._ops.OpOverloadPacket) and not str(func).startswith("aten.")
    return (
        name in _COUNTING
        or is_extension
        or (name == "where" and len(args) == 1)
        or any(number.depends >= Depends.VALUES for number in numbers)
    )
