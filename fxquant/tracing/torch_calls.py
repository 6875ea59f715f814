"""What the recorder must know about torch's functions: their names, and what their results depend on."""

import operator
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.graph.trees import leaves, tensors_in
from fxquant.internals.torch import ASSERT, PRIVATE_TENSOR_QUERIES, TensorBase, is_operator_packet
from fxquant.tracing.symbols import Depends, IntSymbol

SIZE_QUERIES = frozenset({"size", "shape", "stride", "numel", "nelement", "__len__"})
CHANGES_ATTRIBUTES = frozenset({"__set__", "register_hook", "backward", "requires_grad_"})
_METHOD_NAMES = {
    method: name
    for owner in (TensorBase, Tensor)
    for name in dir(owner)
    if callable(method := getattr(owner, name, None)) and not isinstance(method, type)
}
_STATIC_QUERIES = PRIVATE_TENSOR_QUERIES | {
    *("dim", "ndim", "ndimension", "dtype", "device", "layout", "type", "requires_grad", "grad_fn", "grad", "names"),
    *("element_size", "itemsize", "get_device", "result_type", "__repr__", "__format__", "__hash__"),
}
_SIZED_BY_VALUES = frozenset({"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"})
_TRUE_DIVISIONS = {"__rdiv__": "__rtruediv__", "__div__": "__truediv__", "__idiv__": "__itruediv__"}

attention_without_dispatch = types.FunctionType(
    F.multi_head_attention_forward.__code__,
    vars(F) | {"has_torch_function": lambda _: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)
"""torch would hand attention to the recorder as one call. This copy runs its body, so that the projections are seen."""


def is_property(func: Any) -> bool:
    return getattr(func, "__name__", "") == "__get__"


def name_of_call(func: Any) -> str:
    """The name of a function, or of a tensor's method or property."""
    if is_property(func):
        descriptor = func.__self__
        return getattr(descriptor, "fget", descriptor).__name__
    return _METHOD_NAMES.get(func) or getattr(func, "__name__", "")


def is_static_query(name: str) -> bool:
    """Whether the answer of such a call, which is no tensor, holds whatever the values and sizes of its inputs."""
    return name in _STATIC_QUERIES or name == ASSERT or (name.startswith("is_") and name != "is_nonzero")


def is_split(name: str) -> bool:
    """Whether such a call gives a number of tensors that depends on a size."""
    return "split" in name or name in ("unbind", "chunk")


def is_sized_by_values(func: Any, name: str, args: Any, kwargs: Any) -> bool:
    """Whether the size of the result may depend on the values of the arguments."""
    if name in _SIZED_BY_VALUES or (name == "where" and len(args) == 1):
        return True
    if name == "__getitem__" and any(index.dtype == torch.bool for index in tensors_in(args[1])):
        return True
    if is_operator_packet(func) and not str(func).startswith("aten."):  # Another library's operator may be an NMS.
        return True
    return any(isinstance(leaf, IntSymbol) and leaf.depends >= Depends.VALUES for leaf in leaves((args, kwargs)))


def as_node(func: Any, name: str, args: tuple[Any, ...]) -> tuple[str, Any, tuple[Any, ...]]:
    """The op, target and arguments for a call. Dunder methods become operators, which TorchScript can take."""
    if func not in _METHOD_NAMES:
        return "call_function", func, args
    name = _TRUE_DIVISIONS.get(name, name)
    if name.startswith("__") and hasattr(operator, name):
        return "call_function", getattr(operator, name), args
    unreflected = "__" + name.removeprefix("__r")
    if name.startswith("__r") and hasattr(operator, unreflected):
        return "call_function", getattr(operator, unreflected), args[::-1]
    return "call_method", name, args
