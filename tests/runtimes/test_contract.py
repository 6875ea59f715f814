"""What every runtime must do. A new built-in one is tested here as soon as it is listed."""

import copy
import functools
import re
import runpy
import tokenize
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import Net, conv, images, snr
from planted_errors import spoil
from torch import nn

import fxquant as fq
from fxquant.export import Draft, ExportJob, faults
from fxquant.graph.trees import tensors_in
from fxquant.runtimes import catalog
from fxquant.testing.file_formats import FORMATS

ROOT = Path(__file__).parents[2]
OWN = runpy.run_path(str(ROOT / "examples/runtimes/tiny_integers.py"))["TINY"]
RUNTIMES = FORMATS | {"own": (OWN, OWN.runtime)}
# Each export of a package compiles C++ for most of a minute, so test_torch_files.py has its one test.
del RUNTIMES["package"]


@pytest.fixture(params=RUNTIMES)
def case(request):
    target, runtime = RUNTIMES[request.param]
    if not runtime.is_installed:
        pytest.skip(f"{runtime.package} is not installed")
    return runtime, copy.deepcopy(student_for(target))


@functools.cache
def student_for(target):
    """It starts with the layer in which errors are planted, since the search for a fault is then short."""
    torch.manual_seed(0)
    model = nn.Sequential(conv(3, 4), nn.ReLU(), nn.Flatten(), nn.Linear(256, 16)).eval()
    return fq.quantize(model, images(), images(64), target=target, solver="nearest")


def test_it_writes_loads_and_runs_a_file(case, tmp_path):
    runtime, student = case
    x = images()
    path = runtime.export(student, x, tmp_path / f"model{runtime.suffix}")
    assert list(tmp_path.iterdir()) == [path]
    run = runtime.load(path)
    in_file = Net(lambda _, x: tensors_in(run([x]))[0])
    assert snr(student, in_file, images()) > 30
    if runtime.has_dynamic_batch:
        assert snr(student, in_file, images(5)) > 30
    for shape in runtime.input_shapes(path).values():
        assert shape == [None if runtime.has_dynamic_batch else 2, 3, 8, 8]


def test_it_notices_a_planted_error_and_keeps_the_old_file(case, tmp_path, monkeypatch):
    runtime, student = case
    path = tmp_path / "model"
    spoil(monkeypatch, "0", lambda layer: layer.weight[::2].neg_())
    job = ExportJob(student, images(), free_batch=False)
    assert "differs from the student" in runtime.check(Draft(job, path, runtime.write(job, path)))

    monkeypatch.setattr(type(runtime), "check", lambda *_: "it is wrong")
    monkeypatch.setattr(faults, "_first_fault", lambda *_: None)  # The search for the op has tests of its own.
    path.write_text("precious")
    with pytest.raises(fq.ExportError, match="it is wrong"):
        runtime.export(student, images(), path, free_batch=False)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "precious"


class ThroughNumpy(nn.Module):
    def forward(self, x):
        return torch.from_numpy(x.detach().numpy().cumsum(1))


@pytest.mark.parametrize("name", RUNTIMES)
def test_it_refuses_by_name_what_no_file_can_hold(name, tmp_path):
    target, runtime = RUNTIMES[name]
    if not runtime.is_installed:
        pytest.skip(f"{runtime.package} is not installed")
    model = Net(lambda self, x: self.unusual(self.conv(x)), conv=conv(), unusual=ThroughNumpy())
    with pytest.raises((fq.ConfigError, fq.ExportError), match="`unusual`"):
        student = fq.quantize(model, images(), images(16), target=target, solver="nearest", min_snr_db=None)
        runtime.export(student, images(), tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", fq.targets.TARGETS)
def test_a_target_keeps_its_runtime_under_another_name_and_in_a_file(name, tmp_path):
    model = nn.Sequential(nn.Linear(8, 4)).eval()
    target = replace(fq.targets.TARGETS[name], name="renamed")
    student = fq.quantize(model, images(), images(8), target=target, solver="nearest", min_snr_db=None)
    loaded = fq.load(model, images(), fq.save(student, tmp_path / "student"))
    assert catalog.runtime_for(fq.targets.target_of(loaded)) is catalog.built_in(name)


@pytest.mark.parametrize("runtime", ["tensor_rt", "os", type(OWN.runtime)])
def test_an_unknown_runtime_is_refused_before_any_work(runtime):
    with pytest.raises(fq.ConfigError, match="an instance of Runtime"):
        fq.recipe(None, target=fq.Target("mine", runtime=runtime))


def test_dynamic_shapes_are_refused_where_the_file_has_none(tmp_path):
    with pytest.raises(fq.ConfigError, match="only the example's sizes"):
        fq.export_file(student_for(OWN), images(), tmp_path / "model", free_dims={"input": {2: "height"}})


MAY_NAME_A_RUNTIME = ("runtimes/", "targets/__init__.py", "exporting.py", "__init__.py", "export/onnx_runtimes/")
"""Besides the list of runtimes and the public names, old file formats and AMCT's API fix these words."""
MAY_NAME_A_RUNTIME += ("saving/format", "amct/")
MAY_NAME_A_RUNTIME += ("cli/options.py",)  # `--help` lists the targets without torch, and test_imports.py checks it.


def test_no_code_outside_a_runtimes_folder_names_it():
    names = re.compile("|".join(fq.targets.TARGETS.keys() - {"pytorch"}), re.IGNORECASE)  # All code may name PyTorch.
    found = []
    for path in (ROOT / "fxquant").rglob("*.py"):
        if not path.relative_to(ROOT / "fxquant").as_posix().startswith(MAY_NAME_A_RUNTIME):
            found += [f"{path.name}: {word}" for word in words_of(path) if names.search(word)]
    assert not found


def words_of(path):
    """Names and strings. A comment, a docstring or a message may give a runtime as the reason for something."""
    with tokenize.open(path) as file:
        for token in tokenize.generate_tokens(file.readline):
            if token.type in (tokenize.NAME, tokenize.STRING) and " " not in token.string:
                yield token.string
