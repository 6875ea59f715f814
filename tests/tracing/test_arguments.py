"""Arguments that are not tensors: which of them get a guard, and what a file keeps of them."""

import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Pair, snr
from torch import nn

import fxquant as fq
from fxquant.graph.arguments import unread_places
from fxquant.graph.calls import Call
from fxquant.saving import format4

NAME, NUMBER = "patient_Roe", 77123456


def rows(count=16):
    return torch.randn(count, 8)


def head():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))


def content(path):
    if not zipfile.is_zipfile(path):
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist()))


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (lambda x, metas: x, [()]),
        (lambda x, metas: (x, metas), [()]),
        (lambda x, metas: x * len(metas), [(0,), (1,)]),
        (lambda x, metas: x * metas[1]["gain"], [(0, 0), (1, 0)]),
        (lambda x, metas: x * metas[0]["gain"] if isinstance(metas[0]["gain"], float) else x, [(0, 0), (1, 0)]),
        (lambda x, metas: -x if metas[0]["file"] == "c" else x, [(0, 1), (1, 1)]),
        (lambda x, metas: torch.einsum(metas[0]["file"], x), [(0, 1), (1, 1)]),
    ],
)
def test_what_a_model_does_not_read_is_found(use, expected):
    call = Call((rows(), [{"file": "ab->ab", "gain": 1.0}, {"file": "b", "gain": 1.0}]))
    found = unread_places(Pair(lambda _, x, metas: use(x, metas)), call)
    assert [place[2:] for place in found] == expected


def test_what_the_model_ignores_may_vary_and_needs_no_python():
    def metas(index):
        return [{"file": Path(f"/scans/{index}.png"), "box": np.ones(index), "gain": 2.0}]

    model = Pair(lambda self, x, metas: self.head(x) * metas[0]["gain"], head=head())
    data = [(rows(), metas(index)) for index in range(1, 5)]
    student = fq.quantize(model, data[0], data)
    assert not fq.opaque_modules(student) and snr(model, student, (rows(), metas(9))) > 30
    for other in ([metas(9)[0] | {"gain": 3.0}], [metas(9)[0] | {"file": None}]):
        with pytest.raises(fq.GuardError):
            student(rows(), other)


def test_what_only_train_mode_reads_keeps_its_guard_there():
    model = Pair(lambda self, x, rate: self.head(x) * (rate if self.training else 1.0), head=head())
    graph = fq.capture(model, (x := rows(), 0.5))
    assert torch.equal(graph.train()(x, 0.5), model.train()(x, 0.5))
    with pytest.raises(fq.GuardError):
        graph(x, 0.25)


@pytest.mark.parametrize(
    ("make", "read"),
    [(float, lambda t: t), (np.float32, lambda t: t), (lambda t: {"steps": [t]}, lambda t: t["steps"][0])],
)
def test_a_student_is_right_for_each_number_in_its_data(make, read):
    model = Pair(lambda self, x, t: self.last(self.first(x) * read(t)), first=nn.Linear(8, 8), last=head())
    data = [(rows(), make(t)) for t in (1, 1, 2, 4, 8, 8, 1, 3)]
    student = fq.quantize(model, data[0], data)
    assert all(snr(model, student, batch) > 18 for batch in data), [snr(model, student, batch) for batch in data]


def test_a_number_that_the_student_was_not_made_for_is_named():
    model = Pair(lambda self, x, t: self.head(x * t), head=head())
    student = fq.quantize(model, (rows(), 1.0), [rows()])
    with pytest.raises(fq.DataError, match=r"`y` is 2\.0"):
        fq.report(model, student, [(rows(), 1.0), (rows(), 2.0)])
    with pytest.raises(fq.DataError, match="DataLoader"):
        fq.quantize(model, (rows(), 1.0), [(rows(), torch.arange(16.0))])


MODELS = {
    "ignored": lambda self, x, y: self.head(x),
    "read": lambda self, x, y: self.head(x) * (2 if y[0].startswith("patient") else 1),
    "returned": lambda self, x, y: (self.head(x), y),
    "read and returned": lambda self, x, y: (self.head(x) * len(y[0]), y[0]),
    "handed on": lambda self, x, y: self.head(self.python(x, y)),
    "opaque": lambda self, x, y: self.head(x) * len(y[0]) if x.max() < 99 else x,
}
WRITERS = {
    "saved": lambda student, _, path: fq.save(student, path),
    "pickled": lambda student, _, path: path.write_bytes(pickle.dumps(student)),
    "torchscript": fq.export_torchscript,
    "onnx": fq.export_onnx,
    "program": fq.export_program,
}


class Python(nn.Module):
    def forward(self, x, _):
        return x if x.max() < 99 else -x


class Named(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case, self.head, self.python = case, head(), Python()

    def forward(self, x, y):
        return MODELS[self.case](self, x, y)


@pytest.mark.parametrize("case", MODELS)
def test_no_file_holds_a_string_or_an_unread_number(case, tmp_path):
    model, example = Named(case).eval(), (rows(), (NAME, NUMBER))
    student = fq.quantize(model, example, [example])
    names = list(WRITERS)[: {"read": 5, "handed on": 2, "opaque": 2}.get(case, 3)]
    for name in names:
        WRITERS[name](student, example, tmp_path / name)
        secrets = (NAME.encode(), str(NUMBER).encode(), NUMBER.to_bytes(4, "little"))
        assert not [secret for secret in secrets if secret in content(tmp_path / name)], name
    others = [fq.load(model, example, tmp_path / "saved"), pickle.loads((tmp_path / "pickled").read_bytes())]
    others += [torch.jit.load(tmp_path / "torchscript")] if "torchscript" in names else []
    another = (example[0], ("patient_Doé", 5))
    for other in others:
        assert snr(student, other, example) > 50
        if case.startswith("read"):
            with pytest.raises((fq.GuardError, torch.jit.Error), match="captured"):
                other(*another)
        else:
            assert snr(model, other, another) > 30 and (case != "returned" or other(*another)[1] == another[1])


def test_a_pickled_student_asks_for_the_strings_that_it_no_longer_has():
    model, example = Named("read").eval(), (rows(), (NAME, NUMBER))
    student = pickle.loads(pickle.dumps(fq.quantize(model, example, [example])))
    assert fq.report(model, student, [example]).output_snr_db > 20
    with pytest.raises(fq.DataError, match="keeps no strings"):
        fq.report(model, student, [rows()])


def test_a_guard_of_an_older_format_takes_the_same_values():
    value = {"mode": "it's", "on": torch.device("cpu"), "kind": int, "names": ["a<b", "", "c>\\d"]}
    written = """{mode: "it's", on: device(type='cpu'), kind: <class 'int'>, names: ['a<b', '', 'c>\\\\d']}"""
    format4.upgrade([{"graph": [["name", "call_function", "fxquant.unpack", args := [None, written, "x"]]]}])
    assert fq.graph.nodes.unpack(value, *args[1:]) == []
