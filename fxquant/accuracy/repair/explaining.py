"""What a warning or an error says of a repair, and of what the user can do."""

from fxquant.accuracy.blame import layers_at, noise_shares
from fxquant.accuracy.coverage import float_work
from fxquant.accuracy.measure import measure
from fxquant.accuracy.repair.between_layers import WIDE_OPS
from fxquant.accuracy.repair.policy import RepairResult, Verdict
from fxquant.accuracy.repair.widening import can_widen, model_layers
from fxquant.accuracy.tables import MOST_LISTED, listed
from fxquant.accuracy.verdict import finding
from fxquant.errors import AccuracyError
from fxquant.formats import Precision
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured
from fxquant.running.paired import Teacher
from fxquant.targets import target_of

SLOWING_SHARE = 0.25
"""In float, this share of the multiply-adds takes about as long as all the rest do on integers."""


def account(outcome: RepairResult) -> list[str]:
    """The student's figure, then what was widened, and what that costs."""
    student = outcome.final.student
    lines = [finding(outcome.final.worst, outcome.samples)]
    if outcome.is_repaired:
        lines.append(repairs_made(outcome, finding(outcome.first.worst, outcome.samples)))
    if slowed_layers(student):
        lines.append(cost_in_speed(student))
    return lines


def refusal(outcome: RepairResult, *, opening: str = "", closing: list[str]) -> AccuracyError:
    """The account, with the rounding that is most to blame. `opening` goes in front of its first line."""
    first_line, *other_lines = account(outcome)
    return error_with_report(outcome, [opening + first_line, *main_cause(outcome.final), *other_lines, *closing])


def error_with_report(outcome: RepairResult, lines: list[str]) -> AccuracyError:
    student, data = outcome.final.student, outcome.final.data
    report = measure(student, Teacher(student, outcome.original), data, {}, "", outcome.samples)
    return AccuracyError("\n".join(lines), student, report)


def changed_by_passes(against_model: Verdict, samples: str) -> str:
    return f"With the passes or rules that change what the model computes, {finding(against_model.worst, samples)}"


def advice(student: Captured, is_narrow: bool) -> str:
    if not can_widen(student):
        return (
            f"The target '{target_of(student).name}' runs nothing wider. One 8-bit range cannot hold an output with "
            "a large offset, or with parts of unlike scale: add the offset, or join the parts, outside the model. "
            "Or try effort='thorough', or skip this check with min_snr_db=None"
        )
    text = "Pass min_snr_db=NUMBER to widen layers until that many dB are reached, or None to skip this check"
    if is_narrow:
        text += ". At the same size, fxquant.choose_precisions is usually more accurate than one width for all layers"
    return text


def slowed_layers(student: Captured) -> list[str]:
    """The layers that a repair has made compute in float."""
    repaired = {name for name, _, _ in info_of(student).repairs}
    if not repaired:
        return []
    float_layers, _ = float_work(student)
    return [name for name in float_layers if name in repaired]


def repairs_made(outcome: RepairResult, state_before: str) -> str:
    student = outcome.final.student
    repairs = info_of(student).repairs
    before, after = _precisions(outcome.first.student), _precisions(student)
    slowed = slowed_layers(student)
    lines = [f"Before these layers were widened, {state_before}:"]
    for name, precision, reason in repairs[:MOST_LISTED]:
        if precision == WIDE_OPS:
            lines.append(f"`{name}` and the ops around it now have 16 bits: {reason}")
        elif name in after:
            change = _change(before[name], after[name], runs_in_float=name in slowed)
            lines.append(f"`{name}` now {change} ({precision}): {reason}")
        else:
            lines.append(f"`{name}` now stays in float: {reason}")
    if len(repairs) > MOST_LISTED:
        lines.append(f"and {len(repairs) - MOST_LISTED} more, which the report lists")
    return "\n  ".join(lines)


def _precisions(student: Captured) -> dict[str, Precision]:
    return {layer.name: layer.module.precision for layer in model_layers(student)}


def _change(before: Precision, after: Precision, runs_in_float: bool) -> str:
    """What a widened layer does, such as "takes a float input, and runs in float"."""
    clauses = []
    if after.weights.bits != before.weights.bits:
        clauses.append(f"has {after.weights.bits}-bit weights")
    inputs = after.input_scheme
    if inputs != before.input_scheme or not clauses:
        if inputs is None:
            clauses.append("takes a float input")
        elif inputs.dynamic:
            clauses.append(f"finds a scale for each {inputs.per} at run time")
        else:
            clauses.append(f"takes an input of {inputs.bits} bits")
    if runs_in_float:
        clauses.append("runs in float")
    if len(clauses) > 1:
        clauses[-1] = f"and {clauses[-1]}"
    return ", ".join(clauses)


def cost_in_speed(student: Captured) -> str:
    names, share = float_work(student)
    text = f"The file computes {listed(names)} in float, which is {share:.0%} of its multiply-adds"
    if share > SLOWING_SHARE:
        text += ". It may be slower than the float model"
    return text


def main_cause(verdict: Verdict) -> list[str]:
    """One line on the rounding that causes the most noise in the worst output, or no line if that is not known."""
    if verdict.worst is None:
        return []
    shares = noise_shares(verdict.student, verdict.data, [verdict.worst.output])
    if not shares:
        return []
    name, share = max(shares.items(), key=lambda item: item[1])
    layers = layers_at(verdict.student).get(name)
    if layers is None:
        rounded = f"the weights of `{name}`"
    elif layers:
        rounded = f"the input or output of `{layers[0].name}`"
    else:
        rounded = f"`{name.removeprefix('quantizers.')}`"
    return [f"Rounding {rounded} causes {share:.0%} of the noise"]
