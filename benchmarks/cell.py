"""One cell of the benchmark: one tool on one model, in a process of its own. It leaves a file, logits and costs."""

import json
import resource
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import timm
import torch
from onnxruntime import quantization
from PIL import Image
from torch import Tensor, nn
from torchvision import transforms

import fxquant as fq

BATCH = 8


def image_paths(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.suffix.lower() in (".jpg", ".jpeg", ".png"))


def read_batches(model: nn.Module, folder: Path) -> Iterator[Tensor]:
    config = timm.data.resolve_model_data_config(model)
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    prepare = transforms.Compose([*steps, transforms.Normalize(config["mean"], config["std"])])
    paths = image_paths(folder)
    for start in range(0, len(paths), BATCH):
        yield torch.stack([prepare(Image.open(path).convert("RGB")) for path in paths[start : start + BATCH]])


def open_session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def write_float(model: nn.Module, data: list[Tensor], _: Path, path: Path) -> float:
    """Returns the seconds of one PyTorch pass over the data, the unit of quantization time."""
    shapes = ({0: torch.export.Dim("batch")},)
    torch.onnx.export(
        model, (data[0],), path, input_names=["x"], dynamic_shapes=shapes, external_data=False, verbose=False
    )
    started = time.perf_counter()
    with torch.no_grad():
        for batch in data:
            model(batch)
    return time.perf_counter() - started


def with_fxquant(
    model: nn.Module, data: list[Tensor], _: Path, path: Path, images: Path, precision: str, effort: str
) -> float:
    started = time.perf_counter()
    student = fq.quantize(model, data[0][:2], data, precision, effort=effort)
    seconds = time.perf_counter() - started
    fq.export_onnx(student, data[0][:2], path)
    with torch.no_grad():
        simulated = [student(batch) for batch in read_batches(model, images / "val")]
    np.save(path.with_suffix(".student.npy"), torch.cat(simulated).numpy())
    return seconds


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, data: list[Tensor]) -> None:
        self.feeds = ({"x": batch.numpy()} for batch in data)

    def get_next(self) -> Any:
        return next(self.feeds, None)


def with_onnxruntime(_: nn.Module, data: list[Tensor], source: Path, path: Path, reduce_range: bool) -> float:
    started = time.perf_counter()
    quantization.quant_pre_process(source, path, skip_symbolic_shape=True)
    options = {"per_channel": True, "reduce_range": reduce_range, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(onnx.load(path), path, _Reader(data), **options)
    return time.perf_counter() - started


def with_nncf(_: nn.Module, data: list[Tensor], source: Path, path: Path) -> float:
    import nncf

    started = time.perf_counter()
    samples = [{"x": image[None].numpy()} for batch in data for image in batch]
    onnx.save(nncf.quantize(onnx.load(source), nncf.Dataset(samples), subset_size=len(samples)), path)
    return time.perf_counter() - started


RIVALS: dict[str, Callable[..., float]] = {
    "float": write_float,
    "quantize_static": partial(with_onnxruntime, reduce_range=False),
    "quantize_static-reduce_range": partial(with_onnxruntime, reduce_range=True),
    "nncf": with_nncf,
}


def main(name: str, tool: str, images: str, source: str, output: str) -> None:
    """`tool` is a rival, or `fxquant-<precision>-<effort>`. `source` is the float file."""
    model, path = timm.create_model(name, pretrained=True).eval(), Path(output)
    settings = dict(zip(("precision", "effort"), tool.split("-")[1:], strict=False))
    write = RIVALS.get(tool) or partial(with_fxquant, images=Path(images), **settings)
    seconds = write(model, list(read_batches(model, Path(images, "calib"))), Path(source), path)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    session = open_session(path)
    logits = [session.run(None, {"x": batch.numpy()})[0] for batch in read_batches(model, Path(images, "val"))]
    np.save(path.with_suffix(".npy"), np.concatenate(logits))
    path.with_suffix(".json").write_text(json.dumps({"seconds": seconds, "peak": peak}))


if __name__ == "__main__":
    main(*sys.argv[1:])
