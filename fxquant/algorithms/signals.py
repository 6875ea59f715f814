"""An output's signal: what varies from sample to sample, in each part that has a scale of its own."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxquant.algorithms.kinds import TOKENS, VALUES, Kind
from fxquant.algorithms.metrics import by_sample, sample_weights, without_offset

_OUTLIER = 10.0  # times the median sample's energy. Such a sample would drag the mean away from all the others.
_CONSTANT = 1e-10  # of the energy. Less variation than this is float32's own error.
_QUIETER = 100.0  # in energy, by which a part lies below the loudest column of an output
_FEW_CHANNELS = 16
_FEW_COLUMNS = 64
_MANY_QUIET = 0.1  # of the columns. Fewer, strewn about a wide row, are features that have died.
_MOST_RUNS = 4


class Part(NamedTuple):
    """Some indices along one axis of an output."""

    axis: int
    chosen: Tensor

    def fits(self, x: Tensor) -> bool:
        return x.dim() > self.axis and x.shape[self.axis] == len(self.chosen)

    def of(self, x: Tensor) -> Tensor:
        return x.index_select(self.axis, self.chosen.nonzero().flatten().to(x.device))

    def __str__(self) -> str:
        first, *others = self.chosen.nonzero().flatten().tolist()
        if not others:
            where = str(first)
        elif others[-1] - first == len(others):
            where = f"{first}:{others[-1] + 1}"
        else:
            where = f"[{first}, {others[0]}, ...]" if len(others) > 1 else f"[{first}, {others[0]}]"
        return f"[{':, ' * self.axis}{where}]"


def shared_offset(batches: Sequence[Tensor]) -> Tensor:
    """The mean that all samples share, which broadcasts over a batch. NaN marks a masked value.

    It is taken for each position, so that a grid of anchors is an offset too. Where sizes vary, or there is only one
    sample, positions share it.
    """
    first = batches[0]
    shared = {0, *(axis for axis in range(first.dim()) if any(x.shape[axis] != first.shape[axis] for x in batches))}
    if sum(map(len, batches)) == 1:
        if first.numel() == 1:
            return torch.zeros_like(first)
        shared.add(first.shape.index(max(first.shape)))
    means = torch.cat([x.nanmean(sorted(shared - {0}), keepdim=True) if len(shared) > 1 else x for x in batches])
    distances = by_sample(means - means.nanmean(0)).square().nansum(1)
    typical = distances.sort().values[len(distances) // 2]
    return means[distances <= _OUTLIER * typical].nanmean(0, keepdim=True).nan_to_num(0)


def variation(x: Tensor, offset: Tensor) -> Tensor:
    """`x` without the offset. Along an axis that has since changed its size, positions share the offset."""
    if x.dim() != offset.dim():
        return x
    changed = [axis for axis, size in enumerate(offset.shape) if size not in (1, x.shape[axis])]
    return x - (offset.mean(changed, keepdim=True) if changed else offset)


def signal_energies(varying: Tensor, whole: Tensor) -> Tensor:
    """For each sample, from its energy without and with the offset. An output that never varies is all signal."""
    return varying if varying.sum() > _CONSTANT * whole.sum() else whole


def find_parts(batches: Sequence[Tensor], offset: Tensor) -> list[Part]:
    """The columns or channels that are far quieter than the rest, as scores are beside boxes."""
    rank = batches[0].dim()
    parts: list[Part] = []
    for axis in sorted({1, rank - 1}) if rank > 1 else ():
        size = batches[0].shape[axis]
        is_spatial = rank > 3 and axis > 1 and size > _FEW_CHANNELS
        if size > 1 and not is_spatial and all(x.shape[axis] == size for x in batches):
            columns, varying = (
                torch.cat([x.movedim(axis, -1).reshape(-1, size) for x in side])
                for side in (batches, [variation(x, offset) for x in batches])
            )
            parts += [Part(axis, chosen) for chosen in _quiet_groups(columns, varying, is_image=rank > 3)]
    return parts


def _quiet_groups(columns: Tensor, varying: Tensor, is_image: bool) -> Iterator[Tensor]:
    energies = varying.square().nanmean(0)
    left = energies > _CONSTANT * columns.square().nanmean(0)
    # The quiet ones among probabilities are unlikely, and those among rectified features are all but dead.
    are_probabilities = ~((columns < 0) | (columns > 1)).any(0)
    left &= are_probabilities | ((columns == 0).float().mean(0) <= 0.5)
    groups = []
    while (left & ~are_probabilities).any():
        quiet = left & (_QUIETER * energies < energies[left].max())
        if (are_probabilities & quiet).any() and _is_orderly(are_probabilities & left):
            quiet |= are_probabilities & left & (energies < energies[left].max())
        are_targets = not is_image and (len(quiet) <= _FEW_COLUMNS or quiet.float().mean() >= _MANY_QUIET)
        if not quiet.any() or not (are_targets or _is_orderly(quiet)):
            break
        groups.append(left := quiet)
    for group, quieter in zip(groups, [*groups[1:], torch.zeros_like(left)], strict=False):
        yield group & ~quieter


def _is_orderly(chosen: Tensor) -> bool:
    """Parts lie in a few runs or at even steps. Quiet columns that are strewn about are features like any other."""
    steps = chosen.nonzero().flatten().diff()
    runs = 1 + int((steps > 1).sum())
    if len(chosen) <= _FEW_CHANNELS or (runs == 1 and (chosen[0] or chosen[-1])):
        return True
    sides = steps, (~chosen).nonzero().flatten().diff()
    is_regular = any(len(each) >= _MOST_RUNS and len(each.unique()) == 1 for each in sides)
    return is_regular or (runs <= _MOST_RUNS and len(steps) + 1 >= _MOST_RUNS * runs)


def error_weights(y: Tensor, kind: Kind) -> Tensor:
    """By what to multiply errors in `y`, so that each output, each part and each sample counts as it is judged."""
    if not y.dim():
        return y.abs().clamp(min=1e-15).reciprocal()
    if kind.are_logits:
        y = without_offset(y, kind.class_axis(y), 1)
    offset = y.new_zeros([1] * y.dim()) if kind.name == TOKENS.name else shared_offset([y])

    def of_samples(x: Tensor, varying: Tensor) -> Tensor:
        whole = by_sample(x).square().sum(1)
        energies = signal_energies(by_sample(varying).square().sum(1), whole)
        energies = torch.minimum(energies, whole) if x[0].numel() > 1 else energies
        weights = sample_weights(energies)
        return (weights / (weights @ energies).clamp(min=1e-30)).sqrt().view(-1, *[1] * (y.dim() - 1))

    weights = of_samples(y, varying := variation(y, offset))
    for part in find_parts([y], offset) if kind == VALUES else ():
        is_in_part = part.chosen.view(-1, *[1] * (y.dim() - part.axis - 1))
        weights = torch.maximum(weights, of_samples(part.of(y), part.of(varying)) * is_in_part)
    return weights
