"""Quantize a small MobileNet to 2-bit weights, and win its accuracy back with `fq.finetune`.

The data is Fashion-MNIST (H. Xiao, K. Rasul and R. Vollgraf, 2017; copyright Zalando SE, MIT licence). On Debian and
Ubuntu, `apt install dataset-fashion-mnist` brings it.
"""

import argparse
import gzip
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fxquant as fq

Labelled = tuple[Tensor, Tensor]
FOLDER = Path("/usr/share/datasets/fashion-mnist")
CLASSES = 10
BATCH = 64


def fashion_mnist(folder: Path, part: str) -> Labelled:
    """The images and labels of the part "train" or "t10k"."""

    def read(name: str, header_bytes: int) -> Tensor:
        content = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header_bytes))

    return read("images-idx3", 16).view(-1, 1, 28, 28) / 255, read("labels-idx1", 8).long()


def batches(images: Tensor, labels: Tensor) -> Iterator[Labelled]:
    """Shuffled batches without end. A DataLoader or a list would serve as well."""
    while True:
        order = torch.randperm(len(labels), device=labels.device)
        for chosen in order[: len(order) // BATCH * BATCH].split(BATCH):
            yield images[chosen], labels[chosen]


def conv_unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


def mobilenet() -> nn.Module:
    units = [conv_unit(1, 16, 3, 2)]
    for inputs, outputs, stride in ((16, 32, 1), (32, 64, 2), (64, 64, 1)):
        units += [conv_unit(inputs, inputs, 3, stride, groups=inputs), conv_unit(inputs, outputs, 1)]
    return nn.Sequential(*units, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, CLASSES))


def train_in_float(model: nn.Module, training: Labelled, steps: int) -> nn.Module:
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, steps, pct_start=0.1, cycle_momentum=False)
    for images, labels in itertools.islice(batches(*training), steps):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def logits_of_file(student: nn.Module, images: Tensor) -> Tensor:
    with tempfile.TemporaryDirectory() as folder:
        path = fq.export_onnx(student, images[:2], Path(folder, "fashion.onnx"), input_names=["x"])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return torch.cat([torch.from_numpy(session.run(None, {"x": x.numpy()})[0]) for x in images.split(500)])


def accuracy(logits: Tensor, labels: Tensor) -> float:
    return float((logits.argmax(1) == labels).double().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=FOLDER, help="a folder with the four .gz files")
    parser.add_argument("--precision", default="w2a4")
    parser.add_argument("--steps", type=int, default=2000, help="in float, and again after quantizing")
    options = parser.parse_args()
    if not options.data.is_dir():
        parser.error(f"`{options.data}` is no folder; install dataset-fashion-mnist, or give --data")
    torch.manual_seed(0)
    training = fashion_mnist(options.data, "train")
    images, labels = fashion_mnist(options.data, "t10k")

    model = train_in_float(mobilenet(), training, options.steps)
    with torch.no_grad():
        print(f"float: {accuracy(torch.cat([model(x) for x in images.split(500)]), labels):.1%}")

    student = fq.quantize(model, images[:2], training[0][:512], options.precision, min_snr_db=None)
    print(f"{options.precision}, after quantize: {accuracy(logits_of_file(student, images), labels):.1%}")

    student = fq.finetune(model, student, batches(*training), options.steps)
    print(f"{options.precision}, after finetune: {accuracy(logits_of_file(student, images), labels):.1%}")


if __name__ == "__main__":
    main()
