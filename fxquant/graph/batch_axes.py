"""Which axis of each input counts the samples."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from fxquant.errors import unless_out_of_memory
from fxquant.graph.calls import BatchAxes, Call
from fxquant.graph.state import isolated
from fxquant.graph.trees import difference, tensors_in

_MOST_TRIED = 32


def find_batch_axes(
    model: nn.Module, example: Call, data: Sequence[Call] = (), first_axes: Sequence[int] = (0, 1)
) -> BatchAxes | None:
    """None if the model takes no other batch size than the example's.

    The best axes are those along which samples do not affect each other. Of several, those along which `data` differs
    from the example come first, and then those that the model's `batch_first` suggests.
    """
    is_time_first = any(vars(module).get("batch_first") is False for module in model.modules())
    shown = [axes for call in data if (axes := _differing(example, call))]
    likely = [axes for axis in first_axes for axes in _layouts(example, axis)]
    accepted: list[BatchAxes] = []
    for axes in dict.fromkeys([*(axes for axes in shown if _first(axes) < 2), *likely, *shown]):
        if (accepted and _first(axes) in map(_first, accepted)) or _parts_offsets(example, axes):
            continue
        if example.resized(axes, 2 if example.batch_size(axes) == 3 else 3).is_accepted_by(model):
            if are_independent(model, example, axes):
                is_doubtful = _first(axes) and not is_time_first and set(accepted) & set(shown) and axes not in shown
                return accepted[0] if is_doubtful else axes
            accepted.append(axes)
    usual = [axes for axes in accepted if _first(axes) == 0]
    on_second = [axes for axes in accepted if _first(axes) == 1 and (is_time_first or axes in shown) and usual]
    return next(iter(on_second + usual if is_time_first else usual + on_second), None)


def leading_axes(example: Call) -> BatchAxes:
    return next(_layouts(example, 0), (None,) * len(tensors_in(example)))


def are_independent(model: nn.Module, example: Call, axes: BatchAxes) -> bool:
    """Whether two samples give the same with a third before them, in each output that grows with the batch."""
    with unless_out_of_memory(), isolated(seed=0):
        three = example.resized(axes, 3).perturbed()
        alone, together = (tensors_in(call.dry_run(model)) for call in (three.rows(axes, torch.tensor([1, 2])), three))
        verdicts = [
            difference(few, many.narrow(axis, -few.shape[axis], few.shape[axis]), 1e-2)
            for few, many in zip(alone, together, strict=True)
            for axis in range(few.dim())
            if 3 * few.shape[axis] == 2 * many.shape[axis] > 0
        ]
        return bool(verdicts) and not any(verdicts)
    return False


def _parts_offsets(example: Call, axes: BatchAxes) -> bool:
    """Whether it would regroup the offsets of bags without the indices that they point into."""
    lists = [(x, axis) for x, axis in zip(tensors_in(example), axes, strict=True) if x.dim() == 1 and len(x) > 1]
    lists = [(x, axis) for x, axis in lists if x.dtype in (torch.int32, torch.int64)]
    are_offsets = (axis is not None and x[0] == 0 and x[-1] > 0 and (x.diff() >= 0).all() for x, axis in lists)
    return any(axis is None for _, axis in lists) and any(are_offsets)


def _first(axes: BatchAxes) -> int:
    return next(axis for axis in axes if axis is not None)


def _differing(example: Call, call: Call) -> BatchAxes | None:
    """The axes that change as the first one that changes at all does."""
    own, other = ([x.shape for x in tensors_in(each)] for each in (example, call))
    if list(map(len, own)) != list(map(len, other)):
        return None
    sizes = [list(zip(*shapes, strict=True)) for shapes in zip(own, other, strict=True)]
    change = next((pair for pairs in sizes for pair in pairs if pair[0] not in (0, pair[1])), None)
    return change and tuple(pairs.index(change) if change in pairs else None for pairs in sizes)


def _layouts(example: Call, axis: int) -> Iterator[BatchAxes]:
    """With the first input's samples along `axis`, the plainest first. Inputs of one shape tend to share it."""
    shapes = [tuple(x.shape) for x in tensors_in(example)]
    first = next((shape for shape in shapes if shape), ())
    if len(first) <= axis or not (size := first[axis]):
        return

    def choices(shape: tuple[int, ...], is_first: bool) -> list[int | None]:
        fitting = sorted((place for place, each in enumerate(shape) if each == size), key=lambda place: place != axis)
        return [axis] if is_first else [*fitting, None]

    distinct = list(dict.fromkeys(shapes))
    yield tuple(axis if shape[axis : axis + 1] == (size,) else None for shape in shapes)
    for chosen in itertools.islice(
        itertools.product(*(choices(shape, shape == first) for shape in distinct)), _MOST_TRIED
    ):
        yield tuple(chosen[distinct.index(shape)] for shape in shapes)
    each = (choices(shape, index == shapes.index(first)) for index, shape in enumerate(shapes))
    yield from itertools.islice(itertools.product(*each), _MOST_TRIED)
    yield tuple(axis if shape == first else None for shape in shapes)
