"""16-bit activations in LiteRT: for a whole model, for some layers, and as a repair."""

import subprocess
import sys

import pytest
import torch
from helpers import Net, conv, images, unit
from litert_cases import CASES
from litert_files import assert_near, contents, outputs_of, student_of, types_in, versions_in
from torch import nn

import fxquant as fq
from fxquant.graph.info import info_of

pytestmark = pytest.mark.runtime


@pytest.mark.parametrize("name", ["groups", "transposed", "average pools", "activations", "gates", "attention"])
def test_a_model_of_16_bits_is_int16_or_float_as_asked(name, tmp_path):
    model, x = CASES[name](), images(16)
    student = student_of(model, x, "w8a16", solver="nearest")
    for all_integer in (None, False):
        path = fq.export_litert(student, x[:2], tmp_path / "a.tflite", all_integer=all_integer)
        assert ("INT16" in types_in(path)) == (all_integer is None)
        assert_near(model(x[:2]), outputs_of(path, x[:2]), 30 if name == "activations" else 40)


def test_one_layer_may_have_16_bits_and_all_runs_on_an_ethos_u55(tmp_path):
    pytest.importorskip("ethosu.vela")
    model = nn.Sequential(unit(3, 8, nn.Hardswish), unit(8, 8, nn.SiLU, groups=8), unit(8, 8), conv(8))
    student = student_of(model, x := images(16), overrides={"0.0": "w8a16", "1.0": "w8a16"})
    path = fq.export_litert(student, x[:1], tmp_path / "a.tflite", io_dtype=torch.int8)
    assert {"INT8", "INT16"} <= types_in(path) and "FLOAT32" not in types_in(path)
    assert versions_in(path)["CONV_2D"] == {3, 8}
    command = [
        sys.executable,
        "-m",
        "ethosu.vela",
        path,
        "--accelerator-config",
        "ethos-u55-256",
        "--output-dir",
        tmp_path,
    ]
    assert "CPU operators = 0 " in subprocess.check_output(command, text=True)


def test_sums_that_could_overflow_32_bits_take_64(tmp_path):
    model = nn.Sequential(nn.Linear(600, 2, bias=False))
    nn.init.ones_(model[0].weight)
    x = torch.ones(8, 600) * torch.linspace(-1, 1, 8)[:, None]
    path = fq.export_litert(student_of(model, x, "w8a16", solver="nearest"), x[:1], tmp_path / "a.tflite")
    assert "INT64" in types_in(path)
    assert_near(model(x[:1]), outputs_of(path, x[:1]), 50)


def test_an_inverse_root_on_int16_is_right_far_below_the_top_of_its_range(tmp_path):
    model = Net(lambda self, x: self.a(x).abs().rsqrt(), a=nn.Linear(1, 1, bias=False))
    x = torch.logspace(-4, 0, 200).view(2, 100, 1).repeat(4, 1, 1)
    student = student_of(model, x, "w8a16", solver="nearest", ranges="minmax")
    (found,) = outputs_of(fq.export_litert(student, x[:2], tmp_path / "a.tflite"), x[:2])
    assert torch.allclose(found, student(x[:2]), rtol=0.01)


@pytest.mark.parametrize("target", ["litert", "litert-micro"])
def test_an_outlier_does_not_round_the_variance_of_other_tokens_to_zero(target, tmp_path):
    if target == "litert-micro":
        pytest.importorskip("tflite_micro")
    model, x = nn.Sequential(nn.LayerNorm(256, elementwise_affine=False), nn.Linear(256, 8)), torch.randn(16, 4, 256)
    x[:, 0, 0] = 500
    path = fq.export_litert(
        student_of(model, x, "w8a16", target=target, solver="nearest"), x[:2], tmp_path / "a.tflite"
    )
    assert_near(model(x[:2]), outputs_of(path, x[:2], runtime=target), 35)


@pytest.fixture(scope="module")
def repaired():
    """The tokens of its residual stream differ in scale, which 8 bits between the layers cannot hold."""

    def run(self, x):
        y = self.a(x) * self.sizes
        return self.c(self.last(y + self.b(self.first(y))))

    torch.manual_seed(0)
    norms = {"first": nn.LayerNorm(16), "last": nn.LayerNorm(16)}
    model = Net(run, a=nn.Linear(8, 16), b=nn.Linear(16, 16), c=nn.Linear(16, 4), **norms).eval()
    model.register_buffer("sizes", torch.logspace(0, 1.5, 4 * 16).view(4, 16))
    x = torch.randn(64, 4, 8)
    with pytest.warns(fq.AccuracyWarning, match="and the ops around it now have 16 bits"):
        return model, x, fq.quantize(model, x[:2], x, target="litert")


def test_a_repair_widens_the_ops_between_layers_and_leaves_the_layers(repaired, tmp_path):
    model, x, student = repaired
    assert [str(student.get_submodule(name).precision) for name in "abc"] == ["w8a8"] * 3
    assert_near(model(x), [student(x)], 28)
    loaded = fq.load(model, x[:2], fq.save(student, tmp_path / "saved"))
    assert torch.equal(loaded(x), student(x)) and info_of(loaded).repairs == info_of(student).repairs


@pytest.mark.parametrize("options", [{}, {"all_integer": True}, {"io_dtype": torch.int8}])
def test_a_repair_is_float_only_in_a_file_for_a_cpu(repaired, options, tmp_path):
    model, x, student = repaired
    path = fq.export_litert(student, x[:2], tmp_path / "a.tflite", **options)
    assert ("INT16" in types_in(path)) == bool(options)
    assert contents(path)[1].count("FULLY_CONNECTED") == 3
    assert_near(model(x[:2]), outputs_of(path, x[:2]), 26)


def test_a_metric_is_met_by_the_ops_between_layers_too(repaired):
    model, x, _ = repaired
    with pytest.warns(fq.AccuracyWarning, match="the ops around it"):
        student = fq.quantize(
            model, x[:2], x, target="litert", evaluate=lambda net: -float((net(x) - model(x)).std()), max_drop=0.03
        )
    assert str(student.b.precision) == "w8a8"


def test_a_file_for_a_cpu_may_take_and_give_int8(repaired, tmp_path, caplog):
    model, x, student = repaired
    fq.export_litert(student, x[:2], tmp_path / "a.tflite", io_dtype=torch.int8, verify=False)
    assert "all_integer=False for a CPU" in caplog.text
    for each in (student, student_of(model, x, "w8a16", solver="nearest")):
        path = fq.export_litert(each, x[:2], tmp_path / "a.tflite", io_dtype=torch.int8, all_integer=False)
        assert "INT16" not in types_in(path)
        assert_near(model(x[:2]), outputs_of(path, x[:2]), 26)


def test_a_norm_right_behind_a_norm_passes_the_check(tmp_path):
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.LayerNorm(16), nn.Linear(16, 4))
    fq.export_litert(student_of(model, x := torch.randn(16, 6, 8), solver="nearest"), x[:2], tmp_path / "a.tflite")


def test_operators_declare_the_version_that_learned_their_axes_and_type(tmp_path):
    model, x = Net(lambda self, x: self.a(x).unflatten(1, (2, 2))[:, :, :1, 1:], a=conv()), images(8)
    for precision, expected in (
        ("w8a8", {"CONV_2D": {3}, "SLICE": {5}}),
        ("w8a16", {"QUANTIZE": {2}, "DEQUANTIZE": {3}}),
    ):
        path = fq.export_litert(student_of(model, x, precision, solver="nearest"), x[:2], tmp_path / "a.tflite")
        assert versions_in(path).items() >= expected.items()


def test_a_long_softmax_with_one_large_logit_passes_the_check(tmp_path):
    model, x = nn.Sequential(nn.Linear(2, 600), nn.Softmax(-1)), torch.randn(8, 2)
    model[0].bias.data[0] = 20
    fq.export_litert(student_of(model, x, "w8a16", solver="nearest"), x[:1], tmp_path / "a.tflite")
