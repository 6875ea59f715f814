"""What the benchmarks of QNN and TensorRT share: photos, cached files and scores."""

import argparse
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

import fxquant as fq
from benchmarks.options import parser_with_images
from benchmarks.subjects import BATCH, CNNS, Subject, open_file
from fxquant.algorithms.metrics import divergences


def parser_of(description: str | None, scored: int) -> argparse.ArgumentParser:
    parser = parser_with_images(description, CNNS)
    parser.add_argument("--calibrated", type=int, default=64, help="how many photos to calibrate on")
    parser.add_argument("--scored", type=int, default=scored, help="how many photos to score")
    parser.add_argument("--files", type=Path, default=Path("build/bench/devices"), help="files found here are reused")
    return parser


def parse(description: str | None, scored: int) -> argparse.Namespace:
    return parser_of(description, scored).parse_args()


class Trial(Subject):
    """One model, on photos that are spread evenly over each folder."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        super().__init__(name, options.images, options.calibrated, options.scored)
        torch.set_num_threads(1)
        self.folder = options.files / f"{name}-{options.calibrated}"
        self.folder.mkdir(parents=True, exist_ok=True)
        self.data, self.photos = list(self.batches("calib")), torch.cat(list(self.batches("val")))
        self.example = self.photos[:1]

    @cached_property
    def teacher(self) -> nn.Module:
        return self.model()

    @cached_property
    def exact(self) -> Tensor:
        with torch.no_grad():
            return torch.cat([self.teacher(batch) for batch in self.photos.split(BATCH)])

    def file(self, name: str, write: Callable[[Path], object]) -> Path:
        if not (path := self.folder / name).exists():
            write(path)
        return path

    def student(self, target: str, precision: str = "w8a8") -> nn.Module:
        def write(path: Path) -> None:
            fq.save(fq.quantize(self.teacher, self.data[0][:2], self.data, precision, target), path)

        return fq.load(self.teacher, self.data[0][:2], self.file(f"{target}-{precision}.safetensors", write))

    def onnx_file(self, target: str, precision: str = "w8a8") -> Path:
        def write(path: Path) -> None:
            fq.export_onnx(self.student(target, precision), self.example, path, free_batch=False)

        return self.file(f"{target}-{precision}.onnx", write)

    def kl(self, run: Callable[[Tensor], Tensor]) -> float:
        """From the float model, of a function that takes one photo."""
        return float(divergences(self.exact, torch.cat([run(photo) for photo in self.photos.split(1)])).mean())

    def kl_in_onnx_runtime(self, path: Path) -> float:
        run = open_file(path, "onnxruntime")
        return self.kl(lambda photo: torch.from_numpy(run(photo.numpy())))
