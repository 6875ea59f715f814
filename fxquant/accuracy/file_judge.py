"""Judges a written file by its outputs, as `judge.py` judges a student. A file shows nothing that lies before them."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from torch import Tensor

from fxquant.accuracy.decisions import DecisionTally, decision_row
from fxquant.accuracy.judge import Judgement
from fxquant.accuracy.tallies import Tallies
from fxquant.accuracy.verdict import all_good, finding, readings, worst
from fxquant.graph.calls import BatchAxes, Call
from fxquant.graph.module import Captured
from fxquant.running.graph_pairs import OutputPair
from fxquant.running.outputs import stored_kind
from fxquant.running.ranks import Ranks

Grade = Literal["good", "poor", "ruined", "none"]
FLATTERED = "it was scored on samples that it was fitted to, which flatters it. Give more data"
"""Why there is no verdict, where nothing could be held out."""


class FileJudge:
    """`graph` has the kinds of the outputs stored."""

    def __init__(self, graph: Captured, axes: BatchAxes | None) -> None:
        self._graph = graph
        self._axes = axes
        self._floats = Tallies(axes, Ranks(), metrics=None)
        self._decisions: dict[str, DecisionTally] = defaultdict(DecisionTally)

    def add(
        self, call: Call, actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], ranked: Collection[int]
    ) -> None:
        """Add the file's and the model's outputs for one batch. `ranked` holds the lengths of what the model ranked."""
        pairs = [OutputPair(name, stored_kind(self._graph, name), actual[name], y) for name, y in expected.items()]
        self._floats.add([pair for pair in pairs if pair.expected.is_floating_point()], call)
        samples = call.batch_size(self._axes) if self._axes else None
        for pair in pairs:
            if not pair.expected.is_floating_point():
                self._decisions[pair.name].add(pair.actual, pair.expected, samples, ranked)

    def judgement(self) -> Judgement:
        decisions = [decision_row(name, [tally]) for name, tally in self._decisions.items()]
        return Judgement(self._floats.rows(), [row for row in decisions if row])


class Verdict(NamedTuple):
    grade: Grade
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.grade}, since {self.reason}" if self.reason else self.grade


def verdict_of(judgement: Judgement) -> Verdict:
    reading = worst(readings(judgement))
    if reading is None:  # A good decision has no reading.
        return Verdict("good") if judgement.decisions else Verdict("none", finding(None, "samples"))
    if all_good(judgement):
        return Verdict("good")
    return Verdict("ruined" if reading.is_ruined else "poor", finding(reading, "samples"))
