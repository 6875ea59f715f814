"""Lists of tensors that stay within a memory budget by spilling to disk."""

import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from fxquant.errors import Error, summary
from fxquant.graph.analysis import storage_of
from fxquant.graph.trees import tensors_in

MEMORY_BUDGET = 1 << 30  # the heap fragments around it, so a process holds about twice as much


def size_in_bytes(item: Any) -> int:
    return sum({storage_of(tensor): tensor.untyped_storage().nbytes() for tensor in tensors_in(item)}.values())


class Cache:
    """The budget and the temporary folder that several `Shelf`s share. Closing it deletes the folder."""

    def __init__(self, budget: int = MEMORY_BUDGET) -> None:
        self.free = budget
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._numbers = itertools.count()

    def spill(self, item: Any) -> Path:
        try:
            self._folder = self._folder or tempfile.TemporaryDirectory(prefix="fxquant-")
            path = Path(self._folder.name, f"{next(self._numbers)}.pt")
            torch.save(item, path)
        except (OSError, RuntimeError) as error:
            raise Error(f"activations do not fit in {tempfile.gettempdir()} ({summary(error)}); set TMPDIR") from error
        return path

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()


class Shelf:
    def __init__(self, cache: Cache, items: Iterable[Any] = ()) -> None:
        self.cache = cache
        self._entries: list[tuple[Any, int]] = []
        for item in items:
            self.append(item)

    def append(self, item: Any) -> None:
        size = size_in_bytes(item)
        fits = size <= self.cache.free
        self.cache.free -= size if fits else 0
        self._entries.append((item, size) if fits else (self.cache.spill(item), 0))

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Any:
        return _loaded(self._entries[index][0])

    def __iter__(self) -> Iterator[Any]:
        return (_loaded(item) for item, _ in self._entries)

    def _release(self, item: Any, size: int) -> None:
        self.cache.free += size
        if isinstance(item, Path):
            item.unlink()

    def drain(self) -> Iterator[Any]:
        """Hand over each item and give up its space."""
        while self._entries:
            entry = self._entries.pop(0)
            item = _loaded(entry[0])
            self._release(*entry)
            yield item

    def update(self, change: Callable[[Any], Any]) -> None:
        """Replace each item by `change(item)`, with no more than one of them held twice."""
        for item in itertools.islice(self.drain(), len(self)):
            self.append(change(item))

    def clear(self) -> None:
        while self._entries:
            self._release(*self._entries.pop())


def _loaded(item: Any) -> Any:
    # A pickle, since values may be of any type; only this process wrote it, in a folder of its own.
    return torch.load(item, weights_only=False) if isinstance(item, Path) else item
