"""The signal and the noise in each sample of one output, or of one part of it, and the figures that follow."""

import math
from dataclasses import dataclass, field, fields

import torch
from torch import Tensor

from fxquant.algorithms.metrics import by_sample, sample_weights
from fxquant.algorithms.signals import signal_energies
from fxquant.graph.comparing import Noise

_WORST_SHARE = 0.1  # Messages and reports speak of "the worst tenth".
_LEAST_SWING = 0.25  # A probability must move this far to tell a positive sample from the rest.


@dataclass
class Energies:
    """Sums of squares, with one entry for each sample."""

    whole: list[float] = field(default_factory=list)
    """The energy of the teacher's values."""
    varying: list[float] = field(default_factory=list)
    """The energy of the teacher's values without the offset that all samples share."""
    noise: list[float] = field(default_factory=list)
    input_energy: list[float] = field(default_factory=list)
    swings: list[float] = field(default_factory=list)
    """For each batch: the furthest that a value lies from the offset, or NaN unless all may be probabilities."""

    def add(self, expected: Tensor, varying: Tensor, errors: Tensor, input_energy: Tensor) -> None:
        self.whole += _energies(expected)
        self.varying += _energies(varying)
        self.noise += _energies(errors)
        self.input_energy += input_energy.tolist()
        if ((expected < 0) | (expected > 1)).any():
            self.swings.append(math.nan)
        else:
            self.swings.append(float(varying.nan_to_num(0).abs().max()))

    def add_failure(self) -> None:
        """Count one sample that has infinite noise."""
        one = torch.ones(1)
        self.add(one, one, torch.tensor([math.inf]), one)

    @staticmethod
    def joined(all_ranks: list["Energies"]) -> "Energies":
        result = Energies()
        for energies in all_ranks:
            for each in fields(Energies):
                getattr(result, each.name).extend(getattr(energies, each.name))
        return result

    @property
    def are_probabilities(self) -> bool:
        return not any(map(math.isnan, self.swings))

    @property
    def lacks_positives(self) -> bool:
        return self.are_probabilities and max(self.swings, default=0) < _LEAST_SWING

    def decibels(self, with_offset: bool = False) -> float:
        signals = _tensor(self.whole) if with_offset else self._signals()
        # Where most probabilities are all but zero, the few samples that have other values are the signal.
        weights = torch.ones_like(signals) if self.are_probabilities else sample_weights(signals)
        return Noise(float(weights @ signals), float(weights @ _tensor(self.noise))).decibels

    def worst_tenth_decibels(self) -> float:
        """A sample is held to the usual signal. If its input is quiet, and so is its output, it is held to its own."""
        whole, signals, inputs = _tensor(self.whole), self._signals(), _tensor(self.input_energy)
        usual = signals.mean()
        least = usual * (inputs / inputs.mean()).nan_to_num(1).clamp(max=1)
        held_to = torch.maximum(torch.minimum(whole, signals.clamp(min=usual)), least)
        shares = (_tensor(self.noise) / held_to)[(held_to > 0) & (whole > 0)]
        if not len(shares):
            return math.nan
        worst = shares.topk(math.ceil(_WORST_SHARE * len(shares))).values
        return Noise(1, float(worst.median())).decibels

    def _signals(self) -> Tensor:
        return signal_energies(_tensor(self.varying), _tensor(self.whole))


def _energies(x: Tensor) -> list[float]:
    return by_sample(x).square().nansum(1).tolist()


def _tensor(values: list[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)
