"""Roundings that gradients train. Each gives a layer soft codes while its block trains, and codes on the grid after."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.algorithms.lookup import looked_up
from fxquant.errors import ConfigError
from fxquant.formats import Format

_LEAN = 0.45  # A free code starts up to this many gaps toward its float weight, and so still rounds as the solver did.
_FIXING_EVERY = 3  # Ranking the codes takes about as long as the rest of a step.
_ALL_FIXED_AT = 0.9  # In the last steps, scales and biases adapt to the final codes.
_FIXING_POWER = 2.5  # The first codes lie near the grid and go quickly. The last are far from it, and need time.


@dataclass(frozen=True)
class LayerCodes:
    """What `Rounding.start` receives. Each tensor is `[rows, K]`, in units of the scale, less the zero point."""

    exact: Tensor
    """The float weights."""
    solved: Tensor
    """The solver's codes."""
    grid: Format
    """The number format of the codes."""
    zero_points: Tensor
    """The zero points, which broadcast over the codes."""

    @property
    def ends(self) -> tuple[Tensor, Tensor]:
        """The lowest and the highest code."""
        return self.grid.lowest - self.zero_points, self.grid.highest - self.zero_points

    def nearest(self, x: Tensor) -> Tensor:
        """The code nearest to each value of `x`, without a gradient."""
        return self.grid.snap(x.detach(), self.zero_points)

    def around(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The two neighbouring codes with `below <= x < above`. Outside the range, they are the two outermost."""
        below, above = (self.nearest(end.expand_as(x)) for end in self.ends)
        while True:
            # If any code lies between two codes, it is nearer to their middle than they are.
            middle = self.nearest((below + above) / 2)
            is_between = (below < middle) & (middle < above)
            if not is_between.any():
                return below, above
            below = middle.where(is_between & (middle <= x), below)
            above = middle.where(is_between & ~(middle <= x), above)

    def gaps(self) -> Tensor:
        """The distance between codes, at each of the solver's codes."""
        if self.grid.is_uniform:
            return self.solved.new_ones(())
        below, above = self.around(self.solved)
        return above - below


class Rounding(nn.Module):
    """Base class for a weight rounding that gradients train, such as AdaRound. Pass an instance as `rounding=`.

    A subclass defines `start`, `forward` and `commit`. Each layer gets a deep copy of the object.
    """

    rate = 0.05  # For codes this is in grid steps. Much more would lose the rounding that training starts from.
    """The learning rate that the stock optimizer gives its parameters."""

    def start(self, codes: LayerCodes) -> None:
        """Make the parameters, once for each layer, before its block trains."""
        raise NotImplementedError

    def forward(self) -> Tensor:
        """The codes that the layer computes with in this step. They may lie off the grid."""
        raise NotImplementedError

    def penalty(self, step: int, steps: int) -> Tensor | float:
        """A number to add to the block's loss, in units of the loss that the block started with."""
        return 0.0

    def after_step(self, step: int, steps: int) -> None:
        """Runs after each step of the optimizer, without gradients."""

    def commit(self) -> Tensor:
        """The final codes, on the grid."""
        raise NotImplementedError


class SoftCodes(Rounding):
    """The solver's codes as real numbers, which are pulled back onto the grid ever harder as training goes on."""

    def start(self, codes: LayerCodes) -> None:
        # The parameter counts gaps between codes, so that one rate suits every part of every grid.
        self.codes, self.gaps = codes, codes.gaps()
        self.positions = nn.Parameter(codes.solved / self.gaps)
        self.ends = [end / self.gaps for end in codes.ends]

    def forward(self) -> Tensor:
        return self.positions * self.gaps if self.gaps.dim() else self.positions

    def after_step(self, step: int, steps: int) -> None:
        pull = self.rate * (step / steps) ** 2
        self.positions.clamp_(*self.ends)
        self.positions.add_(self.commit().div_(self.gaps).sub_(self.positions).clamp_(-pull, pull))

    def commit(self) -> Tensor:
        return self.codes.nearest(self())


class StraightThrough(SoftCodes):
    """As in quantization-aware training: the layer computes with the nearest codes, and the real numbers learn."""

    rate = 0.01  # Each code that crosses a boundary jumps by a whole step, so few may cross at once.

    def forward(self) -> Tensor:
        soft = super().forward()
        return self.codes.nearest(soft) + (soft - soft.detach())

    def after_step(self, step: int, steps: int) -> None:
        self.positions.clamp_(*self.ends)


class Progressive(SoftCodes):
    """A growing share of each row's codes is rounded for good, the nearest to the grid first.

    The codes that are still free make up for that rounding. So they come to move by whole steps, where a pull on all
    codes at once takes nearly every code back to where it was.
    """

    def start(self, codes: LayerCodes) -> None:
        super().start(codes)
        leaning = codes.solved + (codes.exact - codes.solved).clamp(-_LEAN * self.gaps, _LEAN * self.gaps)
        leaning = leaning.where(codes.nearest(leaning) == codes.solved, codes.solved)  # The gap below may be smaller.
        self.positions = nn.Parameter(leaning / self.gaps)
        self.is_fixed = torch.zeros_like(leaning, dtype=torch.bool)
        self.fixed_codes = codes.solved

    def forward(self) -> Tensor:
        return self.fixed_codes.where(self.is_fixed, super().forward())

    def after_step(self, step: int, steps: int) -> None:
        self.positions.clamp_(*self.ends)
        if step % _FIXING_EVERY:
            return
        progress = min(1.0, (step + _FIXING_EVERY) / (_ALL_FIXED_AT * steps))
        share = 1 - (1 - progress) ** _FIXING_POWER
        self.fixed_codes = self.commit()
        distances = (self.fixed_codes / self.gaps - self.positions).abs_().masked_fill_(self.is_fixed, -1)
        count = max(1, round(share * distances.shape[1]))
        self.is_fixed = self.is_fixed | (distances <= distances.kthvalue(count, 1, keepdim=True).values)


ROUNDINGS = {"soft_codes": SoftCodes, "progressive": Progressive, "straight_through": StraightThrough}


def as_rounding(rounding: Any) -> Rounding:
    found = looked_up("rounding", rounding, ROUNDINGS, ("start", "commit"))
    name = type(found).__name__
    if not isinstance(found, Rounding):
        raise ConfigError(f"the rounding {name} must be a subclass of fxquant.algorithms.Rounding")
    for method in ("start", "forward", "commit"):
        if getattr(type(found), method) is getattr(Rounding, method):
            raise ConfigError(f"the rounding {name} must define `{method}`")
    if not isinstance(found.rate, int | float) or not 0 <= found.rate < torch.inf:
        raise ConfigError(f"the `rate` of the rounding {name} must be a number of 0 or more, not {found.rate!r}")
    return found
