import logging

import pytest
import torch
import torch.nn.functional as F
from helpers import Net, conv, images
from litert_cases import CASES
from litert_files import assert_near, contents, outputs_of, student_of
from torch import nn

import fxquant as fq

micro = pytest.importorskip("tflite_micro").runtime
pytestmark = pytest.mark.runtime


def what_it_lacks(self, x):
    y = F.pad(self.a(x), (2, 1, 0, 1), mode="reflect")
    many = torch.cat([y * (number + 1) for number in range(12)], 1)
    return [F.gelu(y), y.exp(), y.repeat(1, 2, 1, 1), y[:, :1].expand_as(y), many, y[:, [2, 0]], y.amax(1)]


@pytest.mark.parametrize("precision", ["w8a8", "w8a16"])
@pytest.mark.parametrize("build", [lambda: Net(what_it_lacks, a=conv()), CASES["shuffles"], CASES["layer norm"]])
def test_what_tflite_micro_lacks_is_written_otherwise(build, precision, tmp_path):
    model, x = build(), images(16)
    student = student_of(model, x, precision, target="litert-micro", solver="nearest")
    path = fq.export_litert(student, x[:2], tmp_path / "a.tflite")
    assert not {"GELU", "EXP", "TILE"} & set(contents(path)[1])
    assert_near(model(x[:2]), outputs_of(path, x[:2], runtime="litert-micro"), 24)


def test_the_arena_is_large_enough_and_not_much_more(tmp_path, caplog):
    model = Net(lambda self, x: self.a(self.words(x)).argmax(-1), words=nn.Embedding(9, 8), a=nn.Linear(8, 5))
    x = torch.randint(9, (16, 400))
    student = student_of(model, x, target="litert-micro")
    with caplog.at_level(logging.INFO, "fxquant"):
        path = fq.export_litert(student, x[:1], tmp_path / "a.tflite", verify=False)
    size = fq.arena_bytes(path)
    assert f"an arena of {size} bytes" in caplog.text
    interpreter = micro.Interpreter.from_file(str(path), arena_size=size)
    interpreter.set_input(x[:1].int().numpy(), 0)
    interpreter.invoke()
    assert torch.equal(torch.from_numpy(interpreter.get_output(0)).long(), student(x[:1]))
    with pytest.raises(RuntimeError):
        micro.Interpreter.from_file(str(path), arena_size=size - 256)


def test_a_file_of_litert_itself_has_no_arena(tmp_path):
    path = fq.export_litert(student_of(nn.Sequential(conv()), x := images(8)), x[:1], tmp_path / "a.tflite")
    with pytest.raises(fq.ConfigError, match="records no arena"):
        fq.arena_bytes(path)


def test_what_cannot_be_written_otherwise_is_named(tmp_path):
    x = torch.randint(2, (8, 3, 4))
    with pytest.raises(fq.ConfigError, match="TFLite Micro has no `cumsum`"):
        student_of(Net(lambda self, x: self.a(x.cumsum(1).float()), a=nn.Linear(4, 2)), x, target="litert-micro")
    turning = Net(lambda self, x: [self.a(x.float()), (x > 0).transpose(1, 2)], a=nn.Linear(4, 2))
    with pytest.raises(fq.ExportError, match="TFLite Micro cannot run `transpose`"):
        fq.export_litert(student_of(turning, x, target="litert-micro"), x[:1], tmp_path / "a.tflite", verify=False)
    assert not list(tmp_path.iterdir())
