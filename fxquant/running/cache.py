"""Tensors that are put aside: on their GPU up to a budget, then in memory up to another, then in a nameless file."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxquant.errors import Error, summary
from fxquant.graph.analysis import storage_of
from fxquant.graph.devices import free_memory
from fxquant.graph.trees import map_tensors, tensors_in, with_tensors

MEMORY_BUDGET = 1 << 28  # More bytes in memory mean less traffic to the disk, and a higher peak of memory.
_PAGE = 1 << 16  # Space is reused by the page. Larger pages waste more of it, and smaller pages take more writes.
_DEVICE_SHARE = 0.25  # A cache takes this share of a GPU's free memory. Other caches and the work need the rest.
_PLACEHOLDER = torch.empty(0)


class _Bytes(NamedTuple):
    pages: list[int]
    size: int
    device: torch.device


class _OnDevice(NamedTuple):
    """Bytes that stayed on their GPU. The cache holds them by `number`, so that a receipt keeps no memory alive."""

    number: int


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
    storages: dict[int, _Bytes | _OnDevice]


class Cache:
    """Holds items as bytes, since many long-lived tensors would fragment the heap.

    Each `get` makes fresh tensors. Tensors that shared memory when they were put in share it again.
    `budget` counts the host's memory. The budget on a GPU is a share of what is free when its first tensor comes.
    """

    def __init__(self, budget: int = MEMORY_BUDGET) -> None:
        # To a spooled file, a size of 0 would mean no limit.
        self._file = tempfile.SpooledTemporaryFile(max(budget, 1), prefix="fxquant-")  # noqa: SIM115
        self._free_pages: list[int] = []
        self._new_pages = itertools.count()
        self._on_device: dict[int, Tensor] = {}
        self._new_numbers = itertools.count()
        self._device_room: dict[torch.device, int] = {}

    def put(self, item: Any) -> Cached:
        result = Cached(map_tensors(lambda _: _PLACEHOLDER, item), [], {})
        for x in tensors_in(item):
            if type(x) is not Tensor or x.layout != torch.strided or x.is_nested or x.is_quantized or x.is_conj():
                result.tensors.append(x.detach().clone())
                continue
            key = storage_of(x)
            result.tensors.append(_View(key, x.dtype, int(x.storage_offset()), x.shape, x.stride()))
            if key not in result.storages:
                content = x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())
                result.storages[key] = self._keep_on_device(content) or self._move_to_host(content)
        return result

    def _keep_on_device(self, content: Tensor) -> _OnDevice | None:
        """None means that the device has no room."""
        device = content.device
        if device not in self._device_room:
            self._device_room[device] = int(_DEVICE_SHARE * free_memory(device))
        if len(content) >= self._device_room[device]:
            return None
        number = next(self._new_numbers)
        try:
            self._on_device[number] = content.clone()
        except torch.OutOfMemoryError:  # Something else has taken the memory since the budget was set.
            self._device_room[device] = 0
            return None
        self._device_room[device] -= len(content)
        return _OnDevice(number)

    def _move_to_host(self, content: Tensor) -> _Bytes:
        return _Bytes(self._write(content.cpu().numpy().data), len(content), content.device)

    def _write(self, content: memoryview) -> list[int]:
        pages = []
        try:
            for start in range(0, len(content), _PAGE):
                pages.append(self._free_pages.pop() if self._free_pages else next(self._new_pages))
                self._file.seek(pages[-1] * _PAGE)
                self._file.write(content[start : start + _PAGE])
            self._file.flush()
        except OSError as error:
            raise Error(f"activations do not fit in {tempfile.gettempdir()} ({summary(error)}); set TMPDIR") from error
        return pages

    def get(self, cached: Cached) -> Any:
        storages = {key: self._read(stored) for key, stored in cached.storages.items()}
        tensors = [x.clone() if isinstance(x, Tensor) else x.of(storages[x.storage]) for x in cached.tensors]
        return with_tensors(cached.skeleton, tensors)

    def _read(self, stored: _Bytes | _OnDevice) -> Tensor:
        if isinstance(stored, _OnDevice):
            return self._on_device[stored.number].clone()
        result = torch.empty(stored.size, dtype=torch.uint8, device="cpu")
        content = result.numpy().data
        for number, page in enumerate(stored.pages):
            self._file.seek(page * _PAGE)
            self._file.readinto(content[number * _PAGE : (number + 1) * _PAGE])
        return result.to(stored.device)

    def take(self, cached: Cached) -> Any:
        """Get an item, and give up its space."""
        item = self.get(cached)
        self.release(cached)
        return item

    def release(self, cached: Cached) -> None:
        for stored in reversed(cached.storages.values()):
            if isinstance(stored, _OnDevice):
                content = self._on_device.pop(stored.number)
                self._device_room[content.device] += len(content)
            else:
                self._free_pages += reversed(stored.pages)

    def close(self) -> None:
        self._on_device.clear()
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

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Any:
        return self.cache.get(self._entries[index])

    def __iter__(self) -> Iterator[Any]:
        return map(self.cache.get, self._entries)

    def picked(self, indices: Iterable[int]) -> "SpillList":
        """Some of the items, in the space that they already have. Neither list may then be drained."""
        result = SpillList(self.cache)
        result._entries = [self._entries[index] for index in indices]
        return result

    def drain(self) -> Iterator[Any]:
        """Hand over each item and give up its space."""
        entries, self._entries = self._entries, []
        return map(self.cache.take, entries)
