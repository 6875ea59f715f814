"""From calibration images to an ONNX file: the CPU seconds, memory and KL of fxquant and of `quantize_static`.

Each tool runs on one thread in a fresh process, which has imported the tool and holds the model and the images when
the clock starts. The seconds include those of worker processes. It reads /proc, and so needs Linux.
"""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import onnx
import torch
from onnxruntime import quantization
from tabulate import tabulate
from torch import Tensor, nn

import fxquant as fq
from benchmarks.options import parser_with_images
from benchmarks.subjects import BATCH, CNNS, DEIT, Subject, open_file
from fxquant.algorithms.metrics import divergences

MODELS = [*(name for name in CNNS if not name.startswith("resnet50")), DEIT]


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, data: list[Tensor]) -> None:
        self.feeds = ({"x": batch.numpy()} for batch in data)

    def get_next(self) -> Any:
        return next(self.feeds, None)


def _with_quantize_static(model: nn.Module, data: list[Tensor], path: Path) -> None:
    source, shapes = path.with_name("float.onnx"), ({0: torch.export.Dim("batch")},)
    options = {"input_names": ["x"], "dynamic_shapes": shapes, "external_data": False, "verbose": False}
    torch.onnx.export(model, (data[0][:2],), source, **options)
    quantization.quant_pre_process(source, path, skip_symbolic_shape=True)
    activations = quantization.QuantType.QUInt8
    quantization.quantize_static(onnx.load(path), path, _Reader(data), per_channel=True, activation_type=activations)


def _with_fxquant(model: nn.Module, data: list[Tensor], path: Path) -> None:
    example = data[0][:2]
    fq.export_onnx(fq.quantize(model, example, data), example, path)


TOOLS = {"quantize_static": _with_quantize_static, "fxquant": _with_fxquant}


def _cpu_seconds() -> float:
    """Of all processes in this session, and of their children that have ended."""
    ticks = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            fields = path.read_text().rpartition(")")[2].split()
        except OSError:  # That process has just ended.
            continue
        if int(fields[3]) == os.getsid(0):
            ticks += sum(map(int, fields[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def _peak_gigabytes() -> float:
    """`getrusage` would count the peak of the parent too."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 / 1e9


def _measure(tool: str, name: str, images: Path, path: Path) -> tuple[float, float]:
    os.setsid()
    torch.set_num_threads(1)
    model, data = Subject(name, images).model(), torch.load(path.with_name("calib.pt"))
    started = _cpu_seconds()
    TOOLS[tool](model, data, path)
    return _cpu_seconds() - started, _peak_gigabytes()


def _all_images(subject: Subject, part: str) -> list[Tensor]:
    subject.is_transformer = False  # In the other benchmarks, a transformer gets only a share of the images.
    return list(subject.batches(part))


def _logits(path: Path, images: list[Tensor]) -> Tensor:
    run = open_file(path, "onnxruntime")
    return torch.cat([torch.from_numpy(run(batch.numpy())) for batch in images])


def _row(name: str, images: Path, order: int | None, folder: Path) -> list[Any]:
    subject = Subject(name, images)
    data = torch.cat(_all_images(subject, "calib"))
    if order is not None:
        data = data[torch.randperm(len(data), generator=torch.Generator().manual_seed(order))]
    torch.save([batch.clone() for batch in data.split(BATCH)], folder / "calib.pt")
    del data
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        costs = [pool.submit(_measure, tool, name, images, folder / f"{tool}.onnx").result() for tool in TOOLS]
    seconds, gigabytes = zip(*costs, strict=True)

    scored = _all_images(subject, "val")
    exact = _logits(folder / "float.onnx", scored)
    kls = [float(divergences(exact, _logits(folder / f"{tool}.onnx", scored)).mean()) for tool in TOOLS]
    return [name, *seconds, seconds[1] / seconds[0], *kls, *gigabytes]


def main() -> None:
    parser = parser_with_images(__doc__, MODELS)
    parser.add_argument("--order", type=int, help="a seed with which the calibration images are shuffled")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    rows = []
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(_row(name, options.images, options.order, Path(folder)))
    rival, own = TOOLS
    headers = ["Model", f"Seconds: {rival}", own, "Ratio", f"KL: {rival}", own, f"GB: {rival}", own]
    print(tabulate(rows, headers, "github", floatfmt=["", ".1f", ".1f", ".2f", ".4f", ".4f", ".2f", ".2f"]))


if __name__ == "__main__":
    main()
