"""Judges a student on samples that it was not solved on, and widens the layers that ruin it.

`accuracy/repair/` decides what to widen. This file edits the student, since that takes other passes.
"""

import math
import numbers
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from fxquant.accuracy.evidence import decide_output_kinds
from fxquant.accuracy.repair.automatic import AutomaticPolicy
from fxquant.accuracy.repair.dynamic import is_dynamic
from fxquant.accuracy.repair.metric import MetricPolicy, Stopwatch
from fxquant.accuracy.repair.policy import Policy
from fxquant.accuracy.repair.repairer import Repairer
from fxquant.accuracy.repair.required_snr import RequiredSnrPolicy
from fxquant.accuracy.repair.sensitive_layers import widen_sensitive_layers
from fxquant.accuracy.repair.widening import model_layers
from fxquant.accuracy.scoring import Evaluate, check_bound
from fxquant.accuracy.stored import stored_quantizers
from fxquant.algorithms import RangeEstimator
from fxquant.algorithms.ranges import as_estimator
from fxquant.distillation import calibrate
from fxquant.equalization.sites import drop_needless_products
from fxquant.errors import AccuracyWarning, ConfigError
from fxquant.formats import Precision
from fxquant.graph.copying import clone
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured, fetch, regions
from fxquant.nn import ActivationQuantizer, Quantizer
from fxquant.nn.quantizers import quantizers_in
from fxquant.passes.base import Pass
from fxquant.passes.distill import Distill
from fxquant.passes.place import FitTarget
from fxquant.placement import place_again
from fxquant.running.batches import Batches
from fxquant.targets import target_of
from fxquant.tracing.source_lines import warn

MinSnr = float | Literal["auto"] | None


class Repair(Pass, tends_shapes=True):
    """Score each output on held-out samples, and give more precision to the layers that cause a large error.

    Args:
        data: batches of inputs, as for `quantize`.
        min_snr_db: `"auto"` repairs a few layers if an output of an 8-bit student is under 20 dB, and as many as
            needed under 12 dB. It raises `AccuracyError` under 6 dB. A number is a signal-to-noise ratio that each
            output must reach, or `AccuracyError` is raised. None turns the pass off.
            `"auto"` also gives 8 bits to the most sensitive layers of a causal language model at `"w4g32"`.
        evaluate: with `max_drop`, as for `quantize`. They take the place of `"auto"`, and hold beside a number.
            `data` may then be None, for a student that is only checked.
        stopwatch: gives the seconds of a few students' files, or None. Without it, their time is estimated.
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
        evaluate: Evaluate | None = None,
        max_drop: float | None = None,
        stopwatch: Stopwatch | None = None,
    ) -> None:
        check_bound(evaluate, max_drop)
        self.min_snr_db, self.max_drop = min_snr_db, max_drop
        self.policy = _policy_for(min_snr_db)
        if evaluate is not None and max_drop is not None:
            self.policy = MetricPolicy(evaluate, float(max_drop), self.policy, stopwatch)
        self._has_data = data is not None
        is_only_checked = data is None and evaluate is not None and min_snr_db in ("auto", None)
        self.data = Batches.of([] if is_only_checked else data)
        self.estimator = as_estimator(ranges)
        self.distill = distill or Distill(self.data)

    @torch.no_grad()
    def apply(self, model: Captured) -> Captured:
        if self.policy is None or not self.policy.applies_to(model):
            return model
        decide_output_kinds(model)
        if isinstance(self.policy, AutomaticPolicy):
            widen_sensitive_layers(model, self.data)
        if isinstance(self.policy, MetricPolicy) and not self._has_data:
            student, warning = model, self.policy.check_without_data(model, self.original)
        else:
            fitter = _Fitter(self.data, self.estimator, self.distill.against(self.original))
            student, warning = Repairer(self.policy, fitter, self.data, self.original).run(model)
        if warning:
            warn("\n".join(warning), AccuracyWarning)
        return student

    def __repr__(self) -> str:
        bound = "" if self.max_drop is None else f", max_drop={self.max_drop!r}"
        return f"Repair(min_snr_db={self.min_snr_db!r}{bound})"


def _policy_for(min_snr_db: Any) -> Policy | None:
    if min_snr_db is None:
        return None
    if min_snr_db == "auto":
        return AutomaticPolicy()
    if isinstance(min_snr_db, numbers.Real) and not isinstance(min_snr_db, bool) and math.isfinite(min_snr_db):
        return RequiredSnrPolicy(float(min_snr_db))
    raise ConfigError(f"min_snr_db must be a number of decibels, 'auto' or None, not {min_snr_db!r}")


@dataclass
class _Fitter:
    """Implements `accuracy.repair.repairer.Fitter`."""

    data: Batches
    estimator: RangeEstimator
    distill: Distill

    def widened(self, student: Captured, precisions: dict[str, Precision], must_refit: bool) -> tuple[Captured, bool]:
        student = clone(student)
        kept = _set_precisions(student, precisions)
        new = [each for each in quantizers_in(student) if isinstance(each, ActivationQuantizer) and each not in kept]
        is_all_dynamic = all(map(is_dynamic, precisions.values())) and all(each.scheme.dynamic for each in new)
        if is_all_dynamic and not must_refit:
            # Dynamic scales need no data, and leave the weights as good as they were.
            for quantizer in new:
                quantizer.enabled = True
            return student, False
        if not info_of(student).is_distilled:
            for layer in model_layers(student):
                if layer.module.precision.activations and layer.name not in precisions:
                    kept.append(layer.module.weight_quantizer)
        calibrate(student, self.data.for_ranges(student), self.estimator, keep=kept)
        return student, True

    def solved_again(self, student: Captured, number: int) -> Captured:
        if not info_of(student).is_distilled:
            return student
        # Later layers have learned to correct the errors that are now gone.
        return self.distill.in_subfolder(f"repair{number}").apply(student)


def _set_precisions(student: Captured, precisions: dict[str, Precision]) -> list[Quantizer]:
    """Place the quantizers that the new precisions need, and return the quantizers whose ranges still hold."""
    target = target_of(student)
    for name, precision in precisions.items():
        fetch(student, name).precision = precision
    FitTarget(replace(target, rules=())).apply(student)
    kept: list[Quantizer] = []
    for prefix, graph in regions(student):
        kept += place_again(graph, target, prefix)
    for quantizers in stored_quantizers(student).values():
        kept += quantizers
    for _, graph in regions(student):
        drop_needless_products(graph)
    return kept
