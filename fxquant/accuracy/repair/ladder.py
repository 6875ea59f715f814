"""Orders the ways to widen a student, from the quickest file to the least noise. Nothing here calls `evaluate`.

A greedy walk takes the move that removes the most noise for its time, until no move is left. Each move that it looks at
on the way is a candidate, so a small move that is enough is not hidden behind a better and larger one. The ladder is
the candidates that no other beats in both time and noise.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fxquant.accuracy.blame import layers_at
from fxquant.accuracy.repair.costs import estimated_time, layer_time, stored_time
from fxquant.accuracy.repair.dynamic import as_dynamic
from fxquant.accuracy.repair.freeing import FREED_REASON, still_stored
from fxquant.accuracy.repair.widening import (
    Plan,
    Widening,
    is_quantized,
    layers_before,
    model_layers,
    next_wider,
    reason_for,
)
from fxquant.formats import Precision, Scheme
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, all_ops
from fxquant.placement import quantizers_of
from fxquant.targets import target_of

_LEAST_SHARE = 1e-6  # A rounding that seems harmless on a few samples may still matter to the metric.
_LEFT_BY_A_BIT = 0.25  # One more bit halves the step.
_LEFT_BY_DYNAMIC = 0.25  # Dynamic scales are offered only where they leave a third of the noise or less.
_LEFT_BY_FLOAT_INPUT = 0.5  # A float input frees the weights from the pair limit.
_LEAST_TIME = 0.1
"""A move counts as at least this share of a mean layer's time. Otherwise any gain would be worth 16-bit weights."""


class Rung(NamedTuple):
    plan: Plan
    added_time: float
    """In the units of `costs.py`."""


@dataclass(frozen=True)
class _Rounding:
    """A layer's weights, or an activation quantizer with the layers that make it necessary."""

    name: str
    share: float
    layers: tuple[str, ...]
    is_of_weights: bool


class _Move(NamedTuple):
    widenings: dict[str, Widening]
    gain: float
    time: float
    freed: str | None = None


class _Candidate(NamedTuple):
    """The first `taken` moves of the walk, and then `last`."""

    time: float
    noise: float
    taken: int
    last: _Move


class Ladder:
    """`rungs` rise in time and fall in noise. None of them is the student as it is, or is all in float.

    Args:
        shares: as from `noise_shares`.
        stored_shares: the share of all the noise that each embedding and recurrent layer causes.
        dynamic: as from `helpful_schemes`.
    """

    def __init__(
        self, student: Captured, shares: dict[str, float], stored_shares: dict[str, float], dynamic: dict[str, Scheme]
    ) -> None:
        self._student, self._target, self._dynamic = student, target_of(student), dynamic
        self._calls: dict[str, list[Op]] = defaultdict(list)
        for op in model_layers(student):
            self._calls[op.name].append(op)
        self._start = {name: calls[0].module.precision for name, calls in self._calls.items()}
        self._stored_shares = {name: max(stored_shares[name], _LEAST_SHARE) for name in still_stored(student)}
        rest = max(0.0, 1 - sum(stored_shares.values()))
        self._roundings = [
            _Rounding(name, max(rest * shares.get(name, 0), _LEAST_SHARE), layers, name in self._calls)
            for name, layers in self._layers_by_rounding().items()
        ]
        self._at_layer: dict[str, list[_Rounding]] = defaultdict(list)
        for rounding in self._roundings:
            for name in rounding.layers:
                self._at_layer[name].append(rounding)
        self._all_noise = sum(each.share for each in self._roundings) + sum(self._stored_shares.values())
        self._least_time = _LEAST_TIME * estimated_time(student) / (len(self._calls) + len(self._stored_shares))
        self.rungs = self._rungs()

    def part_of(self, rung: Rung, lower: Rung) -> Rung:
        """Only what `rung` widens further than `lower` does."""
        plan = rung.plan
        widenings = {name: x for name, x in plan.widenings.items() if x.precision != lower.plan.precisions[name]}
        moves = [self._move(widenings, self._start)]
        moves += [self._freeing(name) for name in plan.freed if name not in lower.plan.freed]
        return self._rung(moves, self._all_noise - sum(move.gain for move in moves))

    def _layers_by_rounding(self) -> dict[str, tuple[str, ...]]:
        found: dict[str, tuple[str, ...]] = {name: (name,) for name in self._calls}
        quantizers = {op.name: op for op in all_ops(self._student)}
        for name, layers in layers_at(self._student).items():
            quantizer = quantizers[name]
            needing = [layer for layer in layers if self._needs(layer, quantizer)] or layers_before(quantizer)
            found[name] = tuple(dict.fromkeys(layer.name for layer in needing))
        return found

    def _needs(self, layer: Op, quantizer: Op) -> bool:
        """A kernel with a float output can stay on integers when the quantizer behind it goes."""
        return quantizers_of(layer)[0] is quantizer.module or self._target.kernel_of(layer)[0].output != "float"

    def _rungs(self) -> list[Rung]:
        taken, candidates = self._walk()
        rungs, least_noise = [], math.inf
        for candidate in sorted(candidates, key=lambda each: (each.time, each.noise)):
            if candidate.noise < least_noise:
                rung = self._rung([*taken[: candidate.taken], candidate.last], candidate.noise)
                plan = rung.plan
                if any(map(is_quantized, plan.precisions.values())) or len(plan.freed) < len(self._stored_shares):
                    rungs.append(rung)
                    least_noise = candidate.noise
        return rungs

    def _walk(self) -> tuple[list[_Move], list[_Candidate]]:
        precisions = dict(self._start)
        moves: dict[str, _Move | None] = {each.name: self._move_at(each, precisions) for each in self._roundings}
        moves |= {name: self._freeing(name) for name in self._stored_shares}
        taken: list[_Move] = []
        candidates = []
        time, noise = 0.0, self._all_noise
        while possible := [move for move in moves.values() if move]:
            candidates += [_Candidate(time + move.time, noise - move.gain, len(taken), move) for move in possible]
            best = max(possible, key=lambda move: move.gain / move.time)
            taken.append(best)
            time, noise = time + best.time, noise - best.gain
            if best.freed:
                moves[best.freed] = None
            precisions |= {name: widening.precision for name, widening in best.widenings.items()}
            # The gain of a move depends on every layer that shares a rounding with one of the move's layers.
            neighbors = [name for each in self._roundings_at(best.widenings) for name in each.layers]
            moves |= {each.name: self._move_at(each, precisions) for each in self._roundings_at(neighbors)}
        return taken, candidates

    def _roundings_at(self, layers: Iterable[str]) -> list[_Rounding]:
        return list(dict.fromkeys(rounding for name in layers for rounding in self._at_layer[name]))

    def _move_at(self, rounding: _Rounding, precisions: Mapping[str, Precision]) -> _Move | None:
        """Widen the layers that hold the rounding's noise up. None if the target cannot."""
        left = self._noise_left(rounding, precisions)
        changed = {}
        for name in rounding.layers:
            current = precisions[name]
            if self._left_by_layer(rounding, name, current) < left:
                continue
            layer, wider = self._calls[name][0], None
            if rounding.name in self._dynamic and current.input_scheme == self._start[name].input_scheme:
                wider = as_dynamic(layer, current, self._dynamic[rounding.name], self._target)
            wider = wider or next_wider(layer, current, rounding.is_of_weights, self._target)
            if wider is None:
                return None
            changed[name] = wider
        after = {**precisions, **changed}
        widenings = {name: Widening(after[name], self._reason(name, precisions, after)) for name in changed}
        move = self._move(widenings, precisions)
        return move if move.gain > 0 else None

    def _reason(self, name: str, before: Mapping[str, Precision], after: Mapping[str, Precision]) -> str:
        """A move for a layer's weights may gain most by its float input, so the largest gain is named."""
        rounding = max(self._at_layer[name], key=lambda each: self._gain(each, before, after))
        return reason_for(rounding.share / self._all_noise, rounding.is_of_weights, before[name], after[name])

    def _gain(self, rounding: _Rounding, before: Mapping[str, Precision], after: Mapping[str, Precision]) -> float:
        return rounding.share * (self._noise_left(rounding, before) - self._noise_left(rounding, after))

    def _move(self, widenings: dict[str, Widening], before: Mapping[str, Precision]) -> _Move:
        after = {**before, **{name: widening.precision for name, widening in widenings.items()}}
        gain = sum(self._gain(each, before, after) for each in self._roundings_at(widenings))
        time = sum(self._time(name, after[name]) - self._time(name, before[name]) for name in widenings)
        return _Move(widenings, gain, max(time, self._least_time))

    def _freeing(self, name: str) -> _Move:
        time = stored_time(self._student, name, in_float=True) - stored_time(self._student, name, in_float=False)
        return _Move({}, self._stored_shares[name], max(time, self._least_time), name)

    def _time(self, name: str, precision: Precision) -> float:
        return sum(layer_time(op, precision, self._target) for op in self._calls[name])

    def _noise_left(self, rounding: _Rounding, precisions: Mapping[str, Precision]) -> float:
        """The share of the rounding's noise that these precisions leave."""
        return max((self._left_by_layer(rounding, name, precisions[name]) for name in rounding.layers), default=1.0)

    def _left_by_layer(self, rounding: _Rounding, name: str, after: Precision) -> float:
        before = self._start[name]
        if rounding.is_of_weights:
            left = _LEFT_BY_A_BIT ** (after.weights.bits - before.weights.bits)
            is_freed = before.activations is not None and after.activations is None
            return left * _LEFT_BY_FLOAT_INPUT if is_freed else left
        if before.activations is None or after.activations is None:
            return 0.0
        left = _LEFT_BY_A_BIT ** (after.activations.bits - before.activations.bits)
        has_new_scales = after.input_scheme == self._dynamic.get(rounding.name)
        return left * _LEFT_BY_DYNAMIC if has_new_scales else left

    def _rung(self, moves: list[_Move], noise: float) -> Rung:
        """A layer that several moves widen has the last one's precision, and the first one's reason."""
        widenings: dict[str, Widening] = {}
        for move in moves:
            for name, widening in move.widenings.items():
                widenings[name] = Widening(widening.precision, widenings.get(name, widening).reason)
        precisions = self._start | {name: widening.precision for name, widening in widenings.items()}
        freed = {move.freed: FREED_REASON for move in moves if move.freed}
        plan = Plan(widenings, precisions, max(noise / self._all_noise, 0.0), may_be_first_to_slow=True, freed=freed)
        return Rung(plan, sum(move.time for move in moves))
