"""Reads a source for one graph: checks each batch, holds samples out, and cuts batches of a convenient size."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from fxquant.errors import DataError, summary
from fxquant.graph.arguments import settings_of
from fxquant.graph.batch_axes import are_independent
from fxquant.graph.calls import BatchAxes, Call
from fxquant.graph.module import Captured
from fxquant.graph.ops import all_ops
from fxquant.graph.trees import fingerprint, tensors_in
from fxquant.nn import QuantLayer, quantizers_off
from fxquant.nn.quantizers import mixes_samples
from fxquant.running.cache import SpillList
from fxquant.running.holding_out import choose_held_out, extents, with_rare_features
from fxquant.running.long_rows import LongRows
from fxquant.running.ranks import Ranks
from fxquant.running.regrouping import FastestLayout, recut, set_aside
from fxquant.running.source import Source
from fxquant.running.work import multiply_adds

FEWEST_BATCHES = 8  # The extremes of several batches tell a range estimator how far unseen values may reach.
_VALUES_PER_BATCH = 3_300_000  # A larger activation would fall out of the CPU's cache, and be slower.
# With so many samples to a batch, calls cost little. Batches half as large then use the cache better, and a part of
# the data is spread over more of them.
_ENOUGH_SAMPLES = 8
_GPU_FACTOR = 8  # A GPU needs larger batches to be kept busy.
_LARGEST_BATCH = 256  # Larger batches of small samples would save little time, and leave fewer batches.
# Most steps run a few batches, and run all the data only if it has few batches. So data that is slow to run is cut into
# more batches, provided that it has enough samples to hold several out.
_SLOW_MULTIPLY_ADDS = 5e10  # A core takes a second or two for these.
_FEWEST_SLOW_BATCHES = 16
_FEWEST_SLOW_SAMPLES = 64


@dataclass(frozen=True)
class GraphBatches:
    """This rank's share of the data, as it was read for one graph. Indices are places in `calls`."""

    calls: SpillList
    held_out: tuple[int, ...]
    """The batches that only judge."""
    axes: BatchAxes | None
    """The batch axes, if samples do not affect each other in float."""
    calls_per_batch: int
    """How many calls make a batch of the usual size. It is above 1 where samples of differing sizes stay apart."""
    ranks: Ranks
    joined: tuple[int, ...] = ()
    """The batches that are a long row of tokens, joined from the short rows of other batches."""

    @property
    def fitted(self) -> list[int]:
        """The batches that the weights are fitted to."""
        return sorted(set(range(len(self.calls))) - set(self.held_out))

    def for_ranges(self) -> "GraphBatches":
        """The batches that ranges come from. Very little data can spare none, since each would move the ranges."""
        if self.ranks.total(len(self.calls)) < FEWEST_BATCHES:
            return self
        return self.part(self.fitted)

    def part(self, indices: Iterable[int], most_values: float = math.inf) -> "GraphBatches":
        """The batches at `indices`, each cut to as many samples as have `most_values`."""
        indices = list(indices)
        held_out = set(self.held_out)
        places = tuple(place for place, index in enumerate(indices) if index in held_out)
        joined = tuple(place for place, index in enumerate(indices) if index in self.joined)
        result = replace(self, calls=self.calls.picked(indices), held_out=places, joined=joined)
        if most_values == math.inf:
            return result
        return result.mapped(lambda call: self._shortened(call, most_values))

    def mapped(self, change: Callable[[Call], Call]) -> "GraphBatches":
        return replace(self, calls=SpillList(self.calls.cache, map(change, self.calls)))

    def _shortened(self, call: Call, most_values: float) -> Call:
        share = most_values / max(1, sum(x.numel() for x in tensors_in(call)))
        if self.axes and share < 1:
            return call.first(self.axes, math.ceil(share * call.batch_size(self.axes)))
        return call


@dataclass(frozen=True)
class ReadOptions:
    only_judges: bool = False
    """Nothing will be fitted to the data, so nothing is held out and no rows are joined."""
    joins_rows: bool = True
    """A causal language model gets long rows beside the data's short rows."""
    serves_one_graph: bool = False
    """The source will not be read again, so it need not keep its batches."""


def read(source: Source, model: Captured, options: ReadOptions) -> GraphBatches:
    ranks = source.ranks
    example = model.example or source.example_for(model)
    with quantizers_off(model):
        axes = _independent_axes(model, example)
        calls = source.calls(model, example, is_last_time=options.serves_one_graph)
        given = SpillList(source.cache)
        for call in _checked(calls, model, axes, ranks):
            given.adopt(call)
        long_rows = LongRows.needed_by(model, given) if options.joins_rows and not options.only_judges else None

    # If all ranks were given the same data, each cuts all of it alike and then keeps a share.
    is_repeated = ranks.size > 1 and len(set(ranks.gather(fingerprint(given)))) == 1
    holders = Ranks() if is_repeated else ranks

    # A student that mixes its samples is judged on the user's own batches, if any of those can be spared.
    keeps_batches = mixes_samples(model) and (options.only_judges or holders.total(len(given)) >= FEWEST_BATCHES)
    cutting_axes = None if keeps_batches else axes

    own_extents = [extent for call in given for extent in extents(call, cutting_axes)]
    held_out_samples: set[int] = set()
    if not options.only_judges:
        spared = with_rare_features(given, cutting_axes) if cutting_axes else ()
        held_out_samples = choose_held_out(own_extents, holders, spared)
    samples = int(holders.total(len(own_extents)))
    longest = max((values for values, _ in own_extents), default=0)
    size = _batch_size(model, example, cutting_axes, longest, samples, ranks) if cutting_axes else 1
    if long_rows:
        # Each batch counts the same, so a batch of short rows gets as many tokens as a long row has.
        size = max(size, long_rows.length * len(long_rows.names) // longest)

    marked = _Cutter(FastestLayout(model), cutting_axes, size, long_rows).marked_batches(given, held_out_samples)
    if is_repeated:
        marked = itertools.islice(marked, ranks.rank, None, ranks.size)
    batches = SpillList(source.cache)
    held_out, joined = [], []
    for call, is_held_out in marked:
        if is_held_out:
            held_out.append(len(batches))
        if long_rows and long_rows.has_made(call):
            joined.append(len(batches))
        batches.adopt(call)

    total_batches = ranks.total(len(batches))
    calls_per_batch = 1 if long_rows else max(1, round(size * total_batches / samples))
    return GraphBatches(batches, tuple(held_out), axes, calls_per_batch, ranks, tuple(joined))


@dataclass(frozen=True)
class _Cutter:
    """Makes a graph's batches from the caller's batches."""

    layout: FastestLayout
    axes: BatchAxes | None
    """None leaves the caller's batches whole."""
    size: int
    long_rows: LongRows | None

    def marked_batches(self, given: SpillList, held_out_samples: set[int]) -> Iterator[tuple[Call, bool]]:
        """Each batch, and whether it is held out. This drains `given`."""
        held_out = SpillList(given.cache)
        fitted = set_aside(given.drain(), self.axes, held_out_samples, held_out)
        for call in self._batches(fitted, only_judges=False):
            yield call, False
        for call in self._batches(held_out, only_judges=True):
            yield call, True

    def _batches(self, calls: Iterable[Call], only_judges: bool) -> Iterator[Call]:
        if self.long_rows is None:
            yield from self._recut(calls)
            return
        # The short rows stay. Long rows alone have too few first tokens, which are unlike all other tokens.
        calls = list(calls)
        yield from self._recut(calls)
        yield from self.long_rows.made_from(calls, only_judges)

    def _recut(self, calls: Iterable[Call]) -> Iterable[Call]:
        if not self.axes:
            return calls
        return (self.layout.of(call, self.axes) for call in recut(calls, self.axes, self.size))


def _independent_axes(model: Captured, example: Call) -> BatchAxes | None:
    """The batch axes, if samples do not affect each other and may therefore be regrouped.

    Capture's own test does not settle this: it also accepts axes along which samples do affect each other, and a pass
    may have changed the graph since.
    """
    axes = model.batch_axes
    return axes if axes and are_independent(model, example, axes) else None


def _checked(calls: Iterable[Call], model: Captured, axes: BatchAxes | None, ranks: Ranks) -> Iterator[Call]:
    """The calls that hold samples. The model is tried on each new set of shapes, so that an error names its batch."""
    tried: set[Any] = set()
    for index, call in enumerate(calls):
        trial = call
        if axes:
            if len(set(call.batch_sizes(axes))) > 1:
                raise DataError(f"batch {index} does not fit the example: its tensors differ in batch size")
            if not call.batch_size(axes):
                continue
            trial = call.resized(axes, min(2, call.batch_size(axes)))
        signature = call_signature(trial)
        if signature not in tried:
            tried.add(signature)
            try:
                trial.dry_run(model)
            except Exception as error:
                shapes = [list(x.shape) for x in tensors_in(call)]
                problem = f"batch {index}, of shapes {shapes}, does not fit the model: {summary(error)}"
                raise DataError(problem) from error
        yield call
    if not ranks.total(len(tried)):
        raise DataError("the data is empty: its batches hold no samples")


def call_signature(call: Call) -> tuple[Any, ...]:
    """Calls with one signature differ only in the values of their tensors."""
    return settings_of(call), *(x.shape for x in tensors_in(call))


def _batch_size(model: Captured, example: Call, axes: BatchAxes, longest: int, samples: int, ranks: Ranks) -> int:
    """`longest` is the most input values that one of this rank's samples has, and `samples` counts those of all."""
    activations = [math.prod(node.meta.get("shape") or ()) for node in model.graph.nodes if node.op != "get_attr"]
    inputs = [x.numel() for x in tensors_in(example)]
    layers = [op for op in all_ops(model) if isinstance(op.module, QuantLayer)]

    # Shapes were recorded on the example, and the data's samples may be larger.
    example_values, _ = extents(example, axes)[0]
    examples_per_sample = max(1, *ranks.gather(longest / max(1, example_values))) / example.batch_size(axes)
    values_per_sample = max(1, *activations, *inputs) * examples_per_sample
    is_slow = sum(map(multiply_adds, layers)) * examples_per_sample * samples >= _SLOW_MULTIPLY_ADDS
    fewest_batches = _FEWEST_SLOW_BATCHES if is_slow and samples >= _FEWEST_SLOW_SAMPLES else FEWEST_BATCHES

    most_values = _VALUES_PER_BATCH if tensors_in(example)[0].is_cpu else _GPU_FACTOR * _VALUES_PER_BATCH
    size = int(most_values / values_per_sample)
    if size > _ENOUGH_SAMPLES:
        size = max(_ENOUGH_SAMPLES, size // 2)
    return max(1, min(size, samples // fewest_batches, _LARGEST_BATCH))
