"""The caller's data, read once, checked, and cut into batches of a convenient size."""

import copy
import functools
import inspect
import itertools
import math
import random
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.errors import DataError, summary, unless_out_of_memory
from fxquant.graph.arguments import settings_of
from fxquant.graph.batch_axes import are_independent
from fxquant.graph.calls import BatchAxes, Call
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured, first_float, opaque_modules
from fxquant.graph.state import isolated, unwrap
from fxquant.graph.trees import difference, fingerprint, map_tensors, tensors_in, with_tensors
from fxquant.nn import quantizers_off
from fxquant.nn.quantizers import mixes_samples
from fxquant.running.arguments import as_call
from fxquant.running.cache import Cache, SpillList
from fxquant.running.holding_out import choose_held_out, extents
from fxquant.running.long_rows import LongRows
from fxquant.running.ranks import Ranks

MOST_BATCHES = 100_000
MOST_BYTES = 32 << 30
_VALUES_PER_BATCH = 3_300_000  # of the largest activation. More would fall out of the cache and be slower
_LARGEST_BATCH = 256
_SHAPES_TRIED = 4
_FEWEST_BATCHES = 8  # Their extremes tell a range estimator how far unseen values may reach.


def share_of(batches: Sequence[int], share: float = 1.0) -> list[int]:
    """Shuffled, so that the first few stand for all even if the data is sorted. Little data is used whole."""
    order = random.Random(0).sample(batches, len(batches))
    return order[: math.ceil(share * len(order))] if len(order) > _FEWEST_BATCHES else order


class Batches:
    """Any iterable of batches, a one-shot generator included, made fit to be read again and again.

    Passes that are given the same `Batches` share one reading of the data, even for several models. Under `torchrun`,
    ranks that were given the same data each keep a share of it, and all ranks work together; with `split=False` this
    process works alone. With `only_judges`, nothing will be fitted to the data, and so nothing is held out.
    With `joins_rows=False`, a causal language model is calibrated only on the positions that the data reaches.
    """

    def __init__(self, data: Any, split: bool = True, *, only_judges: bool = False, joins_rows: bool = True) -> None:
        if isinstance(data, (Tensor, Mapping)):
            data = [data]
        if isinstance(data, (str, bytes)) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
            raise DataError(f"data must be an iterable of batches, not a {type(data).__name__}")
        self._data, self._split, self._cache = data, split, Cache()
        self._only_judges, self._joins_rows = only_judges, joins_rows and not only_judges
        self._held_out: list[int] = []
        self._unread: Iterator[Any] | None = None
        self._first: list[Any] = []
        self._shown: list[Any] = []
        self._kept: SpillList | None = SpillList(self._cache)
        """The batches after the first, as they came, for any other model. None if only one will ask."""
        self._is_read_once = False
        self._calls: SpillList | None = None
        self._fitted_to: Any = None
        self._failure: DataError | None = None
        self.axes: BatchAxes | None = None
        """Once it has been read: the batch axes, if samples may be regrouped."""
        self.calls_per_batch = 1
        """More than one where samples of differing sizes could not be joined."""

    @staticmethod
    def of(data: Any) -> "Batches":
        return data if isinstance(data, Batches) else Batches(data)

    @staticmethod
    @contextmanager
    def opened(data: Any, split: bool = True, *, only_judges: bool = False) -> Iterator["Batches"]:
        """As `of`, but what spilled to disk goes at the end, even while a traceback still refers to it."""
        batches = data if isinstance(data, Batches) else Batches(data, split, only_judges=only_judges)
        if batches is not data:
            batches._kept = None
        try:
            yield batches
        finally:
            if batches is not data:
                batches._cache.close()

    @functools.cached_property
    def ranks(self) -> Ranks:
        return Ranks.of_all_ranks() if self._split else Ranks()

    def part(self, model: Captured, indices: Iterable[int], most_values: float = math.inf) -> "Batches":
        """Some of the batches that `calls` gives, each cut to as many samples as have `most_values`."""

        def cut(call: Call) -> Call:
            share = most_values / max(1, sum(x.numel() for x in tensors_in(call)))
            return (
                call.first(self.axes, math.ceil(share * call.batch_size(self.axes)))
                if self.axes and share < 1
                else call
            )

        calls, indices, result = self.calls(model), list(indices), copy.copy(self)
        result._kept, result._calls, held_out = None, calls.picked(indices), set(self._held_out)
        result._held_out = [place for place, index in enumerate(indices) if index in held_out]
        return result if most_values == math.inf else result.mapped(model, cut)

    def mapped(self, model: Captured, change: Callable[[Call], Call]) -> "Batches":
        calls, result = self.calls(model), copy.copy(self)
        result._kept, result._calls = None, SpillList(calls.cache, map(change, calls))
        return result

    def held_out(self, model: Captured) -> list[int]:
        """Which of this rank's batches hold the samples that only judge."""
        self.calls(model)
        return self._held_out

    def fitted(self, model: Captured) -> list[int]:
        """Which of them the weights are fitted to."""
        return sorted(set(range(len(self.calls(model)))) - set(self._held_out))

    def for_ranges(self, model: Captured) -> "Batches":
        """The batches that ranges come from. Data of very few can spare none, since each would move the ranges."""
        is_scant = self.ranks.total(len(self.calls(model))) < _FEWEST_BATCHES
        return self if is_scant else self.part(model, self.fitted(model))

    def _peek(self) -> Any:
        if self._unread is None:
            with isolated(seed=0):  # a DataLoader draws numbers even when it does not shuffle
                self._unread = iter(self._data)
                self._first = [map_tensors(torch.clone, batch) for batch in itertools.islice(self._unread, 1)]
            if self.ranks.size > 1:  # all ranks must capture the same graph, and one may have been given nothing
                own = map_tensors(Tensor.cpu, self._first)
                self._shown = next(filter(None, self.ranks.gather(own)), [])
        if not (self._shown or self._first):
            raise DataError("the data is empty: it gave no batch. A generator that was already used up gives none")
        return (self._shown or self._first)[0]

    def samples(self, model: nn.Module, example: Call) -> list[Call]:
        """A little real data for capture to see, which may take branches that the example does not."""
        if any(x.isnan().any() or x.isposinf().any() for x in tensors_in(example) if x.is_floating_point()):
            raise DataError("example_inputs holds NaN or Inf; only a mask's -inf is allowed")
        return [self.first_call(model, example)]

    def as_given(self, model: nn.Module, example: Call) -> Iterator[Call]:
        """Each batch as a call, ahead of the reading that `calls` does."""
        if self._kept is None:
            self._kept, self._is_read_once = SpillList(self._cache), True
        return self._fitted(example, list(inspect.signature(unwrap(model).forward).parameters), self._kept)

    def first_call(self, model: nn.Module, example: Call) -> Call:
        return as_call(self._peek(), example, list(inspect.signature(unwrap(model).forward).parameters), 0)

    def example_for(self, graph: Captured) -> Call:
        """The first batch, as the required arguments of a graph that has no example."""
        batch = self._peek()
        parameters = inspect.signature(graph.forward).parameters.values()
        names = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
        if isinstance(batch, Mapping):
            return Call.of({name: batch[name] for name in names if name in batch})
        return Call.of(batch[: len(names)] if isinstance(batch, (tuple, list)) else batch)

    def calls(self, model: Captured) -> SpillList:
        """Every batch as a call to `model`."""
        if self._failure:
            raise self._failure
        like = first_float(model)
        info = info_of(model)
        info.identity = info.identity or uuid.uuid4().hex
        identity = info.identity, like.dtype, like.device
        if self._calls is None or (self._kept is not None and identity != self._fitted_to):
            with isolated(seed=1):
                self._calls, self._fitted_to = self._read(model), identity
        return self._calls

    def _read(self, model: Captured) -> SpillList:
        example = model.example or self.example_for(model)
        stored = SpillList(self._cache)
        with quantizers_off(model):
            axes = self.axes = _independent_axes(model, example)
            for call in self._checked(model, example, axes):
                stored.append(call)
            long_rows = LongRows.needed_by(model, stored) if self._joins_rows else None
        is_repeated = self.ranks.size > 1 and len(set(self.ranks.gather(fingerprint(stored)))) == 1
        holders = Ranks() if is_repeated else self.ranks
        # A student that mixes its samples is judged on the user's own batches, if any of those can be spared.
        if mixes_samples(model) and (self._only_judges or holders.total(len(stored)) >= _FEWEST_BATCHES):
            axes = None
        found = [extent for call in stored for extent in extents(call, axes)]
        held_out = set() if self._only_judges else choose_held_out(found, holders)
        judging = SpillList(self._cache)
        fitting = _set_aside(stored.drain(), axes, held_out, judging)
        samples, longest = int(holders.total(len(found))), max((values for values, _ in found), default=0)
        size = self._batch_size(model, example, axes, longest, samples) if axes else 1
        if long_rows:  # Each batch counts the same, so a batch of short rows has as many tokens as a long row.
            size = max(size, long_rows.length * len(long_rows.names) // longest)

        def batches(calls: Iterable[Call], is_held_out: bool) -> Iterator[tuple[Call, bool]]:
            # Long rows come beside the short ones. Alone, they show too few first tokens, which are unlike all others.
            calls = list(calls) if long_rows else calls
            own = _in_fastest_layout(model, _recut(calls, axes, size), axes) if axes else calls
            for call in itertools.chain(own, long_rows.made_from(calls, is_held_out) if long_rows else ()):
                yield call, is_held_out

        marked = itertools.chain(batches(fitting, False), batches(judging, True))
        result, self._held_out = SpillList(self._cache), []
        share = (self.ranks.rank, None, self.ranks.size) if is_repeated else (None,)
        for call, is_held_out in itertools.islice(marked, *share):
            if is_held_out:
                self._held_out.append(len(result))
            result.append(call)
        count = self.ranks.total(len(result))
        self.calls_per_batch = 1 if long_rows else max(1, round(size * count / samples))
        return result

    def _batch_size(self, model: Captured, example: Call, axes: BatchAxes, longest: int, samples: int) -> int:
        """`longest` is the most input values that one sample has."""
        sizes = (math.prod(node.meta.get("shape") or ()) for node in model.graph.nodes if node.op != "get_attr")
        per_sample = max(1, *sizes, *(x.numel() for x in tensors_in(example))) / example.batch_size(axes)
        per_sample *= max(1, *self.ranks.gather(longest / max(1, extents(example, axes)[0][0])))
        fitting = int(_VALUES_PER_BATCH * (1 if tensors_in(example)[0].is_cpu else 8) / per_sample)
        return max(1, min(fitting, samples // _FEWEST_BATCHES, _LARGEST_BATCH))

    def _rest(self) -> Iterator[Any]:
        try:
            for batch in self._unread or ():
                if self._kept is not None:
                    self._kept.append(map_tensors(torch.clone, batch))  # a view would bring all that it is part of
                yield batch
        except (Exception, KeyboardInterrupt) as error:  # what a broken iterator still gives is not the data
            self._failure = DataError(f"the data could not be read to its end: {summary(error)}")
            raise

    def _fitted(self, example: Call, names: list[str], kept: Iterable[Any]) -> Iterator[Call]:
        total = 0
        self._peek()
        for index, batch in enumerate(itertools.chain(self._first, kept, self._rest())):
            call = as_call(batch, example, names, index)
            total += sum(x.nbytes for x in tensors_in(call))
            if index >= MOST_BATCHES or total > MOST_BYTES:
                raise DataError(
                    f"the data has more than {MOST_BATCHES:,} batches or {MOST_BYTES >> 30} GiB, and may never end. "
                    "A few hundred samples are enough: use itertools.islice"
                )
            yield call

    def _checked(self, model: Captured, example: Call, axes: BatchAxes | None) -> Iterator[Call]:
        kept: Iterable[Any] = self._kept or ()
        if self._is_read_once and self._kept is not None:
            kept, self._kept = self._kept.drain(), None
        tried: set[Any] = set()
        for index, call in enumerate(self._fitted(example, list(inspect.signature(model.forward).parameters), kept)):
            if axes and len(set(call.batch_sizes(axes))) > 1:
                raise DataError(f"batch {index} does not fit the example: its tensors differ in batch size")
            if axes and not call.batch_size(axes):
                continue
            trial = call.resized(axes, min(2, call.batch_size(axes))) if axes else call
            if (form := (settings_of(trial), *(x.shape for x in tensors_in(trial)))) not in tried:
                tried.add(form)
                try:
                    trial.dry_run(model)
                except Exception as error:
                    found = [list(x.shape) for x in tensors_in(call)]
                    raise DataError(
                        f"batch {index}, of shapes {found}, does not fit the model: {summary(error)}"
                    ) from error
            yield call
        if not self.ranks.total(len(tried)):
            raise DataError("the data is empty: its batches hold no samples")


def _set_aside(calls: Iterable[Call], axes: BatchAxes | None, places: set[int], aside: SpillList) -> Iterator[Call]:
    """The calls without the samples at these places, which go into `aside`. With no axes, a call is one sample."""
    first = 0
    for place, call in enumerate(calls):
        if axes is None:
            if place in places:
                aside.append(call)
            else:
                yield call
            continue
        rows = torch.arange(call.batch_size(axes))
        is_aside = torch.tensor([first + row in places for row in rows.tolist()])
        first += len(rows)
        if is_aside.any():
            aside.append(call.rows(axes, rows[is_aside]))
        if not is_aside.all():
            yield call.rows(axes, rows[~is_aside])


def _independent_axes(model: Captured, example: Call) -> BatchAxes | None:
    """The batch axes, if samples do not affect each other and may therefore be regrouped."""
    axes = model.batch_axes
    return axes if axes and are_independent(model, example, axes) else None


def _recut(calls: Iterable[Call], axes: BatchAxes, size: int) -> Iterator[Call]:
    waiting: Call | None = None
    for call in calls:
        if waiting is not None:
            if (joined := _joined(waiting, call, axes)) is None:
                yield waiting
            call = joined or call
        *whole, rest = torch.arange(call.batch_size(axes)).split(size)
        yield from (call.rows(axes, indices) for indices in whole)
        waiting = call.rows(axes, rest)
    if waiting is not None:
        yield waiting


def _in_fastest_layout(model: Captured, calls: Iterable[Call], axes: BatchAxes) -> Iterator[Call]:
    """Convs are faster with channels last, but a `view` may need the usual layout."""

    def channels_last(x: Tensor) -> Tensor:
        return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x

    def is_indifferent(pair: Call) -> bool:
        with unless_out_of_memory():
            return not difference(pair.dry_run(model), map_tensors(channels_last, pair).dry_run(model), 1e-3)
        return False

    verdicts: dict[Any, bool] = {}
    for call in calls:
        pair = call.resized(axes, 2)
        if (shapes := tuple(x.shape for x in tensors_in(pair))) not in verdicts:
            is_settled = len(verdicts) >= _SHAPES_TRIED and 4 in map(len, shapes)
            with quantizers_off(model):
                is_open = 4 in map(len, shapes) and not opaque_modules(model)
                verdicts[shapes] = all(verdicts.values()) if is_settled else is_open and is_indifferent(pair)
        yield map_tensors(channels_last, call) if verdicts[shapes] else call


def _joined(first: Call, second: Call, axes: BatchAxes) -> Call | None:
    if settings_of(first) != settings_of(second):
        return None
    tensors = []
    for a, b, axis in zip(tensors_in(first), tensors_in(second), axes, strict=True):
        if not (torch.equal(a, b) if axis is None else a.select(axis, 0).shape == b.select(axis, 0).shape):
            return None
        tensors.append(a if axis is None else torch.cat([a, b], axis))
    return with_tensors(first, tensors)
