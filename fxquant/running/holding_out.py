"""The one rule for which samples judge a student, and are therefore not fitted to."""

from collections.abc import Collection, Iterable, Iterator, Sequence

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

_RARE = 4.0  # A feature is rare if one sample has it this many times as large as any other sample.
_FEWEST_FOR_RARITY = 32  # Among fewer samples, that happens by chance.
_MOST_FEATURES = 4096  # A longer axis holds the samples of a signal.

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


def with_rare_features(calls: Iterable[Call], axes: BatchAxes) -> set[int]:
    """The places of the samples in which some feature of a float input is far larger than in any other sample.

    If such a sample were held out, no range would cover that feature. Where most samples are such, none is named.
    """
    # By input, axis and size: each feature's two largest magnitudes, the places of their samples, and a count.
    largest: dict[tuple[int, int, int], tuple[Tensor, Tensor, int]] = {}
    samples = 0
    for call in calls:
        for key, peaks in _peaks_by_feature(call, axes):
            places = torch.arange(samples, samples + len(peaks))[:, None].expand_as(peaks)
            earlier_peaks, earlier_places, count = largest.get(key, (peaks[:0], places[:0], 0))
            top = torch.cat([earlier_peaks, peaks]).topk(min(2, count + len(peaks)), 0)
            largest[key] = top.values, torch.cat([earlier_places, places]).gather(0, top.indices), count + len(peaks)
        samples += call.batch_size(axes)
    found: set[int] = set()
    for peaks, places, count in largest.values():
        if count == samples >= _FEWEST_FOR_RARITY:  # An axis whose size varies holds positions, and not features.
            found.update(places[0, peaks[0] > _RARE * peaks[1]].tolist())
    return found if 2 * len(found) <= samples else set()


def _peaks_by_feature(call: Call, axes: BatchAxes) -> Iterator[tuple[tuple[int, int, int], Tensor]]:
    """`[samples, features]` for each axis that may hold features: the first after the samples, or a token's last."""
    for number, (x, batch_axis) in enumerate(zip(tensors_in(call), axes, strict=True)):
        if batch_axis is None or not x.is_floating_point() or not x.numel() or x.dim() < 2:
            continue
        x = x.movedim(batch_axis, 0)
        for axis in (1, 2) if x.dim() == 3 else (1,):
            if x.shape[axis] <= _MOST_FEATURES:
                rows = x.movedim(axis, 1).reshape(len(x), x.shape[axis], -1)
                peaks = torch.maximum(-rows.amin(2), rows.amax(2))
                yield (number, axis, x.shape[axis]), peaks.float().cpu().nan_to_num(0, 0, 0)


def choose_held_out(own: Sequence[Extent], ranks: Ranks, spared: Collection[int] = ()) -> set[int]:
    """The places, among this rank's samples, of the samples to hold out.

    All samples are ordered by length and peak, and picked at even steps. So samples of each length and magnitude
    are there in proportion however the data is sorted, and the most extreme sample is left for the ranges to see.
    So are the samples at the places in `spared`.
    """
    everyones = ranks.gather([(extent, place) for place, extent in enumerate(own) if place not in spared])
    ordered = sorted((extent, rank, place) for rank, each in enumerate(everyones) for extent, place in each)
    total = len(ordered)
    if total < 2:
        return set()
    count = max(1, total // _ONE_IN, min(total // _ONE_IN_WHERE_FEW, _ENOUGH))
    picked = (ordered[int((step + 0.5) * (total - 1) / count)] for step in range(count))
    return {place for _, rank, place in picked if rank == ranks.rank}
