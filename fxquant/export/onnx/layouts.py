"""Works out the layout of each distinct call's result once, while `torch.export` traces.

With dynamic shapes that is most of the tracer's work, and a deep model repeats the same calls in every block. torch's
own cache misses most of them, since each input has symbols of its own, even where they are known to be equal.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fxquant.internals.torch import (
    depends_on_layout_alone,
    expression_of,
    fake_like,
    intercepting_fake_calls,
    is_operator,
    writes_to_argument,
)

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


def layout_of(value: Any) -> Any:
    """All that a tracer can know of a value. `repr` tells 1 from 1.0 and from True."""
    if isinstance(value, Tensor):
        sizes = (value.shape, value.stride(), value.storage_offset())
        return value.dtype, value.device, value.requires_grad, layout_of(sizes)
    if isinstance(value, (tuple, list)):
        return tuple(map(layout_of, value))
    return expression_of(value) if isinstance(value, _SYMBOLIC) else repr(value)


@contextmanager
def reusing_layouts() -> Iterator[None]:
    """Inside, a repeated call's fake result does not share its input's storage, which ONNX has no notion of."""
    results: dict[Any, Any] = {}

    def dispatch(compute: Callable[[], Any], operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        arguments = [*args, *kwargs.values()]
        if not is_operator(operator) or writes_to_argument(operator) or not _is_layout_alone(arguments):
            return compute()
        key = operator, tuple(kwargs), layout_of(arguments)
        if key in results:
            return _copy_of(results[key])
        result = compute()
        if all(isinstance(y, Tensor) and _is_new(y, arguments) for y in _items(result)):
            results[key] = _copy_of(result)  # The model may yet reshape its own in place.
        return result

    with intercepting_fake_calls(dispatch):
        yield


def _items(value: Any) -> Any:
    return value if isinstance(value, (tuple, list)) else [value]


def _is_layout_alone(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return all(map(_is_layout_alone, value))
    return depends_on_layout_alone(value) if isinstance(value, (Tensor, *_SYMBOLIC)) else isinstance(value, _PLAIN)


def _is_new(result: Tensor, arguments: list[Any]) -> bool:
    return depends_on_layout_alone(result) and not any(result is x for x in arguments)


def _copy_of(result: Any) -> Any:
    if isinstance(result, Tensor):
        return fake_like(result)
    copies = [fake_like(y) for y in result]
    return copies if isinstance(result, list) else tuple(copies)
