"""Plans one round of a repair: which layers to widen, and the cheapest wider precision that the target runs."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from torch import fx

from fxquant.accuracy.blame import layers_at
from fxquant.accuracy.repair.between_layers import WIDE_OPS, narrow_stretches, op_rounded_by
from fxquant.accuracy.repair.dynamic import as_dynamic, is_dynamic
from fxquant.distillation.blocks import is_model_layer
from fxquant.errors import ConfigError
from fxquant.formats import IntFormat, Precision, Scheme
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, all_ops
from fxquant.placement.stretches import scales_channels
from fxquant.targets import Target, target_of

FEW_LAYERS = 3
"""A file usually stays quick with this many widened layers."""
BADLY_HURT_DB = 14.0
"""Under this figure the weights were solved on noisy inputs, and a few widened layers are seldom enough."""
_NEGLIGIBLE = 0.002  # A rounding with a smaller share of the noise that is left is not worth a widening.
_LEAST_NOISE_LEFT = 0.001  # Shares are estimates, so below this the next round must measure what is really left.
_LEAST_BETWEEN_LAYERS = 0.1  # If all the ops between layers cause a smaller share of the noise, they keep their 8 bits.


@dataclass(frozen=True)
class Widening:
    precision: Precision
    reason: str


@dataclass(frozen=True)
class Plan:
    widenings: dict[str, Widening]
    """By the layer's name."""
    precisions: dict[str, Precision]
    """The precision that each of the student's layers would have afterwards."""
    noise_left: float
    """The share of the noise that is expected to remain."""
    may_be_first_to_slow: bool
    """Whether this round is allowed to slow a layer down, and no earlier repair has slowed one."""
    freed: dict[str, str] = field(default_factory=dict)
    """The embeddings and recurrent layers to leave in float, each with the reason."""
    stretches: dict[str, str] = field(default_factory=dict)
    """The stretches of ops between layers to give 16 bits, each by the name of one op, with the reason."""


def model_layers(student: Captured) -> list[Op]:
    return [op for op in all_ops(student) if is_model_layer(op)]


def is_quantized(precision: Precision) -> bool:
    """With 16-bit weights on float inputs, a layer is the float layer in all but name."""
    return precision.weights.bits <= 8 or precision.activations is not None


def can_widen(student: Captured) -> bool:
    """Whether the student's target runs any of its layers at a wider precision."""
    target = target_of(student)
    return any(
        next_wider(layer, layer.module.precision, for_weights, target)
        for layer in model_layers(student)
        for for_weights in (False, True)
    )


def plan_widenings(
    student: Captured,
    shares: dict[str, float],
    dynamic: dict[str, Scheme],
    most_noise: float,
    most_layers: int,
    overrules: bool,
    keeps_a_layer_quantized: bool,
) -> Plan:
    """Widen at the roundings with the largest `shares` of the noise, until no more than `most_noise` is left.

    Args:
        dynamic: the quantizers for which dynamic scales will do. Those cost little, and do not count as widened.
        most_layers: the most layers that may be widened, with those of earlier rounds.
        overrules: layers whose precision the user chose may be widened too.
        keeps_a_layer_quantized: a widening that would leave the float model in all but name is passed over.
    """
    planner = _Planner(student, shares, dynamic, overrules)
    precisions = {name: layer.module.precision for name, layer in planner.layers.items()}
    repaired = {name for name, change, _ in info_of(student).repairs if change != WIDE_OPS}
    slowed_before = {name for name in repaired if name not in precisions or planner.is_slowed(name, precisions[name])}
    noise_left = 1.0
    for name, share in sorted(shares.items(), key=lambda item: -item[1]):
        if noise_left <= max(most_noise, _LEAST_NOISE_LEFT) or share < _NEGLIGIBLE * noise_left:
            break
        if planner.widen_stretch_at(name):
            noise_left -= share
            continue
        widenings = planner.widenings_at(name, share)
        if not widenings:
            continue
        chosen = planner.chosen | widenings
        if keeps_a_layer_quantized and not any(map(is_quantized, _with_widenings(precisions, chosen).values())):
            continue
        slowed = slowed_before | {layer for layer, each in chosen.items() if planner.is_slowed(layer, each.precision)}
        if len(slowed) <= max(most_layers, len(slowed_before)):
            planner.chosen = chosen
            noise_left -= share
    precisions = _with_widenings(precisions, planner.chosen)
    may_be_first_to_slow = most_layers > 0 and not slowed_before
    return Plan(planner.chosen, precisions, max(noise_left, 0.0), may_be_first_to_slow, stretches=planner.stretches)


def _with_widenings(precisions: dict[str, Precision], widenings: dict[str, Widening]) -> dict[str, Precision]:
    return precisions | {name: widening.precision for name, widening in widenings.items()}


class _Planner:
    """Finds what it takes to remove one rounding's noise, given the widenings that are `chosen` so far."""

    def __init__(
        self, student: Captured, shares: dict[str, float], dynamic: dict[str, Scheme], overrules: bool
    ) -> None:
        self._target = target_of(student)
        self._ops = all_ops(student)
        self._at_quantizers = layers_at(student)
        self._dynamic = dynamic
        self._overrules = overrules
        self.layers = {op.name: op for op in self._ops if is_model_layer(op)}
        self.chosen: dict[str, Widening] = {}
        self._shares = shares
        self._narrow_stretches = narrow_stretches(student)
        if sum(shares.get(name, 0) for name in self._narrow_stretches) < _LEAST_BETWEEN_LAYERS:
            self._narrow_stretches = {}
        self._widened_stretches: set[fx.Node] = set()
        self.stretches: dict[str, str] = {}

    def is_slowed(self, layer: str, precision: Precision) -> bool:
        """Dynamic scales cost little, and so does a wide gain for each channel among ops that are wide anyway."""
        return not is_dynamic(precision) and not (self._target.widens_ops and scales_channels(self.layers[layer]))

    def widen_stretch_at(self, name: str) -> bool:
        """Widen the ops around a quantizer, with the gains of their norms, and tell whether that removes its noise."""
        stretch = self._narrow_stretches.get(name)
        if stretch is None:
            return False
        first = stretch.ops[0].node
        if first not in self._widened_stretches:
            self._widened_stretches.add(first)
            share = sum(self._shares.get(inner, 0) for inner, each in self._narrow_stretches.items() if each is stretch)
            reason = f"rounding between the layers there caused {_as_percent(share)} of the noise"
            self.stretches[op_rounded_by(name, stretch).name] = reason
            for gain in filter(scales_channels, stretch.layers):
                wider = next_wider(gain, gain.module.precision, False, self._target)
                if wider and gain.name in self.layers and (self._overrules or not gain.module.is_chosen):
                    self.chosen.setdefault(gain.name, Widening(wider, reason))
        return True

    def widenings_at(self, name: str, share: float) -> dict[str, Widening]:
        """`name` is of a layer, for its weights, or of a quantizer. All layers there are widened, or none is."""
        widenings = {}
        for layer in self._layers_involved(name):
            widening = self._widening(layer, name, share)
            if widening is None:
                return {}
            widenings[layer.name] = widening
        return widenings

    def _layers_involved(self, name: str) -> list[Op]:
        if name in self.layers:
            return [self.layers[name]]
        layers = self._at_quantizers[name]
        if not layers and not self._target.allows_float:
            layers = layers_before(next(op for op in self._ops if op.name == name))
        return list({layer.name: layer for layer in layers}.values())

    def _widening(self, layer: Op, name: str, share: float) -> Widening | None:
        for_weights = name in self.layers
        current = layer.module.precision
        earlier = self.chosen.get(layer.name)
        if earlier:
            if for_weights or earlier.precision.input_scheme != current.input_scheme:
                return earlier
            current = earlier.precision
        if layer.module.is_chosen and not self._overrules:
            return None
        wider = as_dynamic(layer, current, self._dynamic.get(name), self._target)
        if wider is None:
            wider = next_wider(layer, current, for_weights, self._target)
        if wider is None:
            return None
        return Widening(wider, earlier.reason if earlier else reason_for(share, for_weights, current, wider))


def _as_percent(share: float) -> str:
    return f"{share:.1%}" if share < 0.01 else f"{share:.0%}"


def reason_for(share: float, for_weights: bool, current: Precision, wider: Precision) -> str:
    percent = _as_percent(share)
    if not for_weights:
        return f"rounding its input or output caused {percent} of the noise"
    reason = f"rounding its weights caused {percent} of the noise"
    if wider.weights.bits == current.weights.bits:
        reason += ", and a float input lets the weights round more finely"
    return reason


def layers_before(op: Op) -> list[Op]:
    """The nearest layer on each path to `op`. On a target without float ops, other ops take their layer's width."""
    layers: list[Op] = []
    pending = [op]
    seen: set[fx.Node] = set()
    while pending:
        for node in set(pending.pop().node.all_input_nodes) - seen:
            seen.add(node)
            source = op.at(node)
            if is_model_layer(source):
                layers.append(source)
            else:
                pending.append(source)
    return sorted(layers, key=lambda layer: layer.node)


def next_wider(layer: Op, precision: Precision, for_weights: bool, target: Target) -> Precision | None:
    """The first candidate that the target has a kernel for."""
    if not for_weights and (dynamic := _without_output_grid(layer, precision, target)):
        return dynamic
    candidates = _for_noisy_weights(precision) if for_weights else _for_noisy_inputs(precision)
    for candidate in candidates:
        with suppress(ConfigError):
            return target.kernel_of(layer, candidate)[1]
    return None


def _without_output_grid(layer: Op, precision: Precision, target: Target) -> Precision | None:
    """Where a kernel rounds its output, the one with dynamic scales is wider, and still stores integer weights."""
    inputs = precision.input_scheme
    if inputs is None or inputs.bits != 8 or target.kernel_of(layer, precision)[0].output == "float":
        return None
    return as_dynamic(layer, precision, Scheme(inputs.format, "token", symmetric=False, dynamic=True), target)


def _for_noisy_inputs(precision: Precision) -> Iterator[Precision]:
    for inputs in _wider_inputs(precision.input_scheme):
        if inputs != precision.input_scheme:
            yield Precision(precision.weight_scheme, inputs)


def _for_noisy_weights(precision: Precision) -> Iterator[Precision]:
    weights, inputs = precision.weight_scheme, precision.input_scheme
    if weights.bits < 8:
        yield replace(precision.at_least(8), activations=inputs)
    elif weights.bits < 16:
        if inputs:  # Integer inputs bring equalization and a pair limit, and both cost the weights precision.
            yield Precision(weights, None)
        for wider in _wider_inputs(inputs):
            yield Precision(IntFormat(16, signed=True), wider)


def _wider_inputs(inputs: Scheme | None) -> Iterator[Scheme | None]:
    """On a CPU, float inputs are quicker than 16-bit inputs, which it computes in float too."""
    if inputs and inputs.bits < 8:
        yield inputs.at_least(8, signed=False)
    yield None
    if inputs and not inputs.dynamic:
        wide = inputs.at_least(16, signed=False)
        yield wide
        if wide != inputs:
            yield replace(wide, symmetric=True)
