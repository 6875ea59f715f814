import numpy as np
import onnx
import pytest
import torch
from helpers import OnnxModel, batches, conv, images, needs_blocks, snr, unit
from onnx.numpy_helper import to_array
from torch import nn

import fxquant as fq
from fxquant import Scheme
from fxquant.formats import E4M3FN, Format, IntFormat, Precision

INT4, INT8, UINT8 = IntFormat(4, True), IntFormat(8, True), IntFormat(8, False)
LEVELS = torch.tensor([-127.0, -90, -60, -40, -25, -14, -6, 0, 5, 12, 22, 35, 52, 75, 100, 127])


class Levels(Format):
    name, bits, highest, storage = "levels", 4, 127, torch.int8

    def nearest(self, x):
        return LEVELS[(x[..., None] - LEVELS).abs().argmin(-1)]


class PowersOfThree(IntFormat):
    def fit(self, low, high):
        return 3 ** (super().fit(low, high)[0].log() / np.log(3)).ceil(), torch.zeros_like(low)


def network():
    return nn.Sequential(unit(3, 8), unit(8, 8, nn.ReLU6, groups=8), conv(8, 4), nn.Flatten(), nn.Linear(256, 6)).eval()


def student_of(model, precision, **options):
    return fq.quantize(model, images(), batches(), overrides={"*": precision}, **options)


class File:
    """The weights and the activation quantizers of an exported student."""

    def __init__(self, weights, activations, folder, least_db=15, **options):
        model, x = network(), images(16)
        self.student = student_of(model, Precision(weights, activations), **options)
        path = fq.export_onnx(self.student, images(), folder / "model.onnx")
        assert snr(model, OnnxModel(path), x) > least_db
        graph = onnx.load(path).graph
        stored, made = {t.name: to_array(t) for t in graph.initializer}, {n.output[0]: n for n in graph.node}
        sources = [made[node.input[1]] for node in graph.node if node.op_type in ("Conv", "Gemm")]
        self.weights = [[stored.get(name) for name in (*node.input, "")[:3]] for node in sources]
        self.ranges = [[stored.get(name) for name in n.input[1:]] for n in graph.node if n.op_type == "QuantizeLinear"]
        own_kernels = sum(node.op_type in ("DynamicQuantizeMatMul", "MatMulIntegerToFloat") for node in graph.node)
        assert len(self.weights) + own_kernels == 4


def are_powers(scales, base):
    exponents = np.log(np.concatenate([np.ravel(x) for x in scales]).astype(float)) / np.log(base)
    return np.allclose(exponents, exponents.round(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("effort", ["fast", "thorough"])
def test_symmetric_powers_of_two_for_each_tensor(effort, tmp_path):
    scheme = Scheme(INT8, symmetric=True, power_of_two=True)
    file = File(scheme, scheme, tmp_path, effort=effort)
    grids = [*(weight[1:] for weight in file.weights), *file.ranges]
    assert all(scale.shape == () and zero.dtype == np.int8 and zero == 0 for scale, zero in grids)
    assert are_powers([scale for scale, _ in grids], 2)


def test_unsigned_asymmetric_weights_and_signed_asymmetric_activations(tmp_path):
    file = File(Scheme(UINT8, "channel"), Scheme(INT8), tmp_path, 25)
    assert all(codes.dtype == np.uint8 and len(set(zeros)) > 1 for codes, _, zeros in file.weights)
    assert all(zero.dtype == np.int8 for _, zero in file.ranges) and min(zero for _, zero in file.ranges) == -128


def test_asymmetric_weights_of_8_bits_and_symmetric_unsigned_activations(tmp_path):
    file = File(Scheme(INT8, "channel"), Scheme(UINT8, symmetric=True), tmp_path, 25)
    assert all(zeros.any() for *_, zeros in file.weights) and all(zero == 128 for _, zero in file.ranges)


@needs_blocks
def test_weights_in_groups_on_float_activations(tmp_path):
    file = File(Scheme(INT4, 4), None, tmp_path)
    assert [scales.shape for _, scales, _ in file.weights] == [(8,), (8,), (4, 2, 3, 3), (6, 64)] and not file.ranges


def test_activations_for_each_channel(tmp_path):
    file = File(INT8, Scheme(UINT8, "channel"), tmp_path, 25)
    assert [len(scales) for scales, _ in file.ranges] == [3, 8, 8, 256]


@pytest.mark.parametrize("per", ["tensor", "token"])
def test_dynamic_activations_follow_the_input(per, tmp_path):
    file = File(INT8, Scheme(UINT8, per, dynamic=True), tmp_path, 30)
    # ONNX Runtime's kernel for a Linear finds a tensor's scale itself.
    assert len(file.ranges) == (3 if per == "tensor" else 4) and all(scale is None for scale, _ in file.ranges)
    linear, x = nn.Sequential(nn.Linear(8, 8, bias=False)), torch.randn(4, 5, 8)
    student, uneven = fq.quantize(linear, x, x, Precision(INT8, Scheme(UINT8, per, dynamic=True))), 1e3 * x
    uneven[0] *= 1e3
    assert snr(linear, student, uneven) > 30 and ((student(uneven) - linear(uneven))[1:].abs().mean() < 20) == (
        per == "token"
    )


def test_a_formats_own_fit_is_the_only_source_of_scales(tmp_path):
    file = File(PowersOfThree(8, True), PowersOfThree(8, True), tmp_path, 10)
    assert are_powers([*(weight[1] for weight in file.weights), *(scale for scale, _ in file.ranges)], 3)


def test_a_formats_own_grid_holds_under_a_pair_limit_and_for_activations(tmp_path):
    student = student_of(model := network(), Precision(Levels(), UINT8))
    layer = student.get_submodule("2")
    for _ in range(2):
        codes = layer.integers(None).codes
        assert torch.isin(codes, LEVELS).all() and (codes[:, ::2] + codes[:, 1::2]).abs().max() <= 128
        layer.layer.weight.data.abs_().mul_(3)
    loaded = fq.load(model, x := images(), fq.save(student, tmp_path / "student"), extensions=[Levels()])
    assert torch.equal(loaded(x), student(x))
    assert File(INT8, Levels(), tmp_path, 5).ranges


@pytest.mark.parametrize("bits", [12, 16])
def test_wide_integers_are_stored_whole(bits, tmp_path):
    file = File(IntFormat(bits, True), IntFormat(bits, False), tmp_path, 40)
    assert all(codes.dtype == np.int16 and codes.max() > 2 ** (bits - 3) for codes, *_ in file.weights)


@pytest.mark.parametrize(
    "precision",
    [
        Precision(Scheme(UINT8), Scheme(INT8, symmetric=True, power_of_two=True)),
        Precision(Scheme(INT8, symmetric=True), UINT8),
        Precision(Scheme(E4M3FN, 4), Scheme(INT8, "channel")),
        "w8a8-dynamic",
        "w4g8",
    ],
    ids=str,
)
def test_each_scheme_trains_reports_saves_and_reaches_torchscript(precision, tmp_path):
    model, x = network(), images(16)
    student = fq.distill(model, student_of(model, precision), batches(), "thorough", steps=2)
    assert fq.report(model, student, x).output_snr_db > 15
    student.train()(x).sum().backward()
    assert all(p.grad.isfinite().all() for p in student.eval().parameters() if p.requires_grad)
    assert torch.equal(fq.load(model, x, fq.save(student, tmp_path / "student"))(x), student(x))
    assert snr(model, torch.jit.load(fq.export_torchscript(student, x, tmp_path / "model.pt")), x) > 15


def test_the_first_and_last_layers_keep_their_scheme_at_8_bits():
    scheme = Scheme(INT4, symmetric=True, power_of_two=True)
    student = fq.quantize(network(), images(), batches(), Precision(scheme, scheme))
    wide = Scheme(INT8, symmetric=True, power_of_two=True)
    assert [student.get_submodule(name).precision for name in ("0.0", "2")] == [
        Precision(wide, wide),
        Precision(scheme, scheme),
    ]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Scheme("int8"), "takes a Format"),
        (lambda: Scheme(INT8, "row"), "per must be"),
        (lambda: Scheme(INT8, "token"), "dynamic"),
        (lambda: Precision(Scheme(INT8, dynamic=True), None), "weights cannot be dynamic"),
        (lambda: Precision(INT8, Scheme(INT8, 32)), "activations in groups"),
        (lambda: student_of(network(), "w4g3"), "do not divide the 8 input channels"),
    ],
)
def test_an_impossible_scheme_is_named(make, message):
    with pytest.raises(fq.ConfigError, match=message):
        make()
