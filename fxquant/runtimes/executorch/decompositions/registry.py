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
    return {op: function for op, function in usual.items() if op not in KEPT_WHOLE} | OWN_DECOMPOSITIONS


def decomposes(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        OWN_DECOMPOSITIONS.update(dict.fromkeys(ops, function))
        return function

    return register
