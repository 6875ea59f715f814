"""Runs a student beside its teacher, and compares each output apart, on the reading that its kind gives."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fxquant.accuracy.decisions import DecisionTally, Rankings, decision_row
from fxquant.accuracy.fading import fading_db
from fxquant.accuracy.result import DecisionRow, OutputRow
from fxquant.accuracy.tallies import Tallies, of_all_ranks
from fxquant.accuracy.tally import Metric
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured, opaque_modules
from fxquant.graph.state import rounding_once
from fxquant.nn import quantizers_off
from fxquant.running.batches import Batches, share_of
from fxquant.running.graph_pairs import OutputPair, pairs_of_each_graph
from fxquant.running.outputs import Outputs, stored_kind
from fxquant.running.paired import PairedRun
from fxquant.running.progress import progress
from fxquant.running.reading import GraphBatches
from fxquant.running.streams import Streams

Metrics = Mapping[str, Metric]

_SMALL_OFFSET_DB = 5.0  # Fading takes a run of its own, and explains nothing where an offset hides less than this.


class Judgement(NamedTuple):
    outputs: list[OutputRow]
    """The float outputs, or the last floats before a decision."""
    decisions: list[DecisionRow]
    """What is returned after a decision."""


@torch.no_grad()
def judge(
    student: Captured, data: Batches, model: nn.Module | None = None, metrics: Metrics | None = None
) -> Judgement:
    """Compare `student` with `model`. None stands for a model that the student is known to equal in float.

    If `metrics` is given, even empty, the usual measures besides the noise are taken too.
    """
    batches = data.read_for(student)
    run = PairedRun(student, model)
    with run.restoring_state():
        if isinstance(data, Streams) and data.judged_sequences():
            outputs, decisions = _compare_over_sequences(run, data, metrics)
        else:
            outputs, decisions = _compare(run, batches, metrics)
    if any(row.snr_db < row.with_offset_db - _SMALL_OFFSET_DB for row in outputs):
        # This is measured for each student anew, since a repair changes its layers and their factors.
        fading = fading_db(student, data)
        outputs = [replace(row, fading_db=fading) for row in outputs]
    return Judgement(outputs, decisions)


def _compare(run: PairedRun, batches: GraphBatches, metrics: Metrics | None) -> Judgement:
    student = run.student.model
    outputs = None if student.is_opaque else Outputs(student, trusts_python=True)
    graph_decides = outputs is not None and not outputs.is_direct
    if run.teacher.model is student and not graph_decides and not opaque_modules(student):
        return Judgement(_rows_of_each_graph(run, batches, metrics), [])

    returned = _compare_returned(student, _results_of_batches(run, batches), batches, metrics)
    if returned.are_all_floats and not graph_decides:
        return Judgement(returned.as_floats, [])

    # After a decision, the floats before it are judged. An output that no decision has a part in keeps its own row.
    undecided = {}
    if outputs is not None and graph_decides:
        undecided = {row.name: row for row in returned.as_floats if row.name in outputs.undecided}
    rows = [undecided.get(row.name, row) for row in _rows_of_each_graph(run, batches, metrics)]
    return Judgement(rows, [row for row in returned.as_decisions if row.name not in undecided])


def _compare_over_sequences(run: PairedRun, data: Streams, metrics: Metrics | None) -> Judgement:
    """Each side feeds on its own state, so that the student's errors add up as they will in use."""
    student = run.student.model
    batches = data.read_for(student)
    returned = _compare_returned(student, _results_of_sequences(run, data), batches, metrics)
    float_names = {row.name for row in returned.as_floats}
    decisions = [row for row in returned.as_decisions if row.name not in float_names]
    # If only decisions are returned, the floats before them are judged too, one step at a time.
    return Judgement(returned.as_floats or _rows_of_each_graph(run, batches, metrics), decisions)


class _Results(NamedTuple):
    """What the teacher and the student returned for one call of the teacher's."""

    call: Call
    expected: dict[str, Tensor]
    actual: dict[str, Tensor]
    rankings: Rankings


def _results_of_batches(run: PairedRun, batches: GraphBatches) -> Iterator[_Results]:
    for call in _shuffled(batches):
        with Rankings() as rankings:
            expected = run.teacher.outputs(call)
        yield _Results(call, expected, run.student.outputs(call), rankings)


def _results_of_sequences(run: PairedRun, data: Streams) -> Iterator[_Results]:
    feedback = data.feedback(run.student.model)
    names = feedback.judged_outputs
    for number, sequence in progress(list(data.judged_sequences().items()), "judging"):
        with quantizers_off(run.teacher.model), Rankings() as rankings:
            teachers = feedback.run(run.teacher.model, sequence, number)
        students = feedback.run(run.student.model, sequence, number)
        for index in share_of(range(len(sequence))):  # A tally takes the offset from its first steps.
            (call, expected), (_, actual) = teachers[index], students[index]
            yield _Results(
                call, {name: expected[name] for name in names}, {name: actual[name] for name in names}, rankings
            )


class _Returned(NamedTuple):
    """What the two models return, on two readings."""

    as_floats: list[OutputRow]
    as_decisions: list[DecisionRow]
    are_all_floats: bool
    """Whether the two sides always gave float outputs of the same names and shapes, so that nothing was decided."""


def _compare_returned(
    student: Captured, results: Iterator[_Results], batches: GraphBatches, metrics: Metrics | None
) -> _Returned:
    floats = Tallies(batches.axes, batches.ranks, metrics)
    decisions: dict[str, DecisionTally] = defaultdict(DecisionTally)
    are_all_floats = True
    with rounding_once(student):
        for call, expected, actual, rankings in results:
            shared = [name for name in expected if name in actual]
            pairs = [OutputPair(name, stored_kind(student, name), actual[name], expected[name]) for name in shared]

            float_pairs = [pair for pair in pairs if pair.expected.is_floating_point() and pair.has_one_shape]
            if not float_pairs or not len(float_pairs) == len(expected) == len(actual):
                are_all_floats = False
            if metrics is None:
                float_pairs = [pair.sampled() for pair in float_pairs]
            floats.add(float_pairs, call)

            samples = call.batch_size(batches.axes) if batches.axes else None
            for pair in pairs:
                if not pair.kind.are_logits:
                    decisions[pair.name].add(pair.actual, pair.expected, samples, rankings.lengths)

    rows = [decision_row(name, tallies) for name, tallies in of_all_ranks(dict(decisions), batches.ranks).items()]
    return _Returned(floats.rows(), [row for row in rows if row], all(batches.ranks.gather(are_all_floats)))


def _rows_of_each_graph(run: PairedRun, batches: GraphBatches, metrics: Metrics | None) -> list[OutputRow]:
    student, teacher = run.student.model, run.teacher.model
    model = teacher if isinstance(teacher, Captured) and teacher is not student else None
    tallies = Tallies(batches.axes, batches.ranks, metrics)
    for call, pairs in pairs_of_each_graph(student, _shuffled(batches), in_full=metrics is not None, model=model):
        tallies.add(pairs, call)
    return tallies.rows()


def _shuffled(batches: GraphBatches) -> Iterator[Call]:
    """A tally takes an output's offset from its first batches, so they must stand for all."""
    return (batches.calls[index] for index in progress(share_of(range(len(batches.calls))), "judging"))
