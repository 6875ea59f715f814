"""Turns in-place operations into pure ones, wherever no view could tell the difference."""

import copy
import operator
from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fxquant.graph.analysis import readers
from fxquant.graph.editing import Editor
from fxquant.graph.ops import Op, ops

_PURE_OPERATORS = {
    operator.iadd: operator.add,
    operator.isub: operator.sub,
    operator.imul: operator.mul,
    operator.itruediv: operator.truediv,
}


def functionalize(editor: Editor) -> None:
    graph = editor.graph
    order = {node.name: node for node in graph.graph.nodes}
    views: dict[str, list[fx.Node]] = defaultdict(list)
    pure_modules: dict[Any, str] = {}
    found = [op for op in ops(graph) if op.node.op != "output"]
    rewritable = []
    for op in found:
        node = op.node
        if node.meta.get("writes") and _is_unseen(op, views, order):
            rewritable.append(op)
        for base in node.meta.get("bases", ()):
            views[base].append(node)
    # Once one write stays, the memory is shared for good, and its other writes must stay too.
    candidates = {op.node for op in rewritable if _has_pure_form(op)}
    kept = {base for op in found if op.node not in candidates for base in op.node.meta.get("writes", ())}
    for op in rewritable:
        node = op.node
        if node not in candidates or not kept.isdisjoint(node.meta["writes"]):
            continue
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


def _is_unseen(op: Op, views: dict[str, list[fx.Node]], order: dict[str, fx.Node]) -> bool:
    """Whether only the operand's own readers can see the write, and the result is laid out as a new one would be."""
    node = op.node
    operand = op.operands[0] if op.operands else None
    if not isinstance(operand, fx.Node) or node.meta["writes"] != operand.meta["bases"] or op.shape is None:
        return False
    if any(other.meta.get("dtype") not in (None, node.meta["dtype"], torch.bool) for other in node.all_input_nodes):
        return False
    return all(
        order[base].op not in ("placeholder", "get_attr")
        and all(view is operand or max(readers(view), default=view) <= node for view in views[base])
        for base in node.meta["writes"]
    )


def _has_pure_form(op: Op) -> bool:
    if op.module is not None:
        return getattr(op.module, "inplace", False) is True and not op.module._modules
    return bool(op.node.kwargs.get("inplace")) or _pure_target(op.node) is not None


def _pure_target(node: fx.Node) -> Any:
    if callable(node.target):
        name = getattr(node.target, "__name__", "")
        homes = [home for home in (F, torch) if name.endswith("_") and getattr(home, name, None) is node.target]
        return getattr(homes[0], name[:-1], None) if homes else _PURE_OPERATORS.get(node.target)
    is_same_operation = node.target not in ("resize_", "detach_", "bernoulli_") and node.target.endswith("_")
    return node.target[:-1] if is_same_operation and hasattr(Tensor, node.target[:-1]) else None
