"""Takes back a rule's edits. Giving the rule copies instead would untie the weights of the modules it returns."""

import copy
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from fxquant.graph.module import fetch
from fxquant.graph.ops import Op

_CONTAINERS = (dict, OrderedDict, list, set)  # Only these exact types count, since a subclass may be frozen.


class Snapshot:
    """The attributes, children and tensors of the modules that `ops` call, and the tensors that they read."""

    def __init__(self, ops: list[Op]) -> None:
        fields = [vars(module) for op in set(ops) if op.module is not None for module in op.module.modules()]
        inner = [value for held in fields for value in held.values() if type(value) in _CONTAINERS]
        containers: list[Any] = [*fields, *inner]
        self._containers = [(held, copy.copy(held)) for held in containers]
        values = [fetch(op.graph, str(op.node.target)) for op in ops if op.node.op == "get_attr"]
        for held in containers:
            values.extend(held.values() if isinstance(held, dict) else held)
        tensors = {value for value in values if isinstance(value, Tensor) and value.is_leaf}
        self._tensors = [(tensor, tensor.data, tensor.data.clone(), tensor.requires_grad) for tensor in tensors]

    def edited_tensors(self) -> list[Tensor]:
        return [tensor for tensor, _, values, _ in self._tensors if not _is_same(tensor.data, values)]

    def restore(self) -> None:
        for held, content in self._containers:
            held.clear()
            if isinstance(held, list):
                held.extend(content)
            else:
                held.update(content)
        for tensor, memory, values, requires_grad in self._tensors:
            if not _is_same(memory, values):  # An expanded tensor would refuse even a write that changes nothing.
                memory.copy_(values)
            tensor.data = memory
            tensor.requires_grad = requires_grad


def _is_same(now: Tensor, before: Tensor) -> bool:
    return now.layout == torch.strided and now.device == before.device and torch.equal(now, before)
