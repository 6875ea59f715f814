"""Inputs that are zero in all the data, as a streaming model's first state is. No range knows their real values."""

from functools import partial

import torch
from torch import Tensor

from fxquant.accuracy.judge import judge
from fxquant.accuracy.verdict import finding, readings, worst
from fxquant.errors import DataError
from fxquant.graph.analysis import bind
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured
from fxquant.graph.trees import named_tensors, tensors_in, with_tensors
from fxquant.nn import quantizers_off
from fxquant.running.batches import Batches

_STEPS = 8  # A stream runs for this many steps, so that a state that adds up has grown.
_MOST_LOST_DB = 6.0  # A smaller loss may be chance, or the doing of the made-up values.
_HARMLESS_DB = 30.0  # Errors add up along a stream, so one step must be better than a lone output.


def require_real_inputs(student: Captured, data: Batches, judged: Batches, usual_db: float) -> None:
    """Refuse the data if the student is poor once such an input has values. `usual_db` is its figure on `judged`."""
    idle = _idle_places(student, data)
    if not idle:
        return
    with_values = judged.mapped(student, partial(_filled, student, idle))
    reading = worst(readings(judge(student, with_values)))
    if reading and reading.figure < min(_HARMLESS_DB, usual_db - _MOST_LOST_DB):
        names = ", ".join(f"`{name}`" for name in _input_names(student, idle))
        raise DataError(
            f"the input {names} is zero in all the data, so no range covers its real values. With other values in it, "
            f"{finding(reading, 'samples')}. If it is a state, give the data as fxquant.Streams, which runs the "
            "model on its own state. If the input will always be zero, pass min_snr_db=None"
        )


def _idle_places(student: Captured, data: Batches) -> list[int]:
    """The places, among the tensors of a call, of the float inputs that are always zero."""
    example = tensors_in(student.example)
    idle = {place for place, x in enumerate(example) if x.is_floating_point() and x.numel()}
    for call in data.calls(student):
        tensors = tensors_in(call)
        idle = {place for place in idle if len(tensors) == len(example) and not tensors[place].any()}
        if not idle:
            break
    return sorted(set.intersection(*data.ranks.gather(idle)))


def _filled(student: Captured, places: list[int], call: Call) -> Call:
    """The call with values at `places`: the last output of the same shape, as a state is, or else normal noise."""
    for _ in range(_STEPS):
        with quantizers_off(student):
            outputs = tensors_in(call.dry_run(student))
        inputs = tensors_in(call)
        for place in reversed(places):
            state = _take_last_like(inputs[place], outputs)
            inputs[place] = torch.randn_like(inputs[place]) if state is None else state
        call = with_tensors(call, inputs)
    return call


def _take_last_like(x: Tensor, outputs: list[Tensor]) -> Tensor | None:
    alike = [place for place, y in enumerate(outputs) if y.shape == x.shape and y.dtype == x.dtype]
    return outputs.pop(alike[-1]) if alike else None


def _input_names(student: Captured, places: list[int]) -> list[str]:
    example = student.example or Call()
    named = {name: x for key, value in bind(student, example).items() for name, x in named_tensors(value, key).items()}
    wanted = [tensors_in(example)[place] for place in places]
    return [name for name, x in named.items() if any(x is each for each in wanted)]
