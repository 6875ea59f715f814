"""Gives freed memory back to the system."""

import ctypes
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_SECONDS = 1.0


def trimming(items: Iterable[Item]) -> Iterator[Item]:
    """glibc seldom reuses the place of a freed tensor for an aligned one, so a long loop would grow by gigabytes."""
    last = time.monotonic()
    for item in items:
        yield item
        if _TRIM and time.monotonic() > last + _SECONDS:
            _TRIM(0)
            last = time.monotonic()
