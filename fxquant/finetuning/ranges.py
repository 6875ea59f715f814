"""Finds the scales of many activation quantizers at once. One by one, that takes a quarter of a small net's step."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from fxquant.formats import Scheme, round_through
from fxquant.internals.patching import patched
from fxquant.nn import ActivationQuantizer


class StackedRanges:
    """The stock quantizers of a student that have one range each, by their scheme."""

    def __init__(self, student: nn.Module) -> None:
        self.groups: dict[Scheme, list[ActivationQuantizer]] = defaultdict(list)
        for module in student.modules():
            if type(module) is ActivationQuantizer and module.range_shape == ():
                self.groups[module.scheme].append(module)
        self.limits = {
            scheme: group[0].acts_clip_min.new_tensor([each.limits for each in group]).unbind(1)
            for scheme, group in self.groups.items()
        }
        self._grids: dict[ActivationQuantizer, tuple[Tensor, Tensor]] = {}

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Inside, each quantizer takes its scale and zero point from the last `refresh`."""
        with ExitStack() as stack:
            for group in self.groups.values():
                for each in group:
                    stack.enter_context(patched(each, "scale_and_zero_point", partial(self._grids.get, each)))
            yield

    def refresh(self) -> None:
        for scheme, group in self.groups.items():
            lowest, highest = self.limits[scheme]
            low, high = (torch.stack(ends) for ends in zip(*(each.clips for each in group), strict=True))
            # As in a quantizer, an end that training has pushed past its limit can find its way back.
            low = low.detach().clamp(max=0).maximum(lowest) + (low - low.detach()) * (lowest < 0)
            high = high.detach().clamp(min=0).minimum(highest) + (high - high.detach()) * (highest > 0)
            scales, zero_points = scheme.fit(low, high)
            self._grids.update(zip(group, zip(scales, round_through(zero_points), strict=True), strict=True))
