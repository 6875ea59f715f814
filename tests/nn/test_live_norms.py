import copy

import pytest
import torch
from helpers import batches, conv, images, quantized, snr, unit
from timm.utils import ModelEmaV3
from torch import nn
from torch.optim import swa_utils

import fxquant as fq
from fxquant.formats import IntFormat, Precision

PER_TENSOR = Precision(fq.Scheme(IntFormat(8, signed=True), symmetric=True), IntFormat(8, signed=False))


def network(data=None):
    model = nn.Sequential(unit(3, 8), unit(8, 8), conv(8)).eval()
    model[1][1].weight.data[0] *= -1
    model[1][1].weight.data[1] = 0
    if data:
        swa_utils.update_bn(data, model)
    return model


def step(student, optimizer, x):
    optimizer.zero_grad()
    student.train()(x).square().mean().backward()
    optimizer.step()


def codes_of(student):
    return student.get_submodule("1.0").integers(None).codes


def test_the_context_ends_with_the_last_weights_statistics_and_changes_no_code():
    student, x = quantized(network(), overrides={"*": "w3a16"}, min_snr_db=None), images(64)
    names, start = list(student.state_dict()), student(x)
    student.get_parameter("1.0.norm.weight").data[1] = 1e-30
    with fq.nn.live_norms(student):
        optimizer = torch.optim.Adam(student.parameters(), 0.02)
        for _ in range(5):
            step(student, optimizer, x)
        expected, codes = student(x), codes_of(student)
        assert list(student.state_dict()) == names
    assert student.training and torch.equal(student(x[:2]), student.eval()(x[:2]))
    assert (student(x) - expected).norm() < 0.01 * expected.norm() < 0.1 * (expected - start).norm()
    assert torch.equal(codes_of(student)[2:], codes[2:])


def test_in_train_mode_a_batch_gets_the_statistics_of_the_float_model():
    model, x = unit(act=nn.Identity), images(16)
    student = quantized(model, precision="w8a16")
    fq.nn.live_norms(student)
    assert snr(model.train(), student.train(), x / 2) > 30
    fq.nn.live_norms(student, False)
    assert snr(model.eval(), student, x / 2) > 30
    with pytest.raises(fq.ModelError, match="no quantized layer has a frozen BatchNorm"):
        fq.nn.live_norms(model)


@pytest.mark.parametrize("precision", ["w4a8", "w4g4", PER_TENSOR], ids=str)
def test_update_bn_keeps_the_codes_and_the_accuracy(precision):
    data, x = batches(4, 16), images(16)
    model = network(data)
    model[1][1].momentum = None
    student = fq.quantize(model, x, data, overrides={"1.0": precision}, min_snr_db=None)
    codes, before = codes_of(student), snr(model, student, x)
    assert torch.equal(student(x), student.train()(x))
    swa_utils.update_bn(data, student.eval())
    assert torch.equal(codes_of(student), codes) and snr(model, student, x) > before - 2


def test_distillation_goes_on_from_a_norm_that_has_changed():
    model, data, x = network(), batches(), images(16)
    student = fq.quantize(model, x, data, overrides={"1.0": "w3a8"}, min_snr_db=None)
    layer = student.get_submodule("1.0")
    layer.norm.running_var *= 2
    before = layer.weights()
    layer.refold()
    torch.testing.assert_close(layer.weights(), before)
    torch.testing.assert_close(layer.integers(None).scales, layer.weight_quantizer.scales())


def test_averages_and_copies_of_a_live_student_are_students(tmp_path):
    data, x = batches(4, 16), images(16)
    model = network(data)
    student = fq.quantize(model, x, data)
    early = ModelEmaV3(student, decay=0.5)
    with fq.nn.live_norms(student):
        average = swa_utils.AveragedModel(student)
        optimizer = torch.optim.SGD(student.parameters(), 1e-4)
        for batch in data:
            step(student, optimizer, batch)
            early.update(student)
            average.update_parameters(student)
        best, state = copy.deepcopy(student).eval(), copy.deepcopy(student.state_dict())
        path = fq.save(student, tmp_path / "student.safetensors")
        step(student, optimizer, x * 3)
    swa_utils.update_bn(data, average)
    assert min(snr(model, each.module.eval(), x) for each in (early, average)) > 20
    student.load_state_dict(state)
    assert torch.equal(student.eval()(x), best(x)) and torch.equal(fq.load(model, x, path)(x), best(x))
    fq.export_torchscript(average.module, x, tmp_path / "model.pt")
