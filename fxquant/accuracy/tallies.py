"""The tallies of all float outputs of a student or a file, on every reading that a verdict takes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fxquant.accuracy.result import OutputRow, least_db
from fxquant.accuracy.tally import Metric, Tally, output_row
from fxquant.algorithms.kinds import CLASSES, VALUES
from fxquant.graph.calls import BatchAxes, Call
from fxquant.running.graph_pairs import OutputPair
from fxquant.running.holding_out import float_samples
from fxquant.running.ranks import Ranks

_FEWEST_COLUMNS = 3  # A row of fewer values says too little about how its values differ.
_LEVEL = 10.0  # A row sits on a level if its energy is this many times its variance.


class Tallies:
    """A tally for each output, and further tallies for the outputs that can also be read in another way."""

    def __init__(self, axes: BatchAxes | None, ranks: Ranks, metrics: Mapping[str, Metric] | None) -> None:
        self._axes = axes
        self._ranks = ranks
        self._metrics = metrics
        self._by_kind: dict[str, Tally] = {}
        self._without_skips: dict[str, Tally] = {}
        self._without_levels: dict[str, Tally] = {}

    def add(self, pairs: Iterable[OutputPair], call: Call) -> None:
        """Add the outputs of one batch."""
        energies = self._input_energies(call)
        for pair in pairs:
            name, kind, actual, expected, skip = pair
            self._by_kind.setdefault(name, Tally(kind)).add(actual, expected, energies, self._metrics)
            if skip is not None and pair.has_one_shape:
                self._without_skips.setdefault(name, Tally(VALUES)).add(actual - skip, expected - skip, energies, None)
            if kind == VALUES and _has_level(expected):
                self._without_levels.setdefault(name, Tally(CLASSES)).add(actual, expected, energies, None)

    def rows(self) -> list[OutputRow]:
        skips = {row.name: least_db([row]) for row in self._rows(self._without_skips)}
        levels = {row.name: least_db([row]) for row in self._rows(self._without_levels)}
        return [
            replace(row, without_skip_db=skips.get(row.name, math.nan), without_level_db=levels.get(row.name, math.nan))
            for row in self._rows(self._by_kind)
        ]

    def _input_energies(self, call: Call) -> Tensor | None:
        """The mean square of each sample's float inputs. None if there are none, or samples cannot be told apart."""
        if not self._axes:
            return None
        energies = [x.cpu().double().square().mean(1) for x in float_samples(call, self._axes)]
        return torch.stack(energies).sum(0) if energies else None

    def _rows(self, own: dict[str, Tally]) -> list[OutputRow]:
        finished = {name: tally.finish() for name, tally in own.items()}
        return [output_row(name, tallies) for name, tallies in of_all_ranks(finished, self._ranks).items()]


def _has_level(x: Tensor) -> bool:
    """Whether what a row's values share dwarfs their differences, as in a forecast or in unnamed logits."""
    if x.dim() != 2 or not len(x) or x.shape[1] < _FEWEST_COLUMNS or not x.is_floating_point():
        return False
    return bool(x.float().square().mean() > _LEVEL * x.float().var(1).mean() > 0)


def of_all_ranks(own: dict[str, Any], ranks: Ranks) -> dict[str, list[Any]]:
    """By the name of an output, the tallies of all ranks that have seen it."""
    result = defaultdict(list)
    for tallies in ranks.gather(own):
        for name, tally in tallies.items():
            result[name].append(tally)
    return result
