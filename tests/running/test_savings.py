"""The ways in which `quantize` saves work must give what the plain ways give."""

import gc
import logging

import pytest
import torch
from helpers import Net, conv, images, quantized, small_resnet, snr, unit
from hypothesis import given, settings
from torch import nn

import fxquant as fq
from fxquant.algorithms import MinMax
from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.trees import tensors_in
from fxquant.nn import ActivationQuantizer, QuantLayer
from fxquant.passes import Batches, Calibrate, Distill, Repair
from fxquant.running import progress, reading
from fxquant.running.batches import share_of
from fxquant.running.cache import Cache
from fxquant.running.evaluation import EVERY_NODE, Evaluator
from fxquant.running.overwriting import OverwritingEvaluator
from fxquant.testing import networks


def gated_net():
    """It has each op that may overwrite its input, and inputs that must survive."""

    def forward(net, x):
        x = net.stem(x)
        y = net.wide(net.clipped(x))
        y = y * net.gate(y.mean((2, 3), keepdim=True)).sigmoid()
        return net.head(torch.relu(net.narrow(y) + x)), x

    stem, clipped, wide = unit(3, 4, nn.Hardswish), unit(4, 4, nn.ReLU6), unit(4, 6, nn.SiLU)
    return Net(forward, stem=stem, clipped=clipped, wide=wide, gate=conv(6, 6, 1), narrow=conv(6, 4), head=conv(4, 2))


def calibrated(model, inputs, data, **options):
    return fq.recipe(data, **options).without(Distill, Repair)(fq.capture(model, inputs))


def assert_overwriting_changes_nothing(student, inputs):
    for in_float in ((), EVERY_NODE):
        calls = Call.of(inputs), Call.of(inputs)
        with torch.no_grad():
            expected = analysis.run(student, calls[0], evaluate=Evaluator(in_float=in_float))
            actual = analysis.run(student, calls[1], evaluate=OverwritingEvaluator((), in_float))
        torch.testing.assert_close(tensors_in([actual, calls[1]]), tensors_in([expected, calls[0]]), rtol=0, atol=0)


@settings(max_examples=10)
@given(networks())
def test_overwriting_changes_nothing(net):
    assert_overwriting_changes_nothing(calibrated(net.model, net.inputs, net.batches(2)), net.inputs)


def test_overwriting_changes_nothing_in_gates_and_clips():
    x = 3 * images(8)
    assert_overwriting_changes_nothing(calibrated(gated_net(), x, [x]), 2 * x)


@pytest.fixture
def small_batches(monkeypatch):
    """Tiny models then get many batches, as large models do."""
    monkeypatch.setattr(reading, "_LARGEST_BATCH", 2)


@pytest.fixture
def samples_run(monkeypatch):
    sizes, compute = [], QuantLayer.compute
    monkeypatch.setattr(QuantLayer, "compute", lambda layer, x, *rest: sizes.append(len(x)) or compute(layer, x, *rest))
    return sizes


def ranges_of(student):
    return torch.tensor([each.ends() for each in student.modules() if isinstance(each, ActivationQuantizer)])


def equalized(model, data):
    return fq.recipe(data).without(Calibrate, Distill, Repair)(fq.capture(model, images()))


def test_ranges_from_a_part_of_the_data_cover_the_extremes_of_all(small_batches, samples_run):
    x = images(48)
    x[29] *= 10
    student = equalized(gated_net(), data := Batches(x))
    samples_run.clear()
    quick = Calibrate(data, MinMax())(student)
    quick_samples = sum(samples_run)
    plain = Calibrate(data, MinMax())(student)  # The extremes serve once.
    assert quick_samples < sum(samples_run) / 4
    torch.testing.assert_close(ranges_of(quick), ranges_of(plain), rtol=1e-3, atol=1e-5)


def test_extremes_are_not_used_for_a_model_that_has_changed(small_batches):
    student = equalized(gated_net(), data := Batches(images(32)))
    student.narrow.output_factors *= 2
    assert torch.equal(ranges_of(Calibrate(data)(student)), ranges_of(Calibrate(data)(student)))


def test_a_rare_outlier_in_sorted_data_is_served(small_batches):
    model, x = small_resnet(), images(96) * torch.linspace(0.2, 1, 96).view(-1, 1, 1, 1)
    x[37] *= 5
    student = fq.quantize(model, x[:2], x, min_snr_db=None)
    assert snr(model, student, x[37:38]) > 30 and snr(model, student, x[-8:]) > 25


@pytest.mark.parametrize("count", [12, 30, 120])
def test_the_first_batches_are_spread_over_the_data(count):
    assert {4 * index // count for index in share_of(range(count))[:8]} == set(range(4))
    assert sorted(share_of(range(count))) == list(range(count))


def test_a_storage_that_is_adopted_twice_takes_room_once():
    cache, x = Cache(500), torch.randn(100)
    first, second = cache.adopt(x), cache.adopt(x[1:])
    cache.release(first)
    assert cache.peek(second).data_ptr() == x[1:].data_ptr() != cache.get(second).data_ptr()
    cache.release(second)
    assert cache.peek(cache.adopt(y := torch.randn(100))).data_ptr() == y.data_ptr()


def test_quantize_keeps_nothing_alive():
    def parameters_after_a_job():
        quantized(nn.Sequential(unit(), unit(4)))
        gc.collect()
        return sum(type(each) is nn.Parameter for each in gc.get_objects())

    assert parameters_after_a_job() == parameters_after_a_job()


def test_piped_output_gets_a_line_of_progress_now_and_then(monkeypatch, capsys, caplog):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    for _ in progress.progress(range(2), "blocks"):
        list(progress.progress(iter("a"), "steps"))
    assert capsys.readouterr().err.splitlines()[-1] == "fxquant [00:00] blocks 1/2, steps 0"
    with caplog.at_level(logging.ERROR, "fxquant"):
        list(progress.progress(range(2), "blocks"))
    assert capsys.readouterr() == ("", "")
