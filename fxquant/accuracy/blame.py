"""How much of the noise in a student's outputs each rounding causes."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import closing
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from fxquant.algorithms.solvers import LEFT_BY_DISTILLATION
from fxquant.distillation.blocks import is_model_layer
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, all_ops
from fxquant.nn import ActivationQuantizer, QuantLayer
from fxquant.placement import quantizers_of
from fxquant.running.batches import Batches
from fxquant.running.cache import Cache
from fxquant.running.evaluation import Weights
from fxquant.running.float_runs import calls_by_graph
from fxquant.running.gradients import noise_alone
from fxquant.running.outputs import predicts_tokens
from fxquant.running.paired import stateless
from fxquant.running.streams import Streams

# Each batch takes several backward passes, and shares need only rank the roundings. So a little data will do.
_BATCHES = 2
_MOST_INPUT_VALUES = 700_000


def noise_shares(student: Captured, data: Batches, outputs: Collection[str] = ()) -> dict[str, float]:
    """Each rounding's share, by the name of a layer, for its weights, or by the name of an activation quantizer.

    The shares add up to one. The result is empty if there is no noise, or no finite amount.
    `outputs` names the outputs that count; by default all do.
    """
    if isinstance(data, Streams):  # Noise in a state reaches the other outputs only at later steps.
        outputs = ()
    noises: dict[str, float] = defaultdict(float)
    for of_one_rank in data.ranks.gather(_noises(student, data, outputs)):
        for name, noise in of_one_rank.items():
            noises[name] += noise
    positive = {name: noise for name, noise in noises.items() if noise > 0}
    total = sum(positive.values())
    if not 0 < total < math.inf:
        return {}
    return {name: noise / total for name, noise in positive.items()}


def noise_by_layer(
    model: Captured, layers: list[Op], weights_of: Callable[[Op], Weights], data: Batches, most_calls: int | None = None
) -> dict[str, float]:
    """By name, the noise in the outputs if that layer alone had `weights_of(layer)`, as the mean over the ranks."""

    def error_of(op: Op, x: Tensor, exact: Tensor) -> Tensor:
        return op.module.compute(x, *weights_of(op)) - exact

    noises = dict.fromkeys((op.name for op in layers), 0.0)
    with closing(Cache()) as cache:
        for _, graph, calls in calls_by_graph(model, data, cache):
            if in_graph := {op.node: op for op in layers if op.graph is graph}:
                by_token = predicts_tokens(graph)
                found = noise_alone(graph, islice(calls, most_calls), in_graph, error_of, by_token=by_token)
                for node, noise in found.items():
                    noises[in_graph[node].name] += noise
    return {name: data.ranks.total(noise) / data.ranks.size for name, noise in noises.items()}


def layers_at(student: Captured) -> dict[str, list[Op]]:
    """By the name of an activation quantizer: the layers that read through it, or that end in it."""
    found = all_ops(student)
    names = {op.module: op.name for op in found if isinstance(op.module, ActivationQuantizer)}
    layers: dict[str, list[Op]] = {name: [] for name in names.values()}
    for op in filter(is_model_layer, found):
        for quantizer in quantizers_of(op):
            if quantizer is not None:
                layers[names[quantizer]].append(op)
    return layers


def _noises(student: Captured, data: Batches, outputs: Collection[str]) -> dict[str, float]:
    """The noise that each rounding alone leaves in the outputs, on this rank's data."""
    roundings = [op for op in all_ops(student) if _rounds(op)]
    error_of = partial(_rounding_error, is_distilled=info_of(student).is_distilled)
    noises: dict[str, float] = defaultdict(float)
    with closing(Cache()) as cache, stateless(student), torch.no_grad():
        few = data.part(student, range(min(_BATCHES, len(data.calls(student)))), _MOST_INPUT_VALUES)
        for prefix, graph, calls in calls_by_graph(student, few, cache):
            wanted = {name.removeprefix(f"{prefix}.") for name in outputs}
            in_graph = {op.node: op for op in roundings if op.graph is graph}
            for node, noise in noise_alone(graph, islice(calls, _BATCHES), in_graph, error_of, wanted).items():
                noises[in_graph[node].name] += noise
    return dict(noises)


def _rounds(op: Op) -> bool:
    return is_model_layer(op) or (isinstance(op.module, ActivationQuantizer) and op.module.enabled)


def _rounding_error(op: Op, x: Tensor, exact: Tensor, *, is_distilled: bool) -> Tensor:
    """What the op's rounding adds to `exact`, its float result for the input `x`."""
    if not isinstance(op.module, QuantLayer):
        return op.module(x) - exact
    layer, geometry = op.module, op.module.geometry
    weight_errors, bias = _weight_errors(layer)
    error = layer.compute(x, geometry.to_filters(weight_errors), torch.zeros_like(bias))
    if not is_distilled or not error.numel():
        return error
    # Distillation moves each channel's mean error into the bias, and removes a part of the rest.
    means = error.movedim(geometry.channel_axis, -1).reshape(-1, geometry.out_channels).mean(0)
    return (error - geometry.per_channel(means)) * LEFT_BY_DISTILLATION**0.5


def _weight_errors(layer: QuantLayer) -> tuple[Tensor, Tensor]:
    """The errors of rounding the float weights to nearest, and the float bias.

    Learned corrections are left out. They make up for the errors of other layers, and alone they would be errors too.
    """
    quantizer = layer.weight_quantizer
    rows, bias, drift = layer.rows_to_round()
    scales = quantizer.by_column(quantizer.scales())
    errors = quantizer.grid.snap_(rows / scales, quantizer.zero_points).mul_(scales).sub_(rows)
    return errors if drift is None else errors.mul_(drift[:, None]), bias
