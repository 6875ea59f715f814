"""A list or an iterator as training data. Samples are held out by their content, so they stay out when they recur.

Each sample has a key, which is a hash of its inputs. The samples with the smallest keys are held out. The limit on
those keys only ever falls, so no sample that has been trained on can be held out later, on any rank.
"""

import heapq
import itertools
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from fxquant.errors import AccuracyWarning, DataError
from fxquant.finetuning.data import (
    Chunk,
    Known,
    Reader,
    chunk_size,
    held_out_capacity,
    held_out_count,
    require_batches,
    seeded,
)
from fxquant.finetuning.samples import in_batches, joined, keys_of, picked, sample_count
from fxquant.graph.trees import fingerprint, map_tensors, tensors_in
from fxquant.running.ranks import Ranks
from fxquant.tracing.source_lines import warn

_BATCH = 64  # A lone tensor or dict of all the samples is cut into batches of this size.
_MOST_BYTES = 1 << 30  # The held-out samples may take so much memory, and so may the copy of a one-shot iterator.
# So much is read before training, to see whether the data is small, and a larger share must be held out.
_SAMPLES_AHEAD = 512
_BATCHES_AHEAD = 128
_MOSTLY_DIFFERENT = 0.9  # With fewer different samples among those, the data has few others.
_MOST_IDLE_BATCHES = 1000  # Data that gives only held-out samples for so long has no others.


class StreamedData:
    """`TrainingData` from any iterable of batches."""

    def __init__(self, data: Any, reader: Reader, steps: int, holds_out: bool, ranks: Ranks) -> None:
        self.reader, self.ranks = reader, ranks
        if isinstance(data, Tensor | Mapping):
            data = self._in_small_batches(data)
        if isinstance(data, str | bytes) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
            raise DataError(f"data must be an iterable of batches, not a {type(data).__name__}")
        is_list = isinstance(data, list | tuple)
        self.holds_out = holds_out
        self._list = data if is_list else None
        self._batches_given = 0
        self._held_out: dict[int, Chunk] = {}
        """By key. A batch that cannot be taken apart is held out whole, and counts 0 samples."""
        self._negated_keys: list[int] = []
        """A heap, with the largest held-out key first."""

        source = self._numbered(self._shuffled(data) if is_list else self._repeated(data))
        try:
            ahead, keys = self._read_ahead(source)
        except DataError as error:
            if advice := _how_to_batch(data):
                raise DataError(f"{error}. {advice}") from None
            raise
        require_batches(bool(ahead), ranks)
        everyones = ranks.gather(keys)
        self._source: Iterator[tuple[int, Any]] = itertools.chain(ahead, source)
        if not is_list and all(each == keys for each in everyones):  # Ranks that get the same batches take turns.
            self._source = itertools.islice(self._source, ranks.rank, None, ranks.size)

        self.batch_size = max(len(keys) // len(ahead), 1)
        sample_bytes = sum(x.nbytes for x in tensors_in(ahead)) / len(keys)
        self.capacity = min(held_out_capacity(steps, self.batch_size), max(int(_MOST_BYTES / sample_bytes), 2))
        ordered = sorted(set().union(*everyones))
        self.limit = ordered[held_out_count(len(ordered))] if holds_out else 0
        self.samples = steps * self.batch_size * ranks.size
        if isinstance(data, list | tuple):
            self.samples = min(self.samples, len(data) * self.batch_size * ranks.size)
        if len(set(keys)) < _MOSTLY_DIFFERENT * len(keys):
            self.samples = min(self.samples, len(ordered))
        for index, batch in ahead:
            self._without_held_out(batch, index)

    def batches(self, start: int) -> Iterator[Any]:
        """The batches before `start` are read too, which finds the held-out samples among them again."""
        batches = self._training_batches()
        while self._batches_given < start:
            next(batches)
        return batches

    def known(self) -> Known | None:
        return None if self._list is None else Known(fingerprint(self._list), self._list[0])

    def held_out(self) -> list[Chunk]:
        # A short run has met few samples to hold out, so some more of the data is read.
        for index, batch in itertools.islice(self._source, _BATCHES_AHEAD):
            if len(self._held_out) >= self.capacity:
                break
            self._without_held_out(batch, index)
        limit = min(self.ranks.gather(self.limit))
        everyones = self.ranks.gather({key for key in self._held_out if key < limit})
        own = []
        for key in sorted(everyones[self.ranks.rank]):
            owners = [rank for rank, keys in enumerate(everyones) if key in keys]
            if owners[key % len(owners)] == self.ranks.rank:
                own.append(self._held_out[key])
        size = chunk_size(len(own) * self.ranks.size, self.batch_size)
        groups = in_batches((chunk.batch for chunk in own if chunk.samples), size)
        whole = [Chunk(chunk.batch, 1) for chunk in own if not chunk.samples]
        return whole + [Chunk(joined(group), len(group)) for group in groups]

    def _training_batches(self) -> Iterator[Any]:
        idle = 0
        for index, batch in self._source:
            rest = self._without_held_out(batch, index)
            idle = idle + 1 if rest is None else 0
            if idle > _MOST_IDLE_BATCHES:
                raise DataError("the data has too few different samples to hold some out; give more, or give evaluate=")
            if rest is not None:
                self._batches_given += 1
                yield rest

    def _keys(self, batch: Any, index: int) -> tuple[int | None, list[int]]:
        call = self.reader(batch, index)
        count = sample_count(batch, call, self.reader.axes)
        return count, [] if count == 0 else keys_of(call, count)

    def _without_held_out(self, batch: Any, index: int) -> Any:
        """The batch's samples to train on, or None. Its other samples are kept for the verdict."""
        if not self.limit:
            return batch
        count, keys = self._keys(batch, index)
        for place, key in enumerate(keys):
            if key < self.limit and key not in self._held_out:
                sample = Chunk(picked(batch, count, [place]), 1) if count else Chunk(_own_copy(batch), 0)
                self._hold(key, sample)
        rest = [place for place, key in enumerate(keys) if key >= self.limit]
        if not rest:
            return None
        return batch if len(rest) == len(keys) else picked(batch, count, rest)

    def _hold(self, key: int, sample: Chunk) -> None:
        self._held_out[key] = sample
        heapq.heappush(self._negated_keys, -key)
        if len(self._held_out) > self.capacity:
            largest = -heapq.heappop(self._negated_keys)
            del self._held_out[largest]
            self.limit = min(self.limit, largest)

    def _read_ahead(self, source: Iterator[tuple[int, Any]]) -> tuple[list[tuple[int, Any]], list[int]]:
        ahead, keys = [], []
        for index, batch in source:
            keys += self._keys(batch, index)[1]
            ahead.append((index, _own_copy(batch)))
            if len(keys) >= _SAMPLES_AHEAD or len(ahead) >= _BATCHES_AHEAD:
                break
        return (ahead, keys) if keys else ([], [])

    def _numbered(self, batches: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
        """Each batch is drawn under a seed of its own, so that a resumed run gets the same."""
        for number in itertools.count():
            with seeded(self.ranks, "batch", number):
                item = next(batches, None)
            if item is None:
                return
            yield item

    def _shuffled(self, batches: Any) -> Iterator[tuple[int, Any]]:
        while batches:
            for index in random.sample(range(len(batches)), len(batches)):
                yield index, batches[index]

    def _repeated(self, data: Any) -> Iterator[tuple[int, Any]]:
        """The batches again and again. An iterator can be read only once, so its first batches are kept."""
        is_one_shot = isinstance(data, Iterator)
        kept: list[Any] = []
        count = total_bytes = 0
        for count, batch in enumerate(data, 1):
            total_bytes += sum(x.nbytes for x in tensors_in(batch))
            if is_one_shot and (total_bytes <= _MOST_BYTES or not kept):
                kept.append(_own_copy(batch))
            yield count - 1, batch
        if is_one_shot:
            if len(kept) < count:
                message = f"the iterator has ended, and only its first {len(kept)} batches were kept to train on again"
                warn(f"{message}; give a DataLoader or a list", AccuracyWarning)
            yield from self._shuffled(kept)
            return
        while count:
            again = enumerate(data)
            first = next(again, None)
            if first is None:
                raise DataError("the data gave batches once, and none when it was read again; pass iter(data)")
            yield from itertools.chain([first], again)

    def _in_small_batches(self, samples: Any) -> list[Any]:
        count = sample_count(samples, self.reader(samples), self.reader.axes)
        if not count:
            return [samples]
        order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
        return [picked(samples, count, places.tolist()) for places in order.tensor_split(-(-count // _BATCH))]


def _how_to_batch(data: Any) -> str | None:
    """Advice for data that could not be read, and looks like samples that were never put in batches."""
    if isinstance(data, Dataset):
        return "If this Dataset gives single samples, pass DataLoader(dataset, batch_size=64, shuffle=True)"
    is_pair = isinstance(data, list | tuple) and len(data) == 2 and all(isinstance(x, Tensor) for x in data)
    if is_pair and data[0].shape != data[1].shape and data[0].shape[:1] == data[1].shape[:1]:
        return "If these are all the inputs and all the labels, pass DataLoader(TensorDataset(x, y), 64, shuffle=True)"
    return None


def _own_copy(batch: Any) -> Any:
    """The caller may reuse a buffer."""
    return map_tensors(torch.clone, batch)
