"""The mistakes that the author of a runtime is likely to make."""

import functools
import runpy
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis.strategies import just
from planted_errors import spoil
from torch import nn

import fxquant as fq
from fxquant.testing import check_export

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/runtimes/tiny_integers.py"))
TinyIntegers = EXAMPLE["TinyIntegers"]
X = torch.linspace(-1, 1, 512).sin().mul(9).sin().reshape(64, 8)


@functools.cache
def model():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)).eval()


def target_with(**methods):
    return replace(EXAMPLE["TINY"], runtime=type("Mine", (TinyIntegers,), methods)())


def export(folder, verify=True, **methods):
    return fq.export_file(fq.quantize(model(), X, X, target=target_with(**methods)), X, folder / "file", verify=verify)


def forgets_to_return(self, draft):
    draft.find_problem(self.name, self.load)


def compares_by_a_predicate(self, draft):
    return draft.find_problem(self.name, self.load, lambda each: torch.allclose(each.actual[0], each.expected[0]))


@pytest.mark.parametrize(
    ("check", "message"),
    [
        (forgets_to_return, "differs from the student"),
        (compares_by_a_predicate, "as text, or None"),
        (lambda self, draft: False, "as text, or None"),
    ],
)
def test_a_careless_checker_lets_no_wrong_file_through(check, message, tmp_path, monkeypatch):
    spoil(monkeypatch, "2", lambda layer: layer.weight.neg_())
    with pytest.raises(fq.Error, match=message):
        export(tmp_path, check=check)
    assert not list(tmp_path.iterdir())


def test_outputs_may_be_arrays_and_must_all_be_there(tmp_path):
    assert export(tmp_path, load=lambda _, path: lambda tensors: EXAMPLE["run_file"](path, tensors[0].numpy())).exists()
    with pytest.raises(fq.ExportError, match="0 tensors or arrays instead of 1"):
        export(tmp_path, load=lambda *_: lambda tensors: None)


def test_an_error_in_load_keeps_its_traceback_and_blames_no_op(tmp_path):
    with pytest.raises(fq.ExportError, match=r"(?s)cannot load.*typo.*the whole file may be at fault") as caught:
        export(tmp_path, load=lambda *_: {}["typo"])
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_writer_that_writes_nothing_is_an_error(tmp_path):
    with pytest.raises(fq.ExportError, match="must make a file"):
        export(tmp_path, verify=False, write=lambda *_: None)


def test_a_runtimes_attributes_are_neither_copied_nor_saved(tmp_path):
    target = target_with()
    vars(target.runtime).update(lock=threading.Lock(), key="secret-licence")
    path = fq.save(fq.quantize(model(), X, X, target=target), tmp_path / "student")
    assert b"secret-licence" not in path.read_bytes()
    loaded = fq.load(model(), X, path, extensions=[target])
    assert fq.targets.target_of(loaded).runtime is target.runtime
    assert fq.export_file(loaded, X, tmp_path / "file").exists()
    with pytest.raises(fq.CheckpointError, match="Mine` in extensions="):
        fq.load(model(), X, path)


def test_check_export_takes_a_target():
    assert check_export(just((model(), X)), formats=[EXAMPLE["TINY"]]) == {"tiny": 1}


def test_a_misspelled_option_of_a_module_is_an_error():
    pool = fq.export.ExportJob(fq.capture(nn.Sequential(nn.MaxPool1d(2)), X), X).ops()[1]
    assert pool.option("kernel_size") == 2
    with pytest.raises(fq.ConfigError, match="kernal_size"):
        pool.option("kernal_size")
