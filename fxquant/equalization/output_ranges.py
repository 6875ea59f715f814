"""Keeps an output's 8 bits for what varies: an offset comes off first, and unlike parts are rounded apart."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, fx

from fxquant.equalization.sites import read_only_in_float
from fxquant.graph.dataflow import ancestors, readers
from fxquant.graph.editing import Editor
from fxquant.graph.module import Captured, regions
from fxquant.graph.neighbors import output_of
from fxquant.graph.nodes import Assemble
from fxquant.graph.ops import Op, ops
from fxquant.nn import ChannelShift, QuantLayer
from fxquant.placement import place_again, quantizers_of
from fxquant.placement.planning import BY_TARGET
from fxquant.placement.state import returned_states
from fxquant.running.batches import Batches, share_of
from fxquant.running.float_runs import observe
from fxquant.targets import Target

_BATCHES = 4  # The factors that matter here are large, so a few batches show them.
_LEAST_GAIN = 8.0  # A step must get this many times finer, which is three bits, or the float op is not worth its time.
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


def _measure(model: Captured, data: Batches, axes: Mapping[fx.Node, int | None]) -> dict[fx.Node, _Ends]:
    """The ends of each node along its axis. With no axis there is one channel. A node that never runs is left out."""
    if not axes:
        return {}
    seen: list[list[Tensor]] = [[] for _ in axes]  # Ranks exchange these by position, since nodes cannot be sent.

    def see(kept: list[Tensor], axis: int | None, x: Tensor) -> None:
        if x.numel():
            rows = x.reshape(1, -1) if axis is None else x.movedim(axis, 0).reshape(x.shape[axis], -1)
            kept.append(torch.stack(rows.float().aminmax(dim=1)).cpu())

    watchers = {node: partial(see, kept, axis) for kept, (node, axis) in zip(seen, axes.items(), strict=True)}
    few = data.part(model, share_of(range(len(data.calls(model))))[:_BATCHES])
    observe(model, few, watchers, "measuring outputs")
    all_ranks = data.ranks.gather(seen)
    result = {}
    for position, node in enumerate(axes):
        batches = [ends for of_one_rank in all_ranks for ends in of_one_rank[position]]
        if batches:
            lows, highs = torch.stack(batches).unbind(1)
            result[node] = _Ends(lows.amin(0), highs.amax(0))
    return result


def take_offsets_off(model: Captured, data: Batches) -> None:
    """A range holds zero, so values near 1,000 would all get one code. The offset is added again in float."""
    heads = [(graph, head) for _, graph in regions(model) for head in _rounded_heads(graph)]
    measured = _measure(model, data, {head.node: head.module.geometry.channel_axis for _, head in heads})
    for graph, head in heads:
        if head.node in measured:
            _take_offset_off(graph, head, measured[head.node])


def _take_offset_off(graph: Captured, head: Op, ends: _Ends) -> None:
    has_offset = (ends.width() > 0) & (ends.width_with_zero() > _LEAST_GAIN * ends.width())
    if not has_offset.any() or not ends.width().isfinite().all():
        return
    layer = head.module
    (quantizer,) = readers(head.node)
    offsets = ((ends.low + ends.high) / 2).where(has_offset, 0).to(layer.output_factors)
    layer.shift_outputs(-offsets)
    editor = Editor(graph)
    shift = editor.add(ChannelShift(layer.geometry.per_channel(offsets)), f"{head.path}_offset")
    editor.insert_after(quantizer, shift, readers(quantizer))
    editor.finish()


def _rounded_heads(graph: Captured) -> list[Op]:
    """The last layers whose kernels round their results, of which only float ops read the values."""
    found = ops(graph)
    layers = [op for op in found if isinstance(op.module, QuantLayer)]
    rounded = [op for op in read_only_in_float(found) if output_of(op) is op and quantizers_of(op)[1] is not None]
    called_once = [op for op in rounded if sum(other.module is op.module for other in layers) == 1]
    if not called_once:
        return []
    before_a_layer = {node for op in layers for node in ancestors(op.operands[0])}
    return [op for op in called_once if op.node not in before_a_layer and (op.module.output_factors == 1).all()]


def keep_parts_apart(model: Captured, data: Batches, target: Target) -> None:
    """One range for boxes and scores would make every score zero. Such a concat moves behind the dequantizing."""
    if model.is_opaque:
        return
    # A state comes back as one tensor on one grid, however unlike its parts are.
    in_states = {node for state in returned_states(model) for node in (state, *ancestors(state))}
    concats = [op for op in _last_concats(ops(model)) if op.node not in in_states]
    measured = _measure(model, data, {node: None for op in concats for node in op.operands})
    in_float: set[fx.Node] = set()
    for op in concats:
        widths = [float(measured[node].width_with_zero()) for node in op.operands if node in measured]
        if _are_uneven(widths) or not in_float.isdisjoint(ancestors(op.node)):
            in_float.add(op.node)
            op.decline(BY_TARGET, _JOINED_IN_FLOAT)
    if in_float:
        place_again(model, target, "")


def _are_uneven(widths: list[float]) -> bool:
    """A part that is all zeros loses nothing in any range."""
    nonzero = [width for width in widths if width]
    return bool(nonzero) and max(nonzero) > _LEAST_GAIN * min(nonzero)


def _last_concats(found: list[Op]) -> list[Op]:
    """The concats of floats whose values are only moved, and then returned."""
    tail: set[fx.Node] = set()
    for op in reversed(found):
        if _only_moves(op) and tail.issuperset(readers(op.node)):
            tail.add(op.node)
    concats = [op for op in found if op.node in tail and op.kind == "concat"]
    return [op for op in concats if all(op.at(node).is_float for node in op.operands)]


def _only_moves(op: Op) -> bool:
    return op.kind in ("output", "concat", "reshape", "transpose", "quantize") or isinstance(op.module, Assemble)
