"""Tells a model that hardly responds to its input from a model whose answers sit on an offset.

In a deep network with random weights the differences between samples fade from layer to layer, until the output is all
but constant. No 8-bit student follows what is left of them, and nobody needs it to.
"""

import math
from functools import partial

import torch
from torch import Tensor

from fxquant.algorithms.signals import shared_offset, variation
from fxquant.distillation.blocks import is_own_layer
from fxquant.graph.module import Captured
from fxquant.graph.ops import all_ops
from fxquant.running.batches import Batches
from fxquant.running.float_runs import observe

# The figure need only be rough, and two activations are held for each batch. So a few short batches are run.
_BATCHES = 4
_MOST_INPUT_VALUES = 200_000
_USUAL_DB = 6.0  # Pools and ReLUs take about this much in a trained network too.


def fading_db(student: Captured, data: Batches) -> float:
    """By how much less the last layer's input varies than the first layer's output, beyond what is usual.

    The variation must have shrunk both in itself and beside its offset, so neither an offset nor a gain counts.
    """
    layers = list(filter(is_own_layer, all_ops(student)))
    if len(layers) < 2 or layers[0].node is layers[-1].operands[0]:
        return 0.0
    first: list[Tensor] = []
    last: list[Tensor] = []
    watchers = {layers[0].node: partial(_keep, first), layers[-1].operands[0]: partial(_keep, last)}
    few = data.part(student, range(min(_BATCHES, len(data.calls(student)))), _MOST_INPUT_VALUES)
    observe(student, few, watchers, "judging")
    sums = torch.stack([_energies(first), _energies(last)])
    data.ranks.add_up(sums)
    (first_varying, first_whole, first_count), (last_varying, last_whole, last_count) = sums.tolist()
    if not (first_varying and last_varying):
        return 0.0
    ratio = first_varying / last_varying * min(last_count / first_count, last_whole / first_whole)
    return max(0.0, 10 * math.log10(ratio) - _USUAL_DB)


def _keep(kept: list[Tensor], x: Tensor) -> None:
    if x.numel() and (not kept or kept[0].dim() == x.dim()):
        kept.append(x.cpu().double())


def _energies(batches: list[Tensor]) -> Tensor:
    """The energy of the variation, the energy of the whole, and the number of values."""
    sums = torch.zeros(3, dtype=torch.float64)
    if not batches:
        return sums
    offset = shared_offset(batches)
    for x in batches:
        sums += torch.stack([variation(x, offset).square().sum(), x.square().sum(), x.new_tensor(x.numel())])
    return sums
