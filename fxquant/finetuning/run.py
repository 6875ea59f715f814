"""Feeds a `Training` its batches, and keeps its state in a checkpoint."""

import itertools
import logging
import math
import time
from collections.abc import Iterator
from typing import Any

from fxquant.errors import ConfigError
from fxquant.finetuning.checkpoint import Checkpoint
from fxquant.finetuning.data import TrainingData, seeded
from fxquant.finetuning.training import Training
from fxquant.running.progress import progress

_TRIAL_BATCHES = 4
# The labels are checked on as many batches as the run has steps, but within these bounds.
_FEWEST_CHECKED, _MOST_CHECKED = 8, 32
_MEASURING_BATCHES = 32  # The final statistics of the BatchNorms come from so many batches.
_PARTS = 20  # A run logs its loss and writes its checkpoint so many times, and at least every `_MOST_SECONDS`.
_MOST_SECONDS = 600

_log = logging.getLogger("fxquant")


class Run:
    def __init__(self, training: Training, source: TrainingData, checkpoint: Checkpoint | None) -> None:
        self.training, self.source, self.checkpoint = training, source, checkpoint
        self.objective, self.ranks = training.objective, training.ranks
        self.steps_done = self.batches_read = 0
        self._batches = source.batches(0)

    def to_the_end(self) -> None:
        training = self.training
        self._try_out()
        if self.checkpoint:
            self._resume(self.checkpoint)
        part = math.ceil(training.steps / _PARTS)
        due = time.monotonic() + _MOST_SECONDS
        for number in progress(range(self.steps_done + 1, training.steps + 1), "training"):
            (batch,) = self._next(1)
            with seeded(self.ranks, "step", number):
                loss = training.step(self.objective.lesson(batch, self.batches_read - 1), number)
                if number == training.last_stage:
                    if training.is_live:
                        training.measure_statistics(map(self.objective.reader, self._next(_MEASURING_BATCHES)))
                    training.settle()
            self.steps_done = number
            if number % part == 0 or number == training.steps or time.monotonic() > due:
                due = time.monotonic() + _MOST_SECONDS
                _log.info("finetune: step %d of %d, loss %.4g", number, training.steps, float(loss))
                if self.checkpoint:
                    self.checkpoint.write(self._progress(), training.tensors())

    def _next(self, count: int) -> Iterator[Any]:
        for batch in itertools.islice(self._batches, count):
            self.batches_read += 1
            yield batch

    def _try_out(self) -> None:
        with seeded(self.ranks, "trial"):
            checked = min(max(self.training.steps, _FEWEST_CHECKED), _MOST_CHECKED)
            self.objective.check_numbering(self._next(checked), self.ranks)
            start = self.training.try_out([self.objective.lesson(batch) for batch in self._next(_TRIAL_BATCHES)])
        if not all(map(math.isfinite, self.ranks.gather(start))):
            raise ConfigError("the loss is NaN or infinite before any training; check the data and loss= for NaN")

    def _progress(self) -> dict[str, Any]:
        return {
            "steps": self.steps_done,
            "batches": self.batches_read,
            "is_live": self.training.is_live,
            "limit": self.source.limit,
        }

    def _resume(self, checkpoint: Checkpoint) -> None:
        found = checkpoint.read()
        if found is None:
            return
        state, tensors = found
        training = self.training
        if state["steps"] == training.steps and self.source.known() is None:
            return  # An iterator may give other data this time, so a finished run is not taken for this one.
        _log.info("finetune: going on after step %d", state["steps"])
        for name, x in training.tensors().items():
            x.copy_(tensors[name])
        self.steps_done, self.batches_read, training.is_live = state["steps"], state["batches"], state["is_live"]
        if self.steps_done >= training.last_stage:
            training.settle()
        self._batches = self.source.batches(self.batches_read)
        self.source.limit = min(self.source.limit, state["limit"])
