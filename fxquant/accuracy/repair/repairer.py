"""Runs one repair under a policy: the first verdict, the rounds of widening, and the conclusion."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from typing import Protocol

from torch import nn

from fxquant.accuracy.blame import noise_shares
from fxquant.accuracy.repair.between_layers import WIDE_OPS, marked_as_wide, wide_quantizers
from fxquant.accuracy.repair.dynamic import helpful_schemes
from fxquant.accuracy.repair.freeing import FREED_REASON, free_harmful
from fxquant.accuracy.repair.idle_inputs import require_real_inputs
from fxquant.accuracy.repair.policy import Policy, RepairResult, Stage, Verdict
from fxquant.accuracy.repair.widening import BADLY_HURT_DB, Plan, model_layers, plan_widenings
from fxquant.accuracy.verdict import is_good
from fxquant.formats import Precision, Scheme
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured
from fxquant.nn import quantizers_off
from fxquant.running.batches import Batches
from fxquant.targets import target_of

_FEWEST_VALUES = 8  # An output with fewer held-out values cannot condemn a student.
_MANY_VALUES = 64  # A figure from fewer values can be off by `_CHANCE_DB`.
_CHANCE_DB = 6.0
_FEW_BATCHES = 10  # Data of this size holds few samples out, and is quick to judge as a whole.
_LOWEST_FIGURE_DB = -30.0  # A student that gives NaN has a figure of -inf, which no plan could make up for.


class Fitter(Protocol):
    """Edits a student and fits it again. That takes passes, which lie above this package."""

    def widened(self, student: Captured, precisions: dict[str, Precision], must_refit: bool) -> tuple[Captured, bool]:
        """A calibrated copy whose layers of these names have these precisions, and whether it must be solved again."""

    def solved_again(self, student: Captured, number: int) -> Captured:
        """The student with its layers solved again, if it had been distilled. `number` names a checkpoint folder."""


class Repairer:
    """Judges and widens as `policy` says. `original` is the user's model, if a pass may have changed the function."""

    def __init__(self, policy: Policy, fitter: Fitter, data: Batches, original: Captured | None) -> None:
        self._policy = policy
        self._fitter = fitter
        self.data = data
        self.original = original
        # Both take runs over the data. They are measured in float, so solving a student again does not outdate them.
        self._helpful_schemes: dict[Hashable, dict[str, Scheme]] = {}
        self._noise_shares: dict[Hashable, dict[str, float]] = {}

    def run(self, student: Captured) -> tuple[Captured, list[str]]:
        """The student to keep, and the lines of a warning if one is due."""
        first = self._first_verdict(student)
        final = self._policy.repair(first, self)
        samples = "samples of the data" if first.data is self.data else "held-out samples"
        warning = self._policy.conclude(RepairResult(first, final, samples, self.original))
        if self._policy.checks_idle_inputs:
            require_real_inputs(final.student, self.data, final.data, final.figure)
        return final.student, warning

    def _judge(self, student: Captured, data: Batches) -> Verdict:
        """The weights have learned to make up for what 16 bits round off, so a file in float there may be worse."""
        verdict = self._policy.judge(student, data, self.original)
        wide = wide_quantizers(student)
        if not wide:
            return verdict
        with quantizers_off(nn.ModuleList(wide)):
            in_float = self._policy.judge(student, data, self.original)
        return min(verdict, in_float, key=lambda each: each.figure)

    def _first_verdict(self, student: Captured) -> Verdict:
        """Judge on the held-out batches. Where those are few, judge on all the data too, and take the worse verdict."""
        held_out = self._judge(student, self.data.part(student, self.data.held_out(student)))
        if not _is_telling(held_out):
            return self._judge(student, self.data)
        has_many_batches = self.data.ranks.total(len(self.data.calls(student))) > _FEW_BATCHES
        if has_many_batches and not self._is_close_call(held_out):
            return held_out
        on_all = self._judge(student, self.data)
        return held_out if held_out.figure <= on_all.figure else on_all

    def _is_close_call(self, verdict: Verdict) -> bool:
        has_few_values = any(row.values < _MANY_VALUES for row in verdict.judgement.outputs)
        return has_few_values and verdict.figure < self._policy.passing_db + _CHANCE_DB

    def free_stored_layers(self, verdict: Verdict) -> Verdict:
        student = verdict.student
        freed = free_harmful(student, verdict.figure, lambda: self._judge(student, verdict.data).figure)
        if not freed:
            return verdict
        info = info_of(student)
        info.repairs = [*info.repairs, *((name, "float", FREED_REASON) for name in freed)]
        return self._judge(self._fitter.solved_again(student, 0), verdict.data)

    def widen(self, verdict: Verdict, *stages: Stage) -> Verdict:
        if verdict.figure < BADLY_HURT_DB and info_of(verdict.student).is_distilled:
            verdict = self._widened_in_drafts(verdict, stages)
        return self._best_of_rounds(verdict, stages, self.carry_out)

    def _widened_in_drafts(self, verdict: Verdict, stages: Sequence[Stage]) -> Verdict:
        """Run all the rounds that help a draft, and solve the student only once, after the last of them.

        The figure of a badly hurt student understates its noise, so the first plan is seldom enough. Solving takes
        most of a round's time, and the next round would throw the solution away.
        """
        draft = self._best_of_rounds(verdict, stages, lambda plan, before, _: self._draft(plan, before))
        if draft is verdict:
            return verdict
        solved = self._solved(draft.student, verdict, len(info_of(draft.student).repairs))
        return solved if solved.figure > verdict.figure + stages[-1].least_gain_db else verdict

    def _best_of_rounds(
        self, best: Verdict, stages: Sequence[Stage], run_round: Callable[[Plan, Verdict, int], Verdict]
    ) -> Verdict:
        for stage in stages:
            verdict = best
            for round_number in itertools.count(1):
                plan = self._plan(verdict, stage, round_number)
                if plan is None:
                    break
                verdict = run_round(plan, verdict, round_number)
                if verdict.figure > best.figure + stage.least_gain_db:
                    best = verdict
        return best

    def _draft(self, plan: Plan, verdict: Verdict) -> Verdict:
        """A widened copy that is not yet solved. It is judged with float weights, which stand in for solved ones."""
        student, _ = self._widened(plan, verdict.student, must_refit=True)
        with ExitStack() as stack:
            for layer in model_layers(student):
                stack.enter_context(quantizers_off(layer.module.weight_quantizer))
            return self._judge(student, verdict.data)

    def _plan(self, verdict: Verdict, stage: Stage, round_number: int) -> Plan | None:
        """None if the stage's goal is reached, if no layer can be widened, or if that is not worthwhile."""
        if verdict.figure >= stage.goal_db or stage.is_enough(verdict):
            return None
        student, data = verdict.student, verdict.data
        roundings = data, *info_of(student).repairs  # Students with the same repairs round in the same places.
        if roundings not in self._helpful_schemes:
            self._helpful_schemes[roundings] = helpful_schemes(student, data)
        dynamic = self._helpful_schemes[roundings]
        if not dynamic and not stage.most_layers and not target_of(student).widens_ops:
            return None
        short_outputs = frozenset(reading.output for reading in verdict.readings if reading.figure < stage.goal_db)
        if (roundings, short_outputs) not in self._noise_shares:
            self._noise_shares[roundings, short_outputs] = noise_shares(student, data, short_outputs)
        shares = self._noise_shares[roundings, short_outputs]
        # Shares are only estimates, so each round aims one decibel further than the round before.
        most_noise = 10 ** ((max(verdict.figure, _LOWEST_FIGURE_DB) - stage.goal_db - round_number) / 10)
        plan = plan_widenings(
            student, shares, dynamic, most_noise, stage.most_layers, stage.overrules, stage.keeps_a_layer_quantized
        )
        return plan if (plan.widenings or plan.stretches) and stage.is_worthwhile(plan) else None

    def carry_out(self, plan: Plan, verdict: Verdict, number: int) -> Verdict:
        must_refit = verdict.figure < BADLY_HURT_DB or bool(plan.freed)
        student, is_unsolved = self._widened(plan, verdict.student, must_refit)
        return self._solved(student, verdict, number) if is_unsolved else self._judge(student, verdict.data)

    def _widened(self, plan: Plan, student: Captured, must_refit: bool) -> tuple[Captured, bool]:
        earlier = info_of(student).repairs
        precisions = {name: widening.precision for name, widening in plan.widenings.items()}
        with ExitStack() as stack:
            for name in plan.freed:
                stack.enter_context(quantizers_off(student.get_submodule(name)))
            stack.enter_context(marked_as_wide(student, plan.stretches))
            wider, is_unsolved = self._fitter.widened(student, precisions, must_refit)
        info_of(wider).repairs = _repairs_after(plan, earlier)
        return wider, is_unsolved

    def _solved(self, student: Captured, before: Verdict, number: int) -> Verdict:
        """Solve and judge `student`, which is a widened copy of the student of `before`."""
        folder_number = len(info_of(before.student).repairs) + number
        return self._judge(self._fitter.solved_again(student, folder_number), before.data)


def _is_telling(held_out: Verdict) -> bool:
    """A poor figure tells nothing if it comes from a few values, or from samples that miss a rare class."""
    outputs = held_out.judgement.outputs
    scant = [row for row in outputs if row.values < _FEWEST_VALUES or row.lacks_positives]
    return bool(outputs) and all(map(is_good, scant))


def _repairs_after(plan: Plan, earlier: list[tuple[str, str, str]]) -> list[tuple[str, str, str]]:
    """Widened ops come first, then layers as they run, and then what was left in float. Each keeps its first reason."""
    stretches = [row for row in earlier if row[1] == WIDE_OPS]
    stretches += [(name, WIDE_OPS, reason) for name, reason in plan.stretches.items()]
    earlier_reasons = {name: reason for name, change, reason in earlier if change != WIDE_OPS}
    reasons = {name: widening.reason for name, widening in plan.widenings.items()} | plan.freed | earlier_reasons
    for name, widening in plan.widenings.items():
        if name in earlier_reasons and widening.precision.weights.bits > 8 and widening.reason not in reasons[name]:
            reasons[name] += f", and then {widening.reason}"  # The first reason may not explain wider weights.
    layers = [(name, str(precision), reasons[name]) for name, precision in plan.precisions.items() if name in reasons]
    freed = [(name, "float", reasons[name]) for name in sorted(reasons.keys() - plan.precisions.keys())]
    return stretches + layers + freed
