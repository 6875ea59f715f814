"""What a repair policy decides, and the values that it works with."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from fxquant.accuracy.judge import Judgement
from fxquant.accuracy.repair.widening import Plan
from fxquant.accuracy.verdict import Reading, worst
from fxquant.graph.module import Captured
from fxquant.running.batches import Batches


@dataclass(frozen=True, eq=False)
class Verdict:
    """One student as a policy judged it."""

    student: Captured
    data: Batches
    judgement: Judgement
    readings: list[Reading]

    @property
    def worst(self) -> Reading | None:
        """None if no output could be compared."""
        return worst(self.readings)

    @property
    def figure(self) -> float:
        """The lowest figure of any reading, in decibels."""
        return min((reading.figure for reading in self.readings), default=math.inf)


@dataclass(frozen=True)
class Stage:
    """Rounds of widening toward one goal. Each round widens what the last one showed to be the cause."""

    goal_db: float
    most_layers: int
    """The most layers that may be widened in all. Layers that only get dynamic scales do not count."""
    is_worthwhile: Callable[[Plan], bool] = lambda plan: True
    """The stage ends at the first round whose plan is not worthwhile."""
    least_gain_db: float = 0.0
    """A round's student is kept only if it beats the best student so far by more than this."""
    overrules: bool = False
    """Whether layers whose precision the user chose may be widened too."""
    keeps_a_layer_quantized: bool = False
    """Whether at least one layer must keep integer inputs or weights of 8 bits."""
    is_enough: Callable[[Verdict], bool] = lambda verdict: False
    """The stage ends short of its goal at a student of which this holds."""


class Remedies(Protocol):
    """What a policy can have done to a student. Each remedy returns the verdict that it was given if it did nothing."""

    @property
    def original(self) -> Captured | None:
        """As in `RepairResult`."""

    @property
    def data(self) -> Batches:
        """All the data."""

    def carry_out(self, plan: Plan, verdict: Verdict, number: int) -> Verdict:
        """A widened copy of the student, fitted again. `number` names its checkpoint folder."""

    def free_stored_layers(self, verdict: Verdict) -> Verdict:
        """Leave in float the embeddings and recurrent layers that do much harm."""

    def widen(self, verdict: Verdict, *stages: Stage) -> Verdict:
        """The best student of the stages' rounds. Each stage starts from the best student so far."""


@dataclass(frozen=True)
class RepairResult:
    """The verdicts before and after a repair. They are the same object if the student was left as it was."""

    first: Verdict
    final: Verdict
    samples: str
    """What messages call the samples that judged, such as "held-out samples"."""
    original: Captured | None
    """The user's model, if a pass may have changed what the student computes."""

    @property
    def is_repaired(self) -> bool:
        return self.final is not self.first


class Policy(ABC):
    """Decides how a student is read, how far it is widened, and whether the result is accepted."""

    passing_db: float
    """The figure from which a student needs no repair."""
    checks_idle_inputs = True
    """Whether an input that is zero in all the data may be a `DataError`."""

    @abstractmethod
    def applies_to(self, student: Captured) -> bool:
        """Whether the student is judged at all. Raise `ConfigError` if it must be judged, and cannot be."""

    @abstractmethod
    def judge(self, student: Captured, data: Batches, original: Captured | None) -> Verdict:
        """`original` is as in `RepairResult`."""

    @abstractmethod
    def repair(self, first: Verdict, remedies: Remedies) -> Verdict:
        """The verdict on the student to keep, which may be `first` itself."""

    @abstractmethod
    def conclude(self, outcome: RepairResult) -> list[str]:
        """The lines of a warning, or no lines. Raise `AccuracyError` to refuse the student."""
