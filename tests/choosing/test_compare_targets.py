"""Most cases use a runtime that keeps its student in memory, since a real export takes seconds."""

import math
import time
import warnings
from dataclasses import replace
from pathlib import Path

import onnxruntime
import pytest
import torch
from torch import nn

import fxquant as fq
from fxquant.graph.trees import fingerprint
from fxquant.running.batches import Batches
from fxquant.runtimes import timing

X = torch.randn(64, 3, 6, 6, generator=torch.Generator().manual_seed(0))


class InMemory(fq.Runtime):
    suffix = ".bin"

    def __init__(self, change=lambda y: y, seconds=0.0):
        self.change, self.seconds, self.seen = change, seconds, []

    def write(self, job, path):
        self.student = job.model
        path.write_text(fingerprint(job.model.state_dict().values()))

    def check(self, draft):
        return None

    def load(self, path):
        def run(tensors):
            time.sleep(self.seconds)
            self.seen.append(tensors[0])
            return self.change(self.student(*tensors))

        return run


def target(name, runtime=None, **settings):
    return fq.Target(name, runtime=runtime or InMemory(), **settings)


def net(*last):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1), *last).eval()


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.fixture(autouse=True)
def one_run_in_each_turn(monkeypatch):
    monkeypatch.setattr(timing, "_SECONDS_PER_TURN", 0)


def test_a_real_file_is_scored_in_its_runtime_and_timed_beside_float(tmp_path):
    model = net().train()
    rows = fq.compare_targets(model, X[:1], iter(X.split(8)), tmp_path / "new/files", targets="onnxruntime")
    (row,) = rows
    (actual,) = onnxruntime.InferenceSession(row.path).run(None, {"input": X[:1].numpy()})
    assert torch.allclose(torch.from_numpy(actual), model(X[:1]), atol=0.03) and model.training
    assert rows.best is row and 30 < row.snr_db < 60 and row.bytes == row.path.stat().st_size and row.milliseconds > 0
    assert rows.float_milliseconds.keys() == {"PyTorch", "ONNX Runtime"} and "float, in ONNX Runtime" in repr(rows)
    assert names_in(row.path.parent) == ["onnxruntime.onnx"]


def test_a_fast_file_that_is_ruined_or_poor_is_not_the_best(tmp_path):
    targets = [
        target("ruined", InMemory(lambda y: y * math.nan)),
        target("good", InMemory(seconds=0.03)),
        target("poor", InMemory(lambda y: y * 1.2)),
    ]
    rows = fq.compare_targets(net(), X[:1], iter(X.split(8)), tmp_path, targets=targets)
    assert [(row.target, row.verdict) for row in rows] == [(name, name) for name in ("poor", "good", "ruined")]
    assert rows.best.target == "good" and "poor: poor, since" in str(rows)
    rows.remove(rows.best)
    assert rows.best.target == "poor" and "No file is good" in str(rows)
    rows.remove(rows.best)
    assert rows.best is None and "all are ruined" in str(rows)


def test_each_student_is_the_one_that_quantize_makes_and_is_scored_on_held_out_samples(tmp_path):
    first, second = target("first", quantizes_conv_outputs=True), target("second")
    rows = fq.compare_targets(net(), X[:3], iter(X.split(8)), tmp_path, targets=[first, second], precision="w6a8")
    scored = torch.cat(second.runtime.seen[:3]).unique(dim=0)
    assert len(scored) == 8 and "scored on 8 samples that the files were not quantized on" in rows.method
    assert "the scores are rough" in rows.method
    data = Batches(X.split(8))
    alone = fq.quantize(net(), X[:3], data, "w6a8", second)
    assert torch.equal(alone(X), second.runtime.student(X))
    held_out = torch.cat([data.calls(alone)[index].args[0] for index in data.held_out(alone)])
    assert torch.equal(scored, held_out.unique(dim=0))


class NotInstalled(InMemory):
    package = "no_such_runtime"


def test_a_target_that_fails_leaves_its_reason_and_no_file(tmp_path):
    targets = [
        target("refuses", allows_float=False),
        target("crashes", InMemory(lambda y: 1 / 0)),
        target("absent", NotInstalled()),
        "tensorrt",
        target("my/runtime"),
    ]
    rows = fq.compare_targets(net(nn.Softplus()), X[:1], X, tmp_path, targets=targets)
    assert names_in(tmp_path) == ["my_runtime.bin"] and [row.target for row in rows] == ["my/runtime"]
    reasons = {"refuses": "no float op", "crashes": "ZeroDivision", "absent": "pip install", "tensorrt": "the device"}
    assert all(words in rows.left_out[name] and words in str(rows) for name, words in reasons.items())
    with pytest.raises(fq.ExportError, match=r"(?s)no target has a file.*absent.*refuses"):
        fq.compare_targets(net(nn.Softplus()), X[:1], X, tmp_path / "none", targets=targets[:3:2])
    assert names_in(tmp_path) == ["my_runtime.bin"]


def test_no_file_is_replaced_and_an_equal_file_is_not_written_twice(tmp_path):
    (tmp_path / "own.bin").write_text("the user's")
    paths = [fq.compare_targets(net(), X[:1], X, tmp_path, targets=target("own"))[0].path for _ in range(2)]
    assert paths == [tmp_path / "own-2.bin"] * 2 and names_in(tmp_path) == ["own-2.bin", "own.bin"]
    assert (tmp_path / "own.bin").read_text() == "the user's"


class Argmax(nn.Module):
    def forward(self, x):
        return x.argmax(1)


def test_the_answers_of_a_file_that_decides_are_judged(tmp_path):
    targets = [target("wrong", InMemory(lambda y: (y + 1) % 4)), target("right")]
    rows = fq.compare_targets(net(Argmax()), X[:1], X, tmp_path, targets=targets)
    assert [row.verdict for row in rows] == ["good", "ruined"] and rows[0].snr_db > 20


def test_a_warning_names_its_targets(tmp_path):
    def grumble(graph):
        warnings.warn("it is late", fq.AccuracyWarning, stacklevel=1)

    with pytest.warns(fq.AccuracyWarning, match="for a, b: it is late") as caught:
        fq.compare_targets(net(), X[:1], X, tmp_path, targets=[target("a"), target("b")], passes=iter([grumble]))
    assert len(caught) == 1 and caught[0].filename == __file__


def test_a_file_is_not_called_good_on_the_one_sample_that_it_was_fitted_to(tmp_path):
    runtime = InMemory()
    runtime.channels_last = True
    rows = fq.compare_targets(net(), X[:1], X[:1], tmp_path, targets=target("own", runtime))
    assert rows.best.verdict == "none" and "Give more data" in str(rows) and rows.best.input_shapes == ((1, 6, 6, 3),)


def test_samples_of_other_sizes_are_passed_over(tmp_path):
    own = target("own")
    fq.compare_targets(net(), X[:1], [X[:32], X[32:, :, :5]], tmp_path, targets=own)
    assert {x.shape for x in own.runtime.seen} == {X[:1].shape}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": None}, "needs data"),
        ({"data": X[:, :, :5]}, "no batch of the data has those"),
        ({"folder": __file__}, "it is a file"),
        ({"targets": []}, "targets is empty"),
        ({"targets": ["tflite"]}, "unknown target"),
        ({"targets": ["qnn", replace(fq.targets.QNN)]}, "twice"),
        ({"targets": "litert", "free_dims": {"input": {2: "height"}}}, "only the example's sizes"),
        ({"target": "litert"}, "no option 'target'.*'targets'"),
        ({"threads": 0}, "threads must be"),
        ({"precision": "int9"}, "int9"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, tmp_path):
    usual = {"data": X, "folder": tmp_path / "files", "targets": target("own")}
    with pytest.raises(fq.Error, match=message):
        fq.compare_targets(net(), X[:1], **usual | arguments)
    assert not names_in(tmp_path)
