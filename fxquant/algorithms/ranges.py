"""Ways to choose the range of an activation."""

from typing import Any, Protocol, Self

import torch
from torch import Tensor

from fxquant.algorithms.histogram import BINS, Histogram
from fxquant.algorithms.lookup import looked_up
from fxquant.errors import ConfigError
from fxquant.formats import Scheme

_GUMBEL_SCALE = 0.78  # The scale of a Gumbel law is √6 / π times its deviation.
_EXCESSES = (0.2, 0.7, 2.1)  # These are the means of the three thirds of an exponential law, in units of its scale.
_LEAST_BINS_PER_STEP = 8  # With fewer, the histogram cannot tell the rounding error of a grid.
_FINE_GRID_MARGIN = 1.5  # A grid finer than that has steps to spare, so it reaches well beyond all that is expected.
# Clipping errors all point one way, so they add up downstream, where rounding errors cancel. They count once for
# every `_STEPS_PER_CLIPPING_WEIGHT` steps of the grid, which is ten times at 8 bits.
_STEPS_PER_CLIPPING_WEIGHT = 25
_LEAST_CLIPPING_WEIGHT = 3.0
_CANDIDATES_AT_ONCE = 4  # Candidates are tried a few at a time, so that a hopeless search can end early.
_HOPELESS = 3.0  # A search ends at so many times its least error, which is more than rounding can explain.


class RangeEstimator(Protocol):
    """An observer: it chooses the clamp range of one activation. Pass an object with these methods as `ranges=`.

    Each range gets its own copy of the estimator.
    """

    def add(self, x: Tensor) -> None:
        """See one batch of the float tensor. It is finite and not empty, and must not be changed."""

    def merge(self, other: Self) -> None:
        """Take in what another process has seen. Only a run under `torchrun` needs this method."""

    def range(self, scheme: Scheme) -> tuple[Tensor, Tensor]:
        """The low and the high end. They are then widened to hold zero, and given to `scheme.fit`."""


class MinMax(Histogram):
    """A range estimator that covers the lowest and the highest value seen."""

    def __init__(self) -> None:
        super().__init__(sample=1)

    def range(self, scheme: Scheme) -> tuple[Tensor, Tensor]:
        return _pair(self.seen())


class Percentile(Histogram):
    """A range estimator that keeps `percent` of the values at each end, and clips the others."""

    def __init__(self, percent: float = 99.99) -> None:
        if not 50 < percent <= 100:
            raise ConfigError(f"percent must be above 50 and at most 100, such as 99.99, not {percent!r}")
        # A sample of this size has about ten values beyond each end.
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
        if not self.reach:  # It has seen only zeros.
            return _pair(candidates[0])
        return _pair(candidates[self.errors(candidates, scheme).argmin()])


class Mse(Histogram):
    """The default range estimator: the range of least squared error, with extra weight on clipping.

    It shrinks each end in turn, for as long as finer steps gain more than clipping loses.
    """

    def _unseen(self) -> Tensor:
        """`[3, 2]` likely lows and highs beyond those seen: as much data again would exceed each about once.

        Batch extremes follow a Gumbel law, whose spread says by how much. This matters for small tensors.
        """
        seen = _around_zero(self.seen())
        deviations = torch.tensor(self.extremes, dtype=torch.float64).std(0, correction=0).float()
        return seen + torch.tensor(_EXCESSES)[:, None] * _GUMBEL_SCALE * deviations * seen.sign()

    def range(self, scheme: Scheme) -> tuple[Tensor, Tensor]:
        unseen = self._unseen()
        widest = unseen[-1]
        if _LEAST_BINS_PER_STEP * 2**scheme.bits > BINS or not self.reach:
            return _pair(_FINE_GRID_MARGIN * widest)
        clipping = max(_LEAST_CLIPPING_WEIGHT, 2**scheme.bits / _STEPS_PER_CLIPPING_WEIGHT)

        def best(ends: Tensor, moves: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
            """The best range, and its share, when each end that `moves` is set to `shares` of the widest."""
            candidates = torch.where(moves, widest * shares[:, None], ends)
            errors = torch.empty(0)
            for some in candidates.split(_CANDIDATES_AT_ONCE):
                errors = torch.cat([errors, self.errors(some, scheme, clipping, unseen)])
                if errors[-1] > _HOPELESS * errors.min():  # The shares fall, and clipping only grows from here.
                    break
            index = errors.argmin()
            return candidates[index], shares[index]

        low, high, both = torch.tensor([[True, False], [False, True], [True, True]])
        is_two_sided = scheme.has_zero_points and widest.all()
        turns = [high, low, high] if is_two_sided else [both]
        ends = widest
        for moves in turns:
            # A coarse search goes down to a fiftieth, and a fine search covers the steps beside its result.
            _, roughly = best(ends, moves, torch.logspace(0, -1.7, 18))
            ends, _ = best(ends, moves, (roughly * torch.logspace(0.085, -0.085, 11)).clamp(max=1))
        return _pair(ends)


def _around_zero(ends: Tensor) -> Tensor:
    return torch.stack([ends[0].clamp(max=0), ends[1].clamp(min=0)])


def _pair(ends: Tensor) -> tuple[Tensor, Tensor]:
    return ends[0], ends[1]


ESTIMATORS = {"mse": Mse, "minmax": MinMax, "percentile": Percentile, "ifmr": Ifmr}


def as_estimator(ranges: Any) -> RangeEstimator:
    return looked_up("ranges", "mse" if ranges is None else ranges, ESTIMATORS, ("add", "range"))
