"""Hides from statistics the negative values that are all alike to what follows, so that no range is spent on them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.graph.dataflow import readers
from fxquant.graph.ops import Op
from fxquant.nn import QuantLayer

Watcher = Callable[[Any], None]
Watchers = Mapping[fx.Node, Watcher]


def without_dead_values(found: Iterable[Op], watchers: Watchers) -> Watchers:
    """Watchers that see their tensors raised to the floor, where there is one."""
    result = dict(watchers)
    terms_by_sum: dict[fx.Node, list[_Term]] = defaultdict(list)
    for op in found:
        if op.node not in watchers:
            continue
        floor = floor_of(op)
        reader = _only_reader(op)
        if floor is not None:
            result[op.node] = partial(_show_above, floor, watchers[op.node])
        elif reader is not None and _is_rectified_sum(reader, op):
            term = _Term(watchers[op.node])
            terms_by_sum[reader.node].append(term)
            result[op.node] = term.hold
    for node, terms in terms_by_sum.items():
        watchers_of_sum: list[Watcher] = [term.show for term in terms]
        if node in result:
            watchers_of_sum.append(result[node])
        result[node] = partial(_show_to_all, watchers_of_sum)
    return result


def floor_of(op: Op) -> Tensor | None:
    """For a layer, or the quantizer behind it: each channel's value below which all values have the same effect."""
    layer = op.at(op.operands[0]).module if op.kind == "quantize" else op.module
    if not isinstance(layer, QuantLayer) or layer.output_floor is None:
        return None
    return layer.geometry.per_channel(layer.output_floor / layer.output_factors)


def _show_above(floor: Tensor, watcher: Watcher, x: Tensor) -> None:
    watcher(torch.maximum(x, floor))


def _show_to_all(watchers: list[Watcher], x: Tensor) -> None:
    for watcher in watchers:
        watcher(x)


def _only_reader(op: Op) -> Op | None:
    following = readers(op.node)
    return op.at(following[0]) if len(following) == 1 else None


def _is_rectified_sum(total: Op, term: Op) -> bool:
    is_plain_sum = total.kind == "add" and "alpha" not in total.node.kwargs and not total.writes_in_place
    if not is_plain_sum or total.shape != term.shape:
        return False
    reader = _only_reader(total)
    return bool(reader and reader.bounds and reader.bounds[0] == 0)


class _Term:
    """The `x` of `relu(x + other)`. It makes no difference how far `x` lies below `-other`.

    The floor is known only once the sum is, so `x` is held until then.
    """

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._held: list[Tensor] = []

    def hold(self, x: Tensor) -> None:
        self._held.append(x.clone())  # The sum may take the memory of `x`.

    def show(self, total: Tensor) -> None:
        x = self._held.pop()
        floor = (x - total).clamp_(max=0)
        self._watcher(torch.maximum(floor, x, out=floor))
