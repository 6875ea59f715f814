"""The one rule for which samples judge a student, and are therefore not fitted to."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fxquant.graph.calls import BatchAxes, Call
from fxquant.graph.trees import tensors_in
from fxquant.running.ranks import Ranks

# A held-out sample is lost to the fit, but a verdict on too few is mostly chance. So the larger share is held out
# until that makes `_ENOUGH` samples.
_ONE_IN = 16
_ONE_IN_WHERE_FEW = 8
_ENOUGH = 16

Extent = tuple[int, float]
"""A sample's number of values, and the largest magnitude among its floats."""


def float_samples(call: Call, axes: BatchAxes | None) -> list[Tensor]:
    """Each float input with a row for each sample, and without a mask's infinities. With no axes it is one sample."""
    tensors = tensors_in(call)
    if axes is None:
        rows = [x.reshape(1, -1) for x in tensors]
    else:
        moved = (x.movedim(axis, 0) for x, axis in zip(tensors, axes, strict=True) if axis is not None)
        rows = [x.reshape(len(x), -1) for x in moved]
    floats = [x.float() for x in rows if x.is_floating_point() and x.numel()]
    return [x if x.sum().isfinite() else x.nan_to_num(0, 0, 0) for x in floats]


def extents(call: Call, axes: BatchAxes | None) -> list[Extent]:
    """The extent of each sample. With no axes, the call is one sample."""
    count = call.batch_size(axes) if axes else 1
    batched = [x for place, x in enumerate(tensors_in(call)) if axes is None or axes[place] is not None]
    peaks_by_input = [torch.maximum(-x.amin(1), x.amax(1)).cpu() for x in float_samples(call, axes)]
    peaks = torch.stack([torch.zeros(count), *peaks_by_input]).amax(0)
    values = sum(x.numel() for x in batched)
    return [(values // count, peak) for peak in peaks.tolist()]


def choose_held_out(own: Sequence[Extent], ranks: Ranks) -> set[int]:
    """The places, among this rank's samples, of the samples to hold out.

    All samples are ordered by length and peak, and picked at even steps. So samples of each length and magnitude
    are there in proportion however the data is sorted, and the most extreme sample is left for the ranges to see.
    """
    everyones = ranks.gather(list(own))
    ordered = sorted((extent, rank, place) for rank, each in enumerate(everyones) for place, extent in enumerate(each))
    total = len(ordered)
    if total < 2:
        return set()
    count = max(1, total // _ONE_IN, min(total // _ONE_IN_WHERE_FEW, _ENOUGH))
    picked = (ordered[int((step + 0.5) * (total - 1) / count)] for step in range(count))
    return {place for _, rank, place in picked if rank == ranks.rank}
