"""Writes `y[..., :2] = value` as a concat, since no op of a file can write into another's result."""

from typing import Any

import torch
from torch import fx

from fxquant.graph.dataflow import readers
from fxquant.graph.op_table import Trait
from fxquant.graph.ops import Op, ops
from fxquant.patterns.building import Builder, decomposition
from fxquant.targets.matching import ARITHMETIC, arguments_of, rank_of, shape_of, varying
from fxquant.targets.moves import EVERY, along, number_on_example


def _indices(assignment: Op) -> list[Any] | None:
    """A slice or a literal integer for each axis. None for any other index."""
    target, given, _ = assignment.node.args
    indices: list[Any] = list(given) if isinstance(given, tuple) else [given]
    if ... not in indices:
        indices.append(...)
    where = indices.index(...)
    indices[where : where + 1] = [EVERY] * (len(shape_of(target) or ()) - len(indices) + 1)
    is_plain = all(type(each) is int or (isinstance(each, slice) and each.step in (None, 1)) for each in indices)
    return indices if is_plain else None


def _update(assignment: Op) -> Op | None:
    """For `y[index] += x`, the op that adds in place. Python then assigns its result."""
    target, index, value = assignment.node.args
    if not isinstance(value, fx.Node) or not (update := assignment.at(value)).writes_in_place:
        return None
    view = update.source
    is_same_part = view is not None and view.kind == "getitem" and view.node.args == (target, index)
    is_plain = update.has(Trait.ARITHMETIC) and not value.kwargs and readers(value) == [assignment.node]
    return update if is_same_part and is_plain else None


def _is_unseen(assignment: Op) -> bool:
    """Whether only assignments to this very tensor write into its memory, and no view of the memory outlives one."""
    target, memory = assignment.node.args[0], assignment.written_bases
    found = assignment.analysis("ops", lambda: ops(assignment.graph))
    writes = [op for op in found if not memory.isdisjoint(op.written_bases)]
    assignments = [op for op in writes if op.kind == "setitem" and op.node.args[0] is target and _indices(op)]
    updates = [update for update in map(_update, assignments) if update]
    is_given = any(op.node.name in memory and op.node.op in ("placeholder", "get_attr") for op in found)
    if is_given or len(assignments) + len(updates) != len(writes):
        return False
    for view in found:
        if view.node is not target and not memory.isdisjoint(view.bases):
            last_reader = max(readers(view.node), default=view.node)
            if any(view.node < write.node < last_reader for write in writes):
                return False
    return True


@decomposition(varying("setitem", where=lambda found: found.writes_in_place and _is_unseen(found)), takes_writes=True)
def assign_by_concat(build: Builder) -> None:
    assignment = build.op
    target, index, value = arguments_of(assignment, "input", "index", "value")
    indices = _indices(assignment)
    assert indices is not None and isinstance(target, fx.Node)
    y, shape = build.read(target), target.meta["shape"]
    if update := _update(assignment):
        update.node.op, update.node.target = "call_function", ARITHMETIC[update.kind]
        update.node.meta["writes"] = frozenset()

    slices = [slice(each, each + 1 or None) if isinstance(each, int) else each for each in indices]
    blank = torch.zeros(y.size(), dtype=y.dtype, device=y.device)
    size = blank[build.read(index)].size()
    if shape_of(value) is None:
        part: Any = torch.full(size, build.read(value), dtype=y.dtype, device=y.device)
    else:
        part = build.read(value)
        if value.meta["dtype"] != target.meta["dtype"]:
            part = part.to(y.dtype)
        rank = sum(isinstance(each, slice) for each in indices)
        if rank_of(value) > rank:  # torch drops the value's leading axes, which have size one.
            part = part[(0,) * (rank_of(value) - rank)]
        part = part.expand(size)
    if slices != indices:
        part = part.reshape(blank[build.read(tuple(slices))].size())

    for axis in reversed(range(len(slices))):
        if slices[axis] != EVERY:
            around = y[build.read(tuple(slices[:axis]))] if any(each != EVERY for each in slices[:axis]) else y
            part = _between(build, around, axis, shape[axis], slices[axis], part)
    part.node.meta |= {"shape": shape, "dtype": target.meta["dtype"]}
    target.replace_all_uses_with(part.node, lambda user: user > assignment.node)


def _between(build: Builder, around: Any, axis: int, size: int, given: slice, part: Any) -> Any:
    """`around`, with `part` in place of a slice. No runtime takes an empty slice, so those are left out."""
    start, stop, _ = slice(*(number_on_example(build.op, end) for end in (given.start, given.stop))).indices(size)
    pieces = [part]
    if start:
        pieces.insert(0, along(around, axis, slice(build.read(given.start))))
    elif given.start is not None:
        build.require(build.read(given.start) == start, "it assigns from the start of an axis")
    if stop < size:
        pieces.append(along(around, axis, slice(build.read(given.stop), None)))
    elif given.stop is not None:
        build.require(around.size(axis) <= build.read(given.stop), "it assigns up to the end of an axis")
    return torch.cat(pieces, axis) if len(pieces) > 1 else part
