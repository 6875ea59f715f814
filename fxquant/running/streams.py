"""The data of a streaming model: sequences of steps, along which the model feeds on its own state."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.errors import ConfigError, DataError
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured
from fxquant.graph.state import isolated
from fxquant.graph.trees import map_tensors
from fxquant.nn import quantizers_off
from fxquant.running.batches import Batches
from fxquant.running.cache import Cache, SpillList
from fxquant.running.feedback import Feedback, OutputKey
from fxquant.running.holding_out import choose_held_out, extents
from fxquant.running.ranks import Ranks
from fxquant.running.source import MOST_BATCHES, Source

_WHAT_A_SEQUENCE_IS = "each sequence is an iterable of steps, such as a tensor with time as its first axis"


class Streams(Batches):
    """Data for a model that is called once for each step, and is given back the state that it returned.

    Pass it as the `data` of `quantize`, `recipe`, `distill` or `report`. Ranges then come from the states that the
    model reaches, and a state keeps one grid from output to input. The student is judged on whole sequences, along
    which it feeds on its own state.

    Args:
        sequences: an iterable of sequences. Each is an iterable of steps, and a step is a batch like the example, but
            without the state. The state starts as zeros, unless the first step is a dict that gives it.
        state: by the name of an input, the output that feeds it: an index, a key or a field of the model's result, or
            a tuple of those that leads into it. Both may be containers of several tensors.
    """

    def __init__(self, sequences: Iterable[Iterable[Any]], state: Mapping[str, OutputKey]) -> None:
        if not isinstance(state, Mapping) or not state or not all(isinstance(name, str) for name in state):
            raise ConfigError(f"state must map the names of inputs to outputs, as in {{'h': 1}}, and not be {state!r}")
        super().__init__([], split=False)
        self._streams = self._source = _StreamSource(sequences, dict(state), self._source.cache)
        self._judged: list[int] | None = None
        """The numbers of the sequences that judge a student. None stands for all."""

    def feedback(self, model: Captured) -> Feedback:
        return self._streams.feedback(model, model.example or self.example_for(model))

    def judged_sequences(self) -> dict[int, list[Any]]:
        """By their numbers. A part that holds only some steps has none, and is judged one call at a time."""
        sequences = self._streams.sequences
        return {
            number: sequences[number] for number in (range(len(sequences)) if self._judged is None else self._judged)
        }

    def part(self, model: Captured, indices: Iterable[int], most_values: float = math.inf) -> Batches:
        """The part that is held out is judged by the sequences that are held out. A lone sequence judges itself."""
        indices = list(indices)
        is_held_out = self._judged is None and indices == self.held_out(model)
        if is_held_out and not self._streams.held_out:
            return self
        return _judged_by(super().part(model, indices, most_values), self._streams.held_out if is_held_out else [])

    def mapped(self, model: Captured, change: Callable[[Call], Call]) -> Batches:
        return _judged_by(super().mapped(model, change), [])


def _judged_by(part: Batches, numbers: list[int]) -> Batches:
    assert isinstance(part, Streams)
    part._judged = numbers
    return part


class _StreamSource(Source):
    """Its batches are the steps of the sequences that are not held out, each with the float model's state."""

    def __init__(self, sequences: Any, state: dict[str, OutputKey], cache: Cache) -> None:
        if not _is_iterable(sequences):
            raise DataError(f"sequences must be an iterable, not a {type(sequences).__name__}; {_WHAT_A_SEQUENCE_IS}")
        super().__init__([], cache, split=False)
        self._given, self._state = sequences, state

    @functools.cached_property
    def sequences(self) -> SpillList:
        kept, steps = SpillList(self.cache), 0
        with isolated(seed=0):  # A DataLoader draws random numbers even when it does not shuffle.
            for number, sequence in enumerate(self._given):
                if not _is_iterable(sequence):
                    raise DataError(f"sequence {number} is a {type(sequence).__name__}, but {_WHAT_A_SEQUENCE_IS}")
                # The caller may reuse a buffer from step to step.
                own = [map_tensors(torch.clone, step) for step in itertools.islice(sequence, MOST_BATCHES + 1)]
                if not own:
                    raise DataError(f"sequence {number} has no steps")
                steps += len(own)
                if steps > MOST_BATCHES:
                    raise DataError(f"the sequences have more than {MOST_BATCHES:,} steps, and may never end")
                kept.append(own)
        if not steps:
            raise DataError("the data is empty: it gave no sequence. A generator that was already used up gives none")
        return kept

    @functools.cached_property
    def held_out(self) -> list[int]:
        """Neighbouring steps are much alike, so only a whole sequence can be held out."""
        return sorted(choose_held_out([extents(Call(tuple(steps)), None)[0] for steps in self.sequences], Ranks()))

    def feedback(self, model: nn.Module, example: Call) -> Feedback:
        with quantizers_off(model):
            return Feedback.of(model, example, self._state)

    def first_call(self, model: nn.Module, example: Call) -> Call:
        ((call, _),) = self.feedback(model, example).run(model, self.sequences[0][:1], 0)
        return call

    def example_for(self, graph: fx.GraphModule) -> Call:
        raise ConfigError("a sequence does not show the state's shape, so the graph needs example_inputs")

    def calls(self, model: nn.Module, example: Call, is_last_time: bool = False) -> Iterator[Call]:
        feedback = self.feedback(model, example)
        for number, sequence in enumerate(self.sequences):
            if number in self.held_out:
                continue
            with quantizers_off(model):
                steps = feedback.run(model, sequence, number)
            for index, (call, _) in enumerate(steps):
                if not all(x.isfinite().all() for x in feedback.states_in(call)):
                    raise DataError(f"the model's state holds NaN or Inf at step {index} of sequence {number}")
                yield call


def _is_iterable(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.dim() > 0
    return not isinstance(value, (str, bytes, Mapping)) and (
        isinstance(value, Iterable) or hasattr(value, "__getitem__")
    )
