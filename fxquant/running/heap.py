"""Gives freed memory back to the system."""

import ctypes
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_SECONDS = 0.3
_due = 0.0


def trim_now_and_then() -> None:
    """glibc seldom reuses the place of a freed tensor for an aligned one, so a long loop would grow by gigabytes."""
    global _due
    if _TRIM and time.monotonic() > _due:
        _TRIM(0)
        _due = time.monotonic() + _SECONDS


def trimming(items: Iterable[Item]) -> Iterator[Item]:
    for item in items:
        yield item
        trim_now_and_then()
