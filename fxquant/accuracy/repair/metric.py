"""The policy of `evaluate=` and `max_drop=`: the user's own metric is met by as quick a file as can be found."""

import logging
import math
import statistics
import zlib
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import NamedTuple

from fxquant.accuracy.blame import noise_shares
from fxquant.accuracy.repair import explaining
from fxquant.accuracy.repair.automatic import AutomaticPolicy
from fxquant.accuracy.repair.climbing import climb
from fxquant.accuracy.repair.costs import estimated_ratio, estimated_time
from fxquant.accuracy.repair.dynamic import helpful_schemes
from fxquant.accuracy.repair.freeing import still_stored
from fxquant.accuracy.repair.ladder import Ladder, Rung
from fxquant.accuracy.repair.policy import Policy, Remedies, RepairResult, Stage, Verdict
from fxquant.accuracy.repair.required_snr import RequiredSnrPolicy
from fxquant.accuracy.repair.widening import can_widen
from fxquant.accuracy.scoring import (
    Evaluate,
    ScoredEvaluate,
    Scores,
    float_score,
    is_within,
    require_higher_is_better,
    ruined_score,
    score,
)
from fxquant.accuracy.verdict import finding
from fxquant.errors import AccuracyError, ConfigError, Error, PassError, summary
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured
from fxquant.nn.quantizers import quantizers_off, why_uncalibrated
from fxquant.running.batches import Batches
from fxquant.running.ranks import Ranks
from fxquant.targets import target_of

Stopwatch = Callable[[list[Captured]], list[float] | None]
"""Gives the seconds of each student's file in its runtime, or None if they cannot be measured here."""

_MOST_CALLS = 10  # An `evaluate` may take minutes.
_UNCHANGED_DB = 80.0  # A float form that is this near to the model differs from it only by float rounding.
_ESTIMATES = 3  # Each estimate of the shares of the noise takes four backward passes.
_TIMED_STUDENTS = 2  # Each student that is timed must be exported first.
_CLEARLY_FASTER = 0.85  # A smaller lead may be chance, and would make the result differ from run to run.
_LEAST_TIMED = 1e7  # A file with less work than this takes well under a millisecond, most of it overhead.
_SUSPECT_GAIN = 0.1  # Rounding does not improve a model by this share of its score.
_TIGHT_FOR_PERCENT = 0.05  # In a metric from 0 to 100, hardly anyone means a bound as small as this.

_AIM_BETWEEN_LAYERS_DB = 20.0  # Wide ops cost little, so a round widens nearly all that cause any noise.
_MOST_LEFT_BY_OPS = 0.5  # Such a round is worth solving the student again if it halves the noise.

_log = logging.getLogger("fxquant")


class _Tried(NamedTuple):
    verdict: Verdict
    score: float
    time: float
    """As estimated."""


class _Evaluator:
    """The calls of `evaluate` in one repair."""

    def __init__(
        self, evaluate: Evaluate, max_drop: float, student: Captured, original: Captured | None, ranks: Ranks
    ) -> None:
        self._evaluate, self._max_drop, self._ranks = evaluate, max_drop, ranks
        self.calls = 1
        self._has_tried_ruin = False
        if isinstance(evaluate, ScoredEvaluate):
            self.model_score = evaluate.model_score
        else:
            with quantizers_off(student):
                self.model_score = float_score(evaluate, original or student, self._ranks)

    def score(self, student: Captured) -> float:
        """A score that is not finite counts as the worst."""
        self.calls += 1
        try:
            result = score(self._evaluate, student, self._ranks)
        except (Error, Warning):
            raise
        except Exception as error:
            raise PassError(f"evaluate took the float model, but failed on a student: {summary(error)}") from error
        if result > self.model_score and not self._has_tried_ruin:  # That is chance, or else lower is better.
            self._has_tried_ruin = True
            self.calls += 1
            require_higher_is_better(ruined_score(self._evaluate, student, self._ranks), self.model_score)
        return result if math.isfinite(result) else -math.inf

    def is_met(self, student_score: float) -> bool:
        return is_within(self.model_score - student_score, self._max_drop)

    def allowed_share(self, student_score: float) -> float:
        return 1.0 if self.is_met(student_score) else self._max_drop / (self.model_score - student_score)

    def scores(self, student_score: float) -> Scores:
        return Scores(self.model_score, student_score, self._max_drop, self.calls)


class MetricPolicy(Policy):
    """Any layer may be widened until `evaluate` is within `max_drop` of the float model's score.

    `by_snr` is the policy of `min_snr_db`. A required figure must hold too. The automatic policy only warns of ruin.
    """

    def __init__(self, evaluate: Evaluate, max_drop: float, by_snr: Policy | None, stopwatch: Stopwatch | None) -> None:
        self._evaluate, self._max_drop, self._stopwatch = evaluate, max_drop, stopwatch
        self._by_snr = by_snr or AutomaticPolicy()
        self._is_snr_required = isinstance(by_snr, RequiredSnrPolicy)
        self._warns_of_ruin = isinstance(by_snr, AutomaticPolicy)
        self.checks_idle_inputs = by_snr is not None
        self.passing_db = self._by_snr.passing_db

    def applies_to(self, student: Captured) -> bool:
        if problem := why_uncalibrated(student):
            raise ConfigError(f"max_drop needs a calibrated student, but {problem}")
        return True

    def judge(self, student: Captured, data: Batches, original: Captured | None) -> Verdict:
        return self._by_snr.judge(student, data, original)

    def repair(self, first: Verdict, remedies: Remedies) -> Verdict:
        start = self._by_snr.repair(first, remedies) if self._is_snr_required else first
        if not self._has_its_snr(start):
            return start
        evaluator = _Evaluator(self._evaluate, self._max_drop, start.student, remedies.original, start.data.ranks)
        unwidened = _Tried(start, evaluator.score(start.student), estimated_time(start.student))
        finalists, in_float = [unwidened], None
        if not evaluator.is_met(unwidened.score):
            in_float = _score_after_passes(start, remedies.original, evaluator)
            if in_float is None or evaluator.is_met(in_float):
                base = self._widened_between_layers(unwidened, remedies, evaluator)
                finalists = [base] if evaluator.is_met(base.score) else self._search(base, remedies, evaluator)

        best, measured = finalists[0], None
        if best.verdict is not first and evaluator.is_met(best.score):
            best, measured = self._quickest(first, finalists)
        scores = replace(
            evaluator.scores(best.score),
            time_ratio=measured or estimated_ratio(best.verdict.student, first.student),
            is_timed=measured is not None,
            in_float=in_float,
        )
        if best is not unwidened:
            scores = replace(scores, unwidened=unwidened.score)
        info_of(best.verdict.student).scores = asdict(scores)
        return best.verdict

    def _has_its_snr(self, verdict: Verdict) -> bool:
        return not self._is_snr_required or (bool(verdict.readings) and verdict.figure >= self.passing_db)

    def _widened_between_layers(self, unwidened: _Tried, remedies: Remedies, evaluator: _Evaluator) -> _Tried:
        """The ladder knows only layers. Where the ops between them cause most of the noise, those are widened first."""
        start = unwidened.verdict
        if not target_of(start.student).widens_ops:
            return unwidened
        stage = Stage(start.figure + _AIM_BETWEEN_LAYERS_DB, 0, lambda plan: plan.noise_left < _MOST_LEFT_BY_OPS)
        verdict = remedies.widen(start, stage)
        if verdict is start:
            return unwidened
        return _Tried(verdict, evaluator.score(verdict.student), estimated_time(verdict.student))

    def _search(self, unwidened: _Tried, remedies: Remedies, evaluator: _Evaluator) -> list[_Tried]:
        """The quickest few students that meet the bound, the quickest first. If none does, the one nearest to it."""
        start = unwidened.verdict
        good: list[_Tried] = []
        nearest = unwidened

        def trial(rung: Rung) -> float | None:
            nonlocal nearest
            verdict = remedies.carry_out(rung.plan, start, _folder_number(rung))
            if not self._has_its_snr(verdict):
                return 1.0
            tried = _Tried(verdict, evaluator.score(verdict.student), estimated_time(verdict.student))
            _log.debug("%d widened layers score %.6g", len(rung.plan.widenings), tried.score)
            if not evaluator.is_met(tried.score):
                nearest = max(nearest, tried, key=lambda each: each.score)
                return evaluator.allowed_share(tried.score)
            good[:] = sorted([*good, tried], key=lambda each: each.time)[:_TIMED_STUDENTS]
            return None

        if can_widen(start.student) or still_stored(start.student):
            ladder = self._ladder(start, remedies)
            trials = _MOST_CALLS - evaluator.calls
            climb(ladder, trial, trials, evaluator.allowed_share(unwidened.score), unwidened.time)
        return good or [nearest]

    def _ladder(self, verdict: Verdict, remedies: Remedies) -> Ladder:
        student, data = verdict.student, verdict.data
        stored_shares = {}
        for name in still_stored(student):
            with quantizers_off(student.get_submodule(name)):
                gain_db = self.judge(student, data, remedies.original).figure - verdict.figure
            stored_shares[name] = 1 - 10 ** (-gain_db / 10) if gain_db > 0 else 0.0
        return Ladder(student, _steady_shares(student, remedies.data), stored_shares, helpful_schemes(student, data))

    def _quickest(self, first: Verdict, finalists: list[_Tried]) -> tuple[_Tried, float | None]:
        """With the time of its file over that of the first student's, if the files could be timed.

        A wider student can be the quicker one, where it spares conversions between integers and floats.
        """
        if self._stopwatch is None or finalists[0].time < _LEAST_TIMED:
            return finalists[0], None
        ranks = first.data.ranks
        students = [first.student, *(each.verdict.student for each in finalists)]
        seconds = ranks.gather(self._stopwatch(students) if ranks.rank == 0 else None)[0]
        if seconds is None:
            return finalists[0], None
        ratios = [each / seconds[0] for each in seconds[1:]]
        index = ratios.index(min(ratios)) if min(ratios) < _CLEARLY_FASTER * ratios[0] else 0
        return finalists[index], ratios[index]

    def conclude(self, outcome: RepairResult) -> list[str]:
        if self._is_snr_required:
            self._by_snr.conclude(outcome)
        verdict = outcome.final
        scores = Scores.of(verdict.student)
        assert scores is not None
        repairs = []
        if outcome.is_repaired:
            before = finding(outcome.first.worst, outcome.samples)
            if scores.unwidened is not None and not self._is_snr_required:
                before = f"the student scored {scores.unwidened:.6g}"
            repairs.append(explaining.repairs_made(outcome, before))
        if explaining.slowed_layers(verdict.student):
            repairs.append(explaining.cost_in_speed(verdict.student))
        if not scores.is_met:
            lines = [_out_of_reach(scores), *repairs, *_why_missed(scores, verdict), *_doubts_of_units(scores)]
            raise explaining.error_with_report(outcome, lines)
        if self._warns_of_ruin and verdict.worst is not None and verdict.worst.is_ruined:
            repairs.append(f"`evaluate` may not look at this output: {finding(verdict.worst, outcome.samples)}")
        return _announce(scores, repairs)

    def check_without_data(self, student: Captured, original: Captured | None) -> list[str]:
        """As `conclude`, for a student that cannot be repaired, since no data tells which layers are to blame."""
        evaluator = _Evaluator(self._evaluate, self._max_drop, student, original, Ranks())
        scores = evaluator.scores(evaluator.score(student))
        info_of(student).scores = asdict(scores)
        if not scores.is_met:
            advice = "Choosing the layers to widen needs data. Give data, or choose a wider precision"
            raise AccuracyError("\n".join([_out_of_reach(scores), advice, *_doubts_of_units(scores)]), student)
        return _announce(scores, [])


def _steady_shares(student: Captured, data: Batches) -> dict[str, float]:
    """The mean over a few batches. A wrong order wastes whole trials, so it gets more data than a usual repair's."""
    batches = range(len(data.calls(student)))
    parts = [data.part(student, batches[start : start + 1]) for start in range(_ESTIMATES)]
    estimates = [shares for part in parts if (shares := noise_shares(student, part))]
    names = dict.fromkeys(name for shares in estimates for name in shares)
    return {name: statistics.fmean(shares.get(name, 0.0) for shares in estimates) for name in names}


def _score_after_passes(verdict: Verdict, original: Captured | None, evaluator: _Evaluator) -> float | None:
    """The student's score in float, if that is not the model's. No widening wins back what a pass lost."""
    if original is None:
        return None
    with quantizers_off(verdict.student):
        if RequiredSnrPolicy(_UNCHANGED_DB).judge(verdict.student, verdict.data, original).figure >= _UNCHANGED_DB:
            return None
        return evaluator.score(verdict.student)


def _folder_number(rung: Rung) -> int:
    """A resumed run may score differently and try other rungs, so a checkpoint folder is named after its plan."""
    plan = rung.plan
    return zlib.crc32(repr(([str(each) for each in plan.precisions.values()], list(plan.freed))).encode())


def _announce(scores: Scores, repairs: list[str]) -> list[str]:
    """A student that simply meets the bound is no cause for a warning."""
    _log.info("quantize: %s", scores)
    lines = [*repairs, *_doubts_of_units(scores)]
    return [str(scores), *lines] if lines else []


def _out_of_reach(scores: Scores) -> str:
    return f"max_drop={scores.max_drop:g} is out of reach: at best, in {scores.calls} calls, {scores}"


def _why_missed(scores: Scores, verdict: Verdict) -> list[str]:
    student = verdict.student
    if scores.in_float is not None and not is_within(scores.model - scores.in_float, scores.max_drop):
        return [f"The passes or rules are the cause: with nothing rounded, the student scores {scores.in_float:.6g}"]
    if scores.student == -math.inf:
        return ["`evaluate` gave NaN or an infinity for every student"]
    if scores.unwidened is None and not can_widen(student):
        cause = f"The target '{target_of(student).name}' runs nothing wider"
    elif target_of(student).allows_float:
        cause = "No widening that was tried met max_drop, and a wider student would no longer be quantized"
    else:
        cause = "No widening that was tried met max_drop, not even the widest that the target runs"
    advice = "Allow a larger drop, or try more data, effort='thorough' or fxquant.finetune"
    return [f"{cause}. {advice}", *explaining.main_cause(verdict)]


def _doubts_of_units(scores: Scores) -> list[str]:
    if 0 < scores.model <= 1 <= scores.max_drop:
        return [f"max_drop is in the units of `evaluate`, so {scores.max_drop:g} allows any score. One point is 0.01"]
    is_binding = scores.unwidened is not None or not scores.is_met
    if is_binding and 1 < scores.model <= 100 and 0 < scores.max_drop <= _TIGHT_FOR_PERCENT:
        return ["max_drop is in the units of `evaluate`. If `evaluate` gives percent, one point is max_drop=1"]
    if -scores.drop > max(scores.max_drop, _SUSPECT_GAIN * abs(scores.model)):
        return ["The student scores far above the model. If lower is better, as for a loss, return its negative"]
    return []
