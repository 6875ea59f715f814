"""Loads an AOTInductor package, whose compiled code could crash the process."""

from collections.abc import Callable
from typing import Any


def load_package(path: str) -> Callable[..., Any]:
    from torch import _inductor

    loaded = _inductor.aoti_load_package(path)
    return lambda tensors: loaded(*tensors)
