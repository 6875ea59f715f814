"""Whether a student's outputs are good, and how to say so."""

import math
from typing import NamedTuple

from fxquant.accuracy.judge import Judgement
from fxquant.accuracy.result import DecisionRow, OutputRow, least_db
from fxquant.graph.comparing import Noise

GOOD_DB = 20.0
"""From here up, the noise has at most a tenth of the signal's amplitude."""
RUINED_DB = 6.0
"""Under this, the noise has more than half of the signal's amplitude."""

_OFFSET_ALLOWANCE_DB = 5.0  # The offset of a trained classifier or encoder is up to about this much of its figure.
_PART_ALLOWANCE_DB = 5.0  # A part has an offset too.
_SKIP_ALLOWANCE_DB = 8.0  # A denoiser that adds noise this far below what it removes has still done its work.
_WORST_TENTH_ALLOWANCE_DB = 8.0  # Even noise leaves the worst tenth of the samples about this far behind.
_DECISION_ALLOWANCE_DB = 10.0  # So a decision is good until a tenth of its answers change, and ruined at a quarter.

# An output's certainty is the KL divergence of the model's probabilities from even ones, in nats.
_CONFIDENT = 2.0  # From this certainty up, most of a classifier's logits are too low to matter.
# A confident classifier whose KL divergence is at most the key's share of its certainty passes from the value up.
_GOOD_LOGITS_DB = {0.02: 12.0, 0.01: 9.0}
_LOST_SHARE = 0.05  # At a KL divergence of this share of the certainty, about one first choice in five changes.
_GOOD_TOKEN_KL = 0.025  # A language model with this KL divergence counts as `GOOD_DB`.
_GOOD_TOKEN_SHARE = 0.01  # A language model with little certainty is held to this share of it.


class Reading(NamedTuple):
    """One way in which one output was judged."""

    output: str
    decibels: float
    allowance: float
    """By how much this reading may fall short of what is asked of a whole output."""
    text: str
    """What was found, up to the words that name the samples."""
    samples: int

    @property
    def figure(self) -> float:
        return self.decibels + self.allowance

    @property
    def is_ruined(self) -> bool:
        return self.decibels < RUINED_DB


def readings(judgement: Judgement, is_required: bool = False) -> list[Reading]:
    """All readings that have a figure. With `is_required`, the user has asked for a number of decibels."""
    result = [reading for row in judgement.outputs for reading in _output_readings(row, is_required)]
    return result + _poor_decisions(judgement.decisions)


def worst(found: list[Reading]) -> Reading | None:
    """A ruined reading comes before any other, whatever its allowance."""
    return min(found, key=lambda reading: (not reading.is_ruined, reading.figure), default=None)


def finding(reading: Reading | None, samples: str) -> str:
    """The reading as a sentence. `samples` is what to call the samples, such as "held-out samples"."""
    if reading is None:
        return "no float output could be compared with the model's"
    return f"{reading.text} {reading.samples} {samples}"


def is_good(row: OutputRow) -> bool:
    if _probabilities_hold(row):
        return True
    return all(reading.figure >= GOOD_DB for reading in _output_readings(row, is_required=False))


def all_good(judgement: Judgement) -> bool:
    if not judgement.outputs:
        return False
    return all(map(is_good, judgement.outputs)) and not _poor_decisions(judgement.decisions)


def _output_readings(row: OutputRow, is_required: bool) -> list[Reading]:
    if row.kind == "tokens" and row.kl is not None and not is_required:
        found = [_token_reading(row, row.kl)]
    else:
        found = _snr_readings(row, _NO_EXCUSES if is_required else _excuses_for(row))
        if not is_required and _probabilities_hold(row):
            found = found[:1]  # Only the whole output counts, since its quiet columns are classes that the data lacks.
    return [reading for reading in found if not math.isnan(reading.decibels)]


def _token_reading(row: OutputRow, kl: float) -> Reading:
    """Of a vocabulary only the likely tokens matter, so the KL divergence stands in for the noise."""
    allowed = min(_GOOD_TOKEN_KL, _GOOD_TOKEN_SHARE * (row.certainty or math.inf))
    noise = max(kl, 0) if math.isfinite(kl) else math.inf
    text = f"`{row.name}` has a KL divergence of {kl:.3g} from the model's on"
    return Reading(row.name, GOOD_DB + Noise(allowed, noise).decibels, 0, text, row.samples)


class _Excuses(NamedTuple):
    """What is not held against a student, in decibels, unless the user has asked for a number."""

    fading: float
    """The variation that the model itself loses on the way to its last layer."""
    faded_offset: float
    """As much of the output's offset as that fading explains."""
    offset_allowance: float
    part_allowance: float


_NO_EXCUSES = _Excuses(0, 0, 0, 0)


def _excuses_for(row: OutputRow) -> _Excuses:
    gap = row.with_offset_db - row.snr_db
    offset_db = 0 if math.isnan(gap) else max(gap, 0)
    faded_offset = min(row.fading_db, offset_db)
    offset_allowance = min(offset_db - faded_offset, _OFFSET_ALLOWANCE_DB)
    return _Excuses(row.fading_db, faded_offset, offset_allowance, _PART_ALLOWANCE_DB)


def _snr_readings(row: OutputRow, excuses: _Excuses) -> list[Reading]:
    """The whole output comes first."""
    name = row.name
    found = []

    def add(subject: str, decibels: float, excused: float, allowance: float, samples: str = "") -> None:
        text = f"{subject} {decibels:.1f} dB from the model's on{samples}"
        found.append(Reading(name, decibels + excused, allowance, text, row.samples))

    add(f"`{name}` is", row.snr_db, excuses.faded_offset, excuses.offset_allowance)
    for index, decibels in row.parts.items():
        subject = f"`{name}{index}`, whose values are far smaller than the rest, is"
        add(subject, decibels, excuses.fading, excuses.part_allowance)
    if row.without_skip_db + _SKIP_ALLOWANCE_DB < GOOD_DB:
        subject = f"what the layers add to the input in `{name}` is"
        add(subject, row.without_skip_db, excuses.fading, _SKIP_ALLOWANCE_DB)
    if row.without_level_db + _SKIP_ALLOWANCE_DB < GOOD_DB:
        subject = f"the differences within a row of `{name}` are"
        add(subject, row.without_level_db, excuses.fading, _SKIP_ALLOWANCE_DB)
    if row.worst_tenth_db + _WORST_TENTH_ALLOWANCE_DB < row.snr_db + excuses.offset_allowance:
        add(f"`{name}` is", row.worst_tenth_db, excuses.faded_offset, _WORST_TENTH_ALLOWANCE_DB, " the worst tenth of")
    return found


def _poor_decisions(rows: list[DecisionRow]) -> list[Reading]:
    """A good decision has no reading, so that its allowance does not limit a figure that the user asked for."""
    found = []
    for row in rows:
        text = f"{row.changed:.0%} of the decisions in `{row.name}` differ from the model's on"
        found.append(Reading(row.name, Noise(1, row.at_least).decibels, _DECISION_ALLOWANCE_DB, text, row.samples))
    return [reading for reading in found if reading.figure < GOOD_DB]


def _is_confident(row: OutputRow) -> bool:
    may_be_classes = row.kind == "classes" or (row.kind == "values" and row.may_be_logits)
    return may_be_classes and (row.certainty or 0) >= _CONFIDENT


def _probabilities_hold(row: OutputRow) -> bool:
    """Most of a classifier's logits are too low to matter, so it may be a little noisier if its probabilities hold."""
    if not _is_confident(row) or row.kl is None or row.certainty is None:
        return False
    return any(row.kl <= share * row.certainty and row.snr_db >= needed for share, needed in _GOOD_LOGITS_DB.items())


def hardly_varying(rows: list[OutputRow]) -> list[str]:
    """A line of a warning for each output that passes only because the model's own variation fades."""
    return [
        f"The model's `{row.name}` hardly depends on its input, as with random weights. The student matches the "
        f"mean output to {row.with_offset_db:.1f} dB, but not the small differences between samples"
        for row in rows
        if row.snr_db < RUINED_DB and row.fading_db
    ]


def lost_answers(rows: list[OutputRow], samples: str) -> list[str]:
    """A line of a warning for each confident classifier whose top-1 classes have changed."""
    return [
        f"Read as logits, `{row.name}` has a KL divergence of {row.kl:.2g} from the model's, and the same top-1 "
        f"class for {row.agreement:.0%} of {row.samples} {samples}"
        for row in rows
        if _is_confident(row) and least_db([row]) < GOOD_DB and (row.kl or 0) > _LOST_SHARE * (row.certainty or 0)
    ]
