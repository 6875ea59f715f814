import math

import onnx
import pytest
import torch
from helpers import batches, conv, count, exported, images, quantized, small_resnet, snr, unit
from torch import nn

import fxquant as fq
from fxquant.nn import DelayedScaling
from fxquant.passes import Distill, UseDelayedScaling


@pytest.mark.parametrize("precision", ["fp8_e4m3", "fp8_e5m2", "hif8"])
def test_a_student_lies_on_the_grid_and_gains_from_distillation(precision):
    model, data, x = small_resnet(), batches(), images(32)
    student = fq.quantize(model, x[:2], data, precision)
    assert (
        snr(model, student, x)
        > snr(model, fq.recipe(data, precision, min_snr_db=None).without(Distill)(fq.capture(model, x)), x) + 1
        > 15
    )
    grid = set(fq.decode_float8(torch.arange(256, dtype=torch.uint8), precision).tolist())
    assert set(student.get_submodule("1.a.0").integers(None).codes.flatten().tolist()) <= grid
    assert {row.precision for row in fq.report(model, student, data).layers} == {precision}
    assert student(x * math.nan).isnan().all()
    student(x).sum().backward()
    assert all(p.grad.isfinite().all() for p in student.parameters() if p.requires_grad)
    assert snr(model, fq.distill(model, student, data, "thorough", steps=3), x) > 15


@pytest.mark.parametrize(("precision", "element_type"), [("fp8_e4m3", 17), ("fp8_e5m2", 19)])
def test_it_exports_as_float8(precision, element_type, tmp_path):
    head = [nn.MaxPool2d(2), conv(8, 8), nn.Flatten(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 10)]
    model, x = nn.Sequential(*small_resnet()[:4], unit(8, 8, nn.ReLU6), unit(8, 8, nn.SiLU), *head).eval(), images(16)
    student = quantized(model, precision=precision)
    assert snr(student, exported(student, x[:2], tmp_path), x) > snr(model, student, x) + 10
    weights = [tensor for tensor in onnx.load(tmp_path / "model.onnx").graph.initializer if len(tensor.dims) > 1]
    assert {tensor.data_type for tensor in weights} == {element_type}
    assert snr(student, torch.export.load(fq.export_program(student, x, tmp_path / "model.pt2")).module(), x) > 60
    assert snr(student, torch.jit.load(fq.export_torchscript(student, x, tmp_path / "model.pt")), x) > 60


def test_hifloat8_is_refused_with_the_reason(tmp_path):
    with pytest.raises(fq.ExportError, match=r"hif8 .* has a type"):
        fq.export_onnx(quantized(unit(), precision="hif8"), images(), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def scales_used(quantizer, peaks):
    return [1 / quantizer.cast(torch.tensor([peak, 0.0]))[1].item() for peak in peaks] + [quantizer.scale.item()]


def test_delayed_scaling_by_hand():
    assert scales_used(DelayedScaling(history=2), [2, 8, 1, 1]) == pytest.approx([1, 224, 56, 56, 448])
    assert scales_used(DelayedScaling("hif8", margin=1, algorithm="most_recent"), [3, 1]) == pytest.approx(
        [1, 2.5, 7.5]
    )
    assert scales_used(DelayedScaling(history=2), [0, math.nan, 2, 2, math.inf]) == pytest.approx(
        [1, 1, 1, 1, 224, 224]
    )
    assert scales_used(DelayedScaling(), [1e-40])[-1] == torch.finfo(torch.float32).max
    with pytest.raises(fq.ConfigError, match="most_recent"):
        DelayedScaling(algorithm="mean")


def test_delayed_scaling_keeps_its_history_and_rests_in_eval_mode():
    quantizer, x = DelayedScaling(history=4), torch.randn(50, requires_grad=True)
    quantizer(x).sum().backward()
    restored = DelayedScaling(history=4).eval()
    restored.load_state_dict(quantizer.state_dict())
    restored(100 * x)
    assert restored.amax_history.tolist() == [0, 0, 0, x.abs().max().item()] and x.grad.eq(1).all()
    torch.testing.assert_close(restored(x), quantizer(x))


def test_a_student_with_delayed_scaling_follows_its_data(tmp_path):
    model, x = small_resnet(), 30 * images(8)
    student = UseDelayedScaling(history=8)(quantized(model, precision="fp8_e4m3"))
    assert count(student, DelayedScaling) == 6 and snr(model, student, images()) > 20 > 10 > snr(model, student, x)
    for _ in range(8):
        student.train()(x)
    assert snr(model, student.eval(), x) > 20
    assert torch.equal(fq.load(model, x, fq.save(student, tmp_path / "student.safetensors"))(x), student(x))
    assert snr(model, exported(student, x, tmp_path), x) > 20
