"""Hides from statistics the negative values that are all alike to what follows, so that no range is spent on them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.graph.analysis import readers
from fxquant.graph.ops import Op
from fxquant.nn import QuantLayer

Watchers = Mapping[fx.Node, Callable[[Any], None]]


def without_dead_values(found: Iterable[Op], watchers: Watchers) -> Watchers:
    """Watchers that see their tensors raised to the floor, where there is one."""
    result = dict(watchers)
    sums: dict[fx.Node, list[_Term]] = {}
    for op in (op for op in found if op.node in watchers):
        layer = op.at(op.operands[0]).module if op.kind == "quantize" else op.module
        if isinstance(layer, QuantLayer) and layer.output_floor is not None:
            floor = layer.geometry.per_channel(layer.output_floor / layer.output_factors)
            result[op.node] = lambda x, see=watchers[op.node], floor=floor: see(torch.maximum(x, floor))  # type: ignore[misc]
        elif (total := _only_reader(op)) and _is_rectified_sum(total, op):
            sums.setdefault(total.node, []).append(term := _Term(watchers[op.node]))
            result[op.node] = term.hold
    for node, terms in sums.items():
        shown = [*(term.show for term in terms), *([result[node]] if node in result else [])]
        result[node] = lambda total, shown=shown: [show(total) for show in shown]  # type: ignore[misc,assignment]
    return result


def _only_reader(op: Op) -> Op | None:
    following = readers(op.node)
    return op.at(following[0]) if len(following) == 1 else None


def _is_rectified_sum(total: Op, term: Op) -> bool:
    clip = _only_reader(total)
    is_sum = total.kind == "add" and "alpha" not in total.node.kwargs and not total.node.meta.get("writes")
    return is_sum and total.shape == term.shape and bool(clip and clip.bounds and clip.bounds[0] == 0)


class _Term:
    """One side of `relu(x + other)`. It makes no difference how far `x` lies below `-other`."""

    def __init__(self, see: Callable[[Tensor], None]) -> None:
        self.see = see
        self.held: list[Tensor] = []

    def hold(self, x: Tensor) -> None:
        self.held.append(x)

    def show(self, total: Tensor) -> None:
        x = self.held.pop()
        self.see(torch.maximum((x - total).clamp_(max=0), x))
