"""Moves samples between calls, and chooses the memory format of their tensors."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from fxquant.errors import unless_out_of_memory
from fxquant.graph.arguments import settings_of
from fxquant.graph.calls import BatchAxes, Call
from fxquant.graph.comparing import difference
from fxquant.graph.module import Captured, opaque_modules
from fxquant.graph.trees import map_tensors, tensors_in, with_tensors
from fxquant.nn import quantizers_off
from fxquant.running.cache import SpillList

_SHAPES_TRIED = 4  # A trial runs the model twice, so further shapes take the verdict of the first ones.
_LAYOUT_TOLERANCE = 1e-3  # Another memory format sums in another order, so results are only nearly equal.


def set_aside(calls: Iterable[Call], axes: BatchAxes | None, places: set[int], aside: SpillList) -> Iterator[Call]:
    """The calls without the samples at these places, which go into `aside`. With no axes, a call is one sample."""
    if axes is None:
        for place, call in enumerate(calls):
            if place in places:
                aside.append(call)
            else:
                yield call
        return
    first_place = 0
    for call in calls:
        rows = torch.arange(call.batch_size(axes))
        is_aside = torch.tensor([first_place + row in places for row in rows.tolist()])
        first_place += len(rows)
        if not is_aside.any():
            yield call
            continue
        aside.append(call.rows(axes, rows[is_aside]))
        if not is_aside.all():
            yield call.rows(axes, rows[~is_aside])


def recut(calls: Iterable[Call], axes: BatchAxes, size: int) -> Iterator[Call]:
    """The same samples in batches of `size`. A batch is smaller where the next sample cannot join it."""
    waiting: Call | None = None
    for call in calls:
        if waiting is not None and waiting.batch_size(axes) == size:
            yield waiting
        elif waiting is not None:
            joined = _joined(waiting, call, axes)
            if joined is None:
                yield waiting
            else:
                call = joined
        *whole, rest = torch.arange(call.batch_size(axes)).split(size)
        for indices in whole:
            yield call.rows(axes, indices)
        waiting = call.rows(axes, rest)
    if waiting is not None:
        yield waiting


def _joined(first: Call, second: Call, axes: BatchAxes) -> Call | None:
    """None if the calls differ in anything but their samples."""
    if settings_of(first) != settings_of(second):
        return None
    tensors = []
    for a, b, axis in zip(tensors_in(first), tensors_in(second), axes, strict=True):
        if axis is None and torch.equal(a, b):
            tensors.append(a)
        elif axis is not None and a.select(axis, 0).shape == b.select(axis, 0).shape:
            tensors.append(torch.cat([a, b], axis))
        else:
            return None
    return with_tensors(first, tensors)


class FastestLayout:
    """Convs are faster with channels last, but a `view` may need the usual layout."""

    def __init__(self, model: Captured) -> None:
        self._model = model
        self._takes_channels_last: dict[Any, bool] = {}

    def of(self, call: Call, axes: BatchAxes) -> Call:
        pairs = zip(tensors_in(call), axes, strict=True)
        shapes = tuple(x.shape if axis is None else x.narrow(axis, 0, 1).shape for x, axis in pairs)
        verdicts = self._takes_channels_last
        if shapes not in verdicts:
            if not any(len(shape) == 4 for shape in shapes) or opaque_modules(self._model):
                verdicts[shapes] = False
            elif len(verdicts) >= _SHAPES_TRIED:
                verdicts[shapes] = all(verdicts.values())
            else:
                verdicts[shapes] = _is_indifferent_to_layout(self._model, call.resized(axes, 2))
        return map_tensors(_channels_last, call) if verdicts[shapes] else call


def _is_indifferent_to_layout(model: Captured, call: Call) -> bool:
    with quantizers_off(model), unless_out_of_memory():
        expected = call.dry_run(model)
        return not difference(expected, map_tensors(_channels_last, call).dry_run(model), _LAYOUT_TOLERANCE)
    return False


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x
