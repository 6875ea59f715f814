"""The policy of `min_snr_db="auto"`: a student stays quick unless it would be of no use."""

from functools import partial

from fxquant.accuracy.judge import judge
from fxquant.accuracy.repair import explaining
from fxquant.accuracy.repair.policy import Policy, Remedies, RepairResult, Stage, Verdict
from fxquant.accuracy.repair.widening import BADLY_HURT_DB, FEW_LAYERS, Plan, can_widen, model_layers
from fxquant.accuracy.verdict import GOOD_DB, all_good, hardly_varying, lost_answers, readings
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured
from fxquant.nn.quantizers import quantizers_off, why_uncalibrated
from fxquant.running.batches import Batches
from fxquant.targets import target_of

_REPAIRED_DB = 28.0  # A repair that has begun aims this high, since few samples judge it.
_JUST_GOOD_DB = GOOD_DB + 1  # A repair of many layers aims no higher, since each layer slows the file.
_SAFELY_GOOD_DB = GOOD_DB + 3  # Where widening is cheap, a repair leaves room for other samples' figures.
_UNUSABLE_DB = 12.0  # Under this, a slow student is better than a quick one.
_FEW_SHARE = 0.1  # In a deep model, this share of the layers still counts as a few.
_LARGE_GAIN_DB = 6.0  # A gain of this size is worth a slower file.
_PASSING_GAIN_DB = 3.0  # This gain is enough if it also makes the student good.
_SMALL_GAIN_DB = 1.0  # A smaller gain is not worth any change.


class AutomaticPolicy(Policy):
    """Repairs what rounding did to an 8-bit student, warns of a poor student, and refuses a ruined one.

    A user who chose fewer than 8 bits expects noise, so such a student is neither repaired nor refused.
    """

    passing_db = GOOD_DB

    def applies_to(self, student: Captured) -> bool:
        return not why_uncalibrated(student)

    def judge(self, student: Captured, data: Batches, original: Captured | None) -> Verdict:
        # No widening undoes what an inexact pass did, so the student is compared with its own float form.
        verdict = _verdict(student, data, reference=None)
        if original is None or info_of(student).ties is None or all_good(verdict.judgement):
            return verdict
        # Training against the model may have taken the student past its float form.
        return max(verdict, _verdict(student, data, original), key=lambda each: each.figure)

    def repair(self, first: Verdict, remedies: Remedies) -> Verdict:
        if _is_narrow(first.student) or first.figure >= GOOD_DB:
            return first
        if all_good(first.judgement) and not _widens_cheaply(first):
            return first
        before = remedies.free_stored_layers(first)
        if before.figure >= GOOD_DB or not can_widen(before.student):
            return before
        after = _widened(before, remedies)
        return after if _is_worth_keeping(before, after) else before

    def conclude(self, outcome: RepairResult) -> list[str]:
        doubts = _doubts(outcome)
        lost_by_passes = _lost_by_passes(outcome)
        if not doubts and not outcome.is_repaired:
            return lost_by_passes
        return [*explaining.account(outcome), *doubts, *lost_by_passes]


def _verdict(student: Captured, data: Batches, reference: Captured | None) -> Verdict:
    judgement = judge(student, data, reference)
    return Verdict(student, data, judgement, readings(judgement))


def _widened(before: Verdict, remedies: Remedies) -> Verdict:
    """Go from the cheapest remedy to the most costly one."""
    count = len({layer.name for layer in model_layers(before.student)})
    few = max(FEW_LAYERS, int(_FEW_SHARE * count))

    usual_gain_db = _PASSING_GAIN_DB if _widens_cheaply(before) else _LARGE_GAIN_DB

    def stage(goal_db: float, most_layers: int, first_gain_db: float = usual_gain_db) -> Stage:
        is_worthwhile = partial(_promises_enough, first_gain_db)
        return Stage(goal_db, most_layers, is_worthwhile, _SMALL_GAIN_DB, is_enough=_is_widened_and_good)

    only_dynamic = stage(_REPAIRED_DB, most_layers=0)
    best = remedies.widen(before, only_dynamic, stage(GOOD_DB if _is_judged_on_tokens(before) else _REPAIRED_DB, few))
    passing_db, aim_db = (_SAFELY_GOOD_DB, _SAFELY_GOOD_DB) if _widens_cheaply(before) else (GOOD_DB, _JUST_GOOD_DB)
    if before.figure < BADLY_HURT_DB and best.figure < passing_db:
        # If the rounds so far gained too little to be kept, a slower file earns their gain too.
        unkept_gain_db = 0.0 if _is_worth_keeping(before, best) else best.figure - before.figure
        first_gain_db = max(_SMALL_GAIN_DB, usual_gain_db - unkept_gain_db)
        best = remedies.widen(best, stage(aim_db, count // 2, first_gain_db))
    if _is_unusable(best):
        best = remedies.widen(best, Stage(_JUST_GOOD_DB, count, least_gain_db=_SMALL_GAIN_DB))
    return best


def _widens_cheaply(verdict: Verdict) -> bool:
    """With 16 bits for all ops, a few wide layers cost little. So even a classifier that just passes is improved."""
    return target_of(verdict.student).widens_ops


def _is_widened_and_good(verdict: Verdict) -> bool:
    """The first round does what is cheap, and a good student is not worth another."""
    if not (_widens_cheaply(verdict) and info_of(verdict.student).repairs and all_good(verdict.judgement)):
        return False
    passes_by_probabilities = verdict.figure < GOOD_DB
    return passes_by_probabilities or verdict.figure >= _SAFELY_GOOD_DB


def _promises_enough(first_gain_db: float, plan: Plan) -> bool:
    least_gain_db = first_gain_db if plan.may_be_first_to_slow else _SMALL_GAIN_DB
    return plan.noise_left <= 10 ** (-least_gain_db / 10)


def _is_worth_keeping(before: Verdict, after: Verdict) -> bool:
    if _is_unusable(before) and not _is_unusable(after):
        return True
    if _is_judged_on_tokens(before):
        return after.figure >= before.figure
    if _is_widened_and_good(after):
        return after.figure >= before.figure + _SMALL_GAIN_DB
    has_become_good = after.figure >= max(GOOD_DB, before.figure + _PASSING_GAIN_DB)
    return has_become_good or after.figure >= before.figure + _LARGE_GAIN_DB


def _is_judged_on_tokens(verdict: Verdict) -> bool:
    """Hundreds of tokens tell even a small gain from chance."""
    return any(row.kind == "tokens" for row in verdict.judgement.outputs)


def _is_unusable(verdict: Verdict) -> bool:
    reading = verdict.worst
    return reading is not None and (reading.is_ruined or reading.figure < _UNUSABLE_DB)


def _is_narrow(student: Captured) -> bool:
    return any(layer.module.precision.is_narrow for layer in model_layers(student))


def _doubts(outcome: RepairResult) -> list[str]:
    """What a warning must say besides the account of the repair. A ruined 8-bit student is refused."""
    verdict = outcome.final
    is_narrow = _is_narrow(verdict.student)
    is_ruined = verdict.worst is not None and verdict.worst.is_ruined
    if is_ruined and not is_narrow:
        raise explaining.refusal(outcome, closing=[explaining.advice(verdict.student, is_narrow)])
    lost = lost_answers(verdict.judgement.outputs, outcome.samples)
    is_poor = not is_narrow and not all_good(verdict.judgement)
    if lost or is_ruined or is_poor or verdict.worst is None:
        return [*lost, explaining.advice(verdict.student, is_narrow)]
    if is_narrow:
        return []
    return hardly_varying(verdict.judgement.outputs)


def _lost_by_passes(outcome: RepairResult) -> list[str]:
    """A line if the student is poor against the model, and rounding is not the only cause."""
    if outcome.original is None:
        return []
    student, data = outcome.final.student, outcome.final.data
    against_model = _verdict(student, data, outcome.original)
    if all_good(against_model.judgement):
        return []
    if not all_good(outcome.final.judgement):
        with quantizers_off(student):
            if all_good(judge(student, data, outcome.original)):
                return []
    return [explaining.changed_by_passes(against_model, outcome.samples)]
