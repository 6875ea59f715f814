"""Redirects `torch.cond`, which would compile its branches, and so hide them from tracing and from every observer."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from fxquant.internals.patching import patched
from fxquant.internals.torch import redirecting_cond

_REPLACEMENT: ContextVar[Callable[..., Any] | None] = ContextVar("replacement_of_cond", default=None)


def as_if_statement(predicate: Any, if_true: Any, if_false: Any, operands: Any = ()) -> Any:
    branch = if_true if predicate else if_false
    return branch(*operands)


@contextmanager
def conditions_as(replacement: Callable[..., Any]) -> Iterator[None]:
    """Send this thread's calls of `torch.cond` to `replacement`."""
    with ExitStack() as stack:
        if _REPLACEMENT.get() is None:
            stack.enter_context(patched(torch, "cond", _redirected(torch.cond)))
            stack.enter_context(redirecting_cond(_REPLACEMENT.get))
        token = _REPLACEMENT.set(replacement)
        stack.callback(_REPLACEMENT.reset, token)
        yield


def _redirected(cond: Callable[..., Any]) -> Callable[..., Any]:
    def call(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
        function = _REPLACEMENT.get() or cond
        return function(pred, true_fn, false_fn, operands)

    return call
