"""Judges a student on samples that it was not solved on, and widens the layers that ruin it."""

import math
import numbers
import warnings
from dataclasses import replace
from typing import Any, Literal, NoReturn

import torch

from fxquant.accuracy import explaining, measure
from fxquant.accuracy.blame import noise_shares
from fxquant.accuracy.coverage import float_work
from fxquant.accuracy.dynamic import helpful_schemes, is_dynamic
from fxquant.accuracy.evidence import decide_output_kinds
from fxquant.accuracy.idle_inputs import require_real_inputs
from fxquant.accuracy.judge import Judgement, judge
from fxquant.accuracy.stored import free_harmful, stored_quantizers
from fxquant.accuracy.teacher import Teacher
from fxquant.accuracy.verdict import (
    GOOD_DB,
    RUINED_DB,
    Reading,
    all_good,
    hardly_varying,
    is_good,
    lost_answers,
    readings,
    worst,
)
from fxquant.accuracy.widening import Widening, can_widen, choose_widenings
from fxquant.algorithms import RangeEstimator
from fxquant.algorithms.ranges import as_estimator
from fxquant.distillation import calibrate
from fxquant.distillation.blocks import is_model_layer
from fxquant.equalization.sites import drop_needless_products
from fxquant.errors import AccuracyError, AccuracyWarning, ConfigError
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured, fetch, regions
from fxquant.graph.ops import Op, all_ops
from fxquant.graph.state import clone
from fxquant.nn import ActivationQuantizer
from fxquant.nn.quantizers import quantizers_in, quantizers_off, why_uncalibrated
from fxquant.passes.base import Pass
from fxquant.passes.distill import Distill
from fxquant.passes.place import FitTarget
from fxquant.placement import place_again
from fxquant.running.batches import Batches
from fxquant.targets import target_of

_REPAIRED_DB = 28.0  # a repair that has begun aims this high, since few samples judge it
_LEAST_GAIN_DB = 6.0
_BADLY_HURT_DB = 14.0
_UNUSABLE_DB = 12.0  # Under this, a slow student is better than a quick one.
_FEW_LAYERS = 3
_FEW_SHARE = 0.1
_FEWEST_VALUES = 8
_MANY_VALUES, _CHANCE_DB = 64, 6.0  # A figure from fewer values can be this far off by chance.
_FEW_BATCHES = 10
_MARGIN_DB = 2.0
_STORED_REASON = "rounding its weights caused much of the noise"

MinSnr = float | Literal["auto"] | None


class Repair(Pass):
    """Judge each output on held-out samples, and give the layers that ruin it a wider form.

    Args:
        min_snr_db: `"auto"` repairs a few layers where an output of an 8-bit student is under 20 dB, and any
            number under 12. It raises `AccuracyError` under 6 dB. A number is met or raises. None does nothing.
        ranges: the estimator for new quantizers.
        distill: the pass that fits a repaired student again, if it had been distilled.
    """

    judges = True

    def __init__(
        self,
        data: Any,
        min_snr_db: MinSnr = "auto",
        *,
        ranges: str | RangeEstimator = "mse",
        distill: Distill | None = None,
    ) -> None:
        is_number = (
            isinstance(min_snr_db, numbers.Real) and not isinstance(min_snr_db, bool) and math.isfinite(min_snr_db)
        )
        if not is_number and min_snr_db not in ("auto", None):
            raise ConfigError(f"min_snr_db must be a number of decibels, 'auto' or None, not {min_snr_db!r}")
        self.data, self.min_snr_db, self.estimator = Batches.of(data), min_snr_db, as_estimator(ranges)
        self.required = float(min_snr_db) if is_number else None  # type: ignore[arg-type]
        self.distill = distill or Distill(self.data)

    @torch.no_grad()
    def apply(self, model: Captured) -> Captured:
        if self.min_snr_db is None or (self.required is None and why_uncalibrated(model)):
            return model
        if problem := why_uncalibrated(model):
            raise ConfigError(f"min_snr_db needs a calibrated student, but {problem}")
        decide_output_kinds(model)
        judged, first = self._first_verdict(model)
        found = first
        if self.required is not None or not (_is_narrow(model) or all_good(first)):
            model, found = self._repaired(model, first, judged)
        lines = [self._finding(found, judged)]
        if found is not first:
            lines.append(explaining.repairs_made(model, self._finding(first, judged)))
        if explaining.slowed_layers(model):
            lines.append(explaining.cost_in_speed(model))
        if self.required is None:
            doubts = self._doubts(model, found, judged, lines)
            is_told = bool(doubts) or found is not first
        else:
            self._require_number(model, found, judged, lines)
            doubts, is_told = [], _is_much_slower(model)
        require_real_inputs(model, self.data, judged, self._figure(found))
        if is_told:
            warnings.warn("\n".join([*lines, *doubts]), AccuracyWarning, stacklevel=2)
        return model

    def _require_number(self, model: Captured, found: Judgement, judged: Batches, lines: list[str]) -> None:
        if self._readings(found) and self._figure(found) >= (self.required or 0):
            return
        with quantizers_off(model):
            changed = self._changed_by_passes(model, judged)
        missed = f"min_snr_db={self.required:g} is out of reach: {lines[0]}"
        self._refuse(model, found, judged, [missed, *lines[1:], *changed])

    def _doubts(self, model: Captured, found: Judgement, judged: Batches, lines: list[str]) -> list[str]:
        """What a warning must say by default. A ruined student is refused, unless the user chose fewer than 8 bits."""
        reading, is_narrow = worst(self._readings(found)), _is_narrow(model)
        is_ruined = reading is not None and reading.decibels < RUINED_DB
        if is_ruined and not is_narrow:
            self._refuse(model, found, judged, [*lines, explaining.advice(model, is_narrow)])
        lost = lost_answers(found.outputs, self._samples(judged))
        if lost or is_ruined or reading is None or not (is_narrow or all_good(found)):
            return [*lost, explaining.advice(model, is_narrow)]
        return [] if is_narrow else self._changed_by_passes(model, judged) or hardly_varying(found.outputs)

    def _refuse(self, model: Captured, found: Judgement, judged: Batches, lines: list[str]) -> NoReturn:
        reading = worst(self._readings(found))
        cause = explaining.cause(model, judged, reading.output) if reading else []
        report = measure(model, Teacher(model, self.original), judged, {}, "", self._samples(judged))
        raise AccuracyError("\n".join([lines[0], *cause, *lines[1:]]), model, report)

    def _changed_by_passes(self, model: Captured, judged: Batches) -> list[str]:
        """No widening undoes what an inexact pass or rule did, and the user asked for that."""
        if self.original is None:
            return []
        found = judge(model, judged, self.original)
        if all_good(found) and self._figure(found) >= (self.required or -math.inf):
            return []
        return [f"With the passes or rules that change what the model computes, {self._finding(found, judged)}"]

    def _samples(self, judged: Batches) -> str:
        return "samples of the data" if judged is self.data else "held-out samples"

    def _finding(self, found: Judgement, judged: Batches) -> str:
        return explaining.finding(worst(self._readings(found)), self._samples(judged))

    def _judge(self, model: Captured, data: Batches) -> Judgement:
        """By default, a repair mends only what rounding did."""
        return judge(model, data, None if self.required is None else self.original)

    def _first_verdict(self, model: Captured) -> tuple[Batches, Judgement]:
        """On the held-out batches. Where those are few, on all the data if that shows more, or chance would decide."""
        held_out = self.data.part(model, self.data.held_out(model))
        found = self._judge(model, held_out)
        scant = [row for row in found.outputs if row.values < _FEWEST_VALUES or row.lacks_positives]
        is_telling = bool(found.outputs) and all(map(is_good, scant))
        is_close_call = any(row.values < _MANY_VALUES for row in found.outputs)
        is_close_call &= self._figure(found) < (GOOD_DB if self.required is None else self.required) + _CHANCE_DB
        if is_telling and not is_close_call and self.data.ranks.total(len(self.data.calls(model))) > _FEW_BATCHES:
            return held_out, found
        on_all = self._judge(model, self.data)
        return (held_out, found) if is_telling and self._figure(found) <= self._figure(on_all) else (self.data, on_all)

    def _repaired(self, model: Captured, found: Judgement, judged: Batches) -> tuple[Captured, Judgement]:
        """By default a few layers, and more for a student that is badly hurt. A small gain is given up."""
        if self._figure(found) < (GOOD_DB if self.required is None else self.required):
            model, found = self._without_harmful_tables(model, found, judged)
        count, before = len({op.name for op in _layers(model)}), self._figure(found)
        if not can_widen(model):
            return model, found
        if self.required is not None:
            return self._widen_until(self.required + _MARGIN_DB * (before < self.required), count, model, found, judged)
        if before >= GOOD_DB:
            return model, found
        result = self._widen_until(_REPAIRED_DB, 0, model, found, judged)  # by dynamic scales alone
        is_sure = any(
            row.kind == "tokens" for row in found.outputs
        )  # Hundreds of tokens tell a small gain from chance.
        few = max(_FEW_LAYERS, int(_FEW_SHARE * count))
        result = self._widen_until(GOOD_DB if is_sure else _REPAIRED_DB, few, *result, judged)
        if before < _BADLY_HURT_DB and self._figure(result[1]) < GOOD_DB:
            result = self._widen_until(GOOD_DB + 1, count // 2, *result, judged)
        if self._is_unusable(result[1]):
            result = self._widen_until(GOOD_DB + 1, count, *result, judged, takes_any_gain=True)
        least = before if is_sure else min(before + _LEAST_GAIN_DB, max(GOOD_DB, before + 3))
        is_rescued = self._is_unusable(found) and not self._is_unusable(result[1])
        return result if is_rescued or self._figure(result[1]) >= least else (model, found)

    def _is_unusable(self, found: Judgement) -> bool:
        reading = worst(self._readings(found))
        return reading is not None and (reading.decibels < RUINED_DB or reading.figure < _UNUSABLE_DB)

    def _without_harmful_tables(self, model: Captured, found: Judgement, judged: Batches) -> tuple[Captured, Judgement]:
        if not (freed := free_harmful(model, self._figure(found), lambda: self._figure(self._judge(model, judged)))):
            return model, found
        info_of(model).repairs = [*info_of(model).repairs, *((name, "float", _STORED_REASON) for name in freed)]
        model = self.distill.in_subfolder("repair0").apply(model) if info_of(model).is_distilled else model
        return model, self._judge(model, judged)

    def _widen_until(
        self, goal: float, most: int, model: Captured, found: Judgement, judged: Batches, takes_any_gain: bool = False
    ) -> tuple[Captured, Judgement]:
        """Each round widens what the last one showed to be the cause, in no more than `most` layers in all."""
        is_asked, best, rounds = self.required is not None, (model, found), 0
        while self._figure(found) < goal:
            rounds += 1
            reasons = {name: reason for name, _, reason in info_of(model).repairs}
            costly = reasons.keys() - {op.name for op in _layers(model) if is_dynamic(op.module.precision)}
            if not (dynamic := helpful_schemes(model, judged)) and not most:
                break
            shares = noise_shares(model, judged, [each.output for each in self._readings(found) if each.figure < goal])
            enough = 10 ** ((max(self._figure(found), -30) - goal - rounds) / 10)
            chosen, left = choose_widenings(model, shares, dynamic, enough, costly, most, is_asked)
            precisions = {op.name: op.module.precision for op in _layers(model)} | {
                name: each.precision for name, each in chosen.items()
            }
            is_like_float = all(each.weights.bits > 8 and not each.activations for each in precisions.values())
            is_thin = not takes_any_gain and left > 10 ** (-(1 if costly or not most else _LEAST_GAIN_DB) / 10)
            if not chosen or (is_like_float if is_asked else is_thin):
                break
            model = self._widen(model, chosen, len(reasons) + rounds, self._figure(found) < _BADLY_HURT_DB)
            reasons = {name: each.reason for name, each in chosen.items()} | reasons
            info_of(model).repairs = [
                (name, str(precisions.get(name, "float")), reasons[name])
                for name in [*precisions, *sorted(reasons.keys() - precisions)]
                if name in reasons
            ]
            found = self._judge(model, judged)
            if self._figure(found) > self._figure(best[1]) + (0 if is_asked else 1):
                best = model, found
        return best

    def _widen(self, model: Captured, chosen: dict[str, Widening], number: int, is_badly_hurt: bool) -> Captured:
        model, target = clone(model), target_of(model)
        for name, widening in chosen.items():
            fetch(model, name).precision = widening.precision
        FitTarget(replace(target, rules=())).apply(model)
        kept: list[Any] = [each for prefix, graph in regions(model) for each in place_again(graph, target, prefix)]
        kept += [each for own in stored_quantizers(model).values() for each in own]
        for _, graph in regions(model):
            drop_needless_products(graph)
        new = [each for each in quantizers_in(model) if isinstance(each, ActivationQuantizer) and each not in kept]
        is_cheap = all(is_dynamic(each.precision) for each in chosen.values()) and all(
            each.scheme.dynamic for each in new
        )
        if is_cheap and not is_badly_hurt:
            for quantizer in new:  # which needs no data, and leaves the weights as good as they were
                quantizer.enabled = True
            return model
        if not info_of(model).is_distilled:
            kept += [
                op.module.weight_quantizer
                for op in _layers(model)
                if op.module.precision.activations and op.name not in chosen
            ]
        calibrate(model, self.data.for_ranges(model), self.estimator, keep=kept)
        if not info_of(model).is_distilled:
            return model
        # Later layers have learned to correct the errors that are now gone.
        return self.distill.in_subfolder(f"repair{number}").apply(model)

    def _readings(self, found: Judgement) -> list[Reading]:
        return readings(found, self.required is not None)

    def _figure(self, found: Judgement) -> float:
        return min((each.figure for each in self._readings(found)), default=math.inf)

    def __repr__(self) -> str:
        return f"Repair(min_snr_db={self.min_snr_db!r})"


def _layers(model: Captured) -> list[Op]:
    return list(filter(is_model_layer, all_ops(model)))


def _is_narrow(model: Captured) -> bool:
    return any(op.module.precision.is_narrow for op in _layers(model))


def _is_much_slower(model: Captured) -> bool:
    slowed = explaining.slowed_layers(model)
    return len(slowed) > _FEW_LAYERS or (bool(slowed) and float_work(model)[1] > explaining.SLOWING_SHARE)
