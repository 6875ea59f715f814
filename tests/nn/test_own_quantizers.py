import copy
import functools

import pytest
import torch
from helpers import batches, conv, count, exported, images, quantized, snr, unit
from torch import nn

import fxquant as fq
from fxquant.formats import IntFormat, Precision

INT4, UINT4 = IntFormat(4, signed=True), IntFormat(4, signed=False)


class ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, rounding, factor):
        ctx.factor = factor
        return getattr(torch, rounding)(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None, None


class Uniform(nn.Module):
    def __init__(self, start, rounding="round", factor=1.0, shift=0.0):
        super().__init__()
        self.step = nn.Parameter(start.scale)
        self.register_buffer("zero_point", start.zero_point + shift)
        self.ends, self.rounding, self.factor = (start.lowest, start.highest), rounding, factor

    def forward(self, x):
        steps = (x / self.step + self.zero_point).clamp(*self.ends)
        return (ScaledGradient.apply(steps, self.rounding, self.factor) - self.zero_point) * self.step

    def scale_and_zero_point(self):
        return self.step, self.zero_point


class FromWeights(Uniform):
    def __init__(self, start):
        super().__init__(start)
        self.step.data = 2 * start.weights.abs().mean(1, keepdim=True) / start.highest**0.5


class Codebook(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.levels = nn.Parameter(torch.linspace(0, 1, 16) ** 1.1 * (start.high - start.low) + start.low)

    def forward(self, x):
        return self.levels[(x[..., None] - self.levels).abs().argmin(-1)] + (x - x.detach())


class ClaimingCodebook(Codebook):
    def scale_and_zero_point(self):
        return (self.levels[-1] - self.levels[0]) / 15, 0


class ByBatch(Uniform):
    def forward(self, x):
        return super().forward(x - x.mean() / 2)


def network():
    return nn.Sequential(unit(3, 8), unit(8, 8, groups=2), conv(8)).eval()


def precision(weights=Uniform, activations=Uniform, per="channel", **options):
    return Precision(fq.Scheme(INT4, per, quantizer=weights, **options), fq.Scheme(UINT4, quantizer=activations))


def student_of(model, *quantizers, per="channel", **options):
    return quantized(model, overrides={"1.0": precision(*quantizers, per=per)}, min_snr_db=None, **options)


def own_modules(student):
    return [module for module in student.modules() if isinstance(module, (Uniform, Codebook))]


@pytest.mark.parametrize("per", ["tensor", "channel", 2])
def test_a_quantizer_that_rounds_as_ours_does_gives_our_student_with_its_solved_weights(per):
    model, data, x = network(), batches(), images(8)
    ours, own = (
        fq.quantize(model, x, data, overrides={"1.0": precision(each, each, per)}, min_snr_db=None)
        for each in (None, Uniform)
    )
    assert count(own, Uniform) == 2 and snr(ours, own, x) > 45
    with fq.quantizers_off(own):
        assert snr(model, own, x) > 100
    assert torch.equal(copy.deepcopy(own)(x), own(x)) and fq.report(model, own, x).output_snr_db > 10


def test_only_what_layers_read_gets_the_users_quantizer():
    student = quantized(network(), precision=precision(None), min_snr_db=None)
    assert count(student, Uniform) == 3 and count(student, fq.nn.ActivationQuantizer) == 4


def test_all_gradients_come_from_its_own_backward_pass():
    student = student_of(network(), functools.partial(Uniform, factor=0.0), Codebook)
    student(images()).square().sum().backward()
    assert not student.get_parameter("1.0.layer.weight").grad.any()
    assert all(x.grad.abs().sum() > 0 for module in own_modules(student) for x in module.parameters())
    assert all(x.grad is not None for x in student.parameters() if x.requires_grad)


@pytest.mark.filterwarnings("ignore:Training with your quantizer")
def test_distillation_mends_a_bad_start():
    model, data, x = network(), batches(8), images(8)
    student = student_of(model, None, Uniform)
    own_modules(student)[0].step.data *= 3
    distilled = fq.distill(model, student, data, effort="thorough", steps=10, augment=False)
    assert own_modules(distilled)[0].step < own_modules(student)[0].step
    assert snr(model, distilled, x) > snr(model, student, x)


def test_a_solver_only_corrects_the_bias_of_a_quantizer_that_has_its_own_start():
    model = network()
    layer = student_of(model, FromWeights, None, solver="gptq").get_submodule("1.0")
    assert layer.weight_quantizer.corrections.abs().max() < 1e-4 < layer.weight_quantizer.bias_corrections.abs().max()
    expected = 2 * layer.float_rows()[0].abs().mean(1) / 7**0.5
    torch.testing.assert_close(layer.weight_quantizer.scales(), expected)


def test_it_is_saved_and_needs_its_class_to_load(tmp_path, monkeypatch):
    model, x = network(), images()
    student = student_of(model, functools.partial(Uniform, rounding="floor"), Codebook)
    path = fq.save(student, tmp_path / "student.safetensors")
    loaded = fq.load(model, x, path, extensions=[Uniform, Codebook])
    assert torch.equal(loaded(x), student(x))
    assert loaded.get_submodule("1.0").precision.weights.quantizer.keywords == {"rounding": "floor"}
    with pytest.raises(fq.CheckpointError, match=r"Codebook.*extensions="):
        fq.load(model, x, path, extensions=[Uniform])
    monkeypatch.setattr(Codebook, "forward", lambda self, x: x)
    with pytest.raises(fq.CheckpointError, match="other values"):
        fq.load(model, x, path, extensions=[Uniform, Codebook])


def test_the_file_has_the_learned_grids_and_any_rounding_of_weights(tmp_path):
    student, x = student_of(network(), functools.partial(Uniform, rounding="floor"), Uniform), images(8)
    for module in own_modules(student):
        module.step.data *= 1.3
        module.zero_point += 1
    assert snr(student, exported(student, x, tmp_path, verify=False), x) > 40


@pytest.mark.parametrize(
    ("weights", "activations", "cause"),
    [
        (None, Codebook, "no method scale_and_zero_point"),
        (None, ClaimingCodebook, "its values are not on the grid of uint4"),
        (None, functools.partial(Uniform, rounding="floor"), r"rounds 0\.5\d* to the code 0, and a runtime .* to 1"),
        (None, ByBatch, "it rounds"),
        (None, functools.partial(Uniform, shift=0.5), "zero point 0.5, which must be a whole number"),
        (functools.partial(Uniform, rounding="clone"), None, r"\d+ of its 288 weights are not on the grid of int4"),
    ],
)
def test_an_export_refuses_what_a_file_would_do_otherwise(weights, activations, cause, tmp_path):
    student = student_of(network(), weights, activations)
    with pytest.raises(fq.ExportError, match=cause):
        fq.export_onnx(student, images(), tmp_path / "model.onnx", verify=False)


@pytest.mark.parametrize(
    ("quantizer", "cause"),
    [(lambda start: Uniform(start), "a lambda has no name"), (nn.Tanh, r"Tanh\(start\) failed"), (str, "gave a str")],
)
def test_a_bad_quantizer_is_named(quantizer, cause):
    with pytest.raises(fq.Error, match=cause):
        student_of(network(), quantizer, None)
