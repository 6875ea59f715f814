"""The policy of `min_snr_db=NUMBER`: the figure is met, whatever that costs in speed, or the student is refused."""

from fxquant.accuracy.coverage import float_work
from fxquant.accuracy.judge import judge
from fxquant.accuracy.repair import explaining
from fxquant.accuracy.repair.policy import Policy, Remedies, RepairResult, Stage, Verdict
from fxquant.accuracy.repair.widening import FEW_LAYERS, can_widen, model_layers
from fxquant.accuracy.verdict import all_good, readings
from fxquant.errors import ConfigError
from fxquant.graph.module import Captured
from fxquant.nn.quantizers import quantizers_off, why_uncalibrated
from fxquant.running.batches import Batches

_MARGIN_DB = 2.0  # A repair aims this much higher than was asked, since other samples will give another figure.


class RequiredSnrPolicy(Policy):
    """Each output must reach `min_snr_db` against the user's model. Any layer may be widened for that."""

    def __init__(self, min_snr_db: float) -> None:
        self.passing_db = min_snr_db

    def applies_to(self, student: Captured) -> bool:
        if problem := why_uncalibrated(student):
            raise ConfigError(f"min_snr_db needs a calibrated student, but {problem}")
        return True

    def judge(self, student: Captured, data: Batches, original: Captured | None) -> Verdict:
        judgement = judge(student, data, original)
        return Verdict(student, data, judgement, readings(judgement, is_required=True))

    def repair(self, first: Verdict, remedies: Remedies) -> Verdict:
        if first.figure >= self.passing_db:
            return first
        verdict = remedies.free_stored_layers(first)
        if verdict.figure >= self.passing_db or not can_widen(verdict.student):
            return verdict
        count = len({layer.name for layer in model_layers(verdict.student)})
        stage = Stage(self.passing_db + _MARGIN_DB, count, overrules=True, keeps_a_layer_quantized=True)
        return remedies.widen(verdict, stage)

    def conclude(self, outcome: RepairResult) -> list[str]:
        verdict = outcome.final
        if not verdict.readings or verdict.figure < self.passing_db:
            opening = f"min_snr_db={self.passing_db:g} is out of reach: "
            raise explaining.refusal(outcome, opening=opening, closing=self._blame_on_passes(outcome))
        # The user asked for the repair, so only a large cost is worth a warning.
        return explaining.account(outcome) if _is_much_slower(verdict.student) else []

    def _blame_on_passes(self, outcome: RepairResult) -> list[str]:
        """If the student misses the figure even in float, an inexact pass or rule is the cause."""
        if outcome.original is None:
            return []
        with quantizers_off(outcome.final.student):
            in_float = self.judge(outcome.final.student, outcome.final.data, outcome.original)
        if all_good(in_float.judgement) and in_float.figure >= self.passing_db:
            return []
        return [explaining.changed_by_passes(in_float, outcome.samples)]


def _is_much_slower(student: Captured) -> bool:
    slowed = explaining.slowed_layers(student)
    if not slowed:
        return False
    _, share_in_float = float_work(student)
    return len(slowed) > FEW_LAYERS or share_in_float > explaining.SLOWING_SHARE
