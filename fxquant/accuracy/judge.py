"""Runs a student beside its teacher, and compares each output apart, on the reading that its kind gives."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxquant.accuracy.decisions import DecisionTally, Rankings, decision_row
from fxquant.accuracy.fading import fading_db
from fxquant.accuracy.result import DecisionRow, OutputRow, least_db
from fxquant.accuracy.tally import Metric, Tally, output_row
from fxquant.algorithms.kinds import CLASSES, VALUES, Kind
from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured, join, opaque_modules, regions
from fxquant.graph.state import isolated, rounding_once
from fxquant.graph.trees import map_tensors, named_tensors, tensors_in, without_caches
from fxquant.nn import QuantLayer, quantizers_off
from fxquant.running.batches import Batches, share_of
from fxquant.running.evaluator import Evaluator, redirected, stateless
from fxquant.running.heap import trimming
from fxquant.running.holding_out import float_samples
from fxquant.running.outputs import Outputs, stored_kind

_SMALL_OFFSET_DB = 5.0
_FEWEST_COLUMNS = 3
_LEVEL = 10.0  # in energy


class Judgement(NamedTuple):
    outputs: list[OutputRow]
    """The float outputs, or the last floats before a decision."""
    decisions: list[DecisionRow]
    """What is returned after a decision."""


class _Pair(NamedTuple):
    name: str
    kind: Kind
    actual: Tensor
    expected: Tensor
    skip: Tensor | None = None
    """A term of `expected` that no layer has a part in."""


class _Tallies:
    def __init__(self, data: Batches, metrics: Mapping[str, Metric] | None) -> None:
        self.data, self.metrics, self.by_name = data, metrics, dict[str, Tally]()
        self.without_skips: dict[str, Tally] = {}
        self.without_levels: dict[str, Tally] = {}

    def add(self, pair: _Pair, call: Call) -> None:
        rows = float_samples(call, self.data.axes) if self.data.axes else []
        loudness = torch.stack([x.cpu().double().square().mean(1) for x in rows]).sum(0) if rows else None
        self.by_name.setdefault(pair.name, Tally(pair.kind)).add(pair.actual, pair.expected, loudness, self.metrics)
        if pair.skip is not None and pair.actual.shape == pair.expected.shape:
            tally = self.without_skips.setdefault(pair.name, Tally(VALUES))
            tally.add(pair.actual - pair.skip, pair.expected - pair.skip, loudness, None)
        if pair.kind == VALUES and _has_level(pair.expected):
            self.without_levels.setdefault(pair.name, Tally(CLASSES)).add(pair.actual, pair.expected, loudness, None)

    def rows(self) -> list[OutputRow]:
        skips, levels = (
            {row.name: least_db([row]) for row in self._rows(own)} for own in (self.without_skips, self.without_levels)
        )
        return [
            replace(row, without_skip_db=skips.get(row.name, math.nan), without_level_db=levels.get(row.name, math.nan))
            for row in self._rows(self.by_name)
        ]

    def _rows(self, own: dict[str, Tally]) -> list[OutputRow]:
        finished = {name: tally.finish() for name, tally in own.items()}
        return [output_row(name, tallies) for name, tallies in _of_all_ranks(finished, self.data).items()]


def _has_level(x: Tensor) -> bool:
    """Whether what a row's values share dwarfs their differences, as in a forecast or in unnamed logits."""
    if x.dim() != 2 or x.shape[1] < _FEWEST_COLUMNS or not x.is_floating_point():
        return False
    return bool(x.float().square().mean() > _LEVEL * x.float().var(1).mean() > 0)


def _of_all_ranks(own: dict[str, Any], data: Batches) -> dict[str, list[Any]]:
    result = defaultdict(list)
    for each in data.ranks.gather(own):
        for name, tally in each.items():
            result[name].append(tally)
    return result


@torch.no_grad()
def judge(
    student: Captured, data: Batches, model: nn.Module | None = None, metrics: Mapping[str, Metric] | None = None
) -> Judgement:
    """Against `model`. None stands for one that the student, with its quantizers off, is known to equal.

    With `metrics`, even none, the usual measures besides the noise are taken too.
    """
    data.calls(student)  # Reading the data runs the student, so it must come before anything watches that.
    outputs, decisions = _compare(student, data, model, metrics)
    if any(row.snr_db < row.with_offset_db - _SMALL_OFFSET_DB for row in outputs):
        fading = fading_db(student, data)
        outputs = [replace(row, fading_db=fading) for row in outputs]
    return Judgement(outputs, decisions)


def _compare(
    student: Captured, data: Batches, model: nn.Module | None, metrics: Mapping[str, Metric] | None
) -> Judgement:
    outputs = None if student.is_opaque else Outputs(student, trusts_python=True)
    is_direct = outputs is None or outputs.is_direct
    with stateless(student):
        if model is None and is_direct and not opaque_modules(student):
            return Judgement(_inner_rows(student, data, metrics), [])
        returned, decisions, is_plain = _returned_rows(student, data, model, metrics)
        if is_direct and is_plain:
            return Judgement(returned, [])
        undecided = {row.name: row for row in returned if outputs and not is_direct and row.name in outputs.undecided}
        rows = [undecided.get(row.name, row) for row in _inner_rows(student, data, metrics)]
    return Judgement(rows, [row for row in decisions if row.name not in undecided])


def _shuffled(student: Captured, data: Batches) -> Iterator[Call]:
    calls = data.calls(student)
    return (calls[index] for index in trimming(share_of(range(len(calls)))))


def _returned_rows(
    student: Captured, data: Batches, model: nn.Module | None, metrics: Mapping[str, Metric] | None
) -> tuple[list[OutputRow], list[DecisionRow], bool]:
    """Each output read as floats, and read as a decision. The last result says that no output showed a decision."""
    floats, decisions, is_plain = _Tallies(data, metrics), defaultdict[str, DecisionTally](DecisionTally), True
    with rounding_once(student):
        for call in _shuffled(student, data):
            with quantizers_off(student), Rankings() as rankings:
                expected = named_tensors(without_caches(call.dry_run(student if model is None else model)), "output")
            actual = named_tensors(without_caches(call.dry_run(student)), "output")
            is_plain &= bool(expected) and actual.keys() == expected.keys()
            for name in (name for name in expected if name in actual):
                pair = _Pair(name, stored_kind(student, name), actual[name], expected[name])
                is_float = pair.expected.is_floating_point() and pair.actual.shape == pair.expected.shape
                is_plain &= is_float
                if is_float and metrics is None:
                    pair = _Pair(name, pair.kind, pair.kind.sampled(pair.actual), pair.kind.sampled(pair.expected))
                if is_float:
                    floats.add(pair, call)
                if not pair.kind.are_logits:
                    samples = call.batch_size(data.axes) if data.axes else None
                    decisions[name].add(pair.actual, pair.expected, samples, rankings.lengths)
    found = (decision_row(name, tallies) for name, tallies in _of_all_ranks(dict(decisions), data).items())
    return floats.rows(), [row for row in found if row], all(data.ranks.gather(is_plain))


def _inner_rows(student: Captured, data: Batches, metrics: Mapping[str, Metric] | None) -> list[OutputRow]:
    tallies = _Tallies(data, metrics)
    for pair, call in _of_each_graph(student, data, in_full=metrics is not None):
        tallies.add(pair, call)
    return tallies.rows()


def _of_each_graph(student: Captured, data: Batches, in_full: bool) -> Iterator[tuple[_Pair, Call]]:
    """The float form leads, since after a decision the two sides' tensors no longer correspond.

    Where a graph is handed another's result, the student gets its own version, and only the later graph is judged.
    """
    prefixes = {graph: prefix for prefix, graph in regions(student)}
    outputs = {graph: Outputs(graph) for graph in prefixes}
    quantized, in_float = Evaluator(), Evaluator(in_float={node for graph in prefixes for node in graph.graph.nodes})
    versions: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
    """By the identity and the version of a float form's tensor: itself, and the student's."""
    pending: list[tuple[_Pair, Tensor]] = []
    """A pair holds a copy of the float form's tensor, which later code cannot write to. The tensor itself follows."""
    is_students_turn = False

    def run_both(graph: Captured, call: Call) -> Any:
        nonlocal is_students_turn
        if is_students_turn:  # It has reached a graph within a graph.
            return analysis.run(graph, call, evaluate=quantized)
        own, output, given = outputs[graph], graph.graph.output_node().name, {_key(x) for x in tensors_in(call)}
        own_call = map_tensors(lambda x: versions.get(_key(x), (x, x))[1], call).copy()
        pending[:] = [each for each in pending if _key(each[1]) not in given & versions.keys()]
        is_students_turn = True
        with isolated(seed=0), stateless(graph), torch.no_grad():  # Chance and state are the same on both sides.
            actual = own.values(graph, own_call, quantized)
        is_students_turn = False
        with isolated(seed=0), torch.no_grad():
            expected = own.values(graph, call, in_float)
        if own.is_direct:
            results = zip(tensors_in(expected[output]), tensors_in(actual[output]), strict=False)
            versions.update({_key(x): (x, version) for x, version in results if x.shape == version.shape})
        if any(isinstance(module, QuantLayer) for module in graph.modules()):
            found = own.among(actual, in_full)
            for name, x in own.among(expected, in_full).items():
                skip = expected.get(own.skips[name].name) if name in own.skips and not prefixes[graph] else None
                pending.append((_Pair(join(prefixes[graph], name), own.kind(name), found[name], x.clone(), skip), x))
        return expected[output]

    with redirected(student, run_both):
        for call in _shuffled(student, data):
            call.on(student)
            yield from ((pair, call) for pair, _ in pending)
            pending.clear()
            versions.clear()


def _key(x: Tensor) -> tuple[int, int]:
    return id(x), x._version
