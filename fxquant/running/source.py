"""The caller's data, which is iterated only once however often it is asked for."""

import functools
import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.errors import DataError, summary
from fxquant.graph.calls import Call
from fxquant.graph.state import isolated, unwrap
from fxquant.graph.trees import map_tensors, tensors_in
from fxquant.running.arguments import as_call
from fxquant.running.cache import Cache, SpillList
from fxquant.running.ranks import Ranks

# Calibration needs far less data than this, so an iterator that gives more is taken to be endless.
MOST_BATCHES = 100_000
MOST_BYTES = 32 << 30


class Source:
    """Keeps in `cache` the batches that the caller's iterator has given, as they came. It knows no model."""

    def __init__(self, data: Any, cache: Cache, split: bool) -> None:
        if isinstance(data, (Tensor, Mapping)):
            data = [data]
        if isinstance(data, (str, bytes)) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
            raise DataError(f"data must be an iterable of batches, not a {type(data).__name__}")
        self.cache = cache
        self._data, self._split = data, split
        # The first batch is in a list of its own, which is empty if there is none.
        self._first: list[Any] = []
        self._first_of_any_rank: list[Any] = []
        self._kept = SpillList(cache)
        """The later batches, as far as they have been read."""
        self._unread: Iterator[Any] | None = None
        self._failure: DataError | None = None

    @functools.cached_property
    def ranks(self) -> Ranks:
        return Ranks.of_all_ranks() if self._split else Ranks()

    def first_call(self, model: nn.Module, example: Call) -> Call:
        return as_call(self._first_batch(), example, _parameter_names(model), 0)

    def example_for(self, graph: fx.GraphModule) -> Call:
        """The first batch, as the required arguments of a graph that has no example."""
        batch = self._first_batch()
        parameters = inspect.signature(graph.forward).parameters.values()
        names = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
        if isinstance(batch, Mapping):
            return Call.of({name: batch[name] for name in names if name in batch})
        if isinstance(batch, (tuple, list)):
            return Call.of(batch[: len(names)])
        return Call.of(batch)

    def calls(self, model: nn.Module, example: Call, is_last_time: bool = False) -> Iterator[Call]:
        """Each of this rank's batches as a call like `example`. The last time, their space is given up as they go."""
        names = _parameter_names(model)
        total_bytes = 0
        for index, batch in enumerate(self._batches(is_last_time)):
            call = as_call(batch, example, names, index)
            total_bytes += sum(x.nbytes for x in tensors_in(call))
            if index >= MOST_BATCHES or total_bytes > MOST_BYTES:
                raise DataError(
                    f"the data has more than {MOST_BATCHES:,} batches or {MOST_BYTES >> 30} GiB, and may never end. "
                    "A few hundred samples are enough: use itertools.islice"
                )
            yield call

    def _first_batch(self) -> Any:
        if self._unread is None:
            self._start()
        if not self._first_of_any_rank:
            raise DataError("the data is empty: it gave no batch. A generator that was already used up gives none")
        return self._first_of_any_rank[0]

    def _start(self) -> None:
        with isolated(seed=0):  # A DataLoader draws random numbers even when it does not shuffle.
            self._unread = iter(self._data)
            self._first = [_own_copy(batch) for batch in itertools.islice(self._unread, 1)]
        self._first_of_any_rank = self._first
        if self.ranks.size > 1:  # All ranks must capture the same graph, and some may have been given nothing.
            everyones = self.ranks.gather(map_tensors(Tensor.cpu, self._first))
            self._first_of_any_rank = next((first for first in everyones if first), [])

    def _batches(self, is_last_time: bool) -> Iterator[Any]:
        if self._failure:
            raise self._failure
        self._first_batch()  # This starts the iterator, and refuses empty data.
        assert self._unread is not None
        yield from self._first
        yield from self._kept.drain() if is_last_time else self._kept
        try:
            for batch in self._unread:
                if not is_last_time:
                    self._kept.append(_own_copy(batch))
                yield batch
        except (Exception, KeyboardInterrupt) as error:
            # What a broken iterator still gives is not all of the data, so later readers get this error.
            self._failure = DataError(f"the data could not be read to its end: {summary(error)}")
            raise


def _own_copy(batch: Any) -> Any:
    """The caller may reuse a buffer, and a view would bring along all of the tensor that it is part of."""
    return map_tensors(torch.clone, batch)


def _parameter_names(model: nn.Module) -> list[str]:
    return list(inspect.signature(unwrap(model).forward).parameters)
