"""Whether a trained student is better than the one that it started from, on data that it has not seen."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn

from fxquant.finetuning.data import Chunk
from fxquant.finetuning.objective import Objective
from fxquant.graph.state import isolated, rounding_once
from fxquant.running.progress import progress
from fxquant.running.ranks import Ranks

_ENOUGH_FOR_ACCURACY = 1000  # On fewer samples, a loss of one point of accuracy would pass unseen.
_LEAST_FALL = 0.5  # In standard errors of the loss. A stricter limit would throw away most real gains on small data.


class Verdict(NamedTuple):
    is_better: bool
    figures: str
    """What was measured, as part of a sentence."""


class Change(NamedTuple):
    """The mean of a figure before and after training, and the standard error of the difference."""

    before: float
    after: float
    error: float

    @staticmethod
    def of(rows: list[tuple[int, float, float]]) -> "Change":
        """Each row holds a chunk's number of samples, and its figure before and after."""
        samples, before, after = torch.tensor(rows, dtype=torch.float64).unbind(1)
        weights = samples / samples.sum()
        deviations = after - before - weights.dot(after - before)
        variance = (weights * deviations).square().sum() * len(rows) / max(len(rows) - 1, 1)
        return Change(float(weights.dot(before)), float(weights.dot(after)), float(variance.sqrt()))

    @property
    def rise(self) -> float:
        return self.after - self.before


def by_score(before: float, after: float) -> Verdict:
    figures = f"`evaluate` went from {before:.6g} to {after:.6g}"
    if 0 <= after < before:
        figures += ". If lower is better, as for a loss, return its negative"
    return Verdict(math.isfinite(after) and after >= before, figures)


def by_held_out(
    given: nn.Module, trained: nn.Module, chunks: Iterable[Chunk], objective: Objective, ranks: Ranks
) -> Verdict:
    """The loss must fall, and the accuracy must not fall by more than its standard error."""
    own = []
    with isolated(seed=0), torch.no_grad(), rounding_once(given), rounding_once(trained):
        for batch, samples in progress(chunks, "judging"):
            lesson = objective.lesson(batch)
            pairs = zip(objective.terms(given, lesson), objective.terms(trained, lesson), strict=True)
            own.append([None if a is None or b is None else (samples, float(a), float(b)) for a, b in pairs])
    rows = [row for each in ranks.gather(own) for row in each]
    if not rows:
        return Verdict(False, "no held-out sample was left to judge by")
    columns = ([row for row in column if row] for column in zip(*rows, strict=True))
    loss, from_teacher, accuracy, from_labels = (Change.of(column) if column else None for column in columns)
    assert loss is not None
    count = sum(row[0][0] for row in rows)

    figures = f"on {count:,} held-out samples, the loss went from {loss.before:.4g} to {loss.after:.4g}"
    is_better = loss.rise < -_LEAST_FALL * loss.error
    if accuracy and from_teacher and from_labels:
        figures += f" and the accuracy from {accuracy.before:.1%} to {accuracy.after:.1%}"
        is_better &= accuracy.rise >= -accuracy.error
        if count >= _ENOUGH_FOR_ACCURACY:
            # A student that starts near the model must move away from it to gain accuracy, which can raise the loss.
            # The cross-entropy shows such a gain on far fewer samples than the accuracy does.
            fits_labels_better = from_labels.rise < -from_labels.error and accuracy.rise >= 0
            is_better |= (fits_labels_better or accuracy.rise > accuracy.error) and math.isfinite(loss.after)
        elif is_better and from_teacher.rise > from_teacher.error and accuracy.rise <= accuracy.error:
            # A few labels can lower the loss just by making the student surer of itself. The model is a steadier guide.
            is_better = False
            figures += ", but the student moved away from the model, and the labels are too few to show a gain"
    return Verdict(is_better, figures)
