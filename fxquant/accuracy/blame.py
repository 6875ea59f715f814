"""How much of the noise in a student's outputs each rounding causes."""

from collections import Counter
from collections.abc import Collection
from contextlib import closing
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from fxquant.algorithms.equalization import LEFT_BY_DISTILLATION
from fxquant.distillation.blocks import is_model_layer
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, all_ops
from fxquant.nn import ActivationQuantizer, QuantLayer
from fxquant.placement import quantizers_of
from fxquant.running.batches import Batches
from fxquant.running.cache import Cache
from fxquant.running.evaluator import calls_by_graph, stateless
from fxquant.running.gradients import noise_alone

_BATCHES = 2
_MOST_VALUES = 700_000  # of the inputs of each


def noise_shares(student: Captured, data: Batches, outputs: Collection[str] = ()) -> dict[str, float]:
    """By the name of a layer, for its weights, or of an activation quantizer. They add up to one, or are none.

    `outputs` names those that count; by default all.
    """
    found = [
        op
        for op in all_ops(student)
        if is_model_layer(op) or (isinstance(op.module, ActivationQuantizer) and op.module.enabled)
    ]
    noises: Any = Counter()
    with closing(Cache()) as cache, stateless(student), torch.no_grad():
        few = data.part(student, range(min(_BATCHES, len(data.calls(student)))), _MOST_VALUES)
        for prefix, graph, calls in calls_by_graph(student, few, cache):
            wanted = {name.removeprefix(f"{prefix}.") for name in outputs}
            errors = {op.node: op for op in found if op.graph is graph}
            alone = noise_alone(graph, islice(calls, _BATCHES), errors, _Errors(student), wanted)
            for node, noise in alone.items():
                noises[errors[node].name] += noise
    total = sum(map(Counter, data.ranks.gather(noises)), Counter[str]())
    return {name: noise / total.total() for name, noise in total.items()} if 0 < total.total() < torch.inf else {}


class _Errors:
    """Gives what one op's rounding adds to its float result."""

    def __init__(self, student: Captured) -> None:
        self.is_distilled = info_of(student).is_distilled

    def __call__(self, op: Op, x: Tensor, exact: Tensor) -> Tensor:
        if not isinstance(op.module, QuantLayer):
            return op.module(x) - exact
        # The corrections make up for the errors of other layers, and alone they would be errors too.
        layer, quantizer = op.module, op.module.weight_quantizer
        (rows, bias), scales = layer.float_rows(), quantizer.by_column(quantizer.scales())
        misses = quantizer.grid.snap_(rows / scales, quantizer.zero_points).mul_(scales).sub_(rows)
        del rows, scales
        error = layer.compute(x, layer.geometry.to_filters(misses), torch.zeros_like(bias))
        if not self.is_distilled or not error.numel():
            return error
        means = error.movedim(layer.geometry.channel_axis, -1).reshape(-1, layer.geometry.out_channels).mean(0)
        return (error - layer.geometry.per_channel(means)) * LEFT_BY_DISTILLATION**0.5


def layers_at(student: Captured) -> dict[str, list[Op]]:
    """By the name of an activation quantizer: the layers that read through it, or that end in it."""
    found = all_ops(student)
    names = {op.module: op.name for op in found if isinstance(op.module, ActivationQuantizer)}
    layers: dict[str, list[Op]] = {name: [] for name in names.values()}
    for op in filter(is_model_layer, found):
        for quantizer in filter(None, quantizers_of(op)):
            layers[names[quantizer]].append(op)
    return layers
