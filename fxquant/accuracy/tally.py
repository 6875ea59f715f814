"""Adds up one output's signal and noise, sample by sample and part by part."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.accuracy.energies import Energies
from fxquant.accuracy.result import OutputRow
from fxquant.algorithms.kinds import EMBEDDING, TOKENS, VALUES, Kind
from fxquant.algorithms.metrics import are_masked, by_sample, divergences
from fxquant.algorithms.signals import Part, find_parts, shared_offset, variation
from fxquant.graph.layers import widened

Metric = Callable[[Tensor, Tensor], Tensor | float]
"""Takes one output of the student and the teacher's."""

# More waiting samples would show the offset better, and would take more memory.
_MOST_WAITING_SAMPLES = 256
_MOST_WAITING_VALUES = 1 << 23
_WIDEST_LOGITS = 50.0  # Values whose largest lies further above their median are pixels or the like, not logits.
_MASK_FACTOR = 2  # A constant that is this many times as large as all computed values is a mask.


class _Batch(NamedTuple):
    expected: Tensor
    """The teacher's values, with NaN where they are masked."""
    errors: Tensor
    input_energy: Tensor


class Tally:
    """The first samples wait until they show the output's offset and its parts, so they should stand for all."""

    def __init__(self, kind: Kind) -> None:
        self.kind = kind
        self.values = 0
        self.whole = Energies()
        self.parts: dict[str, Energies] = {}
        self.means: dict[str, list[tuple[float, int]]] = {}
        """By measure: each batch's value and its number of samples."""
        self.first_choices: set[int] = set()
        self.widest_row = 0.0
        self._are_tokens = kind.name == TOKENS.name
        self._waiting: list[_Batch] = []
        self._offset: Tensor | None = None
        self._parts: list[Part] = []

    def add(
        self, actual: Tensor, expected: Tensor, input_energy: Tensor | None, metrics: Mapping[str, Metric] | None
    ) -> None:
        """`input_energy` has a number for each sample. Unless `metrics` is None, a report's measures are taken too."""
        if actual.shape != expected.shape:
            self.whole.add_failure()
            return
        if not expected.numel():
            return
        if self._are_tokens and expected.dim() > 2 and len(expected) > 1:  # The logits of one text are large enough.
            for actual_text, expected_text in zip(actual.split(1), expected.split(1), strict=True):
                self.add(actual_text, expected_text, None, metrics)
            return
        batch = self._batch(actual, expected, input_energy)
        self.values += batch.expected.numel()
        for name, value in self._measures(actual, expected, batch, metrics).items():
            mean = float(torch.as_tensor(value).cpu().double().mean())
            self.means.setdefault(name, []).append((mean, len(batch.expected)))
        if self._waiting and self._waiting[0].expected.dim() != batch.expected.dim():
            self.finish()
        self._waiting.append(batch)
        if not self._must_wait():
            self.finish()

    def finish(self) -> "Tally":
        """Count the samples that still wait."""
        if not self._waiting:
            return self
        if self._offset is None:
            self._offset, self._parts = self._offset_and_parts([batch.expected for batch in self._waiting])
        for expected, errors, input_energy in self._waiting:
            varying = variation(expected, self._offset)
            self.whole.add(expected, varying, errors, input_energy)
            for part in self._parts:
                if part.fits(expected):
                    energies = self.parts.setdefault(str(part), Energies())
                    energies.add(part.of(expected), part.of(varying), part.of(errors), input_energy)
        self._waiting = []
        return self

    def _must_wait(self) -> bool:
        if self._offset is not None or self._are_tokens:
            return False
        samples = sum(len(batch.expected) for batch in self._waiting)
        return samples <= 1 or (samples < _MOST_WAITING_SAMPLES and self.values < _MOST_WAITING_VALUES)

    def _offset_and_parts(self, batches: list[Tensor]) -> tuple[Tensor, list[Part]]:
        if self._are_tokens:  # How likely each token is on the whole is part of what a language model says.
            return torch.zeros(()), []
        offset = shared_offset(batches)
        return offset, find_parts(batches, offset) if self.kind == VALUES else []

    def _batch(self, actual: Tensor, expected: Tensor, input_energy: Tensor | None) -> _Batch:
        # Logits of tokens take much memory, and have no offset so large that it would need float64.
        dtype = torch.float32 if self._are_tokens else torch.float64
        actual, expected = (_as_real(x).cpu().to(dtype) for x in (actual, expected))
        is_masked = _masked(actual, expected)
        errors = (actual - expected).masked_fill_(is_masked, math.nan)
        expected = expected.masked_fill(is_masked, math.nan)
        if self.kind.are_logits:
            axis = self.kind.class_axis(expected)
            expected.sub_(expected.nanmean(axis, keepdim=True))
            errors.sub_(errors.nanmean(axis, keepdim=True))
        errors.masked_fill_(errors.isnan() & ~is_masked, math.inf)
        if input_energy is None or len(input_energy) != len(expected):
            input_energy = torch.ones(len(expected))
        return _Batch(expected, errors, input_energy)

    def _measures(
        self, actual: Tensor, expected: Tensor, batch: _Batch, metrics: Mapping[str, Metric] | None
    ) -> dict[str, Tensor | float]:
        is_for_report = metrics is not None
        measures: dict[str, Tensor | float] = {}
        if self._reads_as_logits(expected, is_for_report):
            measures |= self._logit_measures(actual, expected)
        if is_for_report or self.kind == EMBEDDING:
            teachers = by_sample(batch.expected.nan_to_num(0))
            students = by_sample((batch.expected + batch.errors).nan_to_num(0))
            measures["cosine"] = F.cosine_similarity(teachers, students, eps=1e-30)
        for name, metric in (metrics or {}).items():
            measures[name] = metric(actual, expected)
        return measures

    def _reads_as_logits(self, expected: Tensor, is_for_report: bool) -> bool:
        """Plain values may be logits that nothing names."""
        if expected.is_complex() or expected.dim() < 2 or expected.shape[self.kind.class_axis(expected)] < 2:
            return False
        return self.kind.are_logits or (self.kind == VALUES and (expected.dim() == 2 or is_for_report))

    def _logit_measures(self, actual: Tensor, expected: Tensor) -> dict[str, Tensor | float]:
        rows, actual_rows = self.kind.as_rows(expected), self.kind.as_rows(actual)
        choices = rows.argmax(1)
        self.first_choices.update(choices.unique().tolist())
        if self.kind == VALUES:
            self.widest_row = max(self.widest_row, float((rows.amax(1) - rows.median(1).values).max()))
        return {
            "kl": divergences(rows, actual_rows),
            "certainty": divergences(rows, torch.zeros_like(rows)),
            "agreement": actual_rows.argmax(1) == choices,
        }


def _as_real(x: Tensor) -> Tensor:
    if x.is_complex():
        x = torch.view_as_real(x.resolve_conj())
    return torch.atleast_1d(widened(x))


def _masked(actual: Tensor, expected: Tensor) -> Tensor:
    """A value that both sides have exactly is taken for a constant."""
    is_masked = are_masked(expected)
    agrees = expected == actual
    if 0 < agrees.count_nonzero() < agrees.numel():
        magnitudes = expected.abs()
        is_masked |= agrees & (magnitudes > _MASK_FACTOR * magnitudes.masked_fill(agrees, 0).max())
    return is_masked


def output_row(name: str, tallies: list[Tally]) -> OutputRow:
    """The figures of one output, from the finished tallies of all ranks."""
    means = _means(tallies)
    whole = Energies.joined([tally.whole for tally in tallies])
    parts = _parts(tallies)
    choices = {choice for tally in tallies for choice in tally.first_choices}
    return OutputRow(
        name=name,
        samples=len(whole.noise),
        snr_db=whole.decibels(),
        kl=means.pop("kl", None),
        agreement=means.pop("agreement", None),
        cosine=means.pop("cosine", None),
        certainty=means.pop("certainty", None),
        metrics=means,  # What is left are the user's own measures.
        values=sum(tally.values for tally in tallies),
        signal=sum(whole.whole),
        noise=sum(whole.noise),
        kind=tallies[0].kind.name,
        worst_tenth_db=whole.worst_tenth_decibels(),
        parts={label: part.decibels() for label, part in parts.items()},
        with_offset_db=whole.decibels(with_offset=True),
        lacks_positives=any(each.lacks_positives for each in (whole, *parts.values())),
        may_be_logits=len(choices) > 1 and max(tally.widest_row for tally in tallies) <= _WIDEST_LOGITS,
    )


def _means(tallies: list[Tally]) -> dict[str, float]:
    by_measure: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for tally in tallies:
        for name, batches in tally.means.items():
            by_measure[name] += batches
    return {
        name: sum(mean * count for mean, count in batches) / sum(count for _, count in batches)
        for name, batches in by_measure.items()
    }


def _parts(tallies: list[Tally]) -> dict[str, Energies]:
    by_label = defaultdict(list)
    for tally in tallies:
        for label, energies in tally.parts.items():
            by_label[label].append(energies)
    return {label: Energies.joined(all_ranks) for label, all_ranks in by_label.items()}
