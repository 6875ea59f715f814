"""Puts the weights of coarse layers on their grids a few at a time, while the others train in float to make up for it.

This is incremental quantization (Zhou et al., 2017). With all weights rounded at once, a weight whose best value lies
between two codes flips between them for as long as it trains, and ends on either by chance (Nagel et al., 2022).
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fxquant.finetuning.latent import LatentLayer

# These are shares of the steps before the last stage.
_FIRST_START = 0.055
_TURN = 0.45  # A layer takes so long to fix all its weights. The layers' turns overlap.

_EASING = 1.5  # The weights that lie nearest to their codes cost the least, and so are fixed at a faster pace.
_FINE_BITS = 8  # On so fine a grid, a code that oscillates does no harm.
_ROUNDS = 40  # A layer's weights are sorted at most so many times.


class Fixing(nn.Module):
    """One layer's turn, which lasts from the step `start` to the step `end`."""

    is_free: Tensor

    def __init__(self, form: LatentLayer, start: int, end: int) -> None:
        super().__init__()
        self._form = (form,)  # The tuple keeps the form from becoming a child module.
        self.start, self.end = start, end
        self.register_buffer("is_free", self._unpruned())

    def progress(self, number: int) -> float:
        """From 0 to 1, after the step `number`."""
        return min(max((number - self.start) / (self.end - self.start), 0), 1)

    def after_step(self, number: int) -> None:
        steps_left = self.end - number
        if number > self.start and steps_left % math.ceil((self.end - self.start) / _ROUNDS) == 0:
            self._leave_free((1 - self.progress(number)) ** _EASING)

    def _leave_free(self, share: float) -> None:
        """Each row keeps this share of free weights, so that it can make up for its own rounding until the end."""
        (form,) = self._form
        codes = form.codes()
        distances = (form.latent - codes).abs_().masked_fill_(~self.is_free, -1)
        farthest_first = distances.argsort(dim=1, descending=True, stable=True)
        counts = (share * self._unpruned().sum(1, keepdim=True)).round()
        self.is_free.scatter_(1, farthest_first, torch.arange(codes.shape[1], device=codes.device) < counts)
        form.latent.copy_(form.latent.where(self.is_free, codes))

    def _unpruned(self) -> Tensor:
        (form,) = self._form
        return torch.ones_like(form.latent, dtype=torch.bool) if form.pruned is None else ~form.pruned


def in_turns(forms: Sequence[LatentLayer], steps: int) -> dict[LatentLayer, Fixing]:
    """A turn for each coarse layer, of which the last ends after `steps`.

    Small layers go first, since they have the fewest weights with which to make up for the rounding of others.
    """
    turns = {}
    coarse = sorted((each for each in forms if each.grid.bits < _FINE_BITS), key=lambda each: each.latent.numel())
    for place, form in enumerate(reversed(coarse)):
        lead = (1 - _FIRST_START - _TURN) * place / max(len(coarse) - 1, 1)
        end = math.ceil((1 - lead) * steps)
        turns[form] = Fixing(form, end - math.ceil(_TURN * steps), end)
    return turns
