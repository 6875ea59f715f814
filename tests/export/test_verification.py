"""An export is right, or refused."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from helpers import Net, OnnxModel, conv, exported, images, quantized, small_resnet, snr, unit
from planted_errors import spoil, two_percent_louder
from stored.students import gated, lively
from torch import nn

import fxquant as fq
from fxquant.export.onnx import saving
from fxquant.runtimes.catalog import built_in

pytestmark = pytest.mark.slow

openvino = built_in("openvino")


def two_percent_noise(layer):
    layer.weight = (layer.weight * (1 + 0.02 * torch.randn(layer.weight.shape))).round().clamp(-127, 127).char()


@pytest.mark.parametrize("fault", [two_percent_louder, two_percent_noise])
@pytest.mark.parametrize(("precision", "name"), [("w8a8", "0.0"), ("w8a8", "3.b.0"), ("w4a8", "6"), ("w4a4", "0.0")])
def test_a_small_error_in_one_layer_is_caught_and_the_old_file_kept(precision, name, fault, tmp_path, monkeypatch):
    student, path = quantized(small_resnet(), precision=precision), tmp_path / "model"
    path.write_text("precious")
    spoil(monkeypatch, name, fault)
    with pytest.raises(fq.ExportError, match="differs from the student"):
        fq.export_torchscript(student, images(), path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "precious"


@pytest.mark.parametrize(
    ("scale", "example"), [(1, torch.zeros(1, 3, 8, 8)), (1e4, torch.zeros(1, 3, 8, 8)), (1e4, images(1))]
)
def test_an_idle_example_hides_no_fault(scale, example, tmp_path, monkeypatch):
    model = nn.Sequential(conv(), nn.ReLU(), conv(4)).eval()
    student = fq.quantize(model, example, [scale * images(32)])
    student = fq.load(model, example, fq.save(student, tmp_path / "student"))
    spoil(monkeypatch, "0", lambda layer: layer.weight.zero_())
    with pytest.raises(fq.ExportError, match="differs from the student"):
        fq.export_onnx(student, example, tmp_path / "model.onnx")


def test_an_example_of_padding_tokens_hides_no_fault(tmp_path, monkeypatch):
    model = nn.Sequential(nn.Embedding(300, 8, padding_idx=0), nn.Linear(8, 4)).eval()
    example = torch.zeros(1, 5, dtype=torch.long)
    student = fq.quantize(model, example, [torch.randint(300, (32, 5))])
    spoil(monkeypatch, "1", lambda layer: layer.weight.zero_())
    with pytest.raises(fq.ExportError, match="differs from the student"):
        fq.export_torchscript(student, example, tmp_path / "model.pt")


class Deciding(fq.Leaf):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def opaque(function):
    return Net(lambda self, x: function(torch.no_grad()(self.conv)(x)), conv=conv(4))


FREE = {"input": {3: "width"}}
FROZEN = {
    r"shape\[0\] > 8.*'batch': 9": lambda x: x - x.mean(0) if x.shape[0] > 8 else x,
    r"1000000.*'batch': 1000000": lambda x: -x if x.shape[0] >= 1000000 else x,
    r"% 3.*'width': 6": lambda x: x if x.shape[3] % 3 else -x,
    r"at \{'width': 1\}": lambda x: x if x.shape[3] > 1 else -x,
    # From here on it is torch that decides.
    r"only below \{'width': 1000000\}": lambda x: x[..., :1000000].mean(3),
}


@pytest.mark.parametrize(
    ("cause", "wrap"), [*((cause, Deciding) for cause in FROZEN), (next(iter(FROZEN)), opaque)], ids=range(6)
)
def test_a_decision_in_the_models_own_python_is_never_frozen(cause, wrap, tmp_path):
    student = quantized(nn.Sequential(conv(), wrap(FROZEN[cause])))
    with pytest.raises(fq.ExportError, match=cause):
        fq.export_onnx(student, images(), tmp_path / "model.onnx", free_dims=FREE)


def test_a_size_that_torch_export_freezes_is_written_by_the_older_exporter(tmp_path):
    student = quantized(nn.Sequential(conv(), Deciding(lambda x: x * x[..., :40].shape[3])))
    assert snr(student, exported(student, images(), tmp_path, free_dims=FREE), torch.randn(1, 3, 8, 50)) > 50


def test_a_buffer_that_drifts_too_slowly_to_show_keeps_its_value(tmp_path):
    def forward(self, x):
        self.mean.add_(1e-5)
        return self.conv(x) - self.mean

    (model := Net(forward, conv=conv())).register_buffer("mean", torch.ones(()))
    path = fq.export_program(quantized(model), images(), tmp_path / "model.pt2")
    assert snr(model, Net(lambda _, x: torch.export.load(path).module()(x)), images()) > 30


def test_the_pieces_of_a_split_are_not_frozen(tmp_path):
    student = quantized(Net(lambda self, x: torch.cat([self.conv(part) for part in x.split(16)]), conv=conv()))
    with pytest.raises(fq.ExportError, match=r"'batch': 17.*split gives 1 pieces"):
        fq.export_onnx(student, images(), tmp_path / "model.onnx")


def test_a_slice_that_the_example_does_not_reach_is_kept_and_nan_at_one_stops_nothing(tmp_path):
    def forward(self, x):
        y = self.conv(x)[..., :2000]
        return self.head(y.std(3)), y.mean(3)

    student = quantized(Net(forward, conv=conv(), head=nn.Linear(8, 2)))
    x = torch.cat([torch.randn(1, 3, 8, 2000) + 1, torch.randn(1, 3, 8, 2000) - 1], 3)
    assert snr(student, exported(student, images(), tmp_path, free_dims={"x": {3: "width"}}), x) > 40


def test_a_decoder_exports_with_a_free_length_from_an_example_without_padding(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=20, num_hidden_layers=1, use_cache=False, **sizes)
    example = {"input_ids": torch.randint(20, (2, 6)), "attention_mask": torch.ones(2, 6, dtype=torch.long)}
    student = fq.quantize(model := transformers.LlamaForCausalLM(config).eval(), example, [example])
    file = exported(student, example, tmp_path, free_dims={name: {1: "length"} for name in example})
    assert snr(model, file, {name: x[:, :1] for name, x in example.items()}) > 20


def test_a_decision_exports_if_its_other_side_is_an_error_or_gives_the_same(tmp_path):
    def checking(x):
        assert x.shape[0] <= 10**6
        if x.shape[3] % 2:
            raise ValueError("the width must be even")
        return x if x.shape[0] == 1 else x.flip(0).flip(0)

    student = quantized(nn.Sequential(conv(), Deciding(checking)))
    file = exported(student, images(), tmp_path, free_dims=FREE)
    assert snr(student, file, torch.randn(9, 3, 8, 12)) > 50
    with pytest.raises(Exception, match="guard_against_unsupported_size"):
        file(torch.randn(1, 3, 8, 11))


def test_a_guard_against_a_size_of_one_stops_an_export_only_if_it_matters(tmp_path):
    def build(other_side):
        return nn.Sequential(conv(), Net(lambda _, x: x.cumsum(3) if x.shape[3] > 1 else other_side(x))).eval()

    student = fq.load(model := build(torch.neg), images(), fq.save(quantized(model), tmp_path / "student"))
    with pytest.raises(fq.ExportError, match=r"no guards.*size\(3\) > 1"):
        fq.export_program(student, images(), tmp_path / "model.pt2", free_dims=FREE)
    file = exported(quantized(model := build(torch.clone)), images(), tmp_path, free_dims=FREE)
    assert snr(model, file, images()[..., :1]) > 25


def test_the_optimizer_takes_no_liberties(tmp_path):
    def forward(_, x):
        tiny, rows = x * 0, torch.arange(2)
        epsilons = [tiny / (tiny + 1e-8), 1e-12 + tiny, tiny - 1e-9, x * 1.000004 - x, x / 0.999996 - x]
        clips = [x.clamp(-3, -1).clamp(1, 2), x.clamp(-3, -1).relu(), x.clamp(-1, 1), x.clamp(-2, 2).clamp(0, 3)]
        product = (x[0, 0].reshape(4, 4, 4) @ x[1, 0].reshape(4, 4, 4)).reshape(8, 8)
        return *epsilons, *clips, product, x.index_put((rows,), x, accumulate=True)

    model, x = Net(forward), images()
    file = exported(fq.capture(model, x), x, tmp_path, free_batch=False, verify=False)
    for found, wanted in zip(file(x), model(x), strict=True):
        torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4 * float(wanted.abs().max()))


def test_the_runtime_leaves_a_float_layer_float(tmp_path):
    layers = [conv(3, 8), conv(8, 8), nn.ReLU(), conv(8), nn.Flatten(), nn.Linear(256, 16), nn.Linear(16, 4)]
    student = quantized(nn.Sequential(*layers).eval(), overrides={"1": "float", "5": "float"})
    kernels = exported(student, images(), tmp_path).kernels()
    assert (kernels["QLinearConv"], kernels["QGemm"]) == (2, 1)


def in_openvino(student, x, folder):
    return openvino.load(fq.export_onnx(student, x[:2], folder / "model.onnx"))([x])[0]


def with_a_depth_multiplier():
    model, x = nn.Sequential(conv(4, 8, groups=4)).eval(), 0.7 + 0.3 * torch.rand(32, 4, 8, 8)
    model[0].weight.data.uniform_(0.8, 1)
    return fq.quantize(model, x[:2], [x], target="openvino"), x


def test_openvino_does_not_saturate_with_a_depth_multiplier(tmp_path):
    student, x = with_a_depth_multiplier()
    codes = student.get_submodule("0").integers(None).codes
    assert (codes[:, :8:2] + codes[:, 1::2]).max() <= 128  # which shows on a CPU with VNNI too
    torch.testing.assert_close(in_openvino(student, x, tmp_path), student(x), rtol=1e-3, atol=0)


def test_openvino_keeps_clips_before_wide_quantizers(tmp_path):
    model, x = nn.Sequential(unit(), unit(4, act=nn.ReLU6), conv(4)).eval(), 3 * images(32)
    student = fq.quantize(model, x[:2], [x], "w8a16", "openvino")
    assert snr(model, Net(lambda _, x: in_openvino(student, x, tmp_path)), x) > 35


def test_a_file_is_verified_in_its_own_runtime(tmp_path, monkeypatch):
    student, x = with_a_depth_multiplier()
    start = openvino.load
    monkeypatch.setattr(openvino, "load", lambda path: lambda x: [start(path)(x)[0] * 1.1])
    with pytest.raises(fq.ExportError, match="in OpenVINO the file differs"):
        fq.export_onnx(student, x[:2], tmp_path / "model.onnx")


@pytest.mark.parametrize("scale", [1, 1e-3])
def test_torchscript_runs_under_every_engine(scale, tmp_path, monkeypatch):
    volume = [nn.Unflatten(1, (2, 4)), nn.Conv3d(2, 2, 1), nn.ReLU(), nn.Flatten(1, 2)]
    tail = [nn.Flatten(2), nn.Conv1d(8, 4, 3), nn.Linear(14, 1), nn.Tanh(), nn.Linear(1, 3)]
    model, x = lively(nn.Sequential(*small_resnet()[:3], *volume, *tail)), scale * images(32)
    model = model if scale == 1 else nn.Sequential(nn.Linear(8, 4, bias=False)).eval()
    student = fq.quantize(model, x[:2], [x])
    path = fq.export_torchscript(student, x[:2], tmp_path / "model.pt")
    for engine in torch.backends.quantized.supported_engines:
        monkeypatch.setattr(torch.backends.quantized, "engine", engine)
        loaded = torch.jit.load(path)
        assert snr(student, loaded, x) > snr(model, student, x) + 6, engine
        assert "quantized::linear" in str(loaded.inlined_graph)


@pytest.mark.parametrize("channels", [3, 5])
def test_no_engine_saturates_on_an_odd_number_of_channels(channels, tmp_path, monkeypatch):
    model, x = nn.Sequential(conv(channels, 16), conv(16, 4, 1)).eval(), 0.7 + 0.3 * torch.rand(32, channels, 8, 8)
    loud = torch.tensor([0.0, 1, 1, 0]).repeat(12)[
        : 9 * channels
    ]  # neighbours, but never a pair as ONNX Runtime takes them
    model[0].weight.data = 0.01 * model[0].weight.data + loud.view(3, 3, -1).movedim(-1, 0)
    student = fq.quantize(model, x[:2], [x], min_snr_db=None)
    path = fq.export_torchscript(student, x[:2], tmp_path / "model.pt")
    for engine in torch.backends.quantized.supported_engines:
        monkeypatch.setattr(torch.backends.quantized, "engine", engine)
        assert snr(student, torch.jit.load(path), x) > 50, engine
    assert str(torch.jit.load(path).inlined_graph).count("quantized::conv2d") == (2 if channels == 3 else 1)


OLDEST_RUNTIME = Path(sys.prefix, "oldest-onnxruntime")


@pytest.mark.skipif(not OLDEST_RUNTIME.exists(), reason="make test installs it")
@pytest.mark.parametrize("precision", ["w8a8", "w4a8"])
def test_a_file_runs_in_the_oldest_onnx_runtime(precision, tmp_path):
    script = """
import numpy, onnxruntime
assert onnxruntime.__version__ == "1.18.0"
numpy.save("y", onnxruntime.InferenceSession("model.onnx").run(None, {"input": numpy.load("x.npy")})[0])
"""
    model, x = (
        nn.Sequential(*gated()[:5], nn.Flatten(2), nn.LayerNorm(64), nn.Linear(64, 8), nn.GELU()).eval(),
        images(8),
    )
    file = exported(quantized(model, precision=precision), x, tmp_path)
    np.save(tmp_path / "x", x.numpy())
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env={"PYTHONPATH": OLDEST_RUNTIME}, check=True)
    assert snr(file, Net(lambda *_: [torch.from_numpy(np.load(tmp_path / "y.npy"))]), x) > 50


@pytest.mark.parametrize("export", [fq.export_onnx, fq.export_torchscript, fq.export_program])
def test_a_full_disk_is_an_export_error(export, tmp_path):
    student, limits = quantized(unit(3, 64)), resource.getrlimit(resource.RLIMIT_FSIZE)
    (path := tmp_path / "model").write_text("precious")
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN  # as Python sets it
    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, limits[1]))
    try:
        with pytest.raises(fq.ExportError, match="too large"):
            export(student, images(), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "precious"


def test_a_large_graph_has_its_own_weights_at_every_moment(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(saving, "_LARGEST_PROTOBUF", 0)
    old, new, x, path = quantized(unit(3, 64)), quantized(unit(3, 64)), images(), tmp_path / "model.onnx"
    fq.export_onnx(old, x, path)
    moments, replace = [], Path.replace

    def replace_and_look(draft, final):
        replace(draft, final)
        file = OnnxModel(onnx.load(path).SerializeToString(), optimized=tmp_path_factory.mktemp("run") / "optimized")
        moments.append([snr(student, file, x) > 50 for student in (old, new)])

    monkeypatch.setattr(Path, "replace", replace_and_look)
    fq.export_onnx(new, x, path)
    assert all(map(any, moments)) and moments[-1] == [False, True]
    assert sorted(os.listdir(tmp_path)) == ["model.onnx", "model.onnx.data"]
