import sys

import device_models
import onnx
import pytest
import torch
import torch.nn.functional as F
from helpers import Net, conv, images, quantized, small_resnet, snr, unit
from torch import nn

import fxquant as fq
from fxquant.export.onnx import finishing
from fxquant.graph.comparing import Noise
from fxquant.graph.trees import tensors_in
from fxquant.runtimes.qnn.write import QNN


@pytest.fixture
def emulator():
    pytest.importorskip("onnxruntime_qnn")


def two_gates():
    """Their gains have equal codes and unequal scales."""
    return nn.Sequential(unit(3, 16, nn.Hardswish), unit(16, 16, nn.Hardswish, groups=16), conv(16)).eval()


def rare_ops():
    def forward(self, x):
        x = self.norm(self.up(self.first(x)))
        return self.last(F.interpolate((1 - F.normalize(x) * 0.5) / 3, scale_factor=3))

    norm = nn.GroupNorm(2, 4)
    nn.init.uniform_(norm.weight, 0.1, 2)
    return Net(forward, first=unit(act=nn.ReLU6), up=nn.ConvTranspose2d(4, 4, 2, 2, groups=2), norm=norm, last=conv(4))


MODELS = device_models.MODELS | {"two_gates": (two_gates, (3, 8, 8)), "rare_ops": (rare_ops, (3, 4, 4))}


@pytest.mark.runtime
@pytest.mark.parametrize(("name", "precision"), [*((name, "w8a8") for name in MODELS), ("rare_ops", "w8a16")])
def test_the_htp_takes_every_node_and_is_nearly_as_right_as_the_student(name, precision, emulator, tmp_path):
    torch.manual_seed(0)
    build, shape = MODELS[name]
    model, x = build(), torch.randn(32, *shape)
    student = fq.quantize(model, x[:2], x, precision, "qnn")
    path = fq.export_onnx(student, x[:2], tmp_path / "model.onnx", free_batch=False)
    found = QNN().load(path)([x[2:4]])
    assert Noise().add(tensors_in(model(x[2:4])), found).decibels > snr(model, student, x[2:4]) - 4 > 25


def text_model():
    """Tokens, a mask that is picked whole as `transformers` does, and both kinds of root."""

    def forward(self, tokens):
        seen = (tokens > 0).flatten()[torch.arange(tokens.numel()).view(-1, 1, 6)]
        x = self.norm(self.table(tokens))
        x = F.scaled_dot_product_attention(self.query(x), x, x, seen)
        return self.head(x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt())

    norm = nn.RMSNorm(16)
    nn.init.uniform_(norm.weight, 0.5, 2)
    model = Net(forward, table=nn.Embedding(50, 16), norm=norm, query=nn.Linear(16, 16), head=nn.Linear(16, 8))
    return model, torch.randint(1, 50, (64, 6)) * (torch.arange(6) < torch.randint(2, 7, (64, 1)))


def sound_model():
    model = Net(lambda self, x: self.conv(x / 32768), conv=nn.Conv1d(1, 4, 3))
    return model, torch.randint(-9999, 9999, (32, 1, 16), dtype=torch.int16)


@pytest.mark.runtime
@pytest.mark.parametrize(
    ("build", "precision", "narrow", "least_db"), [(text_model, "w8a16", 2, 33), (sound_model, "w8a16", 0, 45)]
)
def test_the_htp_takes_integer_inputs_and_keeps_16_bits_between_layers(
    build, precision, narrow, least_db, emulator, tmp_path
):
    torch.manual_seed(0)
    model, x = build()
    student = fq.quantize(model, x[:2], x, precision, "qnn")
    bits = [each.grid.bits for each in student.modules() if isinstance(each, fq.nn.ActivationQuantizer)]
    assert bits.count(8) == narrow  # These are the second factors of attention's two products.
    path = fq.export_onnx(student, x[:2], tmp_path / "model.onnx")
    assert Noise().add(model(x[2:4]), QNN().load(path)([x[2:4]])[0]).decibels > least_db


@pytest.mark.runtime
def test_a_saved_student_exports_with_the_defaults(emulator, tmp_path):
    torch.manual_seed(0)
    model, x = small_resnet(), images(3)
    fq.save(quantized(model, target="qnn"), tmp_path / "student")
    student = fq.load(model, images(), tmp_path / "student")
    assert not fq.report(model, student, x).left_float
    path = fq.export_onnx(student, x, tmp_path / "model.onnx")
    assert Noise().add(model(x), QNN().load(path)([x])[0]).decibels > 35


@pytest.mark.runtime
def test_the_emulator_catches_codes_that_two_scales_share(emulator, tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(finishing, "unshare_codes", lambda graph: None)
    with pytest.raises(fq.ExportError, match="in QNN the file differs"):
        fq.export_onnx(quantized(two_gates(), target="qnn"), images(), tmp_path / "model.onnx", free_batch=False)


def test_the_default_file_gives_each_scale_codes_of_its_own(tmp_path):
    torch.manual_seed(0)
    graph = onnx.load(fq.export_onnx(quantized(two_gates()), images(), tmp_path / "model.onnx", verify=False)).graph
    stored = {tensor.name for tensor in graph.initializer}
    codes = [node.input[0] for node in graph.node if node.op_type == "DequantizeLinear" and node.input[0] in stored]
    assert len(codes) == len(set(codes)) == 10


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime_qnn", None)
    with pytest.raises(fq.ExportError, match=r"fxquant\[qnn\]"):
        fq.export_onnx(quantized(unit(), target="qnn"), images(), tmp_path / "model.onnx", free_batch=False)


@pytest.mark.parametrize(
    ("op", "reason"),
    [
        (nn.Mish(), "no kernel for 'mish'"),
        (nn.AvgPool2d(3, 2, ceil_mode=True), "overhangs"),
        (nn.MaxPool2d(2, padding=1, dilation=2), "dilation"),
        (conv(4, padding_mode="circular"), "circular"),
    ],
)
def test_quantize_names_what_the_htp_cannot_run(op, reason):
    with pytest.raises(fq.ConfigError, match=f"`1`: .*{reason}"):
        quantized(nn.Sequential(conv(), op, conv(4)), target="qnn")
