"""The writers of the ops that only move values."""

import math

import torch
from torch import Tensor

from fxquant.graph.op_table import Trait, kinds_with
from fxquant.graph.trees import tensors_in
from fxquant.internals.torch import is_view
from fxquant.placement.planning import BY_TARGET
from fxquant.runtimes.litert import builtin
from fxquant.runtimes.litert.integers import as_plain
from fxquant.runtimes.litert.layout import Value, joined, stored_value
from fxquant.runtimes.litert.lookups import picked
from fxquant.runtimes.litert.step import Step, Writer, refusal
from fxquant.runtimes.litert.tensors import FLOAT


def _unchanged(step: Step) -> Value:
    return step.x


def _reshape(step: Step) -> Value:
    return step.x.reshaped(step.shape)


def _views(step: Step, shape: tuple[int, ...]) -> list[Tensor]:
    """What the op makes of a contiguous tensor without values. The result's strides tell what the op did."""
    return tensors_in(step.applied_to(torch.empty(shape, device="meta")))


def _transpose(step: Step) -> Value:
    x = step.x
    (view,) = _views(step, (2,) * len(x.shape))
    # Where every size is 2, each stride is a power of two that names its axis.
    return x.permuted([len(x.shape) - stride.bit_length() for stride in view.stride()])


def _index(step: Step) -> Value | list[Value]:
    """`x[...]`, in which one axis may have a tensor or a list of indices."""
    given = step.option("index")
    indices = list(given) if isinstance(given, tuple) else [given]
    places = [place for place, index in enumerate(indices) if isinstance(index, (Tensor, list))]
    if not places:
        return _slices(step)
    (place,) = places
    chosen = torch.as_tensor(indices[place])
    indices[place] = slice(None)
    (x,) = _sliced(step, [torch.empty(step.x.shape, device="meta")[tuple(indices)]])
    has_ellipsis_ahead = any(index is ... for index in indices[:place])
    return picked(step, x, len(x.shape) - len(indices[place:]) if has_ellipsis_ahead else place, chosen)


def _slices(step: Step) -> list[Value]:
    return _sliced(step, _views(step, step.x.shape))


def _sliced(step: Step, views: list[Tensor]) -> list[Value]:
    x = step.x
    parts = []
    for view in views:
        if not is_view(view) or not view.numel():
            raise refusal(step.op, "a slice must not be empty")
        parts.append(x.sliced(_ranges_of(view, x.shape)).reshaped(view.shape))
    return parts


def _ranges_of(view: Tensor, shape: tuple[int, ...]) -> list[range]:
    """The indices that a slice takes along each axis of a contiguous tensor of `shape`."""
    start = _position(int(view.storage_offset()), shape)
    ranges = [range(first, first + 1) for first in start]
    for size, stride in zip(view.shape, view.stride(), strict=True):
        if size > 1:
            # From the first to the last element along this axis of the view, only one index of the tensor changes.
            distances = _position((size - 1) * stride, shape)
            axis = next(axis for axis, distance in enumerate(distances) if distance)
            ranges[axis] = range(start[axis], start[axis] + distances[axis] + 1, distances[axis] // (size - 1))
    return ranges


def _position(offset: int, shape: tuple[int, ...]) -> list[int]:
    return [int(index) for index in torch.unravel_index(torch.tensor(offset), shape)]


def _repeat(step: Step) -> Value:
    x = step.x.with_rank(len(step.shape))
    repeats = [step.shape[axis] // x.shape[axis] for axis in x.order]
    if x.shape == step.shape:
        return x
    if x.file.dialect.has(builtin.TILE, x.grid):
        return x.through(builtin.TILE, x.file.stored(repeats), shape=step.shape)
    for axis, count in zip(x.order, repeats, strict=True):
        if x.shape[axis] > 1:
            x = joined([x] * count, axis)
    if x.shape == step.shape:
        return x
    sizes = x.file.stored([step.shape[axis] for axis in x.order])
    return x.through(builtin.BROADCAST_TO, sizes, shape=step.shape)


def _pad(step: Step) -> Value:
    x = step.x
    if step.option("value"):
        raise refusal(step.op, "it pads only with zeros")
    given = list(step.option("pad"))
    unpadded = [(0, 0)] * (len(x.shape) - len(given) // 2)
    widths = [*unpadded, *zip(given[-2::-2], given[::-2], strict=True)]
    x = x.padded([(max(before, 0), max(after, 0)) for before, after in widths], step.option("mode"))
    # A negative width crops.
    firsts = [max(-before, 0) for before, _ in widths]
    return x.sliced([range(first, first + size) for first, size in zip(firsts, step.shape, strict=True)])


def _part_of_concat(step: Step, part: Tensor) -> Value:
    if not step.op.is_float:
        return as_plain(step.value_of(part), step.plain_grid)
    if BY_TARGET not in step.op.declined:
        return step.value_of(part).requantized(step.grid)
    # The parts are joined in float, so no quantizer has rounded a constant.
    return stored_value(step.file, part, FLOAT) if step.is_constant(part) else step.value_of(part).requantized(FLOAT)


def _concat(step: Step) -> Value:
    parts = [_part_of_concat(step, part) for part in step.operands if part.numel()]
    axis = step.dim % len(step.shape)
    if step.op.kind == "stack":
        parts = [part.reshaped((*part.shape[:axis], 1, *part.shape[axis:])) for part in parts]
    return joined(parts, axis)


def _channel_shuffle(step: Step) -> Value:
    batch, channels, *rest = step.shape
    groups = step.option("groups")
    split = step.x.reshaped((batch, groups, channels // groups, *rest))
    return split.permuted((0, 2, 1, *range(3, len(split.shape)))).reshaped(step.shape)


def _pixel_shuffle(step: Step) -> Value:
    *batch, channels, rows, columns = step.x.shape
    size = step.shape[-1] // columns
    split = step.x.reshaped((math.prod(batch), channels // size**2, size, size, rows, columns))
    return split.permuted((0, 1, 4, 2, 5, 3)).reshaped(step.shape)


def _pixel_unshuffle(step: Step) -> Value:
    *batch, channels, rows, columns = step.x.shape
    size = columns // step.shape[-1]
    split = step.x.reshaped((math.prod(batch), channels, rows // size, size, columns // size, size))
    return split.permuted((0, 1, 3, 5, 2, 4)).reshaped(step.shape)


MOVES: dict[str, Writer] = {
    "detach": _unchanged,
    **dict.fromkeys(("identity", *kinds_with(Trait.RESHAPE)), _reshape),
    **dict.fromkeys(kinds_with(Trait.TRANSPOSE), _transpose),
    **dict.fromkeys(kinds_with(Trait.SLICE | Trait.SPLIT), _slices),
    **dict.fromkeys(kinds_with(Trait.REPEAT), _repeat),
    **dict.fromkeys(("concat", "stack"), _concat),
    **dict.fromkeys(("channel_shuffle", "ChannelShuffle"), _channel_shuffle),
    **dict.fromkeys(("pixel_shuffle", "PixelShuffle"), _pixel_shuffle),
    **dict.fromkeys(("pixel_unshuffle", "PixelUnshuffle"), _pixel_unshuffle),
    "pad": _pad,
    "getitem": _index,
}
