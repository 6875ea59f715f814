"""The fixed costs of fxquant's calls, as ratios of CPU seconds on one thread.

The first table has each call beside torch's nearest one, after both have run once. The second has each call's time on
a model that is four times as deep, over its time on the shallow one, so that 4 or less is linear.
"""

import argparse
import gc
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from tabulate import tabulate
from torch import Tensor, nn

import fxquant as fq
from fxquant.export.messages import quiet
from fxquant.passes import Distill, Equalize, Repair
from fxquant.runtimes import catalog

MODELS = ["resnet18", "mobilenetv3_small_100", "efficientnet_b0", "deit_tiny_patch16_224"]
_STARTS = 3  # The least of this many starts of a process counts.
_SHALLOW, _DEEP = 8, 32

Calls = dict[str, Callable[[], Any]]


def _seconds(call: Callable[[], Any]) -> float:
    gc.freeze()  # Otherwise a search of all torch's objects for cycles would fall on one call or another, by chance.
    started = time.process_time()
    call()
    return time.process_time() - started


def _seconds_of_python(*words: str) -> float:
    def of_children() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    times = []
    for _ in range(_STARTS):
        started = of_children()
        subprocess.run([sys.executable, *words], check=True, capture_output=True)
        times.append(of_children() - started)
    return min(times)


def _start_rows() -> list[list[Any]]:
    of_torch = _seconds_of_python("-c", "import torch")
    starts = {
        "import fxquant": ["-c", "import fxquant"],
        "from fxquant import quantize": ["-c", "from fxquant import quantize"],
        "fxquant --help": ["-m", "fxquant", "--help"],
        "fxquant quantize --help": ["-m", "fxquant", "quantize", "--help"],
    }
    return [[f"`{name}`", "`import torch`", _seconds_of_python(*words), of_torch] for name, words in starts.items()]


def _student(model: nn.Module, x: Tensor, target: str = "onnxruntime") -> Any:
    """It is only calibrated, since the later calls take as long whatever its accuracy."""
    return fq.recipe([x], target=target).without(Equalize, Distill, Repair)(fq.capture(model, x))


def _torch_onnx_export(model: nn.Module, x: Tensor, path: Path) -> None:
    with quiet():
        torch.onnx.export(model, (x,), path, dynamic_shapes=({0: torch.export.Dim("batch")},), verbose=False)


def _model_rows(name: str, model: nn.Module, x: Tensor, folder: Path) -> list[list[Any]]:
    student, path = _student(model, x), folder / "model.onnx"
    folding = _seconds(lambda: fq.fold_batchnorm(model, x)), _seconds(lambda: torch.export.export(model, (x,)))
    writing = _seconds(lambda: fq.export_onnx(student, x, path)), _seconds(lambda: _torch_onnx_export(model, x, path))
    return [
        [f"`fold_batchnorm`, {name}", "`torch.export`", *folding],
        [f"`export_onnx`, {name}", "`torch.onnx.export`", *writing],
    ]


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


def _depth_rows(folder: Path) -> list[list[Any]]:
    # The first depth only pays for the imports.
    _, shallow, deep = (
        {name: _seconds(call) for name, call in _calls_at_depth(depth, folder).items()}
        for depth in (1, _SHALLOW, _DEEP)
    )
    return [[f"`{name}`", shallow[name], deep[name], deep[name] / shallow[name]] for name in deep]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", default=MODELS, help="timm names")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    torch.manual_seed(0)

    rows = _start_rows()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        first = nn.Sequential(_thin_model(1), nn.GELU())  # With a GELU, `export_onnx` loads torch's exporter too.
        _model_rows("imports", first.eval(), torch.randn(2, 4, 8, 8), folder)
        for model_name in options.models:
            model = timm.create_model(model_name, pretrained=True).eval()
            x = torch.randn(2, *model.pretrained_cfg["input_size"])
            rows += _model_rows(model_name, model, x, folder)
        rows = [[*row, row[-2] / row[-1]] for row in rows]
        print(
            tabulate(rows, ["Call", "Against", "Seconds", "Its seconds", "Ratio"], "github", floatfmt=".2f"), end="\n\n"
        )
        headers = ["Call", f"Seconds at {_SHALLOW} blocks", f"at {_DEEP}", "Ratio"]
        print(tabulate(_depth_rows(folder), headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
