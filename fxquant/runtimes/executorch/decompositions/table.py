"""The table that the spellings join."""

import functools
from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten
_SPELLINGS: dict[Any, Callable[..., Any]] = {}
KEPT_WHOLE = (
    aten.linear.default,
    aten.hardswish.default,
    aten.max_pool2d.default,
    aten.upsample_bilinear2d.vec,
)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    usual = torch.export.default_decompositions().materialize()
    return {op: spelling for op, spelling in usual.items() if op not in KEPT_WHOLE} | _SPELLINGS


def spells(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _SPELLINGS.update(dict.fromkeys(ops, function))
        return function

    return register
