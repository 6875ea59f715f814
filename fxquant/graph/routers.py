"""Finds the layers that choose a token's experts."""

from collections.abc import Iterable

from torch import fx

from fxquant.graph.ops import Op
from fxquant.graph.routing import Dispatch

WHY_FLOAT = "it chooses each token's experts, so a small error would change the answer, and it has few weights"
_GIVE_NO_VALUES = ("size", getattr)


def routers_among(found: Iterable[Op]) -> set[fx.Node]:
    """The last layers before each routing."""
    pending = [op.at(op.node.all_input_nodes[-1]) for op in found if isinstance(op.module, Dispatch)]
    seen: set[fx.Node] = set()
    routers = set()
    while pending:
        op = pending.pop()
        if op.node in seen or op.node.target in _GIVE_NO_VALUES:
            continue
        seen.add(op.node)
        if op.is_layer or op.kind == "matmul":
            routers.add(op.node)
        elif not _has_matrices(op):  # A router that runs its own Python is float already.
            pending += map(op.at, op.node.all_input_nodes)
    return routers


def _has_matrices(op: Op) -> bool:
    return op.module is not None and any(x.dim() > 1 for x in op.module.parameters())
