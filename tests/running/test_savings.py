"""The ways in which `quantize` saves work must give what the plain ways give."""

import gc
import logging

import pytest
import torch
from helpers import Net, conv, images, quantized, small_resnet, snr, unit
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fxquant as fq
from fxquant.algorithms import MinMax
from fxquant.equalization import peaks
from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.ops import Op
from fxquant.graph.trees import map_tensors, tensors_in
from fxquant.nn import ActivationQuantizer, QuantLayer
from fxquant.passes import Batches, Calibrate, Distill, Repair
from fxquant.running import integer_kernels, progress, reading
from fxquant.running.batches import share_of
from fxquant.running.cache import Cache
from fxquant.running.evaluation import EVERY_NODE, Evaluator
from fxquant.running.overwriting import OverwritingEvaluator
from fxquant.running.portions import Portion, Sizes
from fxquant.testing import groups, networks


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


@pytest.mark.parametrize(("samples", "is_slow", "size"), [(64, True, 4), (64, False, 8), (56, True, 7)])
def test_slow_data_is_cut_into_more_batches_if_it_has_enough_samples(samples, is_slow, size, monkeypatch):
    multiply_adds = samples * 5 * 8 * 4
    monkeypatch.setattr(reading, "_SLOW_MULTIPLY_ADDS", multiply_adds if is_slow else multiply_adds + 1)
    x = torch.randn(samples, 5, 8)
    student = calibrated(nn.Sequential(nn.Linear(8, 4)).eval(), x[:2], data := Batches(x))
    assert {len(call.args[0]) for call in data.calls(student)} == {size}


@pytest.mark.parametrize(("is_text", "batches"), [(True, 3), (False, 2)])
def test_a_portion_may_ask_for_more_positions_of_text(is_text, batches):
    ids, table, layer = torch.randint(9, (32, 5)), nn.Embedding(9, 8), nn.Linear(8, 4)
    model, x = (nn.Sequential(table, layer), ids) if is_text else (nn.Sequential(layer), table(ids).detach())
    student = calibrated(model.eval(), x[:2], data := Batches(x))
    portion = Portion(positions=40, samples=1, sequences=1, text_positions=60)
    assert len(Sizes(student, data.calls(student)).portion(range(7), portion)) == batches


def test_one_sample_shows_which_layers_are_reached_if_no_range_needs_more(samples_run):
    x = torch.randn(64, 32)
    passes = fq.recipe(data := Batches(x), "w4g32").without(Calibrate, Distill, Repair)
    student = passes(fq.capture(nn.Sequential(nn.Linear(32, 4)).eval(), x[:2]))
    data.read_for(student)
    samples_run.clear()
    assert Calibrate(data)(student).get_submodule("0").weight_quantizer.enabled
    assert 1 in samples_run and 8 not in samples_run


def test_extremes_are_not_used_for_a_model_that_has_changed(small_batches):
    student = equalized(gated_net(), data := Batches(images(32)))
    student.narrow.output_factors *= 2
    assert torch.equal(ranges_of(Calibrate(data)(student)), ranges_of(Calibrate(data)(student)))


def test_a_rare_outlier_in_sorted_data_is_served(small_batches):
    model, x = small_resnet(), images(96) * torch.linspace(0.2, 1, 96).view(-1, 1, 1, 1)
    x[37] *= 5
    student = fq.quantize(model, x[:2], x, min_snr_db=None)
    assert snr(model, student, x[37:38]) > 30 and snr(model, student, x[-8:]) > 25


@pytest.mark.parametrize("tokens", [(), (3,)])
def test_the_only_sample_with_a_feature_is_not_held_out(tokens):
    x = torch.randn(128, *tokens, 64)
    x[..., 4:] = 0
    for feature in range(4, 64):
        x[2 * feature, ..., feature] = 1
    graph, data = fq.capture(nn.Linear(64, 2), x[:2]), Batches(x.split(10))
    held_out = torch.cat([data.calls(graph)[index].args[0] for index in data.held_out(graph)])
    assert len(held_out) >= 8 and not held_out[..., 4:].any()


@pytest.fixture
def kernel_calls(monkeypatch):
    """Tiny layers then run on integer kernels, as large layers do."""
    if not integer_kernels.has_exact_kernels():
        pytest.skip("this CPU has no exact integer kernels")
    monkeypatch.setattr(integer_kernels, "_LEAST_PRODUCTS_PER_VALUE", 0)
    monkeypatch.setattr(integer_kernels, "_LEAST_PRODUCTS", 0)
    monkeypatch.setattr(peaks, "_LEAST_PRODUCTS", 0)
    calls, call = [], integer_kernels.IntegerKernel.__call__
    monkeypatch.setattr(integer_kernels.IntegerKernel, "__call__", lambda *a, **k: calls.append(1) or call(*a, **k))
    return calls


@settings(max_examples=12)
@given(groups(ranks=[0, 2]), st.sampled_from([("w8a8", "onnxruntime"), ("w8a8", "litert"), ("w4a4", "onnxruntime")]))
def check_integer_layers(net, options):
    precision, target = options
    student = calibrated(net.model, net.inputs, net.batches(2), precision=precision, target=target)
    plain, quick = Evaluator(), integer_kernels.StudentEvaluator(())

    def compare(graph, node, values):
        expected = plain(graph, node, values)
        if isinstance(Op(graph, node).module, QuantLayer):
            actual = quick(graph, node, values)
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5 * float(expected.abs().max()))
        return expected

    def channels_last(x):
        return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x

    with torch.no_grad():
        analysis.run(student, map_tensors(channels_last, Call.of(net.inputs)), evaluate=compare)


def test_integer_kernels_compute_what_the_student_does(kernel_calls):
    check_integer_layers()
    assert kernel_calls


def test_the_lowest_code_of_int8_keeps_a_layer_on_its_integer_kernel(kernel_calls):
    model, x = nn.Sequential(nn.Linear(8, 4)).eval(), torch.randn(16, 8)
    student = calibrated(model, x, [x])
    layer = student.get_submodule("0")
    with torch.no_grad():
        layer.weight_quantizer.corrections[0, :2] = torch.tensor([-1000.0, 100.0])
        assert layer.integers(None).codes.min() == -128
        actual = analysis.run(student, Call.of(x), evaluate=integer_kernels.StudentEvaluator(()))
        torch.testing.assert_close(actual, student(x))
    assert kernel_calls


@pytest.mark.parametrize("is_even", [True, False])
def test_rough_extremes_are_near_the_true_ones_or_are_not_used(is_even, small_batches, kernel_calls):
    model, x = nn.Sequential(unit(3, 8), unit(8, 8), conv(8, 4)).eval(), images(48)
    x[29] *= 4
    if not is_even:  # Eight bits for the whole tensor then lose all channels but one.
        model[0][1].weight.data[0] *= 1000
        model[1][0].weight.data[:, 0] /= 1000
    student = equalized(model, data := Batches(x))
    assert (len(kernel_calls) > 3) == is_even and kernel_calls  # The trial runs three layers once.
    torch.testing.assert_close(*(ranges_of(Calibrate(data)(student)) for _ in range(2)), rtol=0.15, atol=0.05)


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
