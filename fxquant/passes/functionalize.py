"""Turns in-place operations into pure ones, wherever no view could tell the difference."""

import copy
import operator
from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fxquant.graph.dataflow import readers
from fxquant.graph.editing import Editor
from fxquant.graph.ops import Op, ops
from fxquant.internals.torch import child_dict

_PURE_OPERATORS = {
    operator.iadd: operator.add,
    operator.isub: operator.sub,
    operator.imul: operator.mul,
    operator.itruediv: operator.truediv,
}
_UNLIKE_THEIR_NAMESAKES = ("resize_", "detach_", "bernoulli_")
"""The method without the underscore does something else than these do."""


def functionalize(editor: Editor) -> None:
    pure_modules: dict[Any, str] = {}
    for op in _replaceable_writes(editor.graph):
        node = op.node
        op.operands[0].replace_all_uses_with(node, lambda user, node=node: user > node)
        node.meta["writes"] = frozenset()
        if op.module is not None:
            if node.target not in pure_modules:
                module = copy.deepcopy(op.module)
                module.inplace = False
                pure_modules[node.target] = editor.add(module, str(node.target))
            node.target = pure_modules[node.target]
        elif node.kwargs.get("inplace"):
            node.update_kwarg("inplace", False)
        else:
            node.target = _pure_target(node)


def _replaceable_writes(graph: fx.GraphModule) -> list[Op]:
    by_name = {node.name: node for node in graph.graph.nodes}
    views: dict[str, list[fx.Node]] = defaultdict(list)
    candidates = []
    # Once one write stays, the memory is shared for good, and the other writes to that memory must stay too.
    still_written: set[str] = set()
    for op in ops(graph):
        if op.node.op == "output":
            continue
        if op.writes_in_place and _is_unseen(op, views, by_name) and _has_pure_form(op):
            candidates.append(op)
        else:
            still_written |= op.written_bases
        for base in op.bases:
            views[base].append(op.node)
    return [op for op in candidates if still_written.isdisjoint(op.written_bases)]


def _is_unseen(op: Op, views: dict[str, list[fx.Node]], by_name: dict[str, fx.Node]) -> bool:
    """Whether only the operand's own readers can see the write, and the result is laid out as a new one would be."""
    operand = op.source
    if operand is None or op.written_bases != operand.bases or op.shape is None:
        return False
    if any(op.at(other).dtype not in (None, op.dtype, torch.bool) for other in op.node.all_input_nodes):
        return False
    for base in op.written_bases:
        if by_name[base].op in ("placeholder", "get_attr"):
            return False
        for view in views[base]:
            last_reader = max(readers(view), default=view)
            if view is not operand.node and last_reader > op.node:
                return False
    return True


def _has_pure_form(op: Op) -> bool:
    if op.module is not None:
        return getattr(op.module, "inplace", False) is True and not child_dict(op.module)
    return bool(op.node.kwargs.get("inplace")) or _pure_target(op.node) is not None


def _pure_target(node: fx.Node) -> Any:
    """The function or method that returns what `node` writes, or None if there is none."""
    if isinstance(node.target, str):
        if not node.target.endswith("_") or node.target in _UNLIKE_THEIR_NAMESAKES:
            return None
        return node.target[:-1] if hasattr(Tensor, node.target[:-1]) else None
    name = getattr(node.target, "__name__", "")
    for home in (F, torch):
        if name.endswith("_") and getattr(home, name, None) is node.target:
            return getattr(home, name[:-1], None)
    return _PURE_OPERATORS.get(node.target)
