"""Turns one batch of the caller's data into a call like the example."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fxquant.errors import DataError
from fxquant.graph.calls import Call
from fxquant.graph.trees import describe, is_digest, leaves, parts_of, tensors_in, with_parts

_Inputs = dict[Any, Any]
"""A call's arguments: the positional ones under their positions, and the others under their keywords."""


def as_call(batch: Any, example: Call, names: list[str], index: int) -> Call:
    """Pick the model's arguments out of batch number `index`, and give them the example's dtype and device.

    `names` are those of the model's parameters.
    """
    wanted: _Inputs = dict(enumerate(example.args)) | example.kwargs
    given = _inputs_in(batch, wanted, names)
    values = {}
    for key, like in wanted.items():
        if key in given:
            values[key] = _made_like(given[key], like, f"input {key!r} of batch {index}")
        elif tensors_in(like):
            raise DataError(
                f"batch {index} does not fit the example: it is {describe(batch)}, with no input {key!r}. "
                "The data is a list of batches, so write one batch of several inputs as [(x, y)]"
            )
        elif any(map(is_digest, leaves(like))):
            raise DataError(f"batch {index} needs the input {key!r}, since a pickled student keeps no strings")
        else:
            values[key] = like
    return Call(tuple(values[key] for key in range(len(example.args))), {key: values[key] for key in example.kwargs})


def _inputs_in(batch: Any, wanted: _Inputs, names: list[str]) -> _Inputs:
    """A dict or a list holds several inputs, unless the model's first input is itself a dict or a list."""
    first_key, first_input = next(iter(wanted.items()))
    if isinstance(batch, Mapping):
        if not isinstance(first_input, Mapping):
            keys = {key: names[key] if isinstance(key, int) and key < len(names) else key for key in wanted}
            return {key: batch[name] for key, name in keys.items() if name in batch}
        if wanted.keys() <= batch.keys():
            return {key: batch[key] for key in wanted}
    elif isinstance(batch, (tuple, list)):
        is_one_input = isinstance(first_input, (tuple, list)) and len(batch) > 0 and isinstance(batch[0], Tensor)
        if not is_one_input:
            return dict(zip(wanted, batch, strict=False))
    return {first_key: batch}


def _made_like(value: Any, like: Any, name: str) -> Any:
    if not tensors_in(like):
        return _setting(value, like, name)
    if isinstance(like, Tensor) and isinstance(value, Tensor) and value.dim() == like.dim():
        return _converted(value, like, name)
    if isinstance(like, (tuple, list)) and isinstance(value, (tuple, list)) and len(like) != len(value):
        return [_made_like(item, like[0], name) for item in value]  # This batch is a list of samples.
    wanted, given = parts_of(like), parts_of(value)
    if wanted is None or given is None or not wanted.keys() <= given.keys():
        problem = f"{name} does not fit the example: it is {describe(value)}, not {describe(like)}"
        raise DataError(problem + _about_batch_axis(value, like))
    return with_parts(like, {key: _made_like(given[key], part, name) for key, part in wanted.items()})


def _about_batch_axis(value: Any, like: Any) -> str:
    if isinstance(value, Tensor) and isinstance(like, Tensor):
        if value.shape[1:] == like.shape:
            return ". If the example is one sample, give it a batch axis with `x[None]`"
        if value.shape == like.shape[1:]:
            return ". If the data gives single samples, wrap it in a DataLoader"
    return ""


def _setting(value: Any, like: Any, name: str) -> Any:
    """A batch keeps its own values that are not tensors. Capture sees to it that the graph serves them."""
    if not tensors_in(value):
        return value
    if not any(isinstance(leaf, (int, float)) for leaf in leaves(like)):
        return like  # No number could have become these tensors, so they are labels.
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
    if x.sum().isfinite():  # One sum is quicker than a test of each value.
        return x
    is_mask = like.isinf().any()
    if x.isnan().any() or (x.isinf().any() and not is_mask):
        raise DataError(f"{name} holds NaN or Inf; the data must be finite")
    return x
