import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
import torchvision
from helpers import Net, OnnxModel, batches, conv, exported, images, norm, quantized, small_resnet, snr, unit
from torch import nn

import fxquant as fq

FLOAT_KERNELS = {"Conv", "FusedConv", "Gemm", "MatMul", "Add", "Mul", "Relu", "Clip", "Sigmoid", "BatchNormalization"}


def test_a_resnet_runs_on_integer_kernels_with_a_free_batch(tmp_path):
    model = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], 10)
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(128, 10)
    student = fq.quantize(model.eval(), images(1, 32), batches(size=32))
    file = exported(student, images(1, 32), tmp_path)
    kernels = file.kernels()
    assert (kernels["QLinearConv"], kernels["QLinearAdd"], kernels["QGemm"], kernels["QuantizeLinear"]) == (6, 2, 1, 1)
    assert not FLOAT_KERNELS & kernels.keys()
    assert file.session.get_inputs()[0].shape == ["batch", 3, 32, 32]
    x = images(5, 32)
    assert snr(student, file, x) > snr(model, student, x) + 10
    content = (tmp_path / "model.onnx").read_bytes()
    onnx.checker.check_model(onnx.load_from_string(content), full_check=True)
    assert len(content) < 0.3 * 4 * sum(p.numel() for p in model.parameters()) and b".py" not in content


def squeeze_excite(gate):
    def forward(self, x):
        return x * self.gate(self.expand(self.reduce(x.mean((2, 3), keepdim=True)).relu()))

    return Net(forward, reduce=conv(8, 4, 1), expand=conv(4, 8, 1), gate=gate())


@pytest.mark.parametrize(
    ("act", "gate"), [(nn.ReLU6, nn.Sigmoid), (nn.SiLU, nn.Sigmoid), (nn.Hardswish, nn.Hardsigmoid)]
)
def test_a_mobile_block_stays_on_integers(act, gate, tmp_path):
    model = nn.Sequential(unit(3, 8, act), unit(8, 8, act, groups=8), squeeze_excite(gate), conv(8, 4, 1)).eval()
    student, x = quantized(model), images(16)
    file = exported(student, x, tmp_path)
    assert not FLOAT_KERNELS & file.kernels().keys() and file.kernels()["QuantizeLinear"] == 1
    assert snr(student, file, x) > snr(model, student, x) + 10 > 35


def saturating_student():
    """Large inputs meet large weights of one sign, in dense, grouped and Linear layers."""
    model = nn.Sequential(conv(4, 8), nn.ReLU(), conv(8, 8, groups=2), nn.ReLU(), nn.Flatten(), nn.Linear(512, 16))
    for layer in (model[0], model[2], model[5]):
        layer.weight.data.uniform_(0.8, 1.0).div_(layer.weight[0].numel())
    x = torch.rand(32, 4, 8, 8) * 0.2 + 0.8
    return model.eval(), x


RUN = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
numpy.save(sys.argv[3], session.run(None, {"input": numpy.load(sys.argv[2])})[0])
"""


@pytest.mark.skipif(not shutil.which("valgrind"), reason="valgrind is what hides VNNI")
def test_the_answers_are_the_same_without_vnni(tmp_path):
    model, x = saturating_student()
    student = fq.quantize(model, x, [x])
    file = exported(student, x, tmp_path)
    np.save(tmp_path / "x.npy", x.numpy())
    command = ["valgrind", "-q", "--tool=none", sys.executable, "-c", RUN, "model.onnx", "x.npy", "y.npy"]
    subprocess.run(command, cwd=tmp_path, check=True)
    without_vnni = torch.from_numpy(np.load(tmp_path / "y.npy"))
    torch.testing.assert_close(without_vnni, file(x)[0])
    torch.testing.assert_close(
        without_vnni, OnnxModel(tmp_path / "model.onnx", optimize=False)(x)[0], atol=1e-5, rtol=1e-5
    )


@pytest.mark.parametrize("precision", ["w4a8", "w2a4", "w7a5", "w8a16"])
def test_other_widths_are_written_as_simulated(precision, tmp_path):
    model, x = small_resnet(), 2 * images(16)
    student = quantized(model, precision=precision)
    file = exported(student, x, tmp_path)
    assert snr(student, file, x) > snr(model, student, x) + 10
    stored = onnx.load(tmp_path / "model.onnx").graph.initializer
    planes = [8 * len(tensor.raw_data) / (8 * 8 * 9) for tensor in stored if tensor.name.endswith(".planes")]
    assert planes == [int(precision[1])] * 4 or (precision, planes) == ("w8a16", [])
    assert file.kernels()["QLinearConv"] == (0 if precision == "w8a16" else 5)


def test_a_trained_student_exports_as_it_now_is_and_is_left_alone(tmp_path):
    student, x = quantized(small_resnet()).train(), images(16)
    optimizer = torch.optim.Adam(student.parameters(), 1e-2)
    student(x).square().mean().backward()
    optimizer.step()
    file = exported(student, x, tmp_path)
    assert student.training and isinstance(student.get_submodule("0.1"), nn.BatchNorm2d)
    assert snr(student.eval(), file, x) > 50


def test_float_layers_and_float_graphs_are_folded_too(tmp_path):
    model = small_resnet()
    for graph in (quantized(model, overrides={"1": "float"}), fq.capture(model, images())):
        assert snr(graph, exported(graph, images(), tmp_path), images(3)) > 45
        assert "BatchNormalization" not in {node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node}


class TwoWays(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = conv(), nn.Linear(4, 2)

    def forward(self, image, gain, normalize=False):
        y = self.conv(image)
        y[:, :2] *= gain[:, None, None, None]
        return {"map": y, "rest": [self.fc(y.movedim(1, -1)), y.mean((2, 3)).argmax(1)]}


def test_inputs_and_outputs_are_flattened_named_and_freed(tmp_path):
    def inputs(batch, size):
        return {"image": images(batch, size), "gain": torch.rand(batch)}

    student = fq.quantize(TwoWays().eval(), inputs(2, 8), [inputs(8, 8), inputs(8, 6)])
    options = {"output_names": ["map", "scores", "best"], "free_dims": {"image": {2: "height", -1: "width"}}}
    file = exported(student, inputs(2, 8), tmp_path, **options)
    assert {i.name: i.shape for i in file.session.get_inputs()} == {
        "image": ["batch", 3, "height", "width"],
        "gain": ["batch"],
    }
    assert [output.name for output in file.session.get_outputs()] == options["output_names"]
    assert snr(student, file, inputs(3, 11)) > 50
    with pytest.raises(fq.ConfigError, match="3 different names"):
        exported(student, inputs(2, 8), tmp_path, output_names=["one"])
    with pytest.raises(fq.ConfigError, match=r"\['image', 'gain'\]"):
        exported(student, inputs(2, 8), tmp_path, free_dims={"picture": {2: "height"}})


def test_inputs_share_one_batch_size(tmp_path):
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True).eval()  # it compares the two batch sizes
    example, other = ((torch.randn(batch, 5, 8), torch.randn(batch, 4, 8)) for batch in (2, 6))
    student = fq.quantize(model, example, [other])
    assert fq.report(model, student, [other]).quantized_share == 1
    assert snr(student, exported(student, example, tmp_path), other) > snr(model, student, other) > 25


def test_a_model_that_squeezes_away_a_batch_of_one(tmp_path):
    def forward(self, x):
        return self.fc(self.unit(x).mean((2, 3), keepdim=True).squeeze())

    model, x = Net(forward, unit=unit(), fc=nn.Linear(4, 3)), images(4)
    student = fq.quantize(model, x[:1], batches(8, 1) + batches())
    assert snr(student, exported(student, x[:1], tmp_path), x) > snr(model, student, x) > 25


def test_a_guarded_dimension_is_fixed_and_cannot_be_freed(tmp_path):
    student = quantized(Net(lambda self, x: self.conv(F.pad(x, (0, 1)) if x.size(3) % 2 else x), conv=conv()))
    assert exported(student, images(), tmp_path).session.get_inputs()[0].shape == ["batch", 3, 8, 8]
    with pytest.raises(fq.ExportError, match=r"no guards.*x.size\(3\) % 2"):
        exported(student, images(), tmp_path, free_dims={"x": {3: "width"}})


def accumulates(self, x):
    self.total = getattr(self, "total", 0) + self.conv(x).mean().detach()
    return self.conv(x) + self.total


REFUSED = {
    r"test_export.py:\d+.*x.sum\(\) > 0": lambda self, x: self.conv(x) if x.sum() > 0 else -self.conv(x),
    r"test_export.py:\d+.*for row in x": lambda self, x: torch.cat([self.conv(row[None]) for row in x]),
    r"test_export.py:\d+.*== 1": lambda self, x: self.conv(x) * (5 if x.size(0) == 1 else 1),
    r"no guards.*> 64": lambda self, x: self.conv(x) * (5 if x.size(0) > 64 else 1),
    "earlier calls": accumulates,
}


@pytest.mark.parametrize(("cause", "function"), REFUSED.items())
def test_one_side_of_a_branch_is_never_frozen(cause, function, tmp_path):
    student = quantized(nn.Sequential(Net(function, conv=conv())))
    with pytest.raises(fq.ExportError, match=cause):
        fq.export_onnx(student, images(), tmp_path / "model.onnx", verify=False)
    assert not list(tmp_path.iterdir())


def test_a_loop_exports_with_a_fixed_batch_and_opaque_code_without_branches_exports(tmp_path):
    looping = Net(lambda self, x: torch.cat([self.conv(row[None]) for row in x]), conv=conv())
    frozen = Net(torch.no_grad()(lambda self, x: self.body(x)), body=unit())
    student = quantized(nn.Sequential(looping, norm(4)).eval())
    assert snr(student, exported(student, images(), tmp_path, free_batch=False), images()) > 50
    student = quantized(frozen)
    assert fq.opaque_modules(student) and snr(student, exported(student, images(), tmp_path), images(3)) > 50


def test_numbers_read_from_weights_and_watching_hooks_do_not_stop_an_export(tmp_path):
    model = Net(
        lambda self, x: self.conv(x) * self.gain.item() if self.gain > 0 else x, conv=conv(), gain=torch.tensor(2.0)
    )
    model.conv.register_forward_hook(lambda _, args, y: [y.tolist(), None][1])
    student = quantized(model)
    assert snr(student, exported(student, images(), tmp_path), images(3)) > 50


def test_bad_exports_name_their_cause(tmp_path):
    student = quantized(unit())
    (tmp_path / "file").touch()
    for path, cause in {"missing/m.onnx": "No such file", "file/m.onnx": "Not a directory", ".": "folder"}.items():
        with pytest.raises(fq.ExportError, match=cause):
            fq.export_onnx(student, images(), tmp_path / path)
    with pytest.raises(fq.DataError, match="does not run on example_inputs"):
        fq.export_onnx(student, images(channels=5), tmp_path / "m.onnx")
    with pytest.raises(fq.ModelError, match="result of quantize"):
        fq.export_onnx(unit(), images(), tmp_path / "m.onnx")
    student.get_submodule("0").weight.data[0] = torch.nan
    with pytest.raises(fq.ExportError, match="diverged"):
        fq.export_onnx(student, images(), tmp_path / "m.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize("tokens", [lambda y: y.flatten(2).transpose(1, 2), lambda y: y], ids=["moved", "direct"])
def test_a_linear_reads_a_convs_integers_as_they_are(tokens, tmp_path):
    model = Net(lambda self, x: self.mix(tokens(self.unit(x))), unit=unit(3, 8), mix=nn.Linear(8, 4))
    model.unit[1].weight.data *= torch.logspace(-2, 0, 8)
    student, x = quantized(model, min_snr_db=None), images(8)
    file = exported(student, x, tmp_path)
    assert snr(student, file, x) > snr(model, student, x) + 10 and file.kernels()["QLinearConv"] == 1
