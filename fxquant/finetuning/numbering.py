"""Notices labels that number the classes differently from the model.

Training on such labels lowers their loss and ruins the student. The verdict goes by the same labels, and would pass it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

_ROWS_OF_EACH = 64  # The pixels or tokens of a few samples say less than as many of several batches.
_LEAST_TESTED = 40
_LEAST_GAIN = 0.3  # Renumbering must get so much more of the labels right. On `_LEAST_TESTED`, chance hardly does.
_DEVIATIONS = 3  # A majority counts if it is so many standard deviations above a half.
# A model is seldom ten times too sure of itself. That tells only once it expects to get a dozen labels right.
_MOST_OVERCONFIDENCE = 10
_LEAST_EXPECTED = 12


class Answer(NamedTuple):
    """The model's most likely class for one sample, token or pixel, beside the label."""

    choice: int
    probability: float
    label: int


def answers_in(logits: Tensor, labels: Tensor) -> dict[float, Answer]:
    """From rows of the model's logits, with a label for each. A negative label does not count.

    The key is the sum of the logits, so that a sample that recurs counts once.
    """
    rows = (labels >= 0).nonzero().flatten()
    rows = rows[:: max(math.ceil(len(rows) / _ROWS_OF_EACH), 1)]
    keys = logits[rows].double().nan_to_num(neginf=0).sum(1).tolist()
    probabilities, choices = logits[rows].softmax(1).max(1)
    return dict(zip(keys, map(Answer, choices.tolist(), probabilities.tolist(), labels[rows].tolist()), strict=True))


def why_misnumbered(answers: Sequence[Answer]) -> str | None:
    """The evidence, as part of a sentence. It is None if the labels seem to be right, or only noisy."""
    return _gain_of_renumbering(answers) or _swapped_class(answers) or _hardly_any_right(answers)


def _gain_of_renumbering(answers: Sequence[Answer]) -> str | None:
    """Learns from half of the answers which label goes with each class of the model, and tries that on the others."""
    counts: dict[int, Counter[int]] = defaultdict(Counter)
    for each in answers[::2]:
        counts[each.choice][each.label] += 1
    usual = {choice: labels.most_common(1)[0][0] for choice, labels in counts.items()}
    tested = [(each.choice, each.label) for each in answers[1::2] if each.choice in usual]
    if len(tested) < _LEAST_TESTED:
        return None
    as_given = sum(choice == label for choice, label in tested) / len(tested)
    renumbered = sum(usual[choice] == label for choice, label in tested) / len(tested)
    by_guessing = max(Counter(label for _, label in tested).values()) / len(tested)
    if renumbered - max(as_given, by_guessing) < _LEAST_GAIN:
        return None
    (choice, label), _ = Counter(pair for pair in tested if pair[0] != pair[1]).most_common(1)[0]
    return (
        f"the model gets {as_given:.0%} of the labels right, and would get {renumbered:.0%} if they were renumbered. "
        f"For example, its class {choice} has the label {label}"
    )


def _swapped_class(answers: Sequence[Answer]) -> str | None:
    """A class and another label that mostly come together, which shows even if all other classes are right.

    The majority must hold from both sides, since a model may well take most of a rare class for a common one.
    """
    of_choice, of_label = Counter(each.choice for each in answers), Counter(each.label for each in answers)
    mistakes = Counter((each.choice, each.label) for each in answers if each.choice != each.label)
    for (choice, label), count in mistakes.most_common():
        total = max(of_choice[choice], of_label[label])
        if count - total / 2 > _DEVIATIONS * math.sqrt(total) / 2:
            return f"the model answers {choice} for {count} of the {of_label[label]} samples with the label {label}"
    return None


def _hardly_any_right(answers: Sequence[Answer]) -> str | None:
    """With many classes and few samples, no class recurs often enough to show its label."""
    expected = sum(each.probability for each in answers)
    right = sum(each.choice == each.label for each in answers)
    if expected >= _LEAST_EXPECTED and expected > _MOST_OVERCONFIDENCE * right:
        return f"the model gets {right} of {len(answers)} right, where its own probabilities predict {expected:.0f}"
    return None
