"""No file holds a sample of the user's data, or a path of their machine."""

import pickle
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import conv, images, snr, unit
from torch import nn

import fxquant as fq

SECRET = "/home/someone/models/private"
FOLDERS = [SECRET[:14], str(Path(__file__).parents[1]), sys.prefix, sys.base_prefix, tempfile.gettempdir() + "/"]


def leaks(path, data):
    parts = [path.read_bytes()]
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            parts += map(archive.read, archive.namelist())
    needles = [*map(str.encode, FOLDERS), *(sample.flatten()[:12].numpy().tobytes() for sample in data)]
    return [needle for needle in needles if any(needle in part for part in parts)]


class Recorder:
    def __init__(self):
        self.inputs = []

    def record(self, module, args):
        self.inputs.append(args[0])
        module.last_input = args[0]


class Frozen(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = unit()

    def forward(self, x):
        with torch.no_grad():
            return self.body(x)


class Model(nn.Module):
    """It has a guard, an opaque module, hooks that keep what they see, and a note of where it came from."""

    def __init__(self):
        super().__init__()
        self.frozen, self.direct, self.config = Frozen(), conv(), SimpleNamespace(name_or_path=SECRET)
        self.direct.register_forward_pre_hook(Recorder().record)

    def forward(self, x):
        assert x.shape[2] % 2 == 0, "see /home/someone/models/notes.txt"
        return self.frozen(x) + self.direct(x)


def pickled(student, _, path):
    torch.save(student, path)


WRITERS = {
    "saved": lambda student, _, path: fq.save(student, path),
    "pickled": pickled,
    "onnx": fq.export_onnx,
    "torchscript": fq.export_torchscript,
    "program": fq.export_program,
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_student_gives_nothing_away(write, tmp_path):
    data = images(32)
    write(fq.quantize(Model().eval(), data[:2], [data]), data[:2], tmp_path / "file")
    assert not leaks(tmp_path / "file", data)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_a_package_gives_nothing_away(tmp_path):
    data = images(32)
    assert not leaks(fq.export_package(fq.quantize(Model().eval(), data[:2], [data]), data[:2], tmp_path / "f"), data)


@pytest.mark.parametrize("name", ["saved", "torchscript"])
def test_what_an_opaque_module_holds_but_does_not_compute_with_stays_out(name, tmp_path):
    model, data = Frozen().eval(), images(32)
    model.source, model.example_input_array, model.history = SECRET, data[:2].clone(), [data[2:4].clone()]
    WRITERS[name](fq.quantize(model, data[:2], [data]), data[:2], tmp_path / "file")
    assert not leaks(tmp_path / "file", data)


class Streaming(Frozen):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(3, 8, 8), persistent=False)

    def forward(self, x):
        self.last.copy_(x[-1])
        return self.body(x)


@pytest.mark.parametrize("name", ["saved", "program"])
def test_what_a_student_kept_from_its_last_call_stays_out(name, tmp_path):
    student = fq.quantize(Streaming().eval(), images(), [data := images(32)])
    student(data)
    student.get_submodule("body.0").layer.note = f"loaded from {SECRET} once"
    WRITERS[name](student, images(), tmp_path / "file")
    assert not leaks(tmp_path / "file", data)


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(256, 8), nn.Linear(8, 4)

    def forward(self, tokens, sizes):
        return self.head(self.embed(tokens.long()) * torch.linalg.inv(sizes.float()).sum())  # ones will not do


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
def test_integer_inputs_stay_out_and_the_student_is_whole_without_them(dtype, tmp_path):
    model, tokens = Bags().eval(), torch.randint(256, (16, 24), dtype=dtype)
    inputs = (tokens, torch.tensor([[2, 0], [0, 3]]))
    student = fq.quantize(model, inputs, [inputs])
    for name in ("saved", "pickled"):
        WRITERS[name](student, inputs, tmp_path / name)
        assert not leaks(tmp_path / name, tokens)
    for each in (pickle.loads(pickle.dumps(student)), fq.load(model, inputs, tmp_path / "saved")):
        assert fq.report(model, fq.distill(model, each, [inputs]), [inputs]).output_snr_db > 30
        assert snr(student, torch.jit.load(fq.export_torchscript(each, inputs, tmp_path / "model.pt")), inputs) > 50


def test_reports_and_checkpoints_give_nothing_away(tmp_path):
    model, data = Model().eval(), images(32)
    report = fq.report(model, fq.quantize(model, data[:2], [data], checkpoint=tmp_path), [data])
    assert "test_privacy.py:" in report.save(tmp_path / "report.html").read_text()
    report.save(tmp_path / "report.json")
    assert not [leak for path in tmp_path.iterdir() for leak in leaks(path, data)]


def test_a_copy_keeps_what_a_pickle_leaves_out():
    student = fq.quantize(Model().eval(), x := images(), [x])
    copied = fq.passes.Normalize()(student)
    assert copied.config.name_or_path == SECRET and torch.equal(copied.example.args[0], x)
