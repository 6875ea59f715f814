"""Adds up one output's signal and noise, sample by sample and part by part."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.accuracy.result import OutputRow
from fxquant.algorithms.kinds import EMBEDDING, TOKENS, VALUES, Kind
from fxquant.algorithms.metrics import are_masked, by_sample, divergences, sample_weights
from fxquant.algorithms.signals import Part, find_parts, shared_offset, signal_energies, variation
from fxquant.graph.layers import widened
from fxquant.graph.trees import Noise

Metric = Callable[[Tensor, Tensor], Tensor | float]
"""Takes one output of the student and the teacher's."""

_MOST_WAITING_SAMPLES = 256
_MOST_WAITING_VALUES = 1 << 23
_WORST_SHARE = 0.1
_LEAST_SWING = 0.25  # of a probability that tells a positive sample from the rest
_WIDEST_LOGITS = 50.0  # from the median to the first choice. Values that lie further apart are pixels or the like.


class _Batch(NamedTuple):
    """The teacher's values are NaN where they are masked."""

    expected: Tensor
    errors: Tensor
    loudness: Tensor


@dataclass
class _Energies:
    """For each sample. `varying` is the teacher's without the offset, and `loudness` that of the model's input."""

    whole: list[float] = field(default_factory=list)
    varying: list[float] = field(default_factory=list)
    noise: list[float] = field(default_factory=list)
    loudness: list[float] = field(default_factory=list)
    swings: list[float] = field(default_factory=list)
    """For each batch: the furthest that a value lies from the offset, or NaN unless all may be probabilities."""

    def add(self, expected: Tensor, varying: Tensor, errors: Tensor, loudness: Tensor) -> None:
        for sums, x in ((self.whole, expected), (self.varying, varying), (self.noise, errors)):
            sums += by_sample(x).square().nansum(1).tolist()
        self.loudness += loudness.tolist()
        is_outside = bool(((expected < 0) | (expected > 1)).any())
        self.swings.append(math.nan if is_outside else float(varying.nan_to_num(0).abs().max()))

    @property
    def are_probabilities(self) -> bool:
        return not any(map(math.isnan, self.swings))

    @property
    def lacks_positives(self) -> bool:
        return self.are_probabilities and max(self.swings, default=0) < _LEAST_SWING

    @staticmethod
    def joined(others: list["_Energies"]) -> "_Energies":
        return _Energies(**{name: [x for each in others for x in vars(each)[name]] for name in vars(others[0])})

    def _tensors(self) -> list[Tensor]:
        sums = self.whole, self.varying, self.noise, self.loudness
        whole, varying, *others = (torch.tensor(x, dtype=torch.float64) for x in sums)
        return [whole, signal_energies(varying, whole), *others]

    def decibels(self, with_offset: bool = False) -> float:
        whole, signals, noises, _ = self._tensors()
        signals = whole if with_offset else signals
        # Where most probabilities are all but zero, the few samples that have others are the signal.
        weights = torch.ones_like(signals) if self.are_probabilities else sample_weights(signals)
        return Noise(float(weights @ signals), float(weights @ noises)).decibels

    def of_the_worst(self) -> float:
        """A sample is held to the usual signal. If its input is quiet, and so is its output, it is held to its own."""
        whole, signals, noises, loudness = self._tensors()
        least = signals.mean() * (loudness / loudness.mean()).nan_to_num(1).clamp(max=1)
        signals = torch.maximum(torch.minimum(whole, signals.clamp(min=signals.mean())), least)
        shares = (noises / signals)[(signals > 0) & (whole > 0)]
        if not len(shares):
            return math.nan
        return Noise(1, float(shares.topk(math.ceil(_WORST_SHARE * len(shares))).values.median())).decibels


class Tally:
    """The first samples wait until they show the output's offset and its parts. They should stand for all."""

    def __init__(self, kind: Kind) -> None:
        self.kind, self.values = kind, 0
        self.all = _Energies()
        self.parts: dict[str, _Energies] = {}
        self.means: dict[str, list[tuple[float, int]]] = {}
        """By measure: each batch's value and its number of samples."""
        self.first_choices: set[int] = set()
        self.widest_row = 0.0
        self._waiting: list[_Batch] = []
        self._offset: Tensor | None = None
        self._parts: list[Part] = []

    def add(
        self, actual: Tensor, expected: Tensor, loudness: Tensor | None, metrics: Mapping[str, Metric] | None
    ) -> None:
        """With `metrics`, even none, the usual measures besides the noise are taken too."""
        if actual.shape != expected.shape:
            self.all.add(*torch.tensor([1, 1, math.inf, 1])[:, None])
            return
        if not expected.numel():
            return
        if self.kind.name == TOKENS.name and expected.dim() > 2 and len(expected) > 1:  # Each sample is large.
            for pair in zip(actual.split(1), expected.split(1), strict=True):
                self.add(*pair, None, metrics)
            return
        batch = self._batch(actual, expected, loudness)
        self.values += batch.expected.numel()
        for name, value in self._measures(actual, expected, batch, metrics).items():
            mean = float(torch.as_tensor(value).cpu().double().mean())
            self.means.setdefault(name, []).append((mean, len(batch.expected)))
        if self._waiting and self._waiting[0].expected.dim() != batch.expected.dim():
            self.finish()
        self._waiting.append(batch)
        samples = sum(len(each.expected) for each in self._waiting)
        is_enough = samples >= _MOST_WAITING_SAMPLES or (self.values >= _MOST_WAITING_VALUES and samples > 1)
        if is_enough or self._offset is not None or self.kind.name == TOKENS.name:
            self.finish()

    def _batch(self, actual: Tensor, expected: Tensor, loudness: Tensor | None) -> _Batch:
        dtype = torch.float32 if self.kind.name == TOKENS.name else torch.float64  # A vocabulary is tame, and large.
        actual, expected = (_real(x).cpu().to(dtype) for x in (actual, expected))
        is_masked, differs = are_masked(expected), expected != actual
        if differs.any():  # A constant that is louder than all that was computed is a mask too.
            is_masked |= ~differs & (expected.abs() > 2 * expected[differs].abs().max())
        errors = (actual - expected).masked_fill_(is_masked, math.nan)
        expected = expected.masked_fill(is_masked, math.nan)
        if self.kind.are_logits:
            axis = self.kind.class_axis(expected)
            expected, errors = (x.sub_(x.nanmean(axis, keepdim=True)) for x in (expected, errors))
        errors.masked_fill_(errors.isnan() & ~is_masked, math.inf)
        is_aligned = loudness is not None and len(loudness) == len(expected)
        return _Batch(expected, errors, loudness if is_aligned else torch.ones(len(expected)))  # type: ignore[arg-type]

    def _measures(
        self, actual: Tensor, expected: Tensor, batch: _Batch, metrics: Mapping[str, Metric] | None
    ) -> dict[str, Tensor | float]:
        found: dict[str, Tensor | float] = {}
        has_choice = expected.dim() > 1 and expected.shape[self.kind.class_axis(expected)] > 1
        may_be_logits = self.kind == VALUES and (expected.dim() == 2 or metrics is not None)
        if has_choice and not expected.is_complex() and (self.kind.are_logits or may_be_logits):
            rows, actual_rows = self.kind.as_rows(expected), self.kind.as_rows(actual)
            found["kl"], found["certainty"] = divergences(rows, actual_rows), divergences(rows, torch.zeros_like(rows))
            found["agreement"] = actual_rows.argmax(1) == (choices := rows.argmax(1))
            self.first_choices.update(choices.unique().tolist())
            if self.kind == VALUES:
                self.widest_row = max(self.widest_row, float((rows.amax(1) - rows.median(1).values).max()))
        if metrics is not None or self.kind == EMBEDDING:
            own, other = (by_sample(x.nan_to_num(0)) for x in (batch.expected, batch.expected + batch.errors))
            found["cosine"] = F.cosine_similarity(own, other, eps=1e-30)
        return found | {name: metric(actual, expected) for name, metric in (metrics or {}).items()}

    def finish(self) -> "Tally":
        """Count the samples that still wait."""
        waiting, self._waiting = self._waiting, []
        if waiting and self._offset is None:
            self._settle([batch.expected for batch in waiting])
        for expected, errors, loudness in waiting:
            varying = variation(expected, self._offset)  # type: ignore[arg-type]
            self.all.add(expected, varying, errors, loudness)
            for part in (part for part in self._parts if part.fits(expected)):
                sums = self.parts.setdefault(str(part), _Energies())
                sums.add(part.of(expected), part.of(varying), part.of(errors), loudness)
        return self

    def _settle(self, batches: list[Tensor]) -> None:
        # How likely each token is on the whole is part of what a language model says.
        self._offset = torch.zeros(()) if self.kind.name == TOKENS.name else shared_offset(batches)
        self._parts = find_parts(batches, self._offset) if self.kind == VALUES else []


def _real(x: Tensor) -> Tensor:
    return torch.atleast_1d(widened(torch.view_as_real(x.resolve_conj()) if x.is_complex() else x))


def output_row(name: str, tallies: list[Tally]) -> OutputRow:
    """From the finished tallies of all ranks."""
    means = {}
    for key in dict.fromkeys(key for tally in tallies for key in tally.means):
        pairs = [pair for tally in tallies for pair in tally.means.get(key, ())]
        means[key] = sum(mean * count for mean, count in pairs) / sum(count for _, count in pairs)
    kl, agreement, cosine, certainty = (means.pop(key, None) for key in ("kl", "agreement", "cosine", "certainty"))
    whole = _Energies.joined([tally.all for tally in tallies])
    labels = dict.fromkeys(label for tally in tallies for label in tally.parts)
    parts = {
        label: _Energies.joined([each.parts[label] for each in tallies if label in each.parts]) for label in labels
    }
    choices = {choice for tally in tallies for choice in tally.first_choices}
    return OutputRow(
        name=name,
        samples=len(whole.noise),
        snr_db=whole.decibels(),
        kl=kl,
        agreement=agreement,
        cosine=cosine,
        metrics=means,
        values=sum(tally.values for tally in tallies),
        signal=sum(whole.whole),
        noise=sum(whole.noise),
        certainty=certainty,
        kind=tallies[0].kind.name,
        worst_tenth_db=whole.of_the_worst(),
        parts={label: part.decibels() for label, part in parts.items()},
        with_offset_db=whole.decibels(with_offset=True),
        lacks_positives=any(each.lacks_positives for each in (whole, *parts.values())),
        may_be_logits=len(choices) > 1 and max(tally.widest_row for tally in tallies) <= _WIDEST_LOGITS,
    )
