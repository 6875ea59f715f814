"""`choose_precisions`, and the students that it builds to measure and to check a choice."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

import torch
from torch import nn

from fxquant.accuracy.evidence import OutputKinds
from fxquant.accuracy.judge import judge
from fxquant.accuracy.verdict import readings, worst
from fxquant.distillation.blocks import is_own_layer
from fxquant.errors import ConfigError, DataError
from fxquant.formats import Precision
from fxquant.formats.precision import WEIGHT_WIDTHS
from fxquant.graph.copying import clone
from fxquant.graph.module import Captured
from fxquant.graph.ops import all_ops
from fxquant.graph.state import isolated
from fxquant.passes import Calibrate, Distill, Equalize, FitTarget, PlaceQuantizers, Repair, Rewrite, Tie
from fxquant.passes.insert_qat import by_exact_name, default_for_language_models
from fxquant.patterns import Rule
from fxquant.patterns.rules import as_rules, module_types
from fxquant.running.batches import Batches, share_of
from fxquant.running.data_checks import require_variation
from fxquant.running.long_rows import is_causal_language_model
from fxquant.running.outputs import predicts_tokens
from fxquant.running.portions import Portion, part_of
from fxquant.search.budgets import Widths, within_error, within_size
from fxquant.search.measuring import LayerNoise, measure_layers
from fxquant.search.widths import (
    MEASURED_WIDTH,
    Family,
    checked_family,
    checked_widths,
    find_candidates,
    why_not_run,
)
from fxquant.targets import DEFAULT_TARGET, Target, as_target
from fxquant.workflow import Passes, as_passes, capture_for, recipe

# A text has many tokens, so a few rows show each layer of a language model well.
_TO_SOLVE_ON = Portion(positions=3000, samples=8, sequences=8)
_TO_MEASURE_ON = Portion(positions=1500, samples=8, sequences=4)


def choose_precisions(
    model: nn.Module,
    example_inputs: Any,
    data: Any,
    *,
    bits: float | None = None,
    snr_db: float | None = None,
    widths: Iterable[int] | None = None,
    activation_bits: int | None = None,
    group_size: int | None = None,
    target: str | Target = DEFAULT_TARGET,
    rules: Iterable[Rule] = (),
    output_kinds: OutputKinds = None,
    passes: Passes = (),
) -> dict[str, str]:
    """Choose a bit width for each layer's weights (mixed precision), and return them as `overrides` for `quantize`.

    The noise that each layer causes in the outputs is measured, and the bits go where they remove the most noise.
    Give either `bits` or `snr_db`.

    Args:
        model: the float model, which is left as it was.
        example_inputs: as for `quantize`.
        data: as for `quantize`, with at least two samples.
        bits: a size budget, as the most bits per weight on average.
        snr_db: an error budget, as the lowest signal-to-noise ratio of the outputs. It is checked on held-out data.
        widths: the weight widths to choose from; by default all from 2 to 8. A layer gets only those at which the
            target runs it. It is a `ConfigError` to name a width at which the target runs no layer.
        activation_bits: for every layer, but the first and last keep at least 8. By default they are 8.
        group_size: in place of `activation_bits`, for weights in groups on float inputs, as in `"w4g32"`. A causal
            language model gets groups of 32 by default, as it does from `quantize`.
        target: as for `quantize`.
        rules: as for `quantize`.
        output_kinds: as for `quantize`.
        passes: as for `quantize`. What they lose counts toward `snr_db`.
    """
    rules = as_rules(rules)
    passes = as_passes(passes)
    target = as_target(target)
    family = checked_family(activation_bits, group_size)
    widths = checked_widths(widths)
    _check_budget(bits, snr_db, widths or list(WEIGHT_WIDTHS))
    with Batches.opened(data) as batches, isolated(seed=0), torch.no_grad():
        graph = capture_for(model, example_inputs, batches, module_types(rules), trainable=False)
        require_variation(graph, batches)
        if not batches.ranks.total(len(batches.held_out(graph))):
            raise DataError("choose_precisions holds data out, so it needs at least two samples or batches")
        options = {"rules": rules, "passes": passes, "output_kinds": output_kinds}
        search = _Search(graph, batches, target, options, widths, family or _default_family(graph, target))
        layers = search.measure()
        if bits is not None:
            return search.overrides(within_size(layers, bits))
        assert snr_db is not None
        return search.overrides(within_error(layers, 10 ** (-snr_db / 10), search.noise_of))


def _default_family(graph: Captured, target: Target) -> Family:
    precision = default_for_language_models(target)
    if precision and is_causal_language_model(graph):
        return Family(group_size=Precision.of(precision).weight_scheme.group_size)
    return Family(activation_bits=8)


def _check_budget(bits: Any, snr_db: Any, widths: list[int]) -> None:
    if (bits is None) == (snr_db is None):
        raise ConfigError("give one budget: bits= for the size, or snr_db= for the error")
    for name, budget in {"bits": bits, "snr_db": snr_db}.items():
        if budget is not None and (not isinstance(budget, Real) or math.isnan(budget)):
            raise ConfigError(f"{name} must be a number, not {budget!r}")
    if bits is not None and bits < widths[0]:
        raise ConfigError(f"no choice among the widths {widths} fits a budget of {bits} bits per weight")


class _Search:
    """Builds students of one captured model, which stays as it is."""

    def __init__(
        self,
        graph: Captured,
        data: Batches,
        target: Target,
        options: dict[str, Any],
        widths: list[int] | None,
        family: Family,
    ) -> None:
        self._graph = graph
        self._data = data
        self._options: dict[str, Any] = {"target": target, **options}
        self._widest = family.precision(max(widths or WEIGHT_WIDTHS))
        self._teacher_precision = family.for_measuring().precision(MEASURED_WIDTH)
        # Each layer is solved on half of the batches, and its effect is measured on the other half.
        fitted = data.fitted(graph)
        self._solving = data.part(graph, fitted[::2])
        self._unseen = data.part(graph, [*share_of(fitted[1::2]), *data.held_out(graph)])

        unplaced = self._without_kernels(target)
        self._candidates = find_candidates(unplaced, target, widths, family)
        self._teacher_widths = {
            layer.name: self._candidates[layer.name].measured_width
            for layer in all_ops(unplaced)
            if is_own_layer(layer) and why_not_run(layer, layer.module.precision, target)
        }
        """The layers that the target does not run at the teacher's precision, each with a width at which it does."""

    def _without_kernels(self, target: Target) -> Captured:
        """The model's layers as `QuantLayer`s, before the target has had a chance to refuse their precision."""
        whole = recipe(self._solving, self._teacher_precision, **self._options)
        inserting = whole.without(FitTarget, PlaceQuantizers, Tie, Equalize, Calibrate, Distill, Repair)
        inserting.verify = False  # The teacher's pipeline verifies the same passes.
        inserting.passes.append(Rewrite(target.rules, warn=False))
        with isolated(seed=0):
            return inserting.apply(clone(self._graph))

    def overrides(self, chosen: Widths) -> dict[str, str]:
        return by_exact_name({name: self._candidates[name].family.precision(width) for name, width in chosen.items()})

    def measure(self) -> dict[str, LayerNoise]:
        overrides = self.overrides(self._teacher_widths)
        whole = recipe(self._solving, self._teacher_precision, overrides=overrides, **self._options)
        whole.passes = [step for step in whole if type(step) not in (Calibrate, Distill, Repair)]  # `Recover` stays.
        teacher = whole.apply(clone(self._graph))
        solving, unseen = self._solving, self._unseen
        if predicts_tokens(teacher):
            solving, unseen = part_of(solving, teacher, _TO_SOLVE_ON), part_of(unseen, teacher, _TO_MEASURE_ON)
        return measure_layers(teacher, self._candidates, solving, unseen)

    def noise_of(self, chosen: Widths) -> float:
        """The noise of a real student's worst output on the held-out batches, as a share of its signal."""
        overrides = self.overrides(chosen)
        pipeline = recipe(self._data, self._widest, overrides=overrides, min_snr_db=None, **self._options)
        student = pipeline.apply(clone(self._graph))
        held_out = self._data.part(self._graph, self._data.held_out(self._graph))
        judgement = judge(student, held_out, None if pipeline.exact else self._graph)
        reading = worst(readings(judgement, is_required=True))
        if reading is None:
            raise ConfigError("an error budget needs a float output to compare, and the model gives none")
        return 10 ** (-reading.figure / 10)
