"""Chooses the layers to widen, and gives them the cheapest wider form that the target runs."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from torch import fx

from fxquant.accuracy.blame import layers_at
from fxquant.accuracy.dynamic import as_dynamic, is_dynamic
from fxquant.distillation.blocks import is_model_layer
from fxquant.errors import ConfigError
from fxquant.formats import IntFormat, Precision, Scheme
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, all_ops
from fxquant.targets import Target, target_of

_NEGLIGIBLE = 0.002  # of the noise that is left


@dataclass
class Widening:
    precision: Precision
    reason: str


def _wider_inputs(inputs: Scheme | None) -> Iterator[Scheme | None]:
    """On a CPU, float inputs are quicker than 16-bit ones, which it computes in float too."""
    if inputs and inputs.bits < 8:
        yield inputs.at_least(8, signed=False)
    yield None
    if inputs and not inputs.dynamic:
        yield inputs.at_least(16, signed=False)


def _candidates(precision: Precision, for_weights: bool) -> Iterator[Precision]:
    weights, inputs = precision.weight_scheme, precision.input_scheme
    if not for_weights:
        yield from (Precision(weights, wider) for wider in _wider_inputs(inputs) if wider != inputs)
    elif weights.bits < 8:
        yield replace(precision.at_least(8), activations=inputs)
    elif weights.bits < 16:
        if inputs:  # integer inputs bring equalization and a pair limit, at the cost of the weights
            yield Precision(weights, None)
        yield from (Precision(IntFormat(16, signed=True), wider) for wider in _wider_inputs(inputs))


def _wider(layer: Op, precision: Precision, for_weights: bool, target: Target) -> Precision | None:
    for candidate in _candidates(precision, for_weights):
        with suppress(ConfigError):
            return target.kernel_of(layer, candidate)[1]
    return None


def can_widen(student: Captured) -> bool:
    """Whether its target runs any of its layers in a wider form."""
    target, layers = target_of(student), filter(is_model_layer, all_ops(student))
    return any(_wider(op, op.module.precision, for_weights, target) for op in layers for for_weights in (False, True))


def _layers_before(op: Op) -> list[Op]:
    """The nearest on each path. Where all ops run on integers, those that follow a layer take its width."""
    layers, pending, seen = list[Op](), [op], set[fx.Node]()
    while pending:
        for source in map(op.at, set(pending.pop().node.all_input_nodes) - seen):
            seen.add(source.node)
            (layers if is_model_layer(source) else pending).append(source)
    return sorted(layers, key=lambda layer: layer.node)


def choose_widenings(
    student: Captured,
    shares: dict[str, float],
    dynamic: dict[str, Scheme],
    enough: float,
    widened: set[str],
    most: int,
    overrules: bool,
) -> tuple[dict[str, Widening], float]:
    """Layers that leave at most `enough` of the noise, if `most` do, with those `widened`. Also gives what is left.

    `dynamic` gives the quantizers for which dynamic scales will do. Those cost little, and do not count as widened.
    With `overrules`, also layers whose precision the user chose.
    """
    target = target_of(student)
    found = all_ops(student)
    layers, at_quantizers = {op.name: op for op in found if is_model_layer(op)}, layers_at(student)
    chosen: dict[str, Widening] = {}
    left = 1.0
    for name, share in sorted(shares.items(), key=lambda item: -item[1]):
        if left <= enough or share < _NEGLIGIBLE * left:
            break
        for_weights = name in layers
        involved = {op.name: op for op in ([layers[name]] if for_weights else at_quantizers[name])}
        if not involved and not target.allows_float:
            involved = {op.name: op for op in _layers_before(next(op for op in found if op.name == name))}
        changes = {}
        for key, op in involved.items():
            now = chosen[key].precision if key in chosen else op.module.precision
            if key in chosen and (for_weights or now.input_scheme != op.module.precision.input_scheme):
                changes[key] = chosen[key]
            elif (overrules or not op.module.is_chosen) and (
                precision := as_dynamic(op, now, dynamic.get(name), target) or _wider(op, now, for_weights, target)
            ):
                rounded = "weights" if for_weights else "input or output"
                reason = f"rounding its {rounded} caused {share:.{int(share < 0.01)}%} of the noise"
                if for_weights and precision.weights.bits == now.weights.bits:
                    reason += ", and they round better with a float input"
                changes[key] = Widening(precision, chosen[key].reason if key in chosen else reason)
        costly = {key for key, each in (chosen | changes).items() if not is_dynamic(each.precision)}
        if involved and changes.keys() == involved.keys() and len(widened | costly) <= max(most, len(widened)):
            chosen |= changes
            left -= share
    return chosen, max(left, 0.0)
