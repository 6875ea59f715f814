"""`torch.cond`, which would compile its branches, and so hide them from tracing and from every observer."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch._higher_order_ops import utils

_FORM: ContextVar[Callable[..., Any] | None] = ContextVar("form_of_cond", default=None)


def as_if_statement(predicate: Any, if_true: Any, if_false: Any, operands: Any = ()) -> Any:
    return (if_true if predicate else if_false)(*operands)


@contextmanager
def conditions_as(form: Callable[..., Any]) -> Iterator[None]:
    """Send this thread's calls of `torch.cond` to `form`."""
    with ExitStack() as stack:
        if _FORM.get() is None:
            stack.enter_context(mock.patch.object(torch, "cond", _redirected(torch.cond)))
            # A model that imported the function by name gets this far, in the newer releases of torch.
            if usual := getattr(utils, "_hop_compile_and_call", None):
                stack.enter_context(mock.patch.object(utils, "_hop_compile_and_call", partial(_compile, usual)))
        stack.callback(_FORM.reset, _FORM.set(form))
        yield


def _redirected(cond: Callable[..., Any]) -> Callable[..., Any]:
    def call(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
        return (_FORM.get() or cond)(pred, true_fn, false_fn, operands)

    return call


def _compile(usual: Callable[..., Any], function: Any, args: Any, *rest: Any) -> Any:
    form = _FORM.get() if function.__name__ == "_cond_op_wrapper" else None
    return form(*args) if form else usual(function, args, *rest)
