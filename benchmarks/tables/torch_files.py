"""A student in eval mode and its three kinds of torch file, beside the float model, at batch 1 on one thread."""

from functools import partial
from pathlib import Path

import torch

import fxquant as fq
from benchmarks.bench import Bench, Table
from benchmarks.measures import in_turns
from benchmarks.subjects import EFFICIENTNET, MOBILENET_V3, RESNET18, Subject

_IMAGES = 64
_ROUNDS = 15
_COLUMNS = ["Student", "TorchScript", "Float TorchScript", "`.pt2`", '`.pt2`, `target="pytorch"`', "Package"]
_STUDENT, _SCRIPT, _FLOAT_SCRIPT, _PROGRAM, _OWN_TARGET, _PACKAGE = _COLUMNS


def write_torch_files(folder: Path, subject: Subject) -> None:
    model, data = subject.model(), list(subject.batches("calib"))
    example = data[0][:2]
    student = fq.quantize(model, example, data)
    fq.save(student, folder / "student.safetensors")
    fq.export_torchscript(student, example, folder / "script.pt")
    fq.export_program(student, example, folder / "program.pt2")
    fq.export_program(fq.quantize(model, example, data, target="pytorch"), example, folder / "pytorch.pt2")
    fq.export_package(student, example, folder / "package.pt2")


@torch.no_grad()
def time_torch_files(_: Path, subject: Subject, files: Path) -> dict[str, float]:
    model, example = subject.model(), next(subject.batches("calib"))[:2]
    runs = {
        "float": model,
        _STUDENT: fq.load(model, example, files / "student.safetensors"),
        _SCRIPT: torch.jit.load(files / "script.pt"),
        _FLOAT_SCRIPT: torch.jit.trace(model, example, check_trace=False),
        _PROGRAM: torch.export.load(files / "program.pt2").module(),
        _OWN_TARGET: torch.export.load(files / "pytorch.pt2").module(),
        _PACKAGE: torch._inductor.aoti_load_package(str(files / "package.pt2")),
    }
    return in_turns({name: partial(run, example[:1]) for name, run in runs.items()}, _ROUNDS)


def torch_files(bench: Bench) -> Table:
    table = Table(["Model", *_COLUMNS])
    for subject in bench.subjects([RESNET18, EFFICIENTNET, MOBILENET_V3], _IMAGES):
        times = bench.run(time_torch_files, subject, bench.run(write_torch_files, subject)["folder"], alone=True)
        shares = [f"{times[column] / times['float']:.2f}" for column in _COLUMNS]
        table.rows.append([subject.title, *shares])
    return table
