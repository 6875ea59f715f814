"""Turns one batch of the caller's data into a call like the example."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fxquant.errors import DataError
from fxquant.graph.calls import Call
from fxquant.graph.trees import describe, is_digest, leaves, parts_of, tensors_in, with_parts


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
            raise DataError(
                f"batch {index} does not fit the example: it is {describe(batch)}, with no input {key!r}. "
                "The data is a list of batches, so write one batch of several inputs as [(x, y)]"
            )
        if key not in given and any(map(is_digest, leaves(like))):
            raise DataError(f"batch {index} needs the input {key!r}, since a pickled student keeps no strings")
        values[key] = _like(given[key], like, f"input {key!r} of batch {index}") if key in given else like
    return Call(tuple(values[key] for key in range(len(example.args))), {key: values[key] for key in example.kwargs})


def _like(value: Any, like: Any, name: str) -> Any:
    if not tensors_in(like):
        return _setting(value, like, name)
    if isinstance(like, Tensor) and isinstance(value, Tensor) and value.dim() == like.dim():
        return _converted(value, like, name)
    if isinstance(like, (tuple, list)) and isinstance(value, (tuple, list)) and len(like) != len(value):
        return [_like(item, like[0], name) for item in value]  # a batch that is a list of samples
    wanted, given = parts_of(like), parts_of(value)
    if wanted is None or given is None or not wanted.keys() <= given.keys():
        raise DataError(f"{name} does not fit the example: it is {describe(value)}, not {describe(like)}")
    return with_parts(like, {key: _like(given[key], part, name) for key, part in wanted.items()})


def _setting(value: Any, like: Any, name: str) -> Any:
    """A batch keeps its own values that are not tensors. Capture sees to it that the graph serves them."""
    if not tensors_in(value):
        return value
    if not any(isinstance(leaf, (int, float)) for leaf in leaves(like)):
        return like  # the tensors are labels
    if isinstance(value, Tensor) and isinstance(like, (int, float)):
        is_label = value.is_floating_point() != isinstance(like, float)
        if is_label or bool((value == like).all()):
            return like
    raise DataError(
        f"{name} does not fit the example: it is {describe(value)}, not {describe(like)}. "
        "A DataLoader makes tensors of numbers, so give the example as a batch of the data has it"
    )


def _converted(x: Tensor, like: Tensor, name: str) -> Tensor:
    if x.is_floating_point() != like.is_floating_point():
        raise DataError(f"{name} does not fit the example: it is {x.dtype}, not {like.dtype}")
    x = x.detach().to(like.device, like.dtype, copy=True)
    # A mask may hold -inf.
    if not x.sum().isfinite() and (x.isnan().any() or (x.isinf().any() and not like.isinf().any())):
        raise DataError(f"{name} holds NaN or Inf; the data must be finite")
    return x
