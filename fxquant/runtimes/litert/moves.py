"""The ops that only move values."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxquant.graph.trees import tensors_in
from fxquant.placement.grids import SPLITS
from fxquant.placement.planning import BY_TARGET
from fxquant.runtimes.litert.layout import Value, joined
from fxquant.runtimes.litert.step import Step, refusal


def _views(step: Step, shape: tuple[int, ...]) -> list[Tensor]:
    """What the op makes of a contiguous tensor without values. The strides tell what it did, however it is spelled."""
    blank, node = torch.empty(shape, device="meta"), step.op.node
    args, kwargs = step.resolve((node.args[1:], {key: x for key, x in node.kwargs.items() if key != "input"}))
    if node.op == "call_method":
        return tensors_in(getattr(blank, str(node.target))(*args, **kwargs))
    return tensors_in(step.op.spelling(blank, *args, **kwargs))


def _transpose(step: Step) -> Value:
    x = step.x
    (view,) = _views(step, (2,) * len(x.shape))
    return x.permuted([len(x.shape) - stride.bit_length() for stride in view.stride()])


def _parts(step: Step) -> list[Value]:
    """Slices, each of which is the box between its first and its last element."""
    x, parts = step.x, []
    for view in _views(step, x.shape):
        if view._base is None or not view.numel():
            raise refusal(step.op, "only slices that are not empty can pick from a tensor")
        moves = [(size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True)]
        start = _position(int(view.storage_offset()), x.shape)
        ranges = [range(first, first + 1) for first in start]
        for size, move in ((size, move) for size, move in zip(view.shape, moves, strict=True) if size > 1):
            axis, distance = next(each for each in enumerate(_position(move, x.shape)) if each[1])
            ranges[axis] = range(start[axis], start[axis] + distance + 1, distance // (size - 1))
        parts.append(x.sliced(ranges).reshaped(view.shape))
    return parts


def _position(offset: int, shape: tuple[int, ...]) -> list[int]:
    return [int(index) for index in torch.unravel_index(torch.tensor(offset), shape)]


def _expand(step: Step) -> Value:
    x = step.x.with_rank(len(step.shape))
    return x.through("TILE", x.file.stored([step.shape[axis] // x.shape[axis] for axis in x.order]), shape=step.shape)


def _pad(step: Step) -> Value:
    x, flat = step.x, list(step.option("pad", 1))
    if step.option("value", 3):
        raise refusal(step.op, "it pads only with zeros")
    widths = [*[(0, 0)] * (len(x.shape) - len(flat) // 2), *zip(flat[-2::-2], flat[::-2], strict=True)]
    x = x.padded([(max(before, 0), max(after, 0)) for before, after in widths], step.option("mode", 2, "constant"))
    firsts = [max(-before, 0) for before, _ in widths]
    return x.sliced([range(first, first + size) for first, size in zip(firsts, step.shape, strict=True)])


def _concat(step: Step) -> Value:
    parts = [step.value_of(part) for part in step.operands if part.numel()]
    parts = [
        part.dequantized() if step.op.node.meta.get("declined", {}).get(BY_TARGET) else part.on(step.grid)
        for part in parts
    ]
    axis = step.option("dim", 1, step.option("axis", 1, 0)) % len(step.shape)
    if step.op.kind == "stack":
        parts = [part.reshaped((*part.shape[:axis], 1, *part.shape[axis:])) for part in parts]
    return joined(parts, axis)


def _channel_shuffle(step: Step) -> Value:
    (batch, channels, *rest), groups = step.shape, step.option("groups", 1)
    split = step.x.reshaped((batch, groups, channels // groups, *rest))
    return split.permuted((0, 2, 1, *range(3, len(split.shape)))).reshaped(step.shape)


def _pixel_shuffle(step: Step) -> Value:
    x = step.x
    if step.shape[-1] >= x.shape[-1]:
        (channels, rows, columns), size = x.shape[-3:], step.shape[-1] // x.shape[-1]
        split, axes = (channels // size**2, size, size, rows, columns), (0, 1, 4, 2, 5, 3)
    else:
        (rows, columns), size = step.shape[-2:], x.shape[-1] // step.shape[-1]
        split, axes = (x.shape[-3], rows, size, columns, size), (0, 1, 3, 5, 2, 4)
    return x.reshaped((torch.Size(x.shape[:-3]).numel(), *split)).permuted(axes).reshaped(step.shape)


def table(*rows: tuple[Any, ...]) -> dict[str, Callable[[Step], Any]]:
    """From rows of a writer and its kinds of op."""
    return dict(itertools.chain.from_iterable(((kind, write) for kind in kinds) for write, *kinds in rows))


MOVES = table(
    (
        lambda step: step.x.reshaped(step.shape),
        "identity",
        "reshape",
        "unflatten",
        "Unflatten",
        "view_as",
        "reshape_as",
    ),
    (lambda step: step.x, "detach", "float", "to", "type_as"),
    (_transpose, "transpose", "movedim", "swapaxes"),
    (_parts, "getitem", "narrow", "select", *SPLITS),
    (_expand, "expand", "expand_as", "repeat", "tile"),
    (_pad, "pad"),
    (_concat, "concat", "stack"),
    (_channel_shuffle, "channel_shuffle", "ChannelShuffle"),
    (_pixel_shuffle, "pixel_shuffle", "PixelShuffle", "pixel_unshuffle", "PixelUnshuffle"),
)
