import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
from helpers import Net, batches, conv, images, quantized, small_resnet, snr, unit
from torch import nn
from torch.utils import cpp_extension

import fxquant as fq


def scripted(student, example, folder):
    return torch.jit.load(fq.export_torchscript(student, example, folder / "model.pt"))


def test_both_files_run_in_a_process_that_has_only_torch(tmp_path):
    model, x = small_resnet(32), images(5)
    student = quantized(model)
    fq.export_torchscript(student, x[:1], tmp_path / "model.pt")
    fq.export_program(student, x[:1], tmp_path / "model.pt2")
    torch.save(x, tmp_path / "x")
    script = """
import sys
sys.modules.update(dict.fromkeys(["fxquant", "torchvision", "onnx", "numba"]))
import torch
x = torch.load("x")
torch.save([torch.jit.load("model.pt")(x), torch.export.load("model.pt2").module()(x)], "y")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    for y in torch.load(tmp_path / "y"):
        assert (y - student(x)).norm() < 0.3 * (model(x) - student(x)).norm()
    code = str(torch.jit.load(tmp_path / "model.pt").inlined_graph)
    assert (code.count("quantized::conv2d("), code.count("quantized::add("), "batch_norm" in code) == (5, 2, False)
    stored = torch.export.load(tmp_path / "model.pt2").state_dict.values()
    assert {weight.dtype for weight in stored if weight.dim() > 1} == {torch.int8}
    assert (tmp_path / "model.pt").stat().st_size < 0.6 * sum(p.nbytes for p in model.parameters())


@pytest.mark.parametrize(
    "options", [{"precision": "w4a4"}, {"precision": "w8a16"}, {"target": fq.Target("inputs only")}]
)
def test_other_students_match_in_torchscript(options, tmp_path):
    layers = [unit(3, 8, nn.Hardswish), unit(8, 8, nn.ReLU6, groups=8), conv(8, 8, padding_mode="reflect")]
    model = nn.Sequential(
        *layers, nn.ConvTranspose2d(8, 4, 2), nn.Flatten(2), nn.Conv1d(4, 4, 3), nn.Linear(79, 5)
    ).eval()
    student, x = quantized(model, **options), images(8)
    assert snr(student, scripted(student, x[:2], tmp_path), x) > snr(model, student, x) + 3


def bright_depthwise():
    model = nn.Sequential(conv(16, 16, groups=16), nn.ReLU(), conv(16, 16, 1)).eval()
    model[0].weight.data.uniform_(0.8, 1)
    x = torch.rand(32, 16, 8, 8)
    return model, fq.quantize(model, x, [x]), x


def test_a_depthwise_conv_does_not_saturate_in_torchscript(tmp_path):
    model, student, x = bright_depthwise()
    assert snr(student, scripted(student, x[:2], tmp_path), x) > snr(model, student, x) + 3


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        if x.sum() > 0:
            return self.up(x)
        return -self.down(x)


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.mix = Gate(), nn.Linear(8, 8)

    def forward(self, x, h):
        h = torch.tanh(self.mix(self.gate(x) + h))
        return h, h


class Loop(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.start = Cell(), nn.Linear(8, 8)

    def forward(self, xs):
        y = h = self.start(xs[0]) / self.start.out_features
        for step in range(xs.size(0)):
            y, h = self.cell(xs[step], h)
        return y, h


def test_branches_and_loops_survive_in_torchscript_and_are_refused_by_name_elsewhere(tmp_path):
    model, data = Loop().eval(), [torch.randn(5, 3, 8) for _ in range(8)]
    student = fq.quantize(model, data[0], data)
    assert fq.report(model, student, data).quantized_share == 1
    loaded = scripted(student, data[0], tmp_path)
    assert str(loaded.inlined_graph).count("quantized::linear") == 4
    assert not [name for name, tensor in loaded.state_dict().items() if tensor.dim() > 1 and tensor.is_floating_point()]
    for xs in (torch.randn(1, 2, 8).abs(), -torch.randn(9, 4, 8).abs(), torch.randn(13, 1, 8)):
        assert snr(student, loaded, xs) > snr(model, student, xs) + 3 > 20
    with pytest.raises(fq.ExportError, match=r"(?s)test_torch_files.py:\d+.*export_torchscript"):
        fq.export_program(student, data[0], tmp_path / "model.pt2")


def test_guards_sizes_and_result_types_survive(tmp_path):
    def forward(self, x):
        y = self.unit(x[:, :, 1:] if x.shape[2] % 2 else x)
        return {"whole": y, "part": y[..., : int(x.shape[3] * 0.6)]}

    student = quantized(model := Net(forward, unit=unit()))
    loaded, x = scripted(student, images(), tmp_path), images(3, size=12)
    assert loaded(x)["part"].shape == (3, 4, 12, 7) and snr(student, loaded, x) > snr(model, student, x) + 3
    with pytest.raises(torch.jit.Error, match="holds only while"):
        loaded(images(size=7))


def test_a_scripted_part_is_kept(tmp_path):
    model = nn.Sequential(
        unit(), torch.jit.script(conv(4)), torch.jit.trace(conv(4), images(channels=4)), conv(4)
    ).eval()
    student, x = quantized(model), images(4)
    assert {name for name, why in fq.report(model, student, batches()).left_float if "TorchScript" in why} == {"1", "2"}
    assert snr(student, scripted(student, x[:2], tmp_path), x) > snr(model, student, x) + 3


def test_python_that_cannot_be_scripted_is_named(tmp_path):
    model = nn.Sequential(unit(), Net(lambda self, x: x if x.sum() > 0 else -x)).eval()
    with pytest.raises(fq.ExportError, match=r"cannot hold `1`.*branches on tensor values"):
        scripted(quantized(model), images(), tmp_path)
    assert not list(tmp_path.iterdir())


def test_deit_matches(tmp_path):
    model, x = timm.create_model("deit_tiny_patch16_224", depth=2, img_size=32).eval(), images(5, size=32)
    student = fq.quantize(model, x[:2], batches(size=32))
    assert snr(student, scripted(student, x[:2], tmp_path), x) > snr(model, student, x) + 3 > 25


def gated_block(self, x):
    wide = self.depthwise(self.expand(x))
    gate = self.excite(torch.relu(self.squeeze(wide.mean((2, 3), keepdim=True)))).sigmoid()
    y = self.project(gate * wide)
    return self.head(nn.functional.max_pool2d(y - self.skip(x), 2).flatten(2).transpose(1, 2)) * y.size(1)


def gated_student():
    torch.manual_seed(0)
    layers = {
        "expand": unit(3, 8, nn.SiLU),
        "depthwise": unit(8, 8, nn.Hardswish, groups=8, padding_mode="reflect"),
        "squeeze": conv(8, 4, 1),
        "excite": conv(4, 8, 1),
        "project": conv(8, 6, 1),
        "skip": conv(3, 6),
        "head": nn.Linear(6, 5),
    }
    model, x = Net(gated_block, **layers).eval(), images(16)
    return model, fq.quantize(model, x[:2], x, min_snr_db=None), x


def resnet_student():
    return (model := small_resnet()), quantized(model), images(5)


def float_convs_with_factors():
    """Two convs that have no integer kernel, and that are each multiplied by another number."""
    convs = {"first": conv(3), "second": conv(4), "third": conv(4)}
    model = Net(lambda self, x: self.third((self.second((self.first(x) * 0.5).sin()) * 3.0).sin()), **convs)
    return model, quantized(model, overrides={"first": "float", "second": "float"}), images(5)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.parametrize("build", [resnet_student, bright_depthwise, gated_student, float_convs_with_factors])
def test_a_package_is_compiled_onto_integer_kernels(build, tmp_path):
    model, student, x = build()
    loaded = torch._inductor.aoti_load_package(str(fq.export_package(student, x[:2], tmp_path / "model.pt2")))
    assert (loaded(x) - student(x)).norm() < 0.5 * (model(x) - student(x)).norm()
    assert b"qconv_pointwise" in (tmp_path / "model.pt2").read_bytes()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_the_file_runs_from_cpp(tmp_path):
    student = quantized(small_resnet())
    fq.export_torchscript(student, images(), tmp_path / "model.pt")
    libraries, source = cpp_extension.library_paths()[0], Path(__file__).parents[2] / "examples/run_torchscript.cpp"
    flags = [*(f"-I{path}" for path in cpp_extension.include_paths()), f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
    subprocess.run(["g++", "-std=c++20", source, *flags, "-ltorch_cpu", "-lc10", "-o", tmp_path / "run"], check=True)
    printed = subprocess.check_output(
        [tmp_path / "run", tmp_path / "model.pt", "8"], env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    expected = student(torch.linspace(-2, 2, 192).view(1, 3, 8, 8))[0]
    assert [float(word) for word in printed.split()] == pytest.approx(expected.tolist(), abs=0.01)


@pytest.fixture(scope="module")
def gated():
    return gated_student()


def test_gates_run_on_integer_kernels_under_every_engine(gated, tmp_path, monkeypatch):
    model, student, x = gated
    path = fq.export_torchscript(student, x[:2], tmp_path / "model.pt")
    code = str(torch.jit.load(path).inlined_graph)
    assert "quantized::batch_norm2d" in code and "quantized::mul" in code
    assert code.count("aten::_convolution") == 1  # Only the depthwise conv runs in float, and no gain is a conv.
    for engine in {"x86", "fbgemm", "qnnpack"} & set(torch.backends.quantized.supported_engines):
        monkeypatch.setattr(torch.backends.quantized, "engine", engine)
        assert snr(student, torch.jit.load(path), x) > snr(model, student, x) + 10


def test_a_program_computes_on_codes_with_ordinary_operators(gated, tmp_path):
    model, student, x = gated
    program = torch.export.load(fq.export_program(student, x[:2], tmp_path / "model.pt2"))
    called = [str(node.target) for node in program.graph.nodes if node.op == "call_function"]
    assert all(name.startswith(("aten.", "<built-in")) for name in called)
    assert (called.count("aten.conv2d.default"), called.count("aten.div.Tensor")) == (
        6,
        1,
    )  # Only the input is divided.
    assert snr(student, program.module(), x) > snr(model, student, x) + 10
    assert (tmp_path / "model.pt2").stat().st_size < 50_000


def test_the_pytorch_target_rounds_only_the_inputs_of_layers_and_keeps_each_gate_one_operator(gated, tmp_path):
    model, _, x = gated
    student = fq.quantize(model, x[:2], x, target="pytorch", min_snr_db=None)
    program = torch.export.load(fq.export_file(student, x[:2], tmp_path / "model.pt2"))
    called = [str(node.target) for node in program.graph.nodes]
    assert called.count("aten.round_.default") <= 7
    assert (called.count("aten.silu_.default"), called.count("aten.hardswish_.default")) == (1, 1)
    assert snr(student, program.module(), x) > snr(model, student, x) + 10


def test_a_tensor_that_is_read_again_is_not_overwritten(tmp_path):
    def forward(self, x):
        shared = self.first(x)
        kept = nn.functional.silu(shared) + 1
        return self.second(kept.contiguous()), kept, shared, self.third(self.constant.contiguous())

    model, x = Net(forward, first=conv(), second=conv(4), third=conv()).eval(), images(8)
    model.register_buffer("constant", images(1))
    student = quantized(model, target="pytorch")
    loaded = torch.export.load(fq.export_program(student, x[:2], tmp_path / "model.pt2", verify=False)).module()
    for _ in range(2):
        for actual, expected in zip(loaded(x), student(x), strict=True):
            assert (actual - expected).norm() < 0.01 * expected.norm()


def test_a_view_that_is_written_to_keeps_the_layout_of_the_model(tmp_path):
    def forward(self, x):
        y = self.first(x).sin()
        y.view(len(y), -1)[:, :100] = 0
        return self.second(y)

    model, x = Net(forward, first=conv(), second=conv(4)).eval(), images(8)
    student = quantized(model)
    loaded = torch.export.load(fq.export_program(student, x[:2], tmp_path / "model.pt2", verify=False)).module()
    assert snr(student, loaded, x) > snr(model, student, x) + 10
