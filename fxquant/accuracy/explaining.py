"""What a warning or an error says of a repair, and of what the user can do."""

from fxquant.accuracy.blame import layers_at, noise_shares
from fxquant.accuracy.coverage import float_work
from fxquant.accuracy.result import listed
from fxquant.accuracy.verdict import Reading
from fxquant.accuracy.widening import can_widen
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured
from fxquant.running.batches import Batches
from fxquant.targets import ONNXRUNTIME

SLOWING_SHARE = 0.25  # of the multiply-adds. In float they take about as long as all the rest do on integers.
_LISTED = 8


def finding(reading: Reading | None, samples: str) -> str:
    if reading is None:
        return "no float output could be compared with the model's"
    return f"{reading.text} {reading.samples} {samples}"


def repairs_made(student: Captured, before: str) -> str:
    repairs = info_of(student).repairs
    lines = [f"`{name}` is now {precision}: {reason}" for name, precision, reason in repairs[:_LISTED]]
    if len(repairs) > _LISTED:
        lines.append(f"and {len(repairs) - _LISTED} more, which the report lists")
    return "\n  ".join([f"Before these layers were widened, {before}:", *lines])


def slowed_layers(student: Captured) -> list[str]:
    """Those that a repair has made compute in float."""
    widened = {name for name, _, _ in info_of(student).repairs}
    return [name for name in float_work(student)[0] if name in widened] if widened else []


def cost_in_speed(student: Captured) -> str:
    names, share = float_work(student)
    text = f"The file computes {listed(names)} in float, which is {share:.0%} of its multiply-adds"
    return text + (". It may be slower than the float model" if share > SLOWING_SHARE else "")


def cause(student: Captured, data: Batches, output: str) -> list[str]:
    shares = noise_shares(student, data, [output])
    if not shares:
        return []
    name, share = max(shares.items(), key=lambda item: item[1])
    if (layers := layers_at(student).get(name)) is None:
        what = f"the weights of `{name}`"
    elif layers:
        what = f"the input or output of `{layers[0].name}`"
    else:
        what = f"`{name.removeprefix('quantizers.')}`"
    return [f"Rounding {what} causes {share:.0%} of the noise"]


def advice(student: Captured, is_narrow: bool) -> str:
    if not can_widen(student):
        return (
            f"The target '{student.meta.get('target', ONNXRUNTIME).name}' runs nothing wider. One 8-bit range cannot "
            "hold a large offset, or parts of unlike scale: leave those steps to the caller of the model. "
            "Or try effort='thorough', or skip this check with min_snr_db=None"
        )
    text = "Pass min_snr_db=NUMBER to widen as many layers as that takes, or None to skip this check"
    if is_narrow:
        text += ". At the same size, fxquant.choose_precisions usually does better than one width"
    return text
