"""Gives freed memory back to the system."""

import ctypes
import mmap
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_SECONDS_BETWEEN_LOOKS = 0.05
# Memory that was given back must be paged in again, which can cost a quarter of the time. So the heap is trimmed only
# once the process has grown by this many bytes, which is more than one batch's tensors take.
_GROWTH_BETWEEN_TRIMS = 160 << 20
_next_look = 0.0
_least_resident = 0
"""The least that the process has held since the last trim."""


def _resident_bytes() -> int | None:
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    except OSError:
        return None


def trim_now_and_then() -> None:
    """glibc seldom reuses the place of a freed tensor for an aligned one, so a long loop would grow by gigabytes."""
    global _next_look, _least_resident
    if not _MALLOC_TRIM or time.monotonic() < _next_look:
        return
    resident = _resident_bytes()
    if resident is None or resident > _least_resident + _GROWTH_BETWEEN_TRIMS:
        _MALLOC_TRIM(0)
        _least_resident = _resident_bytes() or 0
    else:
        _least_resident = min(_least_resident, resident)
    _next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS


def trimming(items: Iterable[Item]) -> Iterator[Item]:
    """The items of a long loop, with the heap trimmed between them now and then."""
    for item in items:
        yield item
        trim_now_and_then()
