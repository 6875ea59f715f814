import pytest
import torch
from helpers import Pair
from torch import nn

import fxquant as fq
from fxquant.graph.calls import Call
from fxquant.graph.comparing import Noise
from fxquant.graph.info import info_of
from fxquant.graph.ops import ops
from fxquant.placement import grids_of
from fxquant.placement.state import returned_tensors


def leaky(memory=0.9):
    """Its state adds up, so it grows far beyond what one step gives, and so do its errors."""

    def step(self, x, state):
        state = state * memory + self.fresh(x)
        return self.head(state), state

    return Pair(step, fresh=nn.Linear(8, 16), head=nn.Linear(16, 8))


def cell():
    """LiteRT prescribes the grid of a tanh."""

    def step(self, x, state):
        state = (self.fresh(x) + self.carried(state)).tanh()
        return self.head(state), state

    return Pair(step, fresh=nn.Linear(8, 16), carried=nn.Linear(16, 16), head=nn.Linear(16, 8))


def packed():
    """Its state is a concat of two parts of unlike size."""

    def step(self, x, state):
        state = torch.cat([(self.fresh(x) + self.carried(state)).tanh(), state[:, 8:] + 9 * self.fresh(x)], 1)
        return self.head(state), state

    return Pair(step, fresh=nn.Linear(8, 8), carried=nn.Linear(16, 8), head=nn.Linear(16, 8))


def nested():
    """Two states in a tuple, one of which is the last frame of a causal conv."""

    def step(self, x, state):
        frames = torch.cat([state[0], self.first(x).relu()], 1)
        hidden = (self.mix(frames) + self.carried(state[1])).relu()
        return {"scores": self.head(hidden), "next": (frames[:, 16:], hidden)}

    layers = {"first": nn.Linear(8, 16), "mix": nn.Linear(32, 16), "carried": nn.Linear(16, 16)}
    return Pair(step, head=nn.Linear(16, 8), **layers)


def sequences(count=4, steps=12, batch=4):
    return torch.randn(count, steps, batch, 8) + 0.5


def over_a_sequence(function, sequence):
    state, outputs = torch.zeros(sequence.shape[1], 16), []
    with torch.no_grad():
        for x in sequence:
            y, state = function(x, state)
            outputs.append(y)
    return torch.stack(outputs)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


EXAMPLE = torch.zeros(1, 8), torch.zeros(1, 16)


def grids_of_states(student):
    found = ops(student)
    grids = grids_of(found)
    inputs = [op.at(user).module for op in found if op.node.name in info_of(student).states for user in op.node.users]
    outputs = [grids[source.node].module for source, _ in returned_tensors(found[-1]) if source.node in grids]
    return [each for each in inputs if isinstance(each, fq.nn.ActivationQuantizer)], outputs


@pytest.mark.parametrize(
    ("build", "target"), [(leaky, "qnn"), (cell, "litert"), (cell, "executorch"), (packed, "litert"), (nested, "qnn")]
)
def test_a_state_is_read_on_the_grid_that_it_is_returned_on(build, target):
    example, state = EXAMPLE, {"y": 1}
    if build is nested:
        example, state = (EXAMPLE[0], (EXAMPLE[1], EXAMPLE[1])), {"y": "next"}
    student = fq.quantize(build(), example, fq.Streams(sequences(2, 6), state), target=target, min_snr_db=None)
    inputs, outputs = grids_of_states(student)
    assert inputs and inputs == outputs[1:]


def test_ranges_cover_the_states_that_the_model_reaches_and_the_report_is_of_whole_sequences():
    model, data, fresh = leaky(), sequences(2, 30), sequences(1, 30)
    student = fq.quantize(model, EXAMPLE, fq.Streams(data, {"y": 1}), target="litert")
    expected = over_a_sequence(model, fresh[0])
    decibels = Noise().add(expected, over_a_sequence(student, fresh[0])).decibels
    (row,) = fq.report(model, student, fq.Streams(fresh, {"y": -1})).outputs
    assert decibels > 25
    assert (row.name, row.samples) == ("output.0", 120)
    assert row.with_offset_db == pytest.approx(decibels, abs=0.5)  # The report weighs its samples.


@pytest.mark.slow
def test_a_repair_answers_errors_that_add_up_over_the_steps():
    model, data = leaky(0.999), torch.randn(1, 80, 8, 8).repeat(2, 1, 1, 1)
    model.fresh.bias.data.zero_()
    streams = fq.Streams(data, {"y": 1})
    plain = fq.quantize(model, EXAMPLE, streams, target="qnn", min_snr_db=None)
    fresh = data[1]
    repaired = fq.quantize(model, EXAMPLE, streams, target="qnn", min_snr_db=30)
    expected = over_a_sequence(model, fresh)
    before, after = (Noise().add(expected, over_a_sequence(each, fresh)).decibels for each in (plain, repaired))
    assert before < 30 < after
    inputs, outputs = grids_of_states(repaired)
    assert inputs == outputs[1:]


def test_a_first_step_may_give_the_state():
    start = torch.full((4, 16), 50.0)
    steps = [{"x": x} for x in sequences(1, 3)[0]]
    streams = fq.Streams([[steps[0] | {"y": start}, *steps[1:]]], {"y": 1})
    first, *_ = streams.as_given(leaky(), Call.of(EXAMPLE))
    assert torch.equal(first.args[1], start)


@pytest.mark.runtime
def test_litert_takes_its_own_codes_back(tmp_path):
    interpreter = pytest.importorskip("ai_edge_litert.interpreter")
    student = fq.quantize(leaky(), EXAMPLE, fq.Streams(sequences(), {"y": 1}), target="litert")
    path = fq.export_litert(student, EXAMPLE, tmp_path / "model.tflite", io_dtype=torch.int8)
    file = interpreter.Interpreter(str(path))
    assert file.get_input_details()[1]["quantization"] == file.get_output_details()[1]["quantization"]


@pytest.mark.parametrize(
    ("data", "state", "error", "message"),
    [
        (sequences(), {"h": 1}, fq.ConfigError, r"names `h`.*\['x', 'y'\]"),
        (sequences(), {"y": 2}, fq.ConfigError, "names the output 2"),
        (sequences(), {"y": 0}, fq.ConfigError, r"float32\[1, 8\], and cannot feed `y`"),
        (sequences(), {"y": 1, "x": 0}, fq.ConfigError, "every input"),
        (sequences(), [1], fq.ConfigError, "must map"),
        (sequences()[0], {"y": 1}, fq.DataError, "step 0 of sequence 0 does not fit"),
        ([[torch.ones(2, 8), torch.ones(3, 8)]], {"y": 1}, fq.DataError, "step 1 of sequence 0 does not fit"),
        ([[]], {"y": 1}, fq.DataError, "no steps"),
        ([], {"y": 1}, fq.DataError, "empty"),
    ],
)
def test_a_wrong_option_or_sequence_is_named(data, state, error, message):
    with pytest.raises(error, match=message):
        fq.quantize(leaky(), EXAMPLE, fq.Streams(data, state))
