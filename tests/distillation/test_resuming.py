import functools
import logging
import random
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from helpers import batches, conv, images, small_resnet, unit
from torch import nn

import fxquant as fq
from fxquant.distillation import resume
from fxquant.distillation.solving import LayerProblem
from fxquant.distillation.trainer import Trainer
from fxquant.passes import Distill

pytestmark = pytest.mark.slow


def resumable(folder):
    torch.manual_seed(0)
    model, data = small_resnet(), batches()
    return Distill(data, "thorough", steps=8, checkpoint=folder)(fq.quantize(model, images(), data, "w3a4"))


def assert_same(left, right):
    torch.testing.assert_close(left.state_dict(), right.state_dict(), rtol=0, atol=0)


def contents(folder):
    return {path: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def lines(caplog):
    return lambda: [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


@pytest.fixture
def solved(monkeypatch):
    layers, solve = [], LayerProblem.solve
    monkeypatch.setattr(LayerProblem, "solve", lambda layer, *rest: layers.append(layer) or solve(layer, *rest))
    return layers


@pytest.fixture
def run(tmp_path):
    model, data = nn.Sequential(unit(), unit(4), conv(4)).eval(), batches()
    return lambda **options: fq.quantize(model, data[0], **{"data": data, "checkpoint": tmp_path} | options)


def test_a_killed_distillation_goes_on_to_the_same_result(tmp_path, monkeypatch, lines):
    script = """
import os, signal, sys, torch, test_resuming
from pathlib import Path
torch.set_num_threads(1)
replace = Path.replace
def die_while_writing(self, target):
    if "block1-trained" in self.name:
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(self, target)
Path.replace = die_while_writing
test_resuming.resumable(sys.argv[1])
"""
    killed = subprocess.run([sys.executable, "-c", script, tmp_path], cwd=Path(__file__).parent)
    assert killed.returncode == -signal.SIGKILL
    trained, train = [], Trainer.train
    monkeypatch.setattr(Trainer, "train", lambda *args, **options: trained.append(0) or train(*args, **options))
    assert_same(resumable(tmp_path), resumable(None))
    assert len(trained) == 2 + 3  # all but one, and then three blocks
    assert not list(tmp_path.glob(".*")) and not lines()


@pytest.mark.parametrize(("cause", "change"), {"data": {"data": batches()}, "student": {"precision": "w4a8"}}.items())
def test_stages_of_another_run_are_left_alone(cause, change, run, tmp_path, lines, solved):
    first, before = run(), contents(tmp_path)
    assert_same(run(**change), run(**change, checkpoint=None))
    (line,) = lines()
    assert cause in line and "loss" not in line and before.items() < contents(tmp_path).items()
    solved.clear()
    assert_same(run(), first)
    assert not solved and len(lines()) == 1


def test_stages_of_another_release_are_left_alone(run, tmp_path, monkeypatch, lines, solved):
    (tmp_path / "settings.json").write_text('{"version": 1}')
    safetensors.torch.save_file({"0.base_steps": torch.ones(4)}, tmp_path / "graph0-fast-_0_0.safetensors")
    before = contents(tmp_path)
    run()
    monkeypatch.setattr(resume, "own_code", list)
    run()
    assert len(solved) == 6 and before.items() < contents(tmp_path).items()
    assert ["another release" in line for line in lines()] == [True, True]


def test_only_a_damaged_stage_is_computed_again(run, tmp_path, lines, solved):
    first, path = run(), min(tmp_path.iterdir())
    damaged = bytearray(path.read_bytes())
    damaged[-5] ^= 1
    path.write_bytes(damaged)
    for _ in range(2):
        assert_same(run(), first)
    (line,) = lines()
    assert len(solved) == 3 + 1 and "damaged" in line and path.read_bytes() == damaged


def huber(delta):
    return lambda ours, theirs: F.huber_loss(ours, theirs, delta=delta)


def steeper(by):
    return lambda a, b: F.mse_loss(a, b) + by * (F.l1_loss(a, b) - F.l1_loss(a, b).detach())


@pytest.mark.parametrize(
    "losses",
    [
        (huber(1.0), huber(1e-3)),
        (nn.HuberLoss(delta=1.0), nn.HuberLoss(delta=1e-3)),
        (functools.partial(F.huber_loss, delta=1.0), functools.partial(F.huber_loss, delta=1e-3)),
        (steeper(0), steeper(5)),  # the same values
    ],
)
def test_a_stage_belongs_to_its_loss(losses, run, tmp_path, lines):
    student, data = run(precision="w3a8", checkpoint=None), batches()
    *_, found = (Distill(data, "thorough", loss=loss, steps=4, checkpoint=tmp_path)(student) for loss in losses)
    assert_same(found, Distill(data, "thorough", loss=losses[1], steps=4)(student))
    (line,) = lines()
    assert "in loss;" in line


def test_a_loader_that_augments_resumes(run, solved):
    x = images(32)
    for seed in (1, 2):
        random.seed(seed), np.random.seed(seed)
        run(data=(sample * random.uniform(0.5, 1) + np.random.rand() for sample in x.split(4)))
    assert len(solved) == 3 and random.random() == random.Random(2).random()


def test_a_folder_that_cannot_be_used_is_named_at_once_and_one_that_fills_up_stops_nothing(
    run, tmp_path, monkeypatch, lines, solved
):
    def fail(*_):
        raise OSError(28, "No space left on device")

    (tmp_path / "file").touch()
    with pytest.raises(fq.CheckpointError, match="cannot use the checkpoint folder"):
        run(checkpoint=tmp_path / "file")
    assert not solved
    monkeypatch.setattr(Path, "write_bytes", fail)
    assert_same(run(), run(checkpoint=None))
    (line,) = lines()
    assert "No space left" in line
