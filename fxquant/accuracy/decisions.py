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
from fxquant.running.outputs import RANKINGS

_LEADING_SHARE = 0.1  # of a ranking. Further down, items are near ties, and their order is chance.
_ALIKE = 0.1  # of the usual squared distance between a ranking's items
_STANDARD_ERRORS = 2


class Rankings(TorchFunctionMode):
    """Notes the lengths of what is ranked while it is active, in a graph or in the model's own Python."""

    def __init__(self) -> None:
        super().__init__()
        self.lengths: set[int] = set()

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if (position := RANKINGS.get(getattr(function, "__name__", ""))) is not None:
            axis = args[position] if len(args) > position else (kwargs or {}).get("dim", -1)
            ranked = result if isinstance(result, Tensor) else result[0]
            self.lengths.add(ranked.shape[axis] if ranked.dim() else 1)
        return result


@dataclass
class DecisionTally:
    """For each sample: how much of its answer changed, and how much would with the answer of another sample."""

    changed: list[float] = field(default_factory=list)
    by_chance: list[float] = field(default_factory=list)
    _last: Tensor | None = None

    def add(self, actual: Tensor, expected: Tensor, samples: int | None, ranked: Collection[int]) -> None:
        """An output that has no row for each of the `samples`, such as the boxes that NMS keeps, is not compared."""
        if actual.shape != expected.shape or not expected.numel() or not expected.dim() or expected.is_complex():
            return
        axis = next((axis for axis, size in enumerate(expected.shape) if axis and size > 1 and size in ranked), None)
        is_reordered = axis is None and len(expected) > 1 and len(expected) in ranked
        if samples not in (None, len(expected)) or is_reordered:
            return
        actual, expected = actual.cpu(), expected.cpu()
        distance = _distances if axis is None else lambda *sides: _lost_leaders(*(x.movedim(axis, 1) for x in sides))
        self.changed += distance(actual, expected).tolist()
        is_joinable = self._last is not None and self._last.shape[1:] == expected.shape[1:]
        chain = torch.cat([self._last, expected]) if is_joinable else expected  # type: ignore[list-item]
        if len(chain) > 1:
            self.by_chance += distance(chain.roll(len(chain) // 2, 0), chain).tolist()
        self._last = expected[-1:]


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
    allowed = _ALIKE * 2 * expected.flatten(0, 1).var(0).sum() if is_float else 0
    return (nearest > allowed).double().mean(1)


def decision_row(name: str, tallies: list[DecisionTally]) -> DecisionRow | None:
    """From the tallies of all ranks. None where no two samples have different answers, since nothing is then known."""
    changed = torch.tensor([x for tally in tallies for x in tally.changed], dtype=torch.float64)
    by_chance = torch.tensor([x for tally in tallies for x in tally.by_chance], dtype=torch.float64)
    if len(changed) < 2 or not by_chance.sum():
        return None
    shares = changed / by_chance.mean()
    doubt = _STANDARD_ERRORS * shares.std().nan_to_num(0) / len(shares) ** 0.5
    return DecisionRow(name, len(shares), float(shares.mean()), float((shares.mean() - doubt).clamp(min=0)))
