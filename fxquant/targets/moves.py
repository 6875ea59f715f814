"""Rarer ways to move values, in terms of slices, reshapes, concats and one index tensor."""

import functools
import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fxquant.graph.dataflow import readers
from fxquant.graph.fixed import is_fixed, value_on_example
from fxquant.graph.ops import Op
from fxquant.patterns.building import Builder, decomposition
from fxquant.targets.matching import arguments_of, is_number, rank_of, shape_of, varying
from fxquant.targets.windows import is_dilated, per_axis

EVERY = slice(None)


def along(x: Any, axis: int, index: Any) -> Any:
    """`x[index]` along one axis, which counts from the front."""
    return x[(*[EVERY] * axis, index)]


def number_on_example(found: Op, argument: Any) -> Any:
    """A number among the op's arguments, which the model may have computed from sizes."""
    return value_on_example(found.at(argument)) if isinstance(argument, fx.Node) else argument


def _has_axes(found: Op) -> bool:
    dims = arguments_of(found, "input", "shifts", "dims")[2]
    return dims is not None and all(map(is_number, per_axis(dims, 1)))


@decomposition(varying("roll", where=_has_axes))
def decompose_roll(build: Builder) -> Any:
    source, shifts, dims = arguments_of(build.op, "input", "shifts", "dims")
    x = build.x
    for shift, dim in zip(per_axis(shifts, 1), per_axis(dims, 1), strict=True):
        axis = dim % rank_of(source)
        split = -build.read(shift) % x.size(axis)
        if number_on_example(build.op, shift) % source.meta["shape"][axis]:
            x = torch.cat([along(x, axis, slice(split, None)), along(x, axis, slice(split))], axis)
        else:  # No runtime takes an empty slice.
            build.require(split == 0, "it leaves an axis as it is, as it did for the example")
            x = x.clone()
    return x


@decomposition(varying("flip"))
def decompose_flip(build: Builder) -> Any:
    node, x = build.op.node, build.x
    given: Any = node.kwargs.get("dims", node.args[1:])
    for axis in given[0] if isinstance(given[0], (list, tuple)) else given:
        x = x.index_select(axis, torch.arange(x.size(axis) - 1, -1, -1, device=x.device))
    return x


def _is_transposition(found: Op) -> bool:
    return found.kind != "getattr" or found.node.args[1] in ("T", "mT")


@decomposition(varying("getattr", "t", "swapdims", "moveaxis", where=_is_transposition))
def respell_transposition(build: Builder) -> Any:
    kind, (source, *rest) = build.op.kind, build.op.node.args
    if kind in ("swapdims", "moveaxis"):
        return getattr(build.x, "swapaxes" if kind == "swapdims" else "movedim")(*build.read(rest))
    if rest == ["mT"]:
        return build.x.transpose(-1, -2)
    return build.x.permute(list(reversed(range(rank_of(source)))))


def _repeats_alike(found: Op) -> bool:
    _, repeats, dim = arguments_of(found, "input", "repeats", "dim")
    return repeats is not None and shape_of(repeats) is None and not isinstance(dim, fx.Node)


@decomposition(varying("repeat_interleave", where=_repeats_alike))
def decompose_repeat_interleave(build: Builder) -> Any:
    source, repeats, dim = arguments_of(build.op, "input", "repeats", "dim")
    x, rank = (build.x.flatten(), 1) if dim is None else (build.x, rank_of(source))
    axis = (dim or 0) % rank
    sizes = [build.read(repeats) if each == axis + 1 else -1 for each in range(rank + 1)]
    return x.unsqueeze(axis + 1).expand(sizes).flatten(axis, axis + 1)


def _in_each_window(x: Any, axis: int, offset: int, span: int, stride: int) -> Any:
    """The value at `offset` within each window of length `span`."""
    return along(x, axis, slice(offset, offset + 1 - span or None, stride))


def _is_method(found: Op) -> bool:
    return found.node.op == "call_method"


def _has_literal_settings(found: Op) -> bool:
    return len(found.node.all_input_nodes) == 1


@decomposition(varying("unfold", where=lambda found: _is_method(found) and _has_literal_settings(found)))
def decompose_windows(build: Builder) -> Any:
    """`Tensor.unfold`. It takes a slice for each window or for each place in a window, whichever are fewer."""
    source, dim, size, step = arguments_of(build.op, "input", "dimension", "size", "step")
    axis = dim % rank_of(source)
    count = build.op.node.meta["shape"][axis]
    if size <= count:
        return torch.stack([_in_each_window(build.x, axis, offset, size, step) for offset in range(size)], -1)
    build.pinned_size(source, axis, "it has a slice for each window")
    windows = [along(build.x, axis, slice(start, start + size)) for start in range(0, count * step, step)]
    return torch.stack(windows, axis).movedim(axis + 1, -1)


def _is_of_images(found: Op) -> bool:
    return not _is_method(found) and _has_literal_settings(found) and len(found.shape or ()) == 3


@decomposition(varying("unfold", "Unfold", where=_is_of_images))
def decompose_unfold(build: Builder) -> Any:
    settings = arguments_of(build.op, "input", "kernel_size", dilation=1, padding=0, stride=1)[1:]
    kernel, dilation, (rows, columns), stride = (per_axis(each, 2) for each in settings)
    x = F.pad(build.x, (columns, columns, rows, rows)) if rows or columns else build.x
    return torch.stack([each.flatten(2) for each in _window_places(x, kernel, dilation, stride)], 2).flatten(1, 2)


def _window_places(x: Any, kernel: list[int], dilation: list[int], stride: list[int]) -> list[Any]:
    """For each place in a kernel, what all the windows over a batch of images hold there."""
    places = []
    for offsets in itertools.product(*map(range, kernel)):
        place = x
        for axis, offset in enumerate(offsets):
            span = (kernel[axis] - 1) * dilation[axis] + 1
            place = _in_each_window(place, 2 + axis, offset * dilation[axis], span, stride[axis])
        places.append(place)
    return places


def _widths(pad: Op) -> list[Any]:
    widths = pad.option("pad")
    return [number_on_example(pad, each) for each in widths] if isinstance(widths, (list, tuple)) else []


def _pads_with_value(pad: Op) -> bool:
    value, widths = pad.option("value"), _widths(pad)
    return is_number(value) and value != 0 and math.isfinite(value) and bool(widths) and min(widths) >= 0


@decomposition(varying("pad", where=_pads_with_value))
def pad_by_concat(build: Builder) -> Any:
    """A runtime pads with its zero point."""
    x, rank = build.x, len(build.op.shape or ())
    for index, (width, on_example) in enumerate(zip(build.option("pad"), _widths(build.op), strict=True)):
        axis, is_after = rank - 1 - index // 2, index % 2
        if not on_example:
            build.require(width == 0, "it pads the same sides as for the example")
            continue
        size = [width if each == axis else x.size(each) for each in range(rank)]
        margin = torch.full(size, build.option("value"), dtype=x.dtype, device=x.device)
        x = torch.cat([x, margin] if is_after else [margin, x], axis)
    return x


def _pads_for_max_pool(pad: Op) -> bool:
    """Whether each window that reaches into the padding also holds the value at the edge."""
    widths, following = _widths(pad), readers(pad.node)
    if pad.option("value") != -math.inf or len(following) != 1 or len(widths) != 2 * len(pad.shape or ()) - 4:
        return False
    pool = pad.at(following[0])
    if pool.kind != "max_pool" or not _has_literal_settings(pool) or is_dilated(pool):
        return False
    is_unpadded = not any(per_axis(pool.option("padding"), 1)) and not pool.option("ceil_mode")
    return is_unpadded and 0 <= min(widths) <= max(widths) < min(per_axis(pool.option("kernel_size"), 1))


@decomposition(varying("pad", where=_pads_for_max_pool))
def pad_with_edges(build: Builder) -> Any:
    """A max pool with TensorFlow's `SAME` padding pads with -inf, which no range holds."""
    return F.pad(build.x, build.option("pad"), "replicate")


def _index_tensors(found: Op) -> tuple[int, list[fx.Node]] | None:
    """For `x[:, i, j]`, the first axis that a tensor indexes, and the tensors."""
    indices = found.node.args[1]
    if not isinstance(indices, tuple) or shape_of(found.node.args[0]) is None:
        return None
    axes = [axis for axis, index in enumerate(indices) if index != EVERY]
    tensors: list[Any] = [indices[axis] for axis in axes]
    are_integers = all(rank_of(each) and each.meta["dtype"] in (torch.int32, torch.int64) for each in tensors)
    return (axes[0], tensors) if len(axes) > 1 and are_integers and axes[-1] - axes[0] == len(axes) - 1 else None


@decomposition(varying("getitem", where=_index_tensors))
def index_by_one_tensor(build: Builder) -> Any:
    found = _index_tensors(build.op)
    assert found is not None
    first, tensors = found
    x, flat = build.x, None
    for axis, node in enumerate(tensors, first):
        index, size = build.read(node), x.size(axis)
        index = index % size if is_fixed(build.op.at(node)) else index + (index < 0).long() * size
        flat = index if flat is None else flat * size + index
    return along(x.flatten(first, first + len(tensors) - 1), first, flat)


@decomposition(varying("tril", "triu", where=lambda found: found.is_float))
def decompose_triangle(build: Builder) -> Any:
    x, diagonal = build.read(arguments_of(build.op, "input", diagonal=0))
    ones = torch.ones((x.size(-2), x.size(-1)), dtype=x.dtype, device=x.device)
    return x * getattr(ones, build.op.kind)(diagonal)


def _is_dilated_without_padding(pool: Op) -> bool:
    is_plain = _has_literal_settings(pool) and pool.shape is not None and not pool.option("ceil_mode")
    has_batch = is_plain and f"{len(pool.shape or ()) - 2}d" in pool.spelling.__name__
    return has_batch and is_dilated(pool) and not any(per_axis(pool.option("padding"), 1))


@decomposition(varying("max_pool", where=_is_dilated_without_padding))
def decompose_dilated_max_pool(build: Builder) -> Any:
    rank, option = len(build.op.shape or ()) - 2, build.op.option
    kernel = per_axis(option("kernel_size"), rank)
    places = _window_places(
        build.x, kernel, per_axis(option("dilation"), rank), per_axis(option("stride") or kernel, rank)
    )
    return functools.reduce(torch.maximum, places)


def _gathers_from_one_row(found: Op) -> bool:
    table = found.source
    row = table.source if table and table.kind == "expand" else None
    if row is None or not row.shape or not is_fixed(row):
        return False
    is_one_row = len(row.shape) == len(found.shape or ()) == 2 and row.shape[0] == 1 < row.shape[1]
    return is_one_row and arguments_of(found, "input", "dim")[1] in (1, -1)


@decomposition(varying("gather", where=_gathers_from_one_row))
def gather_by_index(build: Builder) -> Any:
    """Where all rows repeat one row, as RoBERTa's token types do, a gather is a plain lookup in that row."""
    table: Any = build.op.source
    index = arguments_of(build.op, "input", "dim", "index")[2]
    return build.read(table.source.node)[0][build.read(index)]
