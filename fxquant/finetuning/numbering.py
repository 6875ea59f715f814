"""Notices labels that number the classes otherwise than the model does.

Training on such labels lowers their loss and ruins the student. The verdict goes by the same labels, and would pass it.
"""

from collections import Counter, defaultdict

from torch import Tensor

from fxquant.errors import AccuracyWarning
from fxquant.tracing.source_lines import warn

_BATCHES = 32  # Only so many are looked at.
_ROWS_OF_EACH = 64  # The pixels or tokens of a few samples say less than as many of several batches.
_LEAST_TESTED = 40
_LEAST_GAIN = 0.3  # Renumbering must get so much more of the labels right. On `_LEAST_TESTED`, chance hardly does.


class NumberingCheck:
    """Learns from half of the rows which label goes with each answer of the model, and tries that on the others."""

    def __init__(self) -> None:
        self._batches_left = _BATCHES
        self._pairs: dict[float, tuple[int, int]] = {}
        """The model's answer and the label. The key is the sum of the logits, so a sample that recurs counts once."""

    def add(self, logits: Tensor, labels: Tensor) -> None:
        """Rows of the model's logits, with a label for each. A negative label does not count."""
        if not self._batches_left:
            return
        self._batches_left -= 1
        rows = (labels >= 0).nonzero().flatten()
        rows = rows[:: len(rows) // _ROWS_OF_EACH + 1]
        keys = logits[rows].nan_to_num(neginf=0).sum(1).tolist()
        pairs = zip(logits[rows].argmax(1).tolist(), labels[rows].tolist(), strict=True)
        self._pairs.update(zip(keys, pairs, strict=True))
        if message := _doubt(list(self._pairs.values())):
            self._batches_left = 0
            warn(message, AccuracyWarning)


def _doubt(pairs: list[tuple[int, int]]) -> str | None:
    counts: dict[int, Counter[int]] = defaultdict(Counter)
    for answer, label in pairs[::2]:
        counts[answer][label] += 1
    usual = {answer: labels.most_common(1)[0][0] for answer, labels in counts.items()}
    tested = [(answer, label) for answer, label in pairs[1::2] if answer in usual]
    if len(tested) < _LEAST_TESTED:
        return None
    as_given = sum(answer == label for answer, label in tested) / len(tested)
    renumbered = sum(usual[answer] == label for answer, label in tested) / len(tested)
    by_guessing = max(Counter(label for _, label in tested).values()) / len(tested)
    if renumbered - max(as_given, by_guessing) < _LEAST_GAIN:
        return None
    (answer, label), _ = Counter(pair for pair in tested if pair[0] != pair[1]).most_common(1)[0]
    return (
        f"the labels seem to number the classes otherwise than the model: it gets {as_given:.0%} of them right, and "
        f"would get {renumbered:.0%} if they were renumbered. For one, its class {answer} has the label {label}. "
        "Training on wrong labels harms the student"
    )
