"""The table of decompositions: torch's usual ones, and over them those that `decomposes` registers."""

import functools
from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten
OWN_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
KEPT_WHOLE = (
    aten.linear.default,
    aten.hardswish.default,
    aten.max_pool2d.default,
    aten.upsample_bilinear2d.vec,
)
"""XNNPACK has these ops, so torch must not decompose them."""


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    usual = torch.export.default_decompositions().materialize()
    usual = {op: function for op, function in usual.items() if op not in KEPT_WHOLE}
    return usual | {op: _with_fallback(own, usual.get(op)) for op, own in OWN_DECOMPOSITIONS.items()}


class _DynamicSize(Exception):
    """A decomposition needs a size as a number, and the size is dynamic."""


def require_fixed(*sizes: Any) -> None:
    """If one of these sizes is dynamic, the op takes torch's usual decomposition, and so ExecuTorch's own kernels."""
    if any(isinstance(size, torch.SymInt) for size in sizes):
        raise _DynamicSize


def _with_fallback(own: Callable[..., Any], usual: Callable[..., Any] | None) -> Callable[..., Any]:
    def decompose(*args: Any, **kwargs: Any) -> Any:
        try:
            return own(*args, **kwargs)
        except _DynamicSize:
            return NotImplemented if usual is None else usual(*args, **kwargs)

    return decompose


def decomposes(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        OWN_DECOMPOSITIONS.update(dict.fromkeys(ops, function))
        return function

    return register
