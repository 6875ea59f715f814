"""A `DataLoader` as training data. Samples are held out by index, so shuffling and augmentation cannot leak them."""

import itertools
import random
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from fxquant.finetuning.data import Chunk, Known, chunk_size, held_out_capacity, held_out_count, require_batches, seeded
from fxquant.finetuning.samples import KEYS, key_of
from fxquant.graph.trees import fingerprint
from fxquant.running.ranks import Ranks

_MOST_BATCHES = 100_000  # A sampler that gives more may never end, so its epoch is cut here.


def is_indexed(data: Any) -> bool:
    """Whether `data` is a loader that does no more than fetch and collate the indices of its sampler."""
    is_plain_loader = isinstance(data, DataLoader) and type(data).__iter__ is DataLoader.__iter__
    return is_plain_loader and data.batch_sampler is not None and not isinstance(data.dataset, IterableDataset)


class IndexedData:
    """`TrainingData` from a loader that `is_indexed`."""

    limit = KEYS

    def __init__(self, loader: DataLoader[Any], steps: int, holds_out: bool, ranks: Ranks) -> None:
        self.loader, self.ranks = loader, ranks
        self._first_epoch = self._sampled(0)
        require_batches(bool(self._first_epoch), ranks)
        self.batch_size = max(map(len, self._first_epoch))
        everyones = ranks.gather({index for batch in self._first_epoch for index in batch})
        ordered = sorted(set().union(*everyones), key=lambda index: (key_of(repr(index).encode()), repr(index)))
        count = min(held_out_count(len(ordered)), held_out_capacity(steps, self.batch_size)) if holds_out else 0
        self._excluded = set(ordered[:count])
        require_batches(not everyones[ranks.rank] <= self._excluded, ranks)

        self._own_held_out = []
        for place, index in enumerate(ordered[:count]):
            owners = [rank for rank, indices in enumerate(everyones) if index in indices]
            if owners[place % len(owners)] == ranks.rank:
                self._own_held_out.append(index)

        self.holds_out = holds_out
        self.samples = min(len(ordered) - count, steps * self.batch_size * ranks.size)
        self._indices = [index for index in ordered if index in everyones[ranks.rank]]

    def known(self) -> Known:
        with seeded(self.ranks, "known"):
            batch = self.loader.collate_fn([self.loader.dataset[index] for index in self._indices[: self.batch_size]])
        return Known(f"{len(self._indices)} {fingerprint([batch])}", batch)

    def batches(self, start: int) -> Iterator[Any]:
        indices = itertools.chain.from_iterable(map(self._epoch, itertools.count()))
        with seeded(self.ranks, "workers", start):
            loaded = iter(self._loader_of(itertools.islice(indices, start, None)))
        for number in itertools.count(start):
            with seeded(self.ranks, "batch", number):
                batch = next(loaded)
            yield batch

    def held_out(self) -> Iterator[Chunk]:
        size = chunk_size(len(self._excluded), self.batch_size)
        chunks = _cut(self._own_held_out, size)
        return map(Chunk, self._loader_of(chunks), map(len, chunks))

    def _sampled(self, epoch: int) -> list[list[Hashable]]:
        batch_sampler: Any = self.loader.batch_sampler
        for sampler in (batch_sampler, getattr(batch_sampler, "sampler", batch_sampler)):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        with seeded(self.ranks, "epoch", epoch):
            batches = list(itertools.islice(batch_sampler, _MOST_BATCHES))
        # Tensors and NumPy's numbers become plain numbers, which can be looked up and have one spelling.
        return [[index.item() if hasattr(index, "item") else index for index in batch] for batch in batches]

    def _epoch(self, epoch: int) -> list[list[Hashable]]:
        """The batches of one epoch, without the held-out samples. Ranks that share a loader get another order each."""
        sampled = self._first_epoch if epoch == 0 else self._sampled(epoch) or self._first_epoch
        batches = [[index for index in batch if index not in self._excluded] for batch in sampled]
        if self.loader.batch_size:  # Only a batch sampler of the user's own has a reason for its batches.
            batches = _cut([index for batch in batches for index in batch], self.loader.batch_size)
            if self.loader.drop_last and len(batches) > 1 and len(batches[-1]) < self.loader.batch_size:
                batches.pop()
        with seeded(self.ranks, "order", epoch):
            random.shuffle(batches)
        return [batch for batch in batches if batch]

    def _loader_of(self, batches: Iterable[list[Hashable]]) -> DataLoader[Any]:
        names = ("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context")
        options = {name: getattr(self.loader, name) for name in (*names, "prefetch_factor")}
        return DataLoader(self.loader.dataset, batch_sampler=batches, **options)


def _cut(items: list[Hashable], size: int) -> list[list[Hashable]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
