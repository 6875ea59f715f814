"""Sizes that a graph reads from its tensors, and arithmetic on them, in one form whatever the spelling."""

import operator
from dataclasses import dataclass
from typing import Any

from torch import fx

from fxquant.graph.dataflow import reads_only_size
from fxquant.graph.ops import Op

SHAPE, SIZE = "shape", "size"
"""The operations that give a tensor's whole shape, and its size along one axis."""


@dataclass(frozen=True, eq=False)
class Size:
    """`arguments` are nodes and literals in a model's graph. In an example, they are the parts that stand for those."""

    operation: Any
    arguments: tuple[Any, ...]


def reads_only_type(node: fx.Node) -> bool:
    return node.target is getattr and node.args[1] in ("dtype", "device")


def as_size(node: fx.Node) -> Size:
    """`x.size(1)`, `x.shape[1]` and `x.size()[1]` give one result."""
    if reads_only_size(node):
        name = node.args[1] if node.target is getattr else node.target
        axes = () if node.target is getattr else (*node.args[1:], *node.kwargs.values())
        if name in (SHAPE, SIZE):
            return Size(SIZE if axes else SHAPE, (node.args[0], *axes))
        return Size("dim" if name == "ndim" else name, (node.args[0],))
    if node.target is operator.getitem and isinstance(node.args[0], fx.Node) and isinstance(node.args[1], int):
        whole = as_size(node.args[0])
        if whole.operation == SHAPE:
            return Size(SIZE, (*whole.arguments, node.args[1]))
    return Size(node.target, (*node.args, *node.kwargs.values()))


def rank_of(tensor: Any) -> int | None:
    shape = tensor.meta.get("shape") if isinstance(tensor, fx.Node) else None
    return None if shape is None else len(shape)


def is_padding(op: Op) -> bool:
    return op.kind == "pad" or op.kind.startswith(("ZeroPad", "ConstantPad", "ReflectionPad", "ReplicationPad"))
