"""Gives freed memory back to the system."""

import ctypes
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")
_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_SECONDS_BETWEEN_TRIMS = 0.3  # Trimming more often lowers the peak of memory, and costs more page faults.
_next_trim = 0.0


def trim_now_and_then() -> None:
    """glibc seldom reuses the place of a freed tensor for an aligned one, so a long loop would grow by gigabytes."""
    global _next_trim
    if _MALLOC_TRIM and time.monotonic() > _next_trim:
        _MALLOC_TRIM(0)
        _next_trim = time.monotonic() + _SECONDS_BETWEEN_TRIMS


def trimming(items: Iterable[Item]) -> Iterator[Item]:
    """The items of a long loop, with the heap trimmed between them now and then."""
    for item in items:
        yield item
        trim_now_and_then()
