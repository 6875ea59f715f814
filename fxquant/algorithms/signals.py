"""An output's signal: what varies from sample to sample, in each part that has a scale of its own."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxquant.algorithms.kinds import TOKENS, VALUES, Kind
from fxquant.algorithms.metrics import by_sample, sample_weights, without_offset

_OUTLIER = 10.0  # A sample with so many times the median energy would drag the mean away from all the others.
_CONSTANT = 1e-10  # Variation below this share of the energy is float32's own error.
_QUIETER = 100.0  # A column is quiet if the largest column has so many times its energy, which is 20 dB.
_FEW_CHANNELS = 16  # So few are taken for separate quantities, and not for features or pixels.
_FEWEST_TO_VARY = 4  # In fewer values, a column often hardly varies by chance. Only its size then makes it quiet.
_FEW_COLUMNS = 64  # A row of so few columns is taken for regression targets, however its quiet columns lie.
_MANY_QUIET = 0.1  # A smaller share of quiet columns, strewn about a wide row, are features that have died.
_MOST_RUNS = 4  # A part lies in at most so many runs of columns.
_LEAST_MEAN_RUN = 4  # Shorter runs may be chance.
_LEAST_EVEN_STEPS = 4  # Fewer equal steps between columns may be chance.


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
        elif len(others) == 1:
            where = f"[{first}, {others[0]}]"
        else:
            where = f"[{first}, {others[0]}, ...]"
        return f"[{':, ' * self.axis}{where}]"


def shared_offset(batches: Sequence[Tensor]) -> Tensor:
    """The mean that all samples share, which broadcasts over a batch. NaN marks a masked value.

    It is taken for each position, so that a grid of anchors is an offset too. Where sizes vary, or there is only one
    sample, positions share it.
    """
    first = batches[0]
    shared = {axis for axis in range(first.dim()) if any(x.shape[axis] != first.shape[axis] for x in batches)}
    if sum(map(len, batches)) == 1:
        if first.numel() == 1:
            return torch.zeros_like(first)
        shared.add(first.shape.index(max(first.shape)))
    within_sample = sorted(shared - {0})
    means = torch.cat([x.nanmean(within_sample, keepdim=True) if within_sample else x for x in batches])
    distances = by_sample(means - means.nanmean(0)).square().nansum(1)
    typical = distances.sort().values[len(distances) // 2]
    return means[distances <= _OUTLIER * typical].nanmean(0, keepdim=True).nan_to_num(0)


def variation(x: Tensor, offset: Tensor) -> Tensor:
    """`x` without the offset. Along an axis that has since changed its size, positions share the offset."""
    if x.dim() != offset.dim():
        return x
    changed = [axis for axis, size in enumerate(offset.shape) if size not in (1, x.shape[axis])]
    if changed:
        offset = offset.mean(changed, keepdim=True)
    return x - offset


def signal_energies(varying: Tensor, whole: Tensor) -> Tensor:
    """Each sample's signal, from its energy without and with the offset. An output that never varies is all signal."""
    return varying if varying.sum() > _CONSTANT * whole.sum() else whole


def find_parts(batches: Sequence[Tensor], offset: Tensor) -> list[Part]:
    """The columns or channels that are far quieter than the rest, as confidences are beside boxes."""
    rank = batches[0].dim()
    if rank < 2:
        return []
    is_image = rank > 3
    parts: list[Part] = []
    for axis in sorted({1, rank - 1}):
        size = batches[0].shape[axis]
        is_spatial = is_image and axis > 1 and size > _FEW_CHANNELS
        if size > 1 and not is_spatial and all(x.shape[axis] == size for x in batches):
            columns = _as_columns(batches, axis)
            varying = _as_columns([variation(x, offset) for x in batches], axis)
            parts += [Part(axis, chosen) for chosen in _quiet_groups(columns, varying, is_image)]
    return parts


def _as_columns(batches: Sequence[Tensor], axis: int) -> Tensor:
    return torch.cat([x.movedim(axis, -1).reshape(-1, x.shape[axis]) for x in batches])


def _quiet_groups(columns: Tensor, varying: Tensor, is_image: bool) -> list[Tensor]:
    """Masks of columns, of which each is far quieter than the mask before. The largest columns are in none."""
    energies, sizes = varying.square().nanmean(0), columns.square().nanmean(0)
    remaining = energies > _CONSTANT * sizes
    if len(columns) < _FEWEST_TO_VARY:
        energies = sizes
    # A quiet probability is only an unlikely class, and a quiet rectified feature is all but dead.
    are_probabilities = ~((columns < 0) | (columns > 1)).any(0)
    are_rarely_zero = (columns == 0).float().mean(0) <= 0.5
    remaining &= are_probabilities | are_rarely_zero
    groups: list[Tensor] = []
    while (remaining & ~are_probabilities).any():
        largest = energies[remaining].max()
        quiet = remaining & (_QUIETER * energies < largest)
        if (are_probabilities & quiet).any() and _is_orderly(are_probabilities & remaining):
            quiet |= are_probabilities & remaining & (energies < largest)  # The probabilities stay together.
        are_targets = not is_image and (len(quiet) <= _FEW_COLUMNS or quiet.float().mean() >= _MANY_QUIET)
        if not quiet.any() or not (are_targets or _is_orderly(quiet)):
            break
        if groups:
            groups[-1] = groups[-1] & ~quiet
        groups.append(quiet)
        remaining = quiet
    return groups


def _is_orderly(chosen: Tensor) -> bool:
    """Parts lie in a few runs or at even steps. Quiet columns that are strewn about are features like any other."""
    steps = chosen.nonzero().flatten().diff()
    runs = 1 + int((steps > 1).sum())
    is_at_one_end = runs == 1 and (chosen[0] or chosen[-1])
    if len(chosen) <= _FEW_CHANNELS or is_at_one_end:
        return True
    steps_of_others = (~chosen).nonzero().flatten().diff()
    if any(len(each) >= _LEAST_EVEN_STEPS and len(each.unique()) == 1 for each in (steps, steps_of_others)):
        return True
    return runs <= _MOST_RUNS and len(steps) + 1 >= _LEAST_MEAN_RUN * runs


def error_weights(y: Tensor, kind: Kind) -> Tensor:
    """By what to multiply errors in `y`, so that each output, each part and each sample counts as it is judged."""
    if not y.dim():
        return y.abs().clamp(min=1e-15).reciprocal()
    if kind.are_logits:
        y = without_offset(y, kind.class_axis(y), 1)
    offset = y.new_zeros([1] * y.dim()) if kind.name == TOKENS.name else shared_offset([y])
    varying = variation(y, offset)
    weights = _weights_of_samples(y, varying)
    if kind == VALUES:
        for part in find_parts([y], offset):
            is_in_part = part.chosen.view(-1, *[1] * (y.dim() - part.axis - 1))
            weights = torch.maximum(weights, _weights_of_samples(part.of(y), part.of(varying)) * is_in_part)
    return weights


def _weights_of_samples(x: Tensor, varying: Tensor) -> Tensor:
    """A factor for each sample, with which the signals of all have an energy of one together."""
    whole = by_sample(x).square().sum(1)
    energies = signal_energies(by_sample(varying).square().sum(1), whole)
    if x[0].numel() > 1:
        energies = torch.minimum(energies, whole)
    weights = sample_weights(energies)
    return (weights / (weights @ energies).clamp(min=1e-30)).sqrt().view(-1, *[1] * (x.dim() - 1))
