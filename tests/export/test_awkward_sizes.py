"""A file is right at sizes that its export never saw, raises where it cannot be, and no runtime's crash gets out."""

import math
import re
import runpy
from importlib.metadata import version

import pytest
import torch
import torch.nn.functional as F
from helpers import Net, conv, exported, images, quantized, snr
from hypothesis.strategies import just
from torch import nn

import fxquant as fq
from fxquant.export import lowering
from fxquant.export.decompositions import ONNX_DECOMPOSITIONS
from fxquant.export.onnx import writing as writer
from fxquant.graph.comparing import Noise
from fxquant.runtimes.catalog import built_in
from fxquant.runtimes.onnxruntime import run as onnxruntime_loader
from fxquant.testing import Network, awkward_networks, check_export

pytestmark = pytest.mark.slow

onnxruntime, openvino = built_in("onnxruntime"), built_in("openvino")
SIDES = {"x": {2: "height", 3: "width"}}


@pytest.fixture(autouse=True)
def first_exporter_only(monkeypatch):
    def refuse(*_):
        raise fq.ExportError("the older exporter would hide a fault of the first")

    monkeypatch.setattr(writer, "traced_model", refuse)


def in_both_runtimes(path):
    return onnxruntime.load(path), openvino.load(path)


def assert_file_is_function(function, shapes, folder):
    """Each inner axis is dynamic. The first shape is the example's."""
    model, example = Net(lambda _, x: function(x)), torch.randn(shapes[0])
    free_dims = {"x": {axis: f"side{axis}" for axis in range(2, example.dim())}}
    options = {"free_dims": free_dims, "free_batch": False, "verify": False}
    for run in in_both_runtimes(fq.export_onnx(fq.capture(model, example), example, folder / "model.onnx", **options)):
        for x in map(torch.randn, shapes):
            torch.testing.assert_close(run([x]), list(function(x)), atol=2e-4, rtol=0)


def test_nearest_resizing_picks_torchs_values_at_any_length(tmp_path):
    def resized(x):
        return F.interpolate(x, 37), F.interpolate(x, scale_factor=0.7, mode="nearest-exact")

    assert_file_is_function(resized, [(1, 1, length) for length in (16, *range(2, 200))], tmp_path)


@pytest.mark.skipif(version("openvino").startswith("2025"), reason="it computes this wrongly, and an export says so")
def test_a_fractional_factor_gives_torchs_size_and_values(tmp_path):
    def resized(x):
        options = [{"mode": "bicubic"}, {"mode": "bilinear", "antialias": True}]
        return [F.interpolate(x, scale_factor=(0.7, 1.3), **each) for each in options]

    assert_file_is_function(resized, [(1, 2, 16, 16), (1, 2, 180, 3), (1, 2, 7, 90)], tmp_path)


def sizes_worked_out(x):
    size = x.shape[2]
    sizes = int(size * 0.7), math.ceil(size * 1.1), math.floor((size - 200) / 0.7), -(-size // 3)
    return [x[:, :, 0] * 0 + each for each in sizes]


def test_arithmetic_on_sizes_is_pythons(tmp_path):
    shapes = [(1, 1, length) for length in (16, *range(2, 300))]
    assert_file_is_function(sizes_worked_out, shapes, tmp_path)
    model = Net(lambda _, x: (sizes_worked_out(x), F.interpolate(x, scale_factor=0.7, mode="area")))
    example = torch.randn(shapes[0])
    script = torch.jit.load(fq.export_torchscript(fq.capture(model, example), example, tmp_path / "model.pt"))
    for x in map(torch.randn, [(1, 1, 90), (1, 1, 170), (1, 1, 180)]):
        torch.testing.assert_close(script(x), model(x))


def test_a_size_that_needs_float64_is_refused_for_openvino(tmp_path):
    model = Net(lambda self, x: self.conv(x) * round(x.shape[3] * 0.7 + 0.2), conv=conv())
    with pytest.raises(fq.ExportError, match=r"OpenVINO in float32 finds"):
        fq.export_onnx(quantized(model, target="openvino"), images(), tmp_path / "model.onnx", free_dims=SIDES)


def test_a_fixed_size_is_resized_exactly_too_and_on_integers(tmp_path):
    model = nn.Sequential(conv(), nn.Upsample((82, 46)), conv(4)).eval()
    file = exported(quantized(model), images(size=14), tmp_path)
    assert snr(model, file, images(size=14)) > 25
    assert (file.kernels()["Gather"], file.kernels()["QuantizeLinear"]) == (2, 1)


def test_verification_finds_what_friendly_sizes_hide_and_names_the_op(tmp_path, monkeypatch):
    monkeypatch.delitem(ONNX_DECOMPOSITIONS, F.interpolate)
    model = Net(lambda self, x: self.b(F.interpolate(self.a(x).tanh(), (64, 64))), a=conv(), b=conv(4))
    with pytest.raises(fq.ExportError, match=r"(?s)differs.*first op.*`interpolate` \(resize\) at test_awkward"):
        fq.export_onnx(quantized(model), images(size=32), tmp_path / "model.onnx", free_dims=SIDES)


def spoil_layer(monkeypatch, name):
    build = lowering.IntegerLayer.__init__

    def spoiled(self, *args):
        build(self, *args)
        if self.name == name:
            self.weight = -self.weight

    monkeypatch.setattr(lowering.IntegerLayer, "__init__", spoiled)


@pytest.mark.parametrize("name", ["0", "4"])
def test_the_first_layer_that_differs_is_named(name, tmp_path, monkeypatch):
    student = quantized(nn.Sequential(conv(), nn.ReLU(), conv(4), nn.Tanh(), conv(4), nn.Tanh(), conv(4)).eval())
    spoil_layer(monkeypatch, name)
    with pytest.raises(fq.ExportError, match=f"first op that differs is `{name}`"):
        fq.export_torchscript(student, images(), tmp_path / "model.pt")


def test_pools_that_round_up_are_right_on_integers(tmp_path):
    def forward(self, x):
        x = self.conv(x).relu()
        pooled = [F.avg_pool2d(x, 3, 2, 1, True, counts) for counts in (True, False)]
        pooled += [F.avg_pool2d(x, 2, 2, 1, True, True, 3), F.max_pool2d(x, 2, 2, 1, ceil_mode=True)]
        return [self.head(y) for y in (*pooled, F.avg_pool2d(x, 2, ceil_mode=True))]

    model = Net(forward, conv=conv(), head=conv(4, 4, 1))
    file = exported(quantized(model), images(), tmp_path, free_dims=SIDES)
    x = torch.randn(2, 3, 7, 10)
    assert all(Noise().add(want, got).decibels > 25 for want, got in zip(model(x), file(x), strict=True))
    assert file.kernels()["QLinearAveragePool"] >= 2


def test_chunks_of_a_dynamic_size_and_guards_that_raise_in_each_runtime(tmp_path):
    model = Net(lambda _, x: x.chunk(4, 3)[::-1])
    free_dims = {"x": {2: fq.FreeDim("height", multiple_of=4), 3: "width"}}
    path = fq.export_onnx(fq.capture(model, images()), images(), tmp_path / "model.onnx", free_dims=free_dims)
    for run in in_both_runtimes(path):
        x = torch.randn(1, 3, 12, 21)
        torch.testing.assert_close(run([x]), list(model(x)))
        for wrong in [x[:, :, :10]] * 3 + [x[..., :9]]:  # torch cuts a width of 9 into three pieces
            with pytest.raises(fq.ExportError, match=r"guard_against_unsupported_size|GatherElement"):
                run([wrong.contiguous()])


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_older_exporter_resizes_and_guards_alike(tmp_path, monkeypatch):
    monkeypatch.undo()
    steps = [conv(padding_mode="circular"), nn.Upsample((64, 64)), torch.jit.script(nn.ReLU())]
    model, free_dims = nn.Sequential(*steps).eval(), {"input": {2: fq.FreeDim("height", 4), 3: "width"}}
    path = fq.export_onnx(fq.capture(model, images()), images(), tmp_path / "model.onnx", free_dims=free_dims)
    for run in in_both_runtimes(path):
        x = torch.randn(1, 3, 28, 30)
        torch.testing.assert_close(run([x])[0], model(x))
        with pytest.raises(fq.ExportError):
            run([images(size=10)])


def test_circular_padding_reaches_openvino(tmp_path):
    model = Net(lambda self, x: F.normalize(self.conv(F.pad(x, (2, -1, 0, 3), "circular"))), conv=conv())
    path = fq.export_onnx(quantized(model, target="openvino"), images(), tmp_path / "model.onnx", free_dims=SIDES)
    assert snr(model, Net(lambda _, x: openvino.load(path)([x])), images(size=11)) > 25


def test_a_3d_conv_of_one_channel_is_right_in_openvino_at_a_depth_of_one(tmp_path):
    model, x = nn.Sequential(nn.Conv3d(1, 2, 3, padding=1)).eval(), torch.randn(16, 1, 1, 5, 5)
    path = fq.export_onnx(fq.quantize(model, x[:2], x, target="openvino"), x[:2], tmp_path / "model.onnx", verify=False)
    assert snr(model, Net(lambda _, x: openvino.load(path)([x])), x) > 25


@pytest.mark.parametrize(
    ("step", "shape"), [(nn.Upsample(scale_factor=1.3, mode="bilinear"), (8, 8)), (nn.MaxPool3d(2), (4, 4, 4))]
)
def test_what_the_htp_cannot_compute_is_named_before_calibration(step, shape):
    layer, x = getattr(nn, f"Conv{len(shape)}d"), torch.randn(8, 2, *shape)
    with pytest.raises(fq.ConfigError, match=r"whole size|one or two dimensions"):
        fq.quantize(nn.Sequential(layer(2, 2, 1), step, layer(2, 2, 1)).eval(), x[:2], x, target="qnn")


FAULTY_LOADER = """
import os, runpy, sys

def load(path, *options):
    if b"Tanh" in open(path, "rb").read():
        print("no kernel for this", file=sys.stderr, flush=True)
        os.kill(os.getpid(), 11)
    return runpy.run_path({path!r})["load"](path, *options)
"""


def test_a_crash_in_a_runtime_is_an_error_that_names_the_op(tmp_path, monkeypatch):
    (script := tmp_path / "faulty.py").write_text(FAULTY_LOADER.format(path=onnxruntime_loader.__file__))
    monkeypatch.setattr(onnxruntime_loader, "load", runpy.run_path(str(script))["load"])
    student = quantized(nn.Sequential(conv(), nn.Tanh(), conv(4)).eval())
    with pytest.raises(fq.ExportError, match=r"(?s)crashed \(Segmentation fault\).*no kernel for this.*`1` \(tanh\)"):
        fq.export_onnx(student, images(), tmp_path / "model.onnx")
    assert not list(tmp_path.glob("*onnx*"))


def test_a_runtimes_whole_reason_is_given(tmp_path, monkeypatch):
    monkeypatch.delitem(ONNX_DECOMPOSITIONS, F.pad)
    student = quantized(nn.Sequential(conv(padding_mode="circular")).eval(), target="openvino")
    with pytest.raises(fq.ExportError, match=re.compile(r"OpenVINO cannot load.*padding mode|crashed", re.DOTALL)):
        fq.export_onnx(student, images(), tmp_path / "model.onnx")


def test_random_awkward_networks_reach_their_files():
    compared = check_export(
        awkward_networks(max_steps=2, ranks=[1, 2]), formats=["onnx", "torchscript"], max_examples=3, shrink=False
    )
    assert min(compared.values()) >= 2


@pytest.mark.parametrize("wrong", [lambda y: y.roll(1, -1), lambda y: y * torch.nan], ids=["moved", "nan"])
def test_check_export_fails_on_a_file_that_is_wrong_at_other_sizes(wrong, monkeypatch, capsys):
    load = torch.jit.load

    def spoiled(path):
        file = load(path)
        return lambda x: wrong(file(x)) if x.shape[2] > 100 else file(x)

    monkeypatch.setattr(torch.jit, "load", spoiled)
    network = Network.from_lines(["self.conv = nn.Conv1d(2, 2, 3)"], ["return self.conv(x)"], (2, 2, 9))
    with pytest.raises(AssertionError, match="off the float model's"):
        check_export(just(network), formats=["torchscript"])
    assert "check_export(just(failing), formats=['torchscript']" in capsys.readouterr().out
