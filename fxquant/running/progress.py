"""Shows that long work is going on: with bars on a terminal, and elsewhere with a line now and then."""

import logging
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch.distributed as dist
from tqdm import tqdm

from fxquant.running.heap import trimming

Item = TypeVar("Item")
SECONDS_BETWEEN_LINES = 30.0  # A shorter call stays quiet, and an hour's log stays readable.


@dataclass(eq=False)
class _Loop:
    title: str
    total: int | None
    done: int = 0

    def __str__(self) -> str:
        return f"{self.title} {self.done}" if self.total is None else f"{self.title} {self.done}/{self.total}"


class _Work(threading.local):
    """What a thread is in the middle of."""

    def __init__(self) -> None:
        self.jobs: list[object] = []
        self.loops: list[_Loop] = []
        self.started = self.last_line = 0.0


_work = _Work()


@contextmanager
def one_job() -> Iterator[None]:
    """The loops inside share one clock, so that many short loops are reported as one long loop is."""
    jobs = _work.jobs  # An abandoned loop may be closed by another thread.
    if not jobs:
        _work.started = _work.last_line = time.monotonic()
    jobs.append(job := object())
    try:
        yield
    finally:
        jobs.remove(job)


def progress(items: Iterable[Item], title: str) -> Iterable[Item]:
    """The items of a long loop. Only the first rank shows progress, and only if the logger lets warnings through."""
    is_later_rank = dist.is_available() and dist.is_initialized() and dist.get_rank() > 0
    if is_later_rank or sys.stderr is None or not logging.getLogger("fxquant").isEnabledFor(logging.WARNING):
        return trimming(items)
    is_terminal = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    return trimming(tqdm(items, title, leave=False) if is_terminal else _with_lines(items, title))


def _with_lines(items: Iterable[Item], title: str) -> Iterator[Item]:
    loop = _Loop(title, len(items) if isinstance(items, Sized) else None)
    loops = _work.loops
    loops.append(loop)
    try:
        with one_job():
            for item in items:
                _print_line_if_due()
                yield item
                loop.done += 1
    finally:
        loops.remove(loop)


def _print_line_if_due() -> None:
    now = time.monotonic()
    if now - _work.last_line < SECONDS_BETWEEN_LINES:
        return
    _work.last_line = now
    minutes, seconds = divmod(int(now - _work.started), 60)
    print(f"fxquant [{minutes:02}:{seconds:02}]", ", ".join(map(str, _work.loops)), file=sys.stderr, flush=True)
