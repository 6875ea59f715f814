"""Judges a student on samples that it was not solved on, and widens the layers that ruin it."""

import math
import numbers
import warnings
from dataclasses import replace
from typing import Any, Literal

import torch

from fxquant.accuracy import OutputRow, measure
from fxquant.accuracy.blame import noise_shares
from fxquant.accuracy.dynamic import helpful_schemes, is_dynamic
from fxquant.accuracy.judge import judge, worst
from fxquant.accuracy.stored import free_harmful, stored_quantizers
from fxquant.accuracy.verdict import GOOD_DB, RUINED_DB, advice, by_divergence, is_good, lost_scores, verdict, worst_db
from fxquant.accuracy.widening import Widening, can_widen, choose_widenings
from fxquant.algorithms import RangeEstimator
from fxquant.algorithms.ranges import as_estimator
from fxquant.distillation import Batches, calibrate
from fxquant.distillation.blocks import is_model_layer
from fxquant.errors import AccuracyError, AccuracyWarning, ConfigError
from fxquant.graph.module import Captured, fetch, regions
from fxquant.graph.ops import Op, all_ops
from fxquant.graph.state import clone
from fxquant.nn import ActivationQuantizer
from fxquant.nn.quantizers import quantizers_in, why_uncalibrated
from fxquant.passes.base import Pass
from fxquant.passes.distill import Distill
from fxquant.passes.place import FitTarget
from fxquant.placement import place_again
from fxquant.placement.sites import drop_needless_products
from fxquant.targets import ONNXRUNTIME

_REPAIRED_DB = 28.0  # a repair that has begun aims this high, since few samples judge it
_LEAST_GAIN_DB = 6.0
_BADLY_HURT_DB = 14.0
_FEW_LAYERS = 3
_FEW_SHARE = 0.1
_FEWEST_VALUES = 8
_FEW_BATCHES = 9
_MARGIN_DB = 2.0
_STORED_REASON = "rounding its weights caused much of the noise"

MinSnr = float | Literal["auto"] | None


class Repair(Pass):
    """Judge each output on held-out samples, and give the layers that ruin it a wider form.

    Args:
        min_snr_db: `"auto"` repairs a few layers where an output of an 8-bit student is under 20 dB, and raises
            `AccuracyError` under 6 dB. A number is met or raises. None does nothing.
        ranges: the estimator for new quantizers.
        distill: the pass that fits a repaired student again, if it had been distilled.
    """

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
        judged, first = self._first_verdict(model)
        samples = "samples of the data" if judged is self.data else "held-out samples"
        if self.required is None and first and all(map(is_good, first)) and not lost_scores(first, samples):
            return model
        is_narrow = any(op.module.precision.is_narrow for op in _layers(model))
        model, rows = (model, first) if is_narrow and self.required is None else self._repaired(model, first, judged)
        text, figure = verdict(model, rows, first, samples), self._figure(rows) if worst(rows) else math.nan
        if self.required is not None:
            is_fatal, is_told = not figure >= self.required, False
            text = f"min_snr_db={self.required:g} is out of reach: {text}"
        else:
            is_fatal = figure < RUINED_DB and not is_narrow
            lost = lost_scores(rows, samples)
            is_told = bool(lost) or rows is not first or not figure >= (RUINED_DB if is_narrow else GOOD_DB)
            text += f"\n  {lost}" if lost else ""
            text += "" if figure >= GOOD_DB and not lost else f"\n{advice(model, is_narrow)}"
        if is_fatal:
            raise AccuracyError(text, model, measure(model, model, judged, {}, "", samples))
        if is_told:
            warnings.warn(text, AccuracyWarning, stacklevel=2)
        return model

    def _first_verdict(self, model: Captured) -> tuple[Batches, list[OutputRow]]:
        """On the held-out batches. Where those are few, on all the data if that shows more, or chance would decide."""
        held_out = self.data.part(model, self.data.held_out(model))
        rows = judge(model, model, held_out)
        is_telling = bool(rows) and all(row.values >= _FEWEST_VALUES or is_good(row) for row in rows)
        if is_telling and self.data.ranks.total(len(self.data.calls(model))) > _FEW_BATCHES:
            return held_out, rows
        on_all = judge(model, model, self.data)
        return (held_out, rows) if is_telling and self._figure(rows) <= self._figure(on_all) else (self.data, on_all)

    def _repaired(self, model: Captured, rows: list[OutputRow], judged: Batches) -> tuple[Captured, list[OutputRow]]:
        """By default a few layers, and for a student that is badly hurt up to half. A small gain is given up."""
        if self._figure(rows) < (GOOD_DB if self.required is None else self.required):
            model, rows = self._without_harmful_tables(model, rows, judged)
        count, before = len({op.name for op in _layers(model)}), self._figure(rows)
        if not can_widen(model):
            return model, rows
        if self.required is not None:
            return self._widen_until(self.required + _MARGIN_DB * (before < self.required), count, model, rows, judged)
        if before >= GOOD_DB:
            return model, rows
        result = self._widen_until(_REPAIRED_DB, 0, model, rows, judged)  # by dynamic scales alone
        is_sure = any(row.is_of_tokens for row in rows)  # hundreds of tokens tell even a small gain from chance
        result = self._widen_until(
            GOOD_DB if is_sure else _REPAIRED_DB, max(_FEW_LAYERS, int(_FEW_SHARE * count)), *result, judged
        )
        if before < _BADLY_HURT_DB and self._figure(result[1]) < GOOD_DB:
            result = self._widen_until(GOOD_DB + 1, count // 2, *result, judged)
        least = before if is_sure else min(before + _LEAST_GAIN_DB, max(GOOD_DB, before + 3))
        return result if self._figure(result[1]) >= least else (model, rows)

    def _without_harmful_tables(
        self, model: Captured, rows: list[OutputRow], judged: Batches
    ) -> tuple[Captured, list[OutputRow]]:
        if not (freed := free_harmful(model, self._figure(rows), lambda: self._figure(judge(model, model, judged)))):
            return model, rows
        model.meta["repairs"] = [*model.meta.get("repairs", ()), *((name, "float", _STORED_REASON) for name in freed)]
        model = self.distill.in_subfolder("repair0").apply(model) if model.meta.get("is_distilled") else model
        return model, judge(model, model, judged)

    def _widen_until(
        self, goal: float, most: int, model: Captured, rows: list[OutputRow], judged: Batches
    ) -> tuple[Captured, list[OutputRow]]:
        """Each round widens what the last one showed to be the cause, in no more than `most` layers in all."""
        is_asked, best, rounds = self.required is not None, (model, rows), 0
        while self._figure(rows) < goal:
            rounds += 1
            reasons = {name: reason for name, _, reason in model.meta.get("repairs", ())}
            costly = reasons.keys() - {op.name for op in _layers(model) if is_dynamic(op.module.precision)}
            if not (dynamic := helpful_schemes(model, judged)) and not most:
                break
            shares = noise_shares(model, judged, [row.name for row in rows if self._figure([row]) < goal])
            enough = 10 ** ((max(self._figure(rows), -30) - goal - rounds) / 10)
            chosen, left = choose_widenings(model, shares, dynamic, enough, costly, most, is_asked)
            precisions = {op.name: op.module.precision for op in _layers(model)} | {
                name: each.precision for name, each in chosen.items()
            }
            is_like_float = all(each.weights.bits > 8 and not each.activations for each in precisions.values())
            is_thin = left > 10 ** (-(1 if costly or not most else _LEAST_GAIN_DB) / 10)
            if not chosen or (is_like_float if is_asked else is_thin):
                break
            model = self._widen(model, chosen, len(reasons) + rounds, self._figure(rows) < _BADLY_HURT_DB)
            reasons = {name: each.reason for name, each in chosen.items()} | reasons
            model.meta["repairs"] = [
                (name, str(precisions.get(name, "float")), reasons[name])
                for name in [*precisions, *sorted(reasons.keys() - precisions)]
                if name in reasons
            ]
            rows = judge(model, model, judged)
            best = (model, rows) if self._figure(rows) > self._figure(best[1]) + (0 if is_asked else 1) else best
        return best

    def _widen(self, model: Captured, chosen: dict[str, Widening], number: int, is_badly_hurt: bool) -> Captured:
        model, target = clone(model), model.meta.get("target", ONNXRUNTIME)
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
        if not model.meta.get("is_distilled"):
            kept += [
                op.module.weight_quantizer
                for op in _layers(model)
                if op.module.precision.activations and op.name not in chosen
            ]
        calibrate(model, self.data, self.estimator, keep=kept)
        if not model.meta.get("is_distilled"):
            return model
        # Later layers have learned to correct the errors that are now gone.
        return self.distill.in_subfolder(f"repair{number}").apply(model)

    def _figure(self, rows: list[OutputRow]) -> float:
        return worst_db(rows if self.required is not None else list(map(by_divergence, rows)))

    def __repr__(self) -> str:
        return f"Repair(min_snr_db={self.min_snr_db!r})"


def _layers(model: Captured) -> list[Op]:
    return list(filter(is_model_layer, all_ops(model)))
