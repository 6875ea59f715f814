"""Compares a student's outputs with its teacher's, each output apart and sample by sample."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.accuracy.result import OutputRow
from fxquant.algorithms.metrics import (
    are_masked,
    are_scores,
    are_token_scores,
    by_sample,
    centred,
    divergences,
    sample_weights,
)
from fxquant.distillation import Batches
from fxquant.distillation.evaluation import Evaluator, redirected, stateless
from fxquant.distillation.heap import trimming
from fxquant.distillation.outputs import Outputs
from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured, fetch, join, opaque_modules, regions
from fxquant.graph.state import isolated
from fxquant.graph.trees import Noise, map_tensors, named_tensors, tensors_in, without_caches
from fxquant.nn import QuantLayer, quantizers_off

Metric = Callable[[Tensor, Tensor], Tensor | float]
"""Takes one output of the student and the teacher's."""
Pairs = dict[str, tuple[Tensor, Tensor]]


@dataclass
class _Sums:
    signals: list[float] = field(default_factory=list)
    noises: list[float] = field(default_factory=list)
    values: int = 0
    is_of_tokens: bool = False
    means: dict[str, list[tuple[float, int]]] = field(default_factory=dict)
    """By measure: each batch's value and its number of samples."""

    def add(self, actual: Tensor, expected: Tensor, metrics: Mapping[str, Metric] | None) -> None:
        if actual.shape != expected.shape:
            self.signals, self.noises = [*self.signals, 1.0], [*self.noises, math.inf]
            return
        if not expected.numel():
            return
        self.is_of_tokens = are_token_scores(expected)
        if self.is_of_tokens and len(expected) > 1:  # each sample is large
            for pair in zip(actual.split(1), expected.split(1), strict=True):
                self.add(*pair, metrics)
            return
        exact = torch.float32 if self.is_of_tokens else torch.float64  # those are tame, and many
        rows, actual_rows = (by_sample(centred(x)).cpu().to(exact) for x in (expected, actual))
        self.values += rows.numel()
        is_masked, differs = are_masked(rows), rows != actual_rows
        if differs.any():  # any constant that is louder than all that was computed
            is_masked |= ~differs & (rows.abs() > 2 * rows[differs].abs().max())
        rows, actual_rows = rows.masked_fill(is_masked, 0), actual_rows.masked_fill(is_masked, 0)
        self.signals += rows.square().sum(1).tolist()
        self.noises += (rows - actual_rows).square().sum(1).nan_to_num(math.inf).tolist()
        is_scored = metrics is not None or are_scores(expected) or self.is_of_tokens
        scores = _as_scores(actual, expected) if is_scored else {}
        if are_scores(expected):
            scores["centred_noise"] = (rows - actual_rows).var(1) / rows.var(1).mean()
        if scores or metrics is not None:
            found = {"cosine": F.cosine_similarity(rows, actual_rows, eps=1e-30), **scores}
            for name, value in (
                found | {name: metric(actual, expected) for name, metric in (metrics or {}).items()}
            ).items():
                self.means.setdefault(name, []).append((float(torch.as_tensor(value).cpu().double().mean()), len(rows)))


def _as_scores(actual: Tensor, expected: Tensor) -> dict[str, Tensor]:
    """Classes lie on the last axis, or on axis 1 of an image."""
    axis = 1 if expected.dim() > 3 else -1
    if expected.dim() < 2 or expected.shape[axis] < 2 or expected.is_complex():
        return {}
    actual, expected = (x.movedim(axis, -1).flatten(0, -2) for x in (actual, expected))
    agreement, certainty = actual.argmax(1) == expected.argmax(1), divergences(expected, torch.zeros_like(expected))
    return {"kl": divergences(expected, actual), "agreement": agreement, "certainty": certainty}


@torch.no_grad()
def judge(
    student: Captured, teacher: Captured, data: Batches, metrics: Mapping[str, Metric] | None = None
) -> list[OutputRow]:
    """A row for each float output. With `metrics`, even none, the usual ones besides the noise are measured too."""
    sums: dict[str, _Sums] = defaultdict(_Sums)
    with stateless(student), stateless(teacher):
        for compared in (_of_the_whole, _of_each_graph):
            sums.clear()
            is_comparable = True
            for pairs in trimming(compared(student, teacher, data)):
                if not (is_comparable := pairs is not None):
                    break
                for name, pair in pairs.items():
                    sums[name].add(*pair, metrics)
            if all(data.ranks.gather(is_comparable)):
                break
    everyones = data.ranks.gather(dict(sums))
    names = dict.fromkeys(name for each in everyones for name in each)
    return [_row(name, [each[name] for each in everyones if name in each]) for name in names]


def _of_the_whole(student: Captured, teacher: Captured, data: Batches) -> Iterator[Pairs | None]:
    """For a model that runs Python of its own. None as soon as its results show a decision."""
    if not opaque_modules(student) or not (student.is_opaque or Outputs(student, trusts_python=True).is_direct):
        yield None
    for call in data.calls(student):
        with quantizers_off(teacher):
            expected = named_tensors(without_caches(call.dry_run(teacher)), "output")
        actual = named_tensors(without_caches(call.dry_run(student)), "output")
        shapes = [{name: x.shape for name, x in side.items()} for side in (actual, expected)]
        is_plain = shapes[0] == shapes[1] and expected and all(x.is_floating_point() for x in expected.values())
        yield {name: (actual[name], x) for name, x in expected.items()} if is_plain else None


def _of_each_graph(student: Captured, teacher: Captured, data: Batches) -> Iterator[Pairs]:
    """The teacher leads, since after a decision the two sides' tensors no longer correspond.

    Where a graph is handed another's result, the student gets its own version, and only the later graph is judged.
    """
    prefixes = {graph: prefix for prefix, graph in regions(teacher)}
    students = {graph: fetch(student, prefix) for graph, prefix in prefixes.items()}
    outputs = {graph: Outputs(own) for graph, own in students.items()}
    quantized, in_float = Evaluator(), Evaluator(in_float={node for graph in prefixes for node in graph.graph.nodes})
    versions: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
    """By the identity and the version of a teacher's tensor: itself, and the student's."""
    pending: list[tuple[str, Tensor, Tensor, Tensor]] = []
    """A name, the student's tensor, the teacher's, and a copy of that, which later code cannot write to."""
    is_students_turn = False

    def run_both(graph: Captured, call: Call) -> Any:
        nonlocal is_students_turn
        if is_students_turn:  # which is its own teacher, and has reached a graph within a graph
            return analysis.run(graph, call, evaluate=quantized)
        own, output, given = students[graph], graph.graph.output_node().name, {_key(x) for x in tensors_in(call)}
        own_call = map_tensors(lambda x: versions.get(_key(x), (x, x))[1], call).copy()
        pending[:] = [each for each in pending if _key(each[2]) not in given & versions.keys()]
        is_students_turn = True
        with isolated(seed=0), stateless(own), torch.no_grad():  # so that chance and state are the same on both sides
            actual = outputs[graph].values(own, own_call, quantized)
        is_students_turn = False
        with isolated(seed=0), torch.no_grad():
            expected = outputs[graph].values(graph, call, in_float)
        if outputs[graph].is_direct:
            results = zip(tensors_in(expected[output]), tensors_in(actual[output]), strict=False)
            versions.update({_key(x): (x, version) for x, version in results if x.shape == version.shape})
        if any(isinstance(module, QuantLayer) for module in own.modules()):
            sides = outputs[graph].among(actual), outputs[graph].among(expected)
            pending.extend((join(prefixes[graph], name), sides[0][name], x, x.clone()) for name, x in sides[1].items())
        return expected[output]

    with redirected(teacher, run_both):
        for call in data.calls(student):
            teacher(*call.args, **call.kwargs)
            yield from ({name: (actual, expected)} for name, actual, _, expected in pending)
            pending.clear()
            versions.clear()


def _key(x: Tensor) -> tuple[int, int]:
    return id(x), x._version


def _row(name: str, parts: list[_Sums]) -> OutputRow:
    signals, noises = (
        torch.tensor([x for part in parts for x in getattr(part, side)], dtype=torch.float64)
        for side in ("signals", "noises")
    )
    weights, means = sample_weights(signals), {}
    for key in parts[0].means:
        values, counts = torch.tensor(
            [pair for part in parts for pair in part.means.get(key, ())], dtype=torch.float64
        ).T
        means[key] = float(values @ counts / counts.sum())
    snr_db = Noise(float(weights @ signals), float(weights @ noises)).decibels
    kl, agreement, cosine, certainty = (means.pop(key, None) for key in ("kl", "agreement", "cosine", "certainty"))
    totals = sum(part.values for part in parts), float(signals.sum()), float(noises.sum())
    of_scores = certainty, parts[0].is_of_tokens, means.pop("centred_noise", None)
    return OutputRow(name, len(signals), snr_db, kl, agreement, cosine, means, *totals, *of_scores)


def worst(rows: list[OutputRow]) -> OutputRow | None:
    """Of those that have a figure. An output that is zero on both sides has none."""
    return min((row for row in rows if not math.isnan(row.snr_db)), key=lambda row: row.snr_db, default=None)
