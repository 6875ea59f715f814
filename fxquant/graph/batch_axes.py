"""Which axis of each input counts the samples."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from fxquant.errors import unless_out_of_memory
from fxquant.graph.calls import BatchAxes, Call
from fxquant.graph.comparing import difference
from fxquant.graph.state import isolated
from fxquant.graph.trees import tensors_in

_MAX_LAYOUTS = 32  # The combinations grow exponentially with the inputs, and trying one may cost a run of the model.
_INDEPENDENCE_TOLERANCE = 1e-2  # Kernels round differently at another batch size, which must not pass for a dependence.


def find_batch_axes(
    model: nn.Module, example: Call, data: Sequence[Call] = (), first_axes: Sequence[int] = (0, 1)
) -> BatchAxes | None:
    """The batch axis of each input, or None if the model takes no other batch size than the example's.

    The best axes are those along which samples do not affect each other. Of several such layouts, one along which
    `data` differs from the example comes first, and then one that the model's `batch_first` suggests.
    """
    is_time_first = any(vars(module).get("batch_first") is False for module in model.modules())
    seen_in_data = [axes for call in data if (axes := _differing_axes(example, call))]
    guessed = [axes for axis in first_axes for axes in _layouts(example, axis)]
    plausible = [axes for axes in seen_in_data if _first_axis(axes) < 2]
    resizable: list[BatchAxes] = []  # The model takes another size along these axes, but its samples interact.
    for axes in dict.fromkeys([*plausible, *guessed, *seen_in_data]):
        if _first_axis(axes) in map(_first_axis, resizable) or _separates_offsets(example, axes):
            continue
        other_size = 2 if example.batch_size(axes) == 3 else 3
        if not are_independent(model, example, axes):  # Otherwise the model has just taken both sizes.
            if example.resized(axes, other_size).is_accepted_by(model):
                resizable.append(axes)
            continue
        has_evidence = _first_axis(axes) == 0 or is_time_first or axes in seen_in_data
        data_shows_other_axes = any(other in seen_in_data for other in resizable)
        return resizable[0] if data_shows_other_axes and not has_evidence else axes
    on_first = [axes for axes in resizable if _first_axis(axes) == 0]
    on_second = [axes for axes in resizable if _first_axis(axes) == 1]
    if not on_first:
        return None
    return on_second[0] if is_time_first and on_second else on_first[0]


def leading_axes(example: Call) -> BatchAxes:
    """Axis 0 of the first input, and of each other input that has the same length there."""
    return next(_layouts(example, 0), (None,) * len(tensors_in(example)))


def are_independent(model: nn.Module, example: Call, axes: BatchAxes) -> bool:
    """Whether two samples give the same with a third before them, in each output that grows with the batch."""
    with unless_out_of_memory(), isolated(seed=0):
        three = example.resized(axes, 3).perturbed()
        last_two = three.rows(axes, torch.tensor([1, 2]))
        alone = tensors_in(last_two.dry_run(model))
        together = tensors_in(three.dry_run(model))
        differences = [
            difference(few, many.narrow(axis, -few.shape[axis], few.shape[axis]), _INDEPENDENCE_TOLERANCE)
            for few, many in zip(alone, together, strict=True)
            for axis in range(few.dim())
            if 3 * few.shape[axis] == 2 * many.shape[axis] > 0
        ]
        return bool(differences) and not any(differences)
    return False


def _separates_offsets(example: Call, axes: BatchAxes) -> bool:
    """Whether resizing along `axes` would change the offsets of bags, but not the indices that they point into."""
    integer_lists = [
        (x, axis)
        for x, axis in zip(tensors_in(example), axes, strict=True)
        if x.dim() == 1 and len(x) > 1 and x.dtype in (torch.int32, torch.int64)
    ]
    keeps_a_list = any(axis is None for _, axis in integer_lists)
    return keeps_a_list and any(axis is not None and _look_like_offsets(x) for x, axis in integer_lists)


def _look_like_offsets(x: Tensor) -> bool:
    return bool(x[0] == 0 and x[-1] > 0 and (x.diff() >= 0).all())


def _first_axis(axes: BatchAxes) -> int:
    """The batch axis of the first input that has one."""
    return next(axis for axis in axes if axis is not None)


def _differing_axes(example: Call, call: Call) -> BatchAxes | None:
    """Find the first size that differs between the calls. Return the axis of each input that differs in that way."""
    own_shapes = [x.shape for x in tensors_in(example)]
    other_shapes = [x.shape for x in tensors_in(call)]
    if list(map(len, own_shapes)) != list(map(len, other_shapes)):
        return None
    pairs_by_input = [list(zip(own, other, strict=True)) for own, other in zip(own_shapes, other_shapes, strict=True)]
    changes = [(own, other) for pairs in pairs_by_input for own, other in pairs if own not in (0, other)]
    if not changes:
        return None
    return tuple(pairs.index(changes[0]) if changes[0] in pairs else None for pairs in pairs_by_input)


def _layouts(example: Call, axis: int) -> Iterator[BatchAxes]:
    """The layouts in which the first input has its samples along `axis`, the plainest first."""
    shapes = [tuple(x.shape) for x in tensors_in(example)]
    first = next((shape for shape in shapes if shape), ())
    if len(first) <= axis or first[axis] == 0:
        return
    batch_size = first[axis]

    def candidates(shape: tuple[int, ...], is_first: bool) -> list[int | None]:
        if is_first:
            return [axis]
        fitting = [place for place, size in enumerate(shape) if size == batch_size]
        return [*sorted(fitting, key=lambda place: place != axis), None]

    yield tuple(axis if shape[axis : axis + 1] == (batch_size,) else None for shape in shapes)
    # Inputs of one shape tend to share their batch axis, so such layouts come before the rest.
    distinct = list(dict.fromkeys(shapes))
    by_shape = itertools.product(*(candidates(shape, shape == first) for shape in distinct))
    for chosen in itertools.islice(by_shape, _MAX_LAYOUTS):
        yield tuple(chosen[distinct.index(shape)] for shape in shapes)
    first_index = shapes.index(first)
    by_input = itertools.product(*(candidates(shape, index == first_index) for index, shape in enumerate(shapes)))
    yield from itertools.islice(by_input, _MAX_LAYOUTS)
    yield tuple(axis if shape == first else None for shape in shapes)
