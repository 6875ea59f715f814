"""Ways to choose the range of an activation."""

from typing import Any, Protocol, Self

import torch
from torch import Tensor

from fxquant.algorithms.histogram import BINS, Histogram
from fxquant.algorithms.lookup import looked_up
from fxquant.errors import ConfigError
from fxquant.formats import Scheme


class RangeEstimator(Protocol):
    """Each range gets a copy of its own."""

    def add(self, x: Tensor) -> None:
        """See one batch of the float tensor. It is finite and not empty, and must not be changed."""

    def merge(self, other: Self) -> None:
        """Take in what another rank has seen. Only a run on several ranks needs it."""

    def range(self, scheme: Scheme) -> tuple[Tensor, Tensor]:
        """The low and the high end. They are then widened to hold zero, and given to `scheme.fit`."""


class MinMax(Histogram):
    """The extremes."""

    def __init__(self) -> None:
        super().__init__(sample=1)

    def range(self, scheme: Scheme) -> tuple[Tensor, Tensor]:
        return _pair(self.seen())


class Percentile(Histogram):
    """Leaves out all but `percent` of the values at each end."""

    def __init__(self, percent: float = 99.99) -> None:
        if not 50 < percent <= 100:
            raise ConfigError(f"percent must be above 50 and at most 100, such as 99.99, not {percent!r}")
        super().__init__(sample=round(1000 / (100 - percent)) if percent < 100 else None)
        self.percent = percent

    def range(self, scheme: Scheme) -> tuple[Tensor, Tensor]:
        return _pair(self.quantiles(self.percent / 100))


class Ifmr(Percentile):
    """AMCT's IFMR: the least squared error among 70% to 130% of the range that holds all but a millionth."""

    def __init__(self) -> None:
        super().__init__(99.9999)

    def range(self, scheme: Scheme) -> tuple[Tensor, Tensor]:
        candidates = torch.linspace(0.7, 1.3, 61)[:, None] * _around_zero(self.quantiles(self.percent / 100))
        return _pair(candidates[self.errors(candidates, scheme).argmin() if self.reach else 0])


class Mse(Histogram):
    """Shrinks each end in turn, for as long as finer steps gain more than clipping loses."""

    def _unseen(self) -> Tensor:
        """`[3, 2]` likely lows and highs beyond those seen: as much data again would exceed each about once.

        Batch extremes follow a Gumbel law, whose spread says by how much. This matters for small tensors.
        """
        seen, extremes = _around_zero(self.seen()), torch.tensor(self.extremes, dtype=torch.float64)
        return seen + torch.tensor([[0.2], [0.7], [2.1]]) * 0.78 * extremes.std(0, correction=0).float() * seen.sign()

    def range(self, scheme: Scheme) -> tuple[Tensor, Tensor]:
        unseen = self._unseen()
        if 8 << scheme.bits > BINS or not self.reach:  # finer than the bins, and with steps to spare
            return _pair(1.5 * unseen[-1])
        widest = ends = unseen[-1]
        # Clipping errors all point one way, so they add up downstream where rounding errors cancel.
        clipping = max(3.0, 2**scheme.bits / 25)

        def best(sides: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
            candidates = torch.where(sides, widest * shares[:, None], ends)
            index = self.errors(candidates, scheme, clipping, unseen).argmin()
            return candidates[index], shares[index]

        is_two_sided = scheme.has_zero_points and widest.all()
        for sides in torch.tensor([[False, True], [True, False], [False, True]] if is_two_sided else [[True, True]]):
            roughly = best(sides, torch.logspace(0, -1.7, 18))[1]
            ends = best(sides, (roughly * torch.logspace(0.085, -0.085, 11)).clamp(max=1))[0]
        return _pair(ends)


def _around_zero(ends: Tensor) -> Tensor:
    return torch.stack([ends[0].clamp(max=0), ends[1].clamp(min=0)])


def _pair(ends: Tensor) -> tuple[Tensor, Tensor]:
    return ends[0], ends[1]


ESTIMATORS = {"mse": Mse, "minmax": MinMax, "percentile": Percentile, "ifmr": Ifmr}


def as_estimator(ranges: Any) -> RangeEstimator:
    return looked_up("ranges", "mse" if ranges is None else ranges, ESTIMATORS, ("add", "range"))
