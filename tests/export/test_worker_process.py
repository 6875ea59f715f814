"""One worker serves all exports, so each file must be loaded as the caller would load it at that moment."""

import os
import sys

import pytest
import torch
from torch import nn

import fxquant as fq
from fxquant.export import isolation
from fxquant.runtimes import catalog

LOADERS = """
import importlib, os

def state():
    seen = os.getcwd(), os.environ.get("FXQUANT_TEST_SETTING")
    return lambda: seen

def folder_when_run():
    return lambda: os.path.isdir(os.getcwd())

def module(name):
    found = importlib.import_module(name)
    return lambda: found.VALUE

def text_or_crash(path):
    text = open(path).read()
    return lambda crashes: os._exit(1) if crashes else text
"""


@pytest.fixture
def loaders(tmp_path):
    path = tmp_path / "loaders.py"
    path.write_text(LOADERS)
    namespace = {}
    exec(compile(LOADERS, path, "exec"), namespace)
    return namespace


def enter(folder, monkeypatch):
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


def test_a_relative_path_names_the_file_in_the_present_folder(tmp_path, monkeypatch):
    x = torch.ones(1, 2)
    for name in ("first", "second"):
        enter(tmp_path / name, monkeypatch)
        model = nn.Sequential(nn.Linear(2, 2)).eval()
        fq.export_onnx(fq.capture(model, x), x, "m.onnx")
        (y,) = catalog.built_in("onnxruntime").load("m.onnx")([x])
        torch.testing.assert_close(y, model(x))


def test_a_loader_sees_the_present_folder_environment_and_modules(loaders, tmp_path, monkeypatch):
    monkeypatch.setenv("FXQUANT_TEST_SETTING", "on")
    assert isolation.start(loaders["state"])() == (os.getcwd(), "on")

    folder = enter(tmp_path / "later", monkeypatch)
    monkeypatch.delenv("FXQUANT_TEST_SETTING")
    (folder / "installed_later.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(folder)
    assert isolation.start(loaders["state"])() == (str(folder.resolve()), None)
    assert isolation.start(loaders["module"], "installed_later")() == 7


def test_after_a_crash_a_file_is_loaded_from_the_same_folder(loaders, tmp_path, monkeypatch):
    (enter(tmp_path / "first", monkeypatch) / "file").write_text("first")
    run = isolation.start(loaders["text_or_crash"], "file")
    (enter(tmp_path / "second", monkeypatch) / "file").write_text("second")
    with pytest.raises(isolation.Crash):
        run(True)
    assert run(False) == "first"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not delete a working directory")
def test_the_working_directory_may_be_deleted(loaders, tmp_path, monkeypatch):
    folder = enter(tmp_path / "deleted", monkeypatch)
    monkeypatch.syspath_prepend("")
    run = isolation.start(loaders["folder_when_run"])
    folder.rmdir()
    assert run()

    (tmp_path / "file").write_text("text")
    other = isolation.start(loaders["text_or_crash"], tmp_path / "file")
    with pytest.raises(isolation.Crash):
        other(True)
    assert other(False) == "text"  # A new worker has started.
