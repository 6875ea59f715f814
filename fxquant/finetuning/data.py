"""What training needs of the caller's data, and how much of it is held out."""

import inspect
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from torch import nn

from fxquant.errors import DataError
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured
from fxquant.graph.state import isolated, unwrap
from fxquant.running.arguments import as_call
from fxquant.running.ranks import Ranks

# A verdict on labels needs many more samples than one on the model's outputs, so this is not `holding_out`'s rule.
_ONE_IN = 8
_ONE_IN_WHERE_FEW = 4
_ENOUGH = 64  # The larger share is held out until that makes so many samples.
_MOST_HELD_OUT = 4096  # On so many samples, two students' accuracies can be told apart to about a third of a point.
_LEAST_CAPACITY = 256
_TRAINED_FOR_EACH_HELD_OUT = 32  # At this ratio, the verdict takes a few percent of the time.
_LEAST_CHUNKS = 16  # The verdict takes its standard error from the spread among chunks of the held-out samples.


class Chunk(NamedTuple):
    batch: Any
    samples: int


class Known(NamedTuple):
    digest: str
    batch: Any


class TrainingData(Protocol):
    holds_out: bool
    samples: int
    """About how many different samples the run will see, on all ranks."""
    limit: int
    """A sample whose key is this or more may have been trained on. A resumed run must know that."""

    def batches(self, start: int) -> Iterator[Any]:
        """This rank's training batches without end, from the batch number `start` on, which lies ahead."""

    def known(self) -> Known | None:
        """What another run on this data would find too, or None if there is no telling."""

    def held_out(self) -> Iterable[Chunk]:
        """This rank's share of the samples that no rank has trained on. Ask only after training."""


class Reader:
    """Picks the student's arguments out of a batch."""

    def __init__(self, model: nn.Module, student: Captured) -> None:
        self.example = student.example or Call()
        self.axes = student.batch_axes
        self.names = list(inspect.signature(unwrap(model).forward).parameters)

    def __call__(self, batch: Any, index: int = 0) -> Call:
        return as_call(batch, self.example, self.names, index)


def seeded(ranks: Ranks, purpose: str, number: int = 0) -> AbstractContextManager[None]:
    """Random numbers that differ among the ranks, and that a resumed run draws again."""
    return isolated(seed=zlib.crc32(f"{purpose} {number} {ranks.rank}".encode()))


def held_out_capacity(steps: int, batch_size: int) -> int:
    return min(max(steps * batch_size // _TRAINED_FOR_EACH_HELD_OUT, _LEAST_CAPACITY), _MOST_HELD_OUT)


def held_out_count(total: int) -> int:
    """How many of `total` different samples to hold out."""
    count = max(total // _ONE_IN, min(total // _ONE_IN_WHERE_FEW, _ENOUGH))
    if count < 2:
        raise DataError(
            f"the data has only {total} different samples, or batches that cannot be taken apart. Some are held out to "
            f"judge the result, so give at least {2 * _ONE_IN_WHERE_FEW}, or give evaluate="
        )
    return count


def chunk_size(held_out: int, batch_size: int) -> int:
    return max(1, min(held_out // _LEAST_CHUNKS, batch_size))


def require_batches(has_any: bool, ranks: Ranks) -> None:
    """All ranks raise together, so that none waits for the others."""
    everyones = ranks.gather(has_any)
    if not any(everyones):
        raise DataError("the data is empty: it gave no batch. A generator that was already used up gives none")
    if not all(everyones):
        raise DataError(f"rank {everyones.index(False)} has no batch to train on, and every rank needs some")
