"""Whether a student's outputs are good, and how to say so."""

import math
from typing import NamedTuple

from fxquant.accuracy.judge import Judgement
from fxquant.accuracy.result import DecisionRow, OutputRow, least_db
from fxquant.graph.trees import Noise

GOOD_DB = 20.0
RUINED_DB = 6.0
_OFFSET_ALLOWANCE_DB = 5.0  # The offset of a trained classifier or encoder is up to about this much of its figure.
_PART_ALLOWANCE_DB = 5.0  # A part has an offset too.
_SKIP_ALLOWANCE_DB = 8.0  # A denoiser that adds noise this far below what it removes has still done its work.
_WORST_TENTH_ALLOWANCE_DB = 8.0  # Even noise leaves the worst tenth of the samples about this far behind.
_DECISION_ALLOWANCE_DB = 10.0  # So a decision is good until a tenth of its answers change, and ruined at a quarter.
_GOOD_LOGITS_DB = {0.02: 12.0, 0.01: 9.0}  # by the most KL divergence, as a share of the certainty
_CERTAIN = 2.0  # nats
_LOST = 0.05  # of the certainty, where about one first choice in five changes
_GOOD_TOKEN_KL = 0.025
_GOOD_TOKEN_SHARE = 0.01  # of the certainty, for a model that has little


class Reading(NamedTuple):
    """One way in which one output was judged."""

    output: str
    decibels: float
    allowance: float
    """By how much it may fall short of what is asked of a whole output."""
    text: str
    """What was found, up to the words that name the samples."""
    samples: int

    @property
    def figure(self) -> float:
        return self.decibels + self.allowance


def readings(found: Judgement, is_required: bool = False) -> list[Reading]:
    """Those that have a figure. With `is_required`, the user has asked for a number of decibels."""
    result = [each for row in found.outputs for each in _of_output(row, is_required)]
    result += [each for each in map(_of_decision, found.decisions) if each.figure < GOOD_DB]
    return [each for each in result if not math.isnan(each.decibels)]


def _of_output(row: OutputRow, is_required: bool) -> list[Reading]:
    text = f"`{row.name}` is {row.snr_db:.1f} dB from the model's on"
    if row.kind == "tokens" and row.kl is not None and not is_required:
        # Of a vocabulary only the likely tokens matter, so the KL divergence stands in for the noise.
        allowed = min(_GOOD_TOKEN_KL, _GOOD_TOKEN_SHARE * (row.certainty or math.inf))
        decibels = GOOD_DB + Noise(allowed, max(row.kl, 0) if math.isfinite(row.kl) else math.inf).decibels
        text = f"`{row.name}` has a KL divergence of {row.kl:.3g} from the model's on"
        return [Reading(row.name, decibels, 0, text, row.samples)]
    offset_db = 0 if math.isnan(gap := row.with_offset_db - row.snr_db) else max(gap, 0)
    fading_db = 0 if is_required else row.fading_db
    excused = min(fading_db, offset_db)
    allowance = 0 if is_required else min(offset_db - excused, _OFFSET_ALLOWANCE_DB)
    result = [Reading(row.name, row.snr_db + excused, allowance, text, row.samples)]
    if not is_required and _probabilities_hold(row):  # Its quiet columns are classes that these samples lack.
        return result
    for index, decibels in row.parts.items():
        text = f"`{row.name}{index}`, which is far quieter than the rest, is {decibels:.1f} dB from the model's on"
        result.append(
            Reading(row.name, decibels + fading_db, 0 if is_required else _PART_ALLOWANCE_DB, text, row.samples)
        )
    if row.without_skip_db + _SKIP_ALLOWANCE_DB < GOOD_DB:
        text = f"what the layers add to the input in `{row.name}` is {row.without_skip_db:.1f} dB from the model's on"
        result.append(Reading(row.name, row.without_skip_db + fading_db, _SKIP_ALLOWANCE_DB, text, row.samples))
    if row.without_level_db + _SKIP_ALLOWANCE_DB < GOOD_DB:
        text = f"the differences within a row of `{row.name}` are {row.without_level_db:.1f} dB from the model's on"
        result.append(Reading(row.name, row.without_level_db + fading_db, _SKIP_ALLOWANCE_DB, text, row.samples))
    if row.worst_tenth_db + _WORST_TENTH_ALLOWANCE_DB < row.snr_db + allowance:
        text = f"`{row.name}` is {row.worst_tenth_db:.1f} dB from the model's on the worst tenth of"
        result.append(Reading(row.name, row.worst_tenth_db + excused, _WORST_TENTH_ALLOWANCE_DB, text, row.samples))
    return result


def _of_decision(row: DecisionRow) -> Reading:
    text = f"{row.changed:.0%} of the decisions in `{row.name}` differ from the model's on"
    return Reading(row.name, Noise(1, row.at_least).decibels, _DECISION_ALLOWANCE_DB, text, row.samples)


def worst(found: list[Reading]) -> Reading | None:
    """One that is ruined comes before any that is not."""
    return min(found, key=lambda each: (each.decibels >= RUINED_DB, each.figure), default=None)


def _is_confident(row: OutputRow) -> bool:
    may_be_classes = row.kind == "classes" or (row.kind == "values" and row.may_be_logits)
    return may_be_classes and (row.certainty or 0) >= _CERTAIN


def _probabilities_hold(row: OutputRow) -> bool:
    """Most of a classifier's logits are too low to matter, so it may be a little noisier if its probabilities hold."""
    if not _is_confident(row) or row.kl is None or row.certainty is None:
        return False
    return any(row.kl <= share * row.certainty and row.snr_db >= needed for share, needed in _GOOD_LOGITS_DB.items())


def is_good(row: OutputRow) -> bool:
    return _probabilities_hold(row) or all(each.figure >= GOOD_DB for each in readings(Judgement([row], [])))


def all_good(found: Judgement) -> bool:
    return bool(found.outputs) and all(map(is_good, found.outputs)) and not readings(Judgement([], found.decisions))


def hardly_varying(rows: list[OutputRow]) -> list[str]:
    return [
        f"The model's `{row.name}` hardly depends on its input, as with random weights. The student has what all "
        f"samples share to {row.with_offset_db:.1f} dB, but not what little varies"
        for row in rows
        if row.snr_db < RUINED_DB and row.fading_db
    ]


def lost_answers(rows: list[OutputRow], samples: str) -> list[str]:
    return [
        f"Read as logits, `{row.name}` has a KL divergence of {row.kl:.2g} from the model's, and the same first "
        f"choice for {row.agreement:.0%} of {row.samples} {samples}"
        for row in filter(_is_confident, rows)
        if least_db([row]) < GOOD_DB and (row.kl or 0) > _LOST * (row.certainty or 0)
    ]
