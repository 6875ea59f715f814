"""Lists of tensors that stay within a memory budget by spilling to disk."""

import io
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

import torch

from fxquant.errors import Error, summary
from fxquant.graph.analysis import storage_of
from fxquant.graph.trees import tensors_in

MEMORY_BUDGET = 1 << 30  # the heap fragments around it, so a process holds about twice as much
_PAGE = 1 << 16


def size_in_bytes(item: Any) -> int:
    return sum({storage_of(tensor): tensor.untyped_storage().nbytes() for tensor in tensors_in(item)}.values())


@dataclass
class _Spilled:
    pages: list[int]
    size: int


class Cache:
    """The budget and the file that several `Shelf`s share. The file has no name, so it ends with the process."""

    def __init__(self, budget: int = MEMORY_BUDGET) -> None:
        self.free = budget
        self._file: IO[bytes] | None = None
        self._free_pages: list[int] = []
        self._new_pages = itertools.count()

    def spill(self, item: Any) -> _Spilled:
        torch.save(item, buffer := io.BytesIO())
        content, pages = buffer.getbuffer(), []
        try:
            self._file = self._file or tempfile.TemporaryFile(prefix="fxquant-")  # noqa: SIM115
            for start in range(0, len(content), _PAGE):
                pages.append(self._free_pages.pop() if self._free_pages else next(self._new_pages))
                self._file.seek(pages[-1] * _PAGE)
                self._file.write(content[start : start + _PAGE])
            self._file.flush()
        except OSError as error:
            raise Error(f"activations do not fit in {tempfile.gettempdir()} ({summary(error)}); set TMPDIR") from error
        return _Spilled(pages, len(content))

    def load(self, item: Any) -> Any:
        if not isinstance(item, _Spilled) or not self._file:
            return item
        buffer = io.BytesIO()
        for page in item.pages:
            self._file.seek(page * _PAGE)
            buffer.write(self._file.read(min(_PAGE, item.size - buffer.tell())))
        buffer.seek(0)
        return torch.load(buffer, weights_only=False)  # values may be of any type, and only this process can write here

    def release(self, item: Any, size: int) -> None:
        self.free += size
        if isinstance(item, _Spilled):
            self._free_pages += reversed(item.pages)

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # on a full disk it fails again to write what nobody needs
                self._file.close()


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
        return self.cache.load(self._entries[index][0])

    def __iter__(self) -> Iterator[Any]:
        return (self.cache.load(item) for item, _ in self._entries)

    def drain(self) -> Iterator[Any]:
        """Hand over each item and give up its space."""
        while self._entries:
            entry = self._entries.pop(0)
            item = self.cache.load(entry[0])
            self.cache.release(*entry)
            yield item

    def update(self, change: Callable[[Any], Any]) -> None:
        """Replace each item by `change(item)`, with no more than one of them held twice."""
        for item in itertools.islice(self.drain(), len(self)):
            self.append(change(item))

    def clear(self) -> None:
        while self._entries:
            self.cache.release(*self._entries.pop())
