"""The three things that a paired run sees to, in each way of going through a model."""

import pytest
import torch
from helpers import Net, batches, conv, images
from torch import nn

import fxquant as fq
from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.comparing import Noise
from fxquant.passes import Batches, Distill, Repair
from fxquant.running.cache import Cache
from fxquant.running.paired import PairedRun, seeded
from fxquant.running.replay import inputs_by_graph


class Noisy(nn.Module):
    """An opaque module that counts its calls, and adds far more noise than 8 bits do."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.calls = conv(3, 4), conv(4, 4), 0
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.total += 1
        y = self.first(x)
        return self.second(y + 0.1 * torch.randn_like(y)) if x.isfinite().all() else y


@pytest.fixture(scope="module")
def made():
    torch.manual_seed(0)
    model = Net(lambda self, x: self.head((y := self.noisy(x)) + torch.randn_like(y)), noisy=Noisy(), head=conv(4, 4))
    data = batches(2)
    return model, fq.recipe(data).without(Distill, Repair)(fq.capture(model, data[0])), data


def whole(side, call):
    return side.outputs(call)["output"]


def in_one_turn(side, call):
    with side.turn():
        return analysis.run(side.model, call, evaluate=side.evaluator())


def node_by_node(side, call):
    return analysis.run(side.model, call, evaluate=seeded(side.evaluator(), batch=0))


@pytest.mark.parametrize("go_through", [whole, in_one_turn, node_by_node])
def test_the_sides_differ_only_by_quantization_and_keep_their_state(made, go_through):
    _, student, data = made
    run, call = PairedRun(student), Call.of(data[0])
    before = student.noisy.calls, float(student.noisy.total)
    with torch.no_grad(), run.restoring_state():
        actual, expected = go_through(run.student, call), go_through(run.teacher, call)
    assert 25 < Noise().add(expected, actual).decibels < 60
    assert (student.noisy.calls, float(student.noisy.total)) == before


def test_the_users_model_teaches_as_the_float_student_does_and_keeps_its_state(made):
    model, student, _ = made
    call, calls = Call.of(images()), model.noisy.calls
    torch.testing.assert_close(whole(PairedRun(student, model).teacher, call), whole(PairedRun(student).teacher, call))
    assert model.noisy.calls == calls


def test_a_graph_below_an_opaque_module_gets_the_same_noise_from_both_sides(made):
    _, student, data = made
    run = PairedRun(student)
    with torch.no_grad(), run.restoring_state():
        inputs = {each.path: each for each in inputs_by_graph(run, Batches(data), Cache())}["noisy.second"]
    assert 30 < Noise().add(inputs.teacher_calls[0], inputs.student_calls[0]).decibels < 60


def test_a_report_does_not_blame_a_layer_for_random_numbers(made):
    assert min(row.snr_db for row in fq.report(*made).layers) > 25
