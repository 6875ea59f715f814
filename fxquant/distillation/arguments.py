"""Turns one batch of the caller's data into a call like the example."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fxquant.errors import DataError
from fxquant.graph.calls import Call
from fxquant.graph.trees import describe, tensors_in, with_tensors


def as_call(batch: Any, example: Call, names: list[str], index: int) -> Call:
    """Pick the model's arguments out of a batch, and give them the example's dtype and device."""
    wanted: dict[Any, Any] = dict(enumerate(example.args)) | example.kwargs
    first = next(iter(wanted.values()))
    if isinstance(batch, Mapping) and not isinstance(first, Mapping):
        keys = {key: names[key] if isinstance(key, int) and key < len(names) else key for key in wanted}
        given = {key: batch[name] for key, name in keys.items() if name in batch}
    elif isinstance(batch, Mapping):
        given = {key: batch[key] for key in wanted} if wanted.keys() <= batch.keys() else {next(iter(wanted)): batch}
    elif isinstance(batch, (tuple, list)) and not (
        isinstance(first, (tuple, list)) and batch and isinstance(batch[0], Tensor)
    ):
        given = dict(zip(wanted, batch, strict=False))
    else:
        given = {next(iter(wanted)): batch}
    values = {}
    for key, like in wanted.items():
        if key not in given and tensors_in(like):
            raise DataError(f"batch {index} does not fit the example: it is {describe(batch)}, with no input {key!r}")
        values[key] = _like(given[key], like, f"input {key!r} of batch {index}") if tensors_in(like) else like
    return Call(tuple(values[key] for key in range(len(example.args))), {key: values[key] for key in example.kwargs})


def _like(value: Any, like: Any, name: str) -> Any:
    if isinstance(like, Mapping) and isinstance(value, Mapping) and like.keys() <= value.keys():
        return {key: _like(value[key], part, name) if tensors_in(part) else part for key, part in like.items()}
    if isinstance(like, (tuple, list)) and isinstance(value, (tuple, list)) and len(like) != len(value):
        return [_like(item, like[0], name) for item in value]  # a batch that is a list of samples
    if describe(value) != describe(like):
        raise DataError(f"{name} does not fit the example: it is {describe(value)}, not {describe(like)}")
    converted = []
    for x, model in zip(tensors_in(value), tensors_in(like), strict=True):
        if x.is_floating_point() != model.is_floating_point():
            raise DataError(f"{name} does not fit the example: it is {x.dtype}, not {model.dtype}")
        x = x.detach().to(model.device, model.dtype, copy=True)
        # A mask may hold -inf.
        if not x.sum().isfinite() and (x.isnan().any() or (x.isinf().any() and not model.isinf().any())):
            raise DataError(f"{name} holds NaN or Inf; the data must be finite")
        converted.append(x)
    return with_tensors(like, converted)
