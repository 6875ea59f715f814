"""Whether a student's outputs are good, and how to say so."""

import math
from dataclasses import replace

from fxquant.accuracy.judge import worst
from fxquant.accuracy.result import OutputRow
from fxquant.accuracy.widening import can_widen
from fxquant.graph.module import Captured
from fxquant.graph.trees import Noise
from fxquant.targets import ONNXRUNTIME

GOOD_DB = 20.0
RUINED_DB = 6.0
_GOOD_SCORES_DB = {0.02: 12.0, 0.01: 9.0}  # by the most KL divergence, as a share of the certainty
_CERTAIN = 2.0  # nats
_LOST = 0.05  # of the certainty, where about one first choice in five changes
_GOOD_TOKEN_KL = 0.025
_LISTED = 8


def verdict(model: Captured, rows: list[OutputRow], first: list[OutputRow], samples: str) -> str:
    if not (row := worst(rows)):
        return "no float output could be compared with the model's"
    text = f"`{row.name}` is {row.snr_db:.1f} dB from the model's on {row.samples} {samples}"
    text += f", with a KL divergence of {row.kl:.3g}" if row.is_of_tokens else ""
    if rows is first:
        return text
    repairs = model.meta["repairs"]
    lines = [f"`{name}` is now {precision}: {reason}" for name, precision, reason in repairs[:_LISTED]]
    lines += [f"and {len(repairs) - _LISTED} more, which the report lists"] * (len(repairs) > _LISTED)
    return "\n  ".join([f"{text}, up from {worst_db(first):.1f} dB, since these layers were widened:", *lines])


def lost_scores(rows: list[OutputRow], samples: str) -> str | None:
    """An offset that all of a classifier's scores share counts as signal, and can hide that its answers changed."""
    for row in rows:
        is_noisy = (row.centred_noise or 0) > 10 ** (-GOOD_DB / 10)  # or they may be a loud embedding
        if is_noisy and (certainty := row.certainty or 0) >= _CERTAIN and (row.kl or 0) > _LOST * certainty:
            return (
                f"read as scores, `{row.name}` has a KL divergence of {row.kl:.2g} from the model's, and the same "
                f"first choice for {row.agreement:.0%} of {row.samples} {samples}"
            )
    return None


def advice(model: Captured, is_narrow: bool) -> str:
    target = model.meta.get("target", ONNXRUNTIME)
    if can_widen(model):
        text = "Pass min_snr_db=NUMBER to widen as many layers as that takes, or None to skip this check"
        return text + ". At the same size, fxquant.choose_precisions usually does better than one width" * is_narrow
    return (
        f"The target '{target.name}' runs nothing wider. Try effort='thorough', or skip this check with min_snr_db=None"
    )


def is_good(row: OutputRow) -> bool:
    """Most of a classifier's scores are too low to matter, so it may be a little noisier if its probabilities hold."""
    if row.kl is None or row.is_of_tokens or not (certainty := row.certainty or 0) >= _CERTAIN:
        return by_divergence(row).snr_db >= GOOD_DB
    return row.snr_db >= min([GOOD_DB, *(db for share, db in _GOOD_SCORES_DB.items() if row.kl <= share * certainty)])


def by_divergence(row: OutputRow) -> OutputRow:
    """Of a vocabulary only the likely tokens matter, so the KL divergence stands in for the noise."""
    if not row.is_of_tokens or row.kl is None:
        return row
    return replace(
        row, snr_db=GOOD_DB + Noise(_GOOD_TOKEN_KL, max(row.kl, 0) if math.isfinite(row.kl) else math.inf).decibels
    )


def worst_db(rows: list[OutputRow]) -> float:
    return row.snr_db if (row := worst(rows)) else math.inf
