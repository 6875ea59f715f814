"""Keeps an output's 8 bits for what varies: an offset comes off first, and unlike parts are rounded apart."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, fx

from fxquant.equalization.sites import read_only_in_float
from fxquant.graph.analysis import ancestors, readers
from fxquant.graph.editing import Editor
from fxquant.graph.module import Captured, regions
from fxquant.graph.neighbors import output_of
from fxquant.graph.nodes import Assemble
from fxquant.graph.ops import Op, ops
from fxquant.nn import ChannelShift, QuantLayer
from fxquant.placement import place_again, quantizers_of
from fxquant.placement.planning import BY_TARGET
from fxquant.running.batches import Batches, share_of
from fxquant.running.evaluator import observe
from fxquant.targets import Target

_BATCHES = 4
_LEAST_GAIN = 8.0  # in the size of a step, which is three bits. For less, the float op is not worth its time.
_JOINED_IN_FLOAT = "its parts differ in scale, so each keeps a range of its own, and they are joined in float"


@dataclass
class _Ends:
    """The extremes of each channel."""

    low: Tensor
    high: Tensor

    def width(self) -> Tensor:
        return self.high - self.low

    def width_with_zero(self) -> Tensor:
        return self.high.clamp(min=0) - self.low.clamp(max=0)


def _measure(model: Captured, data: Batches, axes: dict[fx.Node, int | None]) -> dict[fx.Node, _Ends]:
    """On a few batches. A tensor with no axis counts as one channel, and one that the data misses is left out."""
    seen: dict[int, list[Tensor]] = {number: [] for number in range(len(axes))}

    def see(number: int, axis: int | None, x: Tensor) -> None:
        if x.numel():
            rows = x.reshape(1, -1) if axis is None else x.movedim(axis, 0).reshape(x.shape[axis], -1)
            seen[number].append(torch.stack(rows.float().aminmax(dim=1)).cpu())

    watchers = {node: partial(see, number, axis) for number, (node, axis) in enumerate(axes.items())}
    observe(model, data.part(model, share_of(range(len(data.calls(model))))[:_BATCHES]), watchers, "measuring outputs")
    everyones, result = data.ranks.gather(seen), {}
    for number, node in enumerate(axes):
        if found := [ends for each in everyones for ends in each[number]]:
            lows, highs = torch.stack(found).unbind(1)
            result[node] = _Ends(lows.amin(0), highs.amax(0))
    return result


def take_offsets_off(model: Captured, data: Batches) -> None:
    """A range holds zero, so values near 1,000 would all get one code. The offset is added again in float."""
    heads = [op for _, graph in regions(model) for op in _rounded_heads(graph)]
    measured = _measure(model, data, {op.node: op.module.geometry.channel_axis for op in heads}) if heads else {}
    for head in (op for op in heads if op.node in measured):
        layer, ends, (quantizer,) = head.module, measured[head.node], readers(head.node)
        has_offset = (ends.width() > 0) & (ends.width_with_zero() > _LEAST_GAIN * ends.width())
        if has_offset.any() and ends.width().isfinite().all():
            offsets = ((ends.low + ends.high) / 2).where(has_offset, 0).to(layer.output_factors)
            layer.shift_outputs(-offsets)
            editor = Editor(head.graph)  # type: ignore[arg-type]
            shift = editor.add(ChannelShift(layer.geometry.per_channel(offsets)), f"{head.path}_offset")
            editor.insert_after(quantizer, shift, readers(quantizer))
            editor.finish()


def _rounded_heads(graph: Captured) -> list[Op]:
    """The last layers whose kernels round their results, of which only float ops read the values."""
    found = ops(graph)
    layers = [op for op in found if isinstance(op.module, QuantLayer)]
    last = (op for op in read_only_in_float(found) if output_of(op) is op and quantizers_of(op)[1] is not None)
    alone = [op for op in last if sum(other.module is op.module for other in layers) == 1]
    inner = {node for op in layers for node in ancestors(op.operands[0])} if alone else set()
    return [op for op in alone if op.node not in inner and (op.module.output_factors == 1).all()]


def keep_parts_apart(model: Captured, data: Batches, target: Target) -> None:
    """One range for boxes and scores would make every score zero. Such a concat moves behind the dequantizing."""
    concats = [] if model.is_opaque else _last_concats(ops(model))
    parts = {node: None for op in concats for node in op.operands}
    measured = _measure(model, data, parts) if concats else {}  # type: ignore[arg-type]
    in_float: set[fx.Node] = set()
    for op in concats:
        widths = [float(measured[node].width_with_zero()) for node in op.operands if node in measured]
        is_uneven = max(widths, default=0) > _LEAST_GAIN * min(filter(None, widths), default=torch.inf)
        if is_uneven or not in_float.isdisjoint(ancestors(op.node)):
            in_float.add(op.node)
            op.node.meta["declined"] = op.node.meta.get("declined", {}) | {BY_TARGET: _JOINED_IN_FLOAT}
    if in_float:
        place_again(model, target, "")


def _last_concats(found: Iterable[Op]) -> list[Op]:
    """Those whose values are only moved, and then returned."""
    tail: dict[fx.Node, Op] = {}
    for op in reversed(list(found)):
        only_moves = op.kind in ("output", "concat", "reshape", "transpose", "quantize") or isinstance(
            op.module, Assemble
        )
        if only_moves and all(reader in tail for reader in readers(op.node)):
            tail[op.node] = op
    return [op for op in reversed(tail.values()) if op.kind == "concat" and all(op.at(x).is_float for x in op.operands)]
