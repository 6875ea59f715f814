"""`compare_targets` on pretrained models, and its files' times beside float's and `quantize_static`'s.

The model `yolo` has the layers of YOLOv8n and random weights, and gets no rival.
"""

import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor, nn

import fxquant as fq
from benchmarks import rivals, yolo
from benchmarks.options import parser_with_images
from benchmarks.subjects import RESNET18, Subject
from fxquant.choosing.baselines import times_beside_float
from fxquant.graph.calls import Call
from fxquant.runtimes.catalog import built_in
from fxquant.runtimes.timing import file_timer

MODELS = ["efficientnet_b0.ra_in1k", "mobilenetv3_small_100.lamb_in1k"]
RIVAL = "quantize_static"
_ROUNDS = 30


class Fewer(Subject):
    """Calibrates on `count` images, taken evenly."""

    def __init__(self, name: str, images: Path, count: int) -> None:
        super().__init__(name, images)
        self.count = count

    def paths(self, part: str) -> list[Path]:
        found = super().paths(part)
        return found[:: max(1, len(found) // self.count)][: self.count] if part == "calib" else found


def model_and_data(name: str, images: Path, count: int) -> tuple[nn.Module, list[Tensor]]:
    if name != "yolo":
        subject = Fewer(name, images, count)
        return subject.model(), list(subject.batches("calib"))
    data = [F.interpolate(x, yolo.SIDE, mode="bilinear") for x in Fewer(RESNET18, images, count).batches("calib")]
    return yolo.yolo(data[0]), data


def rivals_file(subject: Subject, folder: Path) -> Path:
    source, path = folder / "float.onnx", folder / "rival.onnx"
    rivals.write_float(subject, source, source)
    rivals.RIVALS[RIVAL](subject, source, path)
    return path


def timed_again(files: dict[str, tuple[str, Path]], model: nn.Module, example: Tensor) -> dict[str, float]:
    """The milliseconds of each file, given with its target, and of float in ONNX Runtime, all in turns."""
    timers, call = {}, Call.of(example)
    for name, (target, path) in files.items():
        runtime = built_in(target)
        timers[name] = file_timer(runtime, runtime.load_with_threads(path, 1), call)
    reader = built_in("onnxruntime")
    times = times_beside_float(timers, [reader], model, call, 1, _ROUNDS)
    return times.of_files | {"float": times.of_float[reader.name]}


def main() -> None:
    parser = parser_with_images(__doc__, MODELS)
    parser.add_argument("--targets", nargs="+", help="default: all that are installed")
    parser.add_argument("--count", type=int, default=256, help="the images to calibrate on")
    parser.add_argument("--no-rival", action="store_true")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the files")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.models:
        model, data = model_and_data(name, options.images, options.count)
        example = data[0][:1]
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(options.keep or temporary, name)
            started = time.process_time()
            min_snr_db = None if name == "yolo" else "auto"  # Random weights magnify noise, and would be repaired.
            rows = fq.compare_targets(model, example, data, folder, targets=options.targets, min_snr_db=min_snr_db)
            print(f"{name}, in {time.process_time() - started:.0f} CPU seconds", rows, sep="\n", flush=True)
            files = {row.target: (row.target, row.path) for row in rows}
            if name != "yolo" and not options.no_rival:
                files[RIVAL] = "onnxruntime", rivals_file(Fewer(name, options.images, options.count), folder)
            times = timed_again(files, model, example)
        units = [unit for unit in ("float", RIVAL) if unit in times]
        lines = [[file, own, *(own / times[unit] for unit in units)] for file, own in times.items()]
        print(tabulate(lines, ["file", "ms", *(f"of {unit}" for unit in units)], floatfmt=".2f"), "\n", flush=True)


if __name__ == "__main__":
    main()
