"""Tensors that are put aside: on their GPU up to a budget, then in memory up to another, then in a nameless file."""

import itertools
import operator
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from fxquant.errors import Error, summary
from fxquant.graph.analysis import storage_of
from fxquant.graph.devices import free_memory
from fxquant.graph.trees import map_tensors, tensors_in, with_tensors

MEMORY_BUDGET = 1 << 28  # More bytes in memory mean less traffic to the disk, and a higher peak of memory.
_PAGE = 1 << 16  # The file is reused by the page. Larger pages waste more of it, and smaller pages take more writes.
_DEVICE_SHARE = 0.25  # A cache takes this share of a GPU's free memory. Other caches and the work need the rest.
_PLACEHOLDER = torch.empty(0)
_HOST = torch.device("cpu")


class _InFile(NamedTuple):
    pages: list[int]
    size: int
    device: torch.device


class _InMemory(NamedTuple):
    """The cache holds these bytes by `number`, so that a receipt keeps no memory alive. `device` is their home."""

    number: int
    device: torch.device


class _View(NamedTuple):
    """How a tensor lies in a storage."""

    storage: int
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]

    def of(self, content: Tensor) -> Tensor:
        tensor = content.new_empty(0, dtype=self.dtype)
        return tensor.set_(content.untyped_storage(), self.offset, self.shape, self.strides)


class Cached(NamedTuple):
    """The receipt for an item in a `Cache`."""

    skeleton: Any
    """The item with placeholders for its tensors."""
    tensors: list[_View | Tensor]
    """A tensor that is more than a view of bytes, such as a sparse tensor, stays in memory as it is."""
    storages: dict[int, _InFile | _InMemory]


class Cache:
    """Holds items, each of which is any tree of tensors. Tensors that shared memory going in share it coming out.

    `put` and `get` copy. `adopt`, `peek` and `take` copy nothing while there is room.
    `budget` counts the host's memory. The budget on a GPU is a share of what is free when its first tensor comes.
    """

    def __init__(self, budget: int = MEMORY_BUDGET) -> None:
        self._room = {_HOST: budget}
        self._in_memory: dict[int, Tensor] = {}
        self._holders: dict[int, int] = {}
        """How many receipts each number is on. A storage that is adopted again takes no more room."""
        self._numbers_by_storage: dict[int, int] = {}
        self._new_numbers = itertools.count()
        self._file: IO[bytes] | None = None
        self._free_pages: list[int] = []
        self._new_pages = itertools.count()

    def put(self, item: Any) -> Cached:
        return self._store(item, must_copy=True)

    def adopt(self, item: Any) -> Cached:
        """As `put`, for an item that nobody will write to while the cache has it."""
        return self._store(item, must_copy=False)

    def _store(self, item: Any, must_copy: bool) -> Cached:
        result = Cached(map_tensors(lambda _: _PLACEHOLDER, item), [], {})
        for x in tensors_in(item):
            if type(x) is not Tensor or x.layout != torch.strided or x.is_nested or x.is_quantized or x.is_conj():
                result.tensors.append(x.detach().clone())
                continue
            key = storage_of(x)
            result.tensors.append(_View(key, x.dtype, int(x.storage_offset()), x.shape, x.stride()))
            if key not in result.storages:
                content = x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())
                result.storages[key] = (
                    self._hold(content, content.device, must_copy)
                    or self._hold(content, _HOST, must_copy)
                    or self._write(content)
                )
        return result

    def _hold(self, content: Tensor, device: torch.device, must_copy: bool) -> _InMemory | None:
        """None means that the device has no room."""
        key = storage_of(content)
        if not must_copy and key in self._numbers_by_storage:
            number = self._numbers_by_storage[key]
            self._holders[number] += 1
            return _InMemory(number, content.device)
        if device not in self._room:
            self._room[device] = int(_DEVICE_SHARE * free_memory(device))
        if content.numel() >= self._room[device]:
            return None
        number = next(self._new_numbers)
        try:
            self._in_memory[number] = content.to(device, copy=must_copy)
        except torch.OutOfMemoryError:  # Something else has taken the memory since the budget was set.
            self._room[device] = 0
            return None
        self._room[device] -= content.numel()
        self._holders[number] = 1
        if not must_copy:
            self._numbers_by_storage[storage_of(self._in_memory[number])] = number
        return _InMemory(number, content.device)

    def _write(self, content: Tensor) -> _InFile:
        data = content.cpu().numpy().data
        pages = []
        try:
            self._file = self._file or tempfile.TemporaryFile(prefix="fxquant-")  # noqa: SIM115
            for start in range(0, len(data), _PAGE):
                pages.append(self._free_pages.pop() if self._free_pages else next(self._new_pages))
                self._file.seek(pages[-1] * _PAGE)
                self._file.write(data[start : start + _PAGE])
            self._file.flush()
        except OSError as error:
            raise Error(f"activations do not fit in {tempfile.gettempdir()} ({summary(error)}); set TMPDIR") from error
        return _InFile(pages, len(data), content.device)

    def get(self, cached: Cached) -> Any:
        return self._load(cached, must_copy=True)

    def peek(self, cached: Cached) -> Any:
        """As `get`, for a caller who will not write to the item."""
        return self._load(cached, must_copy=False)

    def take(self, cached: Cached) -> Any:
        """Get an item, and give up its space."""
        item = self.peek(cached)
        self.release(cached)
        return item

    def _load(self, cached: Cached, must_copy: bool) -> Any:
        storages = {key: self._read(stored, must_copy) for key, stored in cached.storages.items()}
        tensors = [x.clone() if isinstance(x, Tensor) else x.of(storages[x.storage]) for x in cached.tensors]
        return with_tensors(cached.skeleton, tensors)

    def _read(self, stored: _InFile | _InMemory, must_copy: bool) -> Tensor:
        if isinstance(stored, _InMemory):
            return self._in_memory[stored.number].to(stored.device, copy=must_copy)
        file: Any = self._file
        result = torch.empty(stored.size, dtype=torch.uint8, device=_HOST)
        data = result.numpy().data
        for number, page in enumerate(stored.pages):
            file.seek(page * _PAGE)
            file.readinto(data[number * _PAGE : (number + 1) * _PAGE])
        return result.to(stored.device)

    def release(self, cached: Cached) -> None:
        for stored in reversed(cached.storages.values()):
            if isinstance(stored, _InFile):
                self._free_pages += reversed(stored.pages)
            elif stored.number in self._in_memory:  # `close` may have come first.
                self._let_go(stored.number)

    def _let_go(self, number: int) -> None:
        self._holders[number] -= 1
        if not self._holders[number]:
            content = self._in_memory.pop(number)
            self._room[content.device] += content.numel()
            self._numbers_by_storage.pop(storage_of(content), None)
            del self._holders[number]

    def close(self) -> None:
        self._in_memory.clear()
        self._numbers_by_storage.clear()
        if self._file:
            with suppress(OSError):  # On a full disk, closing fails again to write what nobody needs.
                self._file.close()

    __del__ = close


class SpillList:
    """A list whose items lie in a `Cache`."""

    def __init__(self, cache: Cache, items: Iterable[Any] = ()) -> None:
        self.cache = cache
        self._entries = [cache.put(item) for item in items]

    def append(self, item: Any) -> None:
        self._entries.append(self.cache.put(item))

    def adopt(self, item: Any) -> None:
        """As `append`, for an item whose memory nobody else holds."""
        self._entries.append(self.cache.adopt(item))

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Any:
        return self.cache.get(self._entries[index])

    def __iter__(self) -> Iterator[Any]:
        return map(self.cache.get, self._entries)

    def first_shape(self, index: int) -> torch.Size:
        """The shape of an item's first tensor, without reading the item."""
        tensors = self._entries[index].tensors
        return tensors[0].shape if tensors else torch.Size()

    def has_items_of(self, other: "SpillList") -> bool:
        """Whether both lists hold the very same items, in the same order."""
        return len(self) == len(other) and all(map(operator.is_, self._entries, other._entries))

    def picked(self, indices: Iterable[int]) -> "SpillList":
        """Some of the items, in the space that they already have. Neither list may then be drained."""
        result = SpillList(self.cache)
        result._entries = [self._entries[index] for index in indices]
        return result

    def drain(self) -> Iterator[Any]:
        """Hand over each item and give up its space."""
        entries, self._entries = self._entries, []
        return map(self.cache.take, entries)
