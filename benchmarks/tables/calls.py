"""The time of fxquant's calls, each as a share of the time of torch's nearest call, on one thread."""

import copy
import gc
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn

import fxquant as fq
from benchmarks.bench import Bench, Table
from benchmarks.measures import in_turns
from benchmarks.subjects import DEIT, MOBILENET_V2, MOBILENET_V3, RESNET18, TINY, TITLES
from fxquant.passes import Distill, Equalize, Repair
from fxquant.runtimes import catalog

_SHALLOW, _DEEP = 8, 32
_QAT_MODELS = {RESNET18: "resnet18", MOBILENET_V2: "mobilenet_v2"}
"""torch.ao cannot fuse timm's norms, so the QAT step uses torchvision's models."""

Calls = dict[str, Callable[[], Any]]
Rows = dict[str, list[tuple[str, str, float]]]
"""Under "rows": a call, what it is timed against, and the ratio."""


def _seconds(call: Callable[[], Any]) -> float:
    gc.freeze()  # Otherwise a search of all torch's objects for cycles would fall on one call or another, by chance.
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def _least_seconds(call: Callable[[], Any]) -> float:
    return min(_seconds(call), _seconds(call))


def _student(model: nn.Module, x: Tensor, target: str = "onnxruntime") -> Any:
    """It is only calibrated, since the later calls take as long whatever its accuracy."""
    return fq.recipe([x], target=target).without(Equalize, Distill, Repair)(fq.capture(model, x))


def time_starts(_: Path) -> Rows:
    def of_python(*words: str) -> float:
        return _least_seconds(partial(subprocess.run, [sys.executable, *words], check=True))

    of_torch = of_python("-c", "import torch")
    starts = {"import fxquant": ["-c", "import fxquant"], "fxquant --help": ["-m", "fxquant", "--help"]}
    return {"rows": [(f"`{name}`", "`import torch`", of_python(*words) / of_torch) for name, words in starts.items()]}


def time_folding(_: Path, names: list[str]) -> Rows:
    rows, x = [], torch.randn(2, 3, 224, 224)
    for name in names:
        model = timm.create_model(name, pretrained=True).eval()
        ours, theirs = partial(fq.fold_batchnorm, model, x), partial(torch.export.export, model, (x,))
        rows.append(
            (f"`fold_batchnorm`, {TITLES[name]}", "`torch.export`", _least_seconds(ours) / _least_seconds(theirs))
        )
    return {"rows": rows}


def time_qat_steps(_: Path, names: list[str], batch: int) -> Rows:
    import torchvision
    from torch.ao.quantization import get_default_qat_qconfig_mapping, quantize_fx

    rows, x = [], torch.randn(batch, 3, 224, 224)

    def step(student: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(student(x), torch.arange(batch)).backward()
        optimizer.step()

    for name in names:
        model = torchvision.models.get_model(_QAT_MODELS[name])
        with warnings.catch_warnings(action="ignore"):
            theirs = quantize_fx.prepare_qat_fx(copy.deepcopy(model), get_default_qat_qconfig_mapping("x86"), (x,))
        students = {"ours": _student(model, x[:2]).train(), "theirs": theirs}
        jobs = {side: partial(step, own, torch.optim.SGD(own.parameters(), 1e-5)) for side, own in students.items()}
        times = in_turns(jobs, 2)
        rows.append((f"QAT step, {TITLES[name]}", "`prepare_qat_fx`", times["ours"] / times["theirs"]))
    return {"rows": rows}


def eager(x: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """What `quant_max` computes."""
    return (x * scale).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype), x.abs().max()


def time_casts(_: Path, count: int) -> Rows:
    rows, scale = [], torch.tensor([37.0])
    for name in ("float32", "bfloat16"):
        x = torch.randn(count, dtype=getattr(torch, name))
        jobs = {
            "ours": partial(fq.quant_max, x, scale, "fp8_e4m3", "rint"),
            "Inductor": partial(torch.compile(eager), x, scale, torch.float8_e4m3fn),
            "reading its input": x.view(torch.float32).sum,
        }
        times = in_turns(jobs, 15)
        others = ["Inductor", "reading its input"] if name == "float32" else ["Inductor"]
        rows += [(f"`quant_max`, {name}", other, times["ours"] / times[other]) for other in others]
    return {"rows": rows}


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.branch = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


def _thin_model(depth: int) -> nn.Module:
    return nn.Sequential(*(_Block() for _ in range(depth))).eval()


def _calls_at_depth(depth: int, folder: Path) -> Calls:
    model, x = _thin_model(depth), torch.randn(2, 4, 8, 8)
    student, saved = _student(model, x), folder / f"{depth}.safetensors"
    calls: Calls = {
        "fold_batchnorm": partial(fq.fold_batchnorm, model, x),
        "save": partial(fq.save, student, saved),
        "load": partial(fq.load, model, x, saved),
        "report": partial(fq.report, model, student, [x]),
        "export_onnx": partial(fq.export_onnx, student, x, folder / "deep.onnx"),
        "export_torchscript": partial(fq.export_torchscript, student, x, folder / "deep.pt"),
        "export_program": partial(fq.export_program, student, x, folder / "deep.pt2"),
    }
    for target in ("litert", "executorch"):
        runtime = catalog.built_in(target)
        if runtime.is_installed:
            path = folder / f"deep{runtime.suffix}"
            calls[f"export_{target}"] = partial(runtime.export, _student(model, x, target), x, path)
    return calls


def time_depths(folder: Path, depths: tuple[int, int]) -> Rows:
    """The call whose time grows most with depth. A ratio up to that of the depths is linear."""
    # The first depth only pays for the imports.
    _, shallow, deep = (
        {name: _seconds(call) for name, call in _calls_at_depth(depth, folder).items()} for depth in (1, *depths)
    )
    growths = {name: deep[name] / shallow[name] for name in deep}
    print(growths)
    worst = max(growths, key=growths.__getitem__)
    return {"rows": [(f"`{worst}`, {depths[1]} blocks", f"{depths[0]} blocks", growths[worst])]}


def calls(bench: Bench) -> Table:
    steps = [
        (time_starts,),
        (time_folding, bench.sized([RESNET18, MOBILENET_V3, DEIT], [TINY])),
        (time_qat_steps, *bench.sized((list(_QAT_MODELS), 16), ([RESNET18], 2))),
        (time_casts, 1 << 24),
        (time_depths, bench.sized((_SHALLOW, _DEEP), (2, 4))),
    ]
    rows = [row for step in steps for row in bench.run(*step, alone=True)["rows"]]
    return Table(["Call", "Against", "Ratio"], [[call, other, f"{ratio:.2f}"] for call, other, ratio in rows])
