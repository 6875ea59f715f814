"""Compares what the student returns after an argmax, a top-k, a threshold or routing with what the model returns."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxquant.accuracy.result import DecisionRow
from fxquant.algorithms.metrics import by_sample
from fxquant.running.outputs import SORTING_OPS

_LEADING_SHARE = 0.1  # Further down a ranking, items are near ties, and their order is chance.
_ALIKE = 0.1  # Two float items are the same within this share of the usual squared distance between items.
_STANDARD_ERRORS = 2  # With this margin, chance alone seldom makes a good decision look poor.


class Rankings(TorchFunctionMode):
    """Notes the lengths of what is ranked while it is active, in a graph or in the model's own Python."""

    def __init__(self) -> None:
        super().__init__()
        self.lengths: set[int] = set()

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        position = SORTING_OPS.get(getattr(function, "__name__", ""))
        if position is not None:
            axis = args[position] if len(args) > position else kwargs.get("dim", -1)
            ranked = result if isinstance(result, Tensor) else result[0]
            self.lengths.add(ranked.shape[axis] if ranked.dim() else 1)
        return result


@dataclass
class DecisionTally:
    """For each sample: how much of its answer changed, and how much would with the answer of another sample."""

    changed: list[float] = field(default_factory=list)
    by_chance: list[float] = field(default_factory=list)
    _last_answer: Tensor | None = None

    def add(self, actual: Tensor, expected: Tensor, samples: int | None, ranked: Collection[int]) -> None:
        """`ranked` holds the lengths of what the model ranked.

        An output that has no row for each of the `samples`, such as the boxes that NMS keeps, is not compared.
        """
        if actual.shape != expected.shape or not expected.numel() or not expected.dim() or expected.is_complex():
            return
        axis = _ranked_axis(expected, ranked)
        are_samples_reordered = axis is None and len(expected) > 1 and len(expected) in ranked
        if samples not in (None, len(expected)) or are_samples_reordered:
            return
        actual, expected = actual.cpu(), expected.cpu()
        self.changed += _changes(actual, expected, axis)
        answers = expected
        # The last answer of the batch before gives a batch of one sample something to be compared with.
        if self._last_answer is not None and self._last_answer.shape[1:] == expected.shape[1:]:
            answers = torch.cat([self._last_answer, expected])
        if len(answers) > 1:
            self.by_chance += _changes(answers.roll(len(answers) // 2, 0), answers, axis)
        self._last_answer = expected[-1:]


def _ranked_axis(x: Tensor, ranked: Collection[int]) -> int | None:
    """The first axis after the samples' that is as long as something that was ranked."""
    for axis in range(1, x.dim()):
        if x.shape[axis] > 1 and x.shape[axis] in ranked:
            return axis
    return None


def _changes(actual: Tensor, expected: Tensor, ranked_axis: int | None) -> list[float]:
    if ranked_axis is None:
        return _distances(actual, expected).tolist()
    return _lost_leaders(actual.movedim(ranked_axis, 1), expected.movedim(ranked_axis, 1)).tolist()


def _distances(actual: Tensor, expected: Tensor) -> Tensor:
    if not expected.is_floating_point():
        return by_sample((actual != expected).float()).mean(1)
    errors = (actual.double() - expected.double()).where(expected.isfinite(), 0)
    return by_sample(errors).square().mean(1).nan_to_num(math.inf)


def _lost_leaders(actual: Tensor, expected: Tensor) -> Tensor:
    """The share of each sample's leading items that the other side has nowhere in its ranking."""
    is_float = expected.is_floating_point()
    actual, expected = (x.reshape(*x.shape[:2], -1).double().nan_to_num(0, 0, 0) for x in (actual, expected))
    leaders = expected[:, : math.ceil(_LEADING_SHARE * expected.shape[1])]
    nearest = torch.cdist(leaders, actual, compute_mode="donot_use_mm_for_euclid_dist").square().amin(2)
    if not is_float:
        return (nearest > 0).double().mean(1)
    # The mean squared distance between two items is twice their variance.
    allowed = _ALIKE * 2 * expected.flatten(0, 1).var(0).sum()
    return (nearest > allowed).double().mean(1)


def decision_row(name: str, tallies: list[DecisionTally]) -> DecisionRow | None:
    """Joins the tallies of all ranks. The result is None if all samples have one answer, which shows nothing."""
    changed = torch.tensor([x for tally in tallies for x in tally.changed], dtype=torch.float64)
    by_chance = torch.tensor([x for tally in tallies for x in tally.by_chance], dtype=torch.float64)
    if len(changed) < 2 or not by_chance.sum():
        return None
    shares = changed / by_chance.mean()
    doubt = _STANDARD_ERRORS * shares.std().nan_to_num(0) / len(shares) ** 0.5
    return DecisionRow(name, len(shares), float(shares.mean()), float((shares.mean() - doubt).clamp(min=0)))
