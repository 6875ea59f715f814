"""Quantize a pretrained ResNet-18, export it, and compare the file with the float one in ONNX Runtime."""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import onnxruntime
import skimage.data
import timm
import torch
from PIL import Image, ImageOps
from tabulate import tabulate
from torch import Tensor
from torchvision import transforms

import fxquant as fq

MODEL = "resnet18.a1_in1k"
MOST_IMAGES = 256
# Photographs that are installed with scikit-image. No crop of the second kind is seen in calibration.
FOR_CALIBRATION = (
    "astronaut.png",
    "coffee.png",
    "motorcycle_left.png",
    "hubble_deep_field.jpg",
    "grass.png",
    "ihc.png",
)
FOR_SCORING = ("chelsea.png", "rocket.jpg", "camera.png", "coins.png")


def read(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        sys.exit(f"cannot read {path}: {error}")


def crops(names: tuple[str, ...], count: int) -> list[Image.Image]:
    photographs = [read(Path(skimage.data.__file__).with_name(name)) for name in names]
    crop = transforms.RandomResizedCrop(256, scale=(0.15, 1.0))
    return [crop(photographs[index % len(photographs)]) for index in range(count)]


def images_in(folder: Path) -> list[Path]:
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file() and not path.name.startswith("."))
    return [path for path in paths if path.suffix.lower() in suffixes]


def split(folder: Path) -> tuple[list[Path], list[Path]]:
    """`calib/` and `val/` if the folder has them, or else every other image."""
    found = images_in(folder)
    halves = (images_in(folder / "calib"), images_in(folder / "val"))
    halves = halves if all(halves) else (found[::2], found[1::2])
    if not all(halves):
        sys.exit(f"{folder} must be a folder with at least two images; it has {len(found)}")
    calibration, scoring = (half[:: -(-len(half) // MOST_IMAGES)] for half in halves)
    return calibration, scoring


def open_session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def run(session: onnxruntime.InferenceSession, x: Tensor) -> Tensor:
    return torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def milliseconds(sessions: list[onnxruntime.InferenceSession], x: Tensor) -> list[float]:
    """Taken in turns, so that a busy moment slows both alike."""
    times: list[list[float]] = [[] for _ in sessions]
    for _ in range(50):
        for session, own in zip(sessions, times, strict=True):
            started = time.perf_counter()
            run(session, x)
            own.append(1000 * (time.perf_counter() - started))
    return [statistics.median(own) for own in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, help="a folder of images; by default, scikit-image's photographs")
    folder = parser.parse_args().images
    torch.manual_seed(0)
    if folder:
        sources = [map(read, paths) for paths in split(folder.expanduser())]
    else:
        sources = [iter(crops(FOR_CALIBRATION, 128)), iter(crops(FOR_SCORING, 64))]
    model = timm.create_model(MODEL, pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    calibration, scoring = (torch.stack([prepare(image) for image in images]) for images in sources)

    print(f"Quantizing {MODEL} on {len(calibration)} images, then scoring on {len(scoring)} others...", flush=True)
    example = calibration[:1]
    student = fq.quantize(model, example, calibration.split(32))
    with tempfile.TemporaryDirectory() as scratch:
        graphs = {"float": fq.capture(model, example), "INT8": student}
        paths = [fq.export_onnx(graph, example, Path(scratch, f"{name}.onnx")) for name, graph in graphs.items()]
        sizes, sessions = [path.stat().st_size / 1e6 for path in paths], [open_session(path) for path in paths]
    times = milliseconds(sessions, example)
    exact, quantized = (torch.cat([run(session, x) for x in scoring.split(8)]).log_softmax(1) for session in sessions)
    agreement = (exact.argmax(1) == quantized.argmax(1)).float().mean()
    divergence = (exact.exp() * (exact - quantized)).sum(1).mean()
    rows = [
        ("file size (MB)", f"{sizes[0]:.1f}", f"{sizes[1]:.1f}", f"{sizes[1] / sizes[0]:.2f} of the size"),
        ("latency (ms, batch 1, one thread)", *(f"{t:.1f}" for t in times), f"{times[0] / times[1]:.1f} times as fast"),
        ("top-1 agreement with float", "", f"{agreement:.1%}", ""),
        ("KL divergence from float", "", f"{divergence:.4f}", ""),
    ]
    print(tabulate(rows, ("in ONNX Runtime", "float", "INT8", ""), disable_numparse=True))


if __name__ == "__main__":
    main()
