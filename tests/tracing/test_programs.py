"""A `torch.export` program is quantized as the model that it was made from is."""

from pathlib import Path

import pytest
import torch
from helpers import Net
from torch import nn
from torch.export import Dim, export

import fxquant as fq
from fxquant.cli.commands import main

ANY_BATCH = ({0: Dim("batch")},)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(inplace=True), nn.MaxPool2d(2))
        self.conv, self.fc = nn.Conv2d(8, 8, 3, padding=1), nn.Linear(8, 4)
        self.stem[1].running_mean.normal_()

    def forward(self, x):
        x = self.stem(x)
        return self.fc((self.conv(x) + x).relu().mean((2, 3)))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)

    def forward(self, tokens):
        with torch.no_grad():
            positions = torch.arange(tokens.shape[1]).sin()[:, None]
        return self.layer(self.embedding(tokens) + positions)


def images():
    return torch.randn(32, 3, 8, 8)


def tokens():
    return torch.randint(20, (32, 5))


def snr_db(expected, actual):
    return 10 * torch.log10(expected.square().sum() / (expected - actual).square().sum())


def layers_of(student):
    found = [(name, module) for name, module in student.named_modules() if isinstance(module, fq.nn.QuantLayer)]
    return sorted((name, module.norm is not None) for name, module in found)


@pytest.mark.parametrize(("build", "draw"), [(Residual, images), (Encoder, tokens)])
def test_a_program_is_quantized_like_its_model(build, draw):
    model, x = build().eval(), draw()
    program = export(model, (x[:2],), dynamic_shapes=ANY_BATCH)
    direct, student = fq.quantize(model, x[:2], x), fq.quantize(program, x[:2], x)
    assert layers_of(student) == layers_of(direct)
    assert "aten" not in student.code
    assert snr_db(model(x), student(x)) > snr_db(model(x), direct(x)) - 1
    assert fq.report(program.module(), student, x).quantized_share == fq.report(model, direct, x).quantized_share


def test_a_fixed_size_is_freed_only_for_a_batch_of_independent_samples():
    model, x = Residual().eval(), images()
    graph = fq.capture(export(model, (x[:1],)), x[:2])
    torch.testing.assert_close(graph(x), model(x))
    with pytest.raises(fq.GuardError, match=r"torch\.export program demands"):
        graph(torch.randn(2, 3, 10, 10))
    with pytest.raises(fq.DataError, match="size of 1 on axis 0"):
        fq.capture(export(nn.Softmax(0), (x[:1],)), x[:2])


def test_what_cannot_be_taken_is_refused_for_its_reason():
    x = images()
    with pytest.raises(fq.ModelError, match="train mode"):
        fq.capture(export(Residual(), (x,)), x)
    with pytest.raises(fq.ModelError, match="ONNX is only what it writes"):
        fq.quantize(Path("model.onnx"), x, x)
    with pytest.raises(fq.ModelError, match=r"torch\.export\.load"):
        fq.quantize("model.pt2", x, x)


def deciding(self, x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


def looping(self, x):
    return torch.while_loop(lambda x: x.sum() < 100, lambda x: (x + 1,), (x,))[0]


def casting(self, x):
    with torch.autocast("cpu"):
        return self.fc(x)


def counting(self, x):
    self.norm.running_mean += 1
    return self.fc(x)


def rounding(self, x):
    import torch.ao.quantization.fx._decomposed

    return self.fc(torch.ops.quantized_decomposed.quantize_per_tensor(x, 0.1, 0, -128, 127, torch.int8).float())


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (deciding, "uses `cond`"),
        (looping, "uses `while_loop`"),
        (casting, "uses `autocast`"),
        (counting, "updates its `norm.running_mean`"),
        (rounding, "already quantized"),
    ],
)
def test_a_program_that_no_graph_can_stand_for_is_refused(forward, reason):
    model, x = Net(forward, fc=nn.Linear(2, 2), norm=nn.BatchNorm1d(2)).eval(), torch.ones(2, 2)
    program = export(model, (x,))
    before = model.norm.running_mean.clone()
    with pytest.raises(fq.ModelError, match=reason):
        fq.quantize(program, x, x)
    assert torch.equal(model.norm.running_mean, before)


def test_a_fixed_batch_is_named_as_the_only_size():
    x = torch.randn(4, 3)
    graph = fq.capture(export(nn.Softmax(0), (x,)), x)
    for samples in (2, 8):
        with pytest.raises(fq.GuardError, match=r"size\(0\) == 4` is True"):
            graph(torch.randn(samples, 3))


def test_unread_positions_do_not_count_as_float_weights():
    def forward(self, x):
        return self.fc(x + self.positions(torch.arange(x.shape[1])))

    model, x = Net(forward, fc=nn.Linear(16, 16), positions=nn.Embedding(512, 16)).eval(), torch.randn(8, 4, 16)
    program = export(model, (x,))
    assert fq.report(program, fq.quantize(program, x, x), x).quantized_share == 16 / (16 + 4)


def test_the_command_takes_a_pt2_and_explains_an_onnx_file(tmp_path, capsys):
    torch.export.save(export(Residual().eval(), (images()[:1],)), tmp_path / "model.pt2")
    assert not main(["inspect", str(tmp_path / "model.pt2")])
    assert "stem.0" in capsys.readouterr().out
    assert main(["inspect", "model.onnx"])
    assert "ONNX is only what it writes" in capsys.readouterr().err


def test_the_range_of_a_dynamic_size_still_holds():
    x = torch.randn(2, 6)
    graph = fq.capture(export(nn.Tanh(), (x,), dynamic_shapes=({1: Dim("length", min=4, max=8)},)), x)
    assert graph(torch.randn(3, 8)).shape == (3, 8)
    for length in (3, 9):
        with pytest.raises(fq.GuardError):
            graph(torch.randn(2, length))
