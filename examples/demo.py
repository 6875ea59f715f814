"""Quantize a pretrained ResNet-18, export it, and compare the file with the float one in ONNX Runtime."""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import onnxruntime
import skimage.data
import timm
import torch
from PIL import Image
from tabulate import tabulate
from torch import Tensor
from torchvision import transforms

import fxquant as fq
from fxquant.cli.images import ImageReader, find_images, read_batches
from fxquant.cli.pixels import read_image

MODEL = "resnet18.a1_in1k"
MOST_IMAGES = 256
# Photographs that come with scikit-image, and their credits. No crop of the second kind is seen in calibration.
FOR_CALIBRATION = {
    "astronaut.png": "NASA",
    "coffee.png": "Rachel Michetti",
    "motorcycle_left.png": "the Middlebury 2014 stereo benchmark",
    "hubble_deep_field.jpg": "NASA",
    "grass.png": "linolafett",
    "ihc.png": "the Center for Microscopy and Molecular Imaging",
}
FOR_SCORING = {
    "chelsea.png": "Stefan van der Walt",
    "rocket.jpg": "SpaceX",
    "camera.png": "Lav Varshney",
    "coins.png": "the Brooklyn Museum",
}


def crops(names: Iterable[str], count: int) -> list[Image.Image]:
    photographs = [read_image(Path(skimage.data.__file__).with_name(name)) for name in names]
    crop = transforms.RandomResizedCrop(256, scale=(0.15, 1.0))
    return [crop(photographs[index % len(photographs)]) for index in range(count)]


def split(folder: Path) -> list[list[Path]]:
    """`calib/` and `val/` if the folder has them, or else every other image."""
    if all((folder / part).is_dir() for part in ("calib", "val")):
        return [find_images(folder / part, MOST_IMAGES) for part in ("calib", "val")]
    found = find_images(folder, 2 * MOST_IMAGES)
    if len(found) < 2:
        raise fq.DataError(f"`{folder}` must hold at least two images")
    return [found[::2], found[1::2]]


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
    halves = split(folder.expanduser()) if folder else None
    model = timm.create_model(MODEL, pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    if halves:
        calibration, scoring = (torch.cat(list(read_batches(paths, ImageReader(paths, prepare)))) for paths in halves)
    else:
        credits = dict.fromkeys((FOR_CALIBRATION | FOR_SCORING).values())
        print(f"Using crops of scikit-image's photographs, by {', '.join(credits)}.")
        made = crops(FOR_CALIBRATION, 128), crops(FOR_SCORING, 64)
        calibration, scoring = (torch.stack([prepare(image) for image in images]) for images in made)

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
    try:
        main()
    except fq.Error as error:
        sys.exit(str(error))
