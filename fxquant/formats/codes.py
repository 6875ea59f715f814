"""A layer's weights as codes, and the limit that some CPUs put on them."""

from typing import NamedTuple

import torch
from torch import Tensor

from fxquant.formats.format import Format, IntFormat

_SHRINKING_STEPS = 32  # Finer steps would shrink a pair less, and each costs a rounding of all such pairs.


class Rounded(NamedTuple):
    """A layer's rounded weights, as a solver returns them.

    The weights are `codes * scales`, and `codes + zero_points` are values of the number format. `bias` is in float.
    """

    codes: Tensor
    scales: Tensor
    zero_points: Tensor
    bias: Tensor


class PairLimit(NamedTuple):
    """A bound on the sum of two neighboring weight codes. Without it, the int8 kernels of some CPUs overflow.

    In each `run` columns of a row, codes 0 and 1, codes 2 and 3, and so on add up to at most `most` in magnitude.
    """

    most: int
    run: int
    gapped: Format | None = None
    """The codes' format, if it lacks some integers."""

    def binds(self, grid: Format) -> bool:
        """Whether codes of this format can exceed the limit."""
        reach = grid.highest - grid.lowest if isinstance(grid, IntFormat) else grid.highest
        return self.run > 1 and 2 * reach > self.most

    def pairs(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the first and of the second of each pair."""
        runs = rows.unflatten(-1, (-1, self.run))
        paired = self.run - self.run % 2
        return runs[..., 0:paired:2], runs[..., 1::2]

    def enforce(self, codes: Tensor) -> None:
        """Bring each pair within the limit, in place."""
        first, second = self.pairs(codes)
        if self.gapped:
            self._shrink(first, second, self.gapped)
            return
        sums = first + second
        excess = sums.sub_(sums.clamp(-self.most, self.most))
        half = (excess / 2).trunc_()
        first -= half
        second -= excess.sub_(half)

    def _shrink(self, first: Tensor, second: Tensor, grid: Format) -> None:
        """Subtracting the excess would leave the grid, so each pair is scaled down until its rounding fits."""
        is_over = (first + second).abs() > self.most
        wanted = torch.stack([first[is_over], second[is_over]])
        pairs = wanted
        for share in torch.linspace(1, 0, _SHRINKING_STEPS + 1):
            fits = pairs.sum(0).abs() <= self.most
            pairs = pairs.where(fits, grid.nearest(wanted * share))
        first[is_over], second[is_over] = pairs
