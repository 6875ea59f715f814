"""The data that passes share: a source, and what was last read from it."""

import copy
import math
import random
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

from torch import fx, nn

from fxquant.errors import DataError
from fxquant.graph.calls import Call
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured, first_float
from fxquant.graph.state import isolated
from fxquant.graph.trees import tensors_in
from fxquant.running.cache import Cache, SpillList
from fxquant.running.extremes import SeenExtremes
from fxquant.running.ranks import Ranks
from fxquant.running.reading import FEWEST_BATCHES, GraphBatches, ReadOptions, read
from fxquant.running.source import Source

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2  # Its multiples lie as evenly between whole numbers as any number's can.


def share_of(batches: Sequence[int], share: float = 1.0) -> list[int]:
    """In an order whose first few stand for all, even if the data is sorted. Little data is used whole."""
    if len(batches) <= FEWEST_BATCHES:
        return random.Random(0).sample(batches, len(batches))
    places = sorted(range(len(batches)), key=lambda place: place * _GOLDEN_RATIO % 1)
    return [batches[place] for place in places[: math.ceil(share * len(places))]]


class Batches:
    """Calibration data that is read once and cached, so that several passes can run over it.

    Passes that are given the same `Batches` share one reading of the data, even for several models.

    Args:
        data: any iterable of batches, a one-shot generator included.
        split: under `torchrun`, ranks that were given the same data each keep a share of it, and all ranks work
            together. With False, this process works alone.
        only_judges: nothing will be fitted to the data, so no samples are held out.
        joins_rows: for a causal language model, short rows are also joined into long rows. With False, the model is
            calibrated only on the positions that the data reaches.
    """

    def __init__(self, data: Any, split: bool = True, *, only_judges: bool = False, joins_rows: bool = True) -> None:
        self._source = Source(data, Cache(), split)
        self._options = ReadOptions(only_judges, joins_rows)
        self._last_read: tuple[Any, GraphBatches] | None = None
        """The identity of the graph that asked last, and its batches."""
        self._notes: dict[str, SeenExtremes] = {}
        """What one pass leaves for the next. The parts of this `Batches` share it."""

    @staticmethod
    def of(data: Any) -> "Batches":
        return data if isinstance(data, Batches) else Batches(data)

    @staticmethod
    @contextmanager
    def opened(data: Any, split: bool = True, *, only_judges: bool = False) -> Iterator["Batches"]:
        """As `of`, for one graph. What spilled to disk goes at the end, even while a traceback still refers to it."""
        if isinstance(data, Batches):
            yield data
            return
        batches = Batches(data, split, only_judges=only_judges)
        batches._options = replace(batches._options, serves_one_graph=True)
        with closing(batches._source.cache):
            yield batches

    @property
    def ranks(self) -> Ranks:
        return self._source.ranks

    # Capture looks at the source, before there is a graph to read it for.

    def samples(self, model: nn.Module, example: Call) -> list[Call]:
        """A little real data for capture to see, which may take branches that the example does not."""
        if any(x.isnan().any() or x.isposinf().any() for x in tensors_in(example) if x.is_floating_point()):
            raise DataError("example_inputs holds NaN or Inf; only a mask's -inf is allowed")
        return [self.first_call(model, example)]

    def first_call(self, model: nn.Module, example: Call) -> Call:
        return self._source.first_call(model, example)

    def example_for(self, graph: Captured) -> Call:
        """The first batch, as the required arguments of a graph that has no example."""
        return self._source.example_for(graph)

    def as_given(self, model: nn.Module, example: Call) -> Iterator[Call]:
        """Each of the caller's batches as a call, neither checked against a graph nor cut."""
        return self._source.calls(model, example)

    def to_watch(self, graph: fx.GraphModule) -> Iterable[Call]:
        """The caller's own batches, or those that were cut from them if the source has given its own up."""
        if self._last_read is not None and self._options.serves_one_graph:
            return self._last_read[1].calls
        example = graph.example if isinstance(graph, Captured) else None
        return self.as_given(graph, example or self._source.example_for(graph))

    # Passes work on what was read for their graph.

    def read_for(self, model: Captured) -> GraphBatches:
        """A graph and its copies share one result. Reading runs `model`, so it must not be watched at the time."""
        identity = _identity_of(model)
        if self._last_read is not None:
            last_identity, batches = self._last_read
            if identity == last_identity or self._options.serves_one_graph:
                return batches
        with isolated(seed=1):
            batches = read(self._source, model, self._options)
        self._last_read = identity, batches
        return batches

    def calls(self, model: Captured) -> SpillList:
        """Every batch as a call to `model`."""
        return self.read_for(model).calls

    def held_out(self, model: Captured) -> list[int]:
        """Which of this rank's batches hold the samples that only judge."""
        return list(self.read_for(model).held_out)

    def fitted(self, model: Captured) -> list[int]:
        """Which of this rank's batches the weights are fitted to."""
        return self.read_for(model).fitted

    def for_ranges(self, model: Captured) -> "Batches":
        """The batches that ranges come from."""
        return self._fixed_to(self.read_for(model).for_ranges())

    def part(self, model: Captured, indices: Iterable[int], most_values: float = math.inf) -> "Batches":
        """The batches at `indices`, each cut to as many samples as have `most_values`."""
        return self._fixed_to(self.read_for(model).part(indices, most_values))

    def mapped(self, model: Captured, change: Callable[[Call], Call]) -> "Batches":
        return self._fixed_to(self.read_for(model).mapped(change))

    def leave_extremes(self, extremes: SeenExtremes) -> None:
        self._notes["extremes"] = extremes

    def take_extremes(self, model: Captured) -> SeenExtremes | None:
        """What `leave_extremes` was given, once, if it was measured on these batches."""
        extremes = self._notes.pop("extremes", None)
        return extremes if extremes and extremes.calls.has_items_of(self.calls(model)) else None

    def _fixed_to(self, batches: GraphBatches) -> "Batches":
        """A `Batches` that gives `batches` to any graph."""
        result = copy.copy(self)
        result._options = replace(self._options, serves_one_graph=True)
        result._last_read = None, batches
        return result


def _identity_of(model: Captured) -> tuple[Any, ...]:
    """A graph that has moved to another dtype or device needs its batches there too."""
    info = info_of(model)
    if info.identity is None:
        info.identity = uuid.uuid4().hex
    like = first_float(model)
    return info.identity, like.dtype, like.device
