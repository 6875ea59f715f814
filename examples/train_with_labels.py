"""Quantize a small net to 2-bit weights, and win its accuracy back by training with labels and the teacher together.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin, 1998; UCI repository).
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnxruntime
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

import fxquant as fq

Labelled = tuple[Tensor, Tensor]
STEPS, LAST_STEPS = 300, 60
TEMPERATURE = 2.0


def distorted(images: Tensor) -> Tensor:
    """Turned, stretched and shifted at random. As they come, the digits are too easy to tell methods apart."""
    moves = torch.eye(2, 3) + (torch.rand(len(images), 2, 3) - 0.5) * 0.5
    return F.grid_sample(images, F.affine_grid(moves, images.shape, align_corners=False), align_corners=False)


def digits() -> tuple[Labelled, Labelled]:
    """1,000 to train on, and ten distortions of each of the other 797 to score."""
    pixels, classes = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16).float().view(-1, 1, 8, 8), torch.tensor(classes)
    training, scoring = torch.randperm(len(labels)).split(1000)
    return (images[training], labels[training]), (distorted(images[scoring.repeat(10)]), labels[scoring.repeat(10)])


def draws(data: Labelled) -> Iterator[Labelled]:
    while True:
        chosen = torch.randint(len(data[0]), (64,))
        yield distorted(data[0][chosen]), data[1][chosen]


def small_net() -> nn.Module:
    """Narrow and depthwise, so that few bits hurt."""

    def unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
        conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())

    body = [unit(1, 8, 3), unit(8, 8, 3, groups=8), unit(8, 16, 1), unit(16, 16, 3, 2, groups=16), unit(16, 16, 1)]
    return nn.Sequential(*body, unit(16, 16, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))


def train(model: nn.Module, groups: list[dict], data: Labelled, steps: int, teacher: nn.Module | None = None) -> None:
    """Adam, with rates that rise for a tenth of the steps and then fall to zero along a cosine."""
    optimizer = torch.optim.Adam(groups, fused=True)
    rates = [group["lr"] for group in groups]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rates, steps, pct_start=0.1, cycle_momentum=False)
    model.train()
    for _, (x, labels) in zip(range(steps), draws(data), strict=False):
        scores = model(x)
        loss = F.cross_entropy(scores, labels)
        if teacher is not None:
            with torch.no_grad():
                answers = (teacher(x) / TEMPERATURE).softmax(1)
            loss = loss + TEMPERATURE**2 * F.cross_entropy(scores / TEMPERATURE, answers)
        model.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    model.eval()


def rate_of(name: str, parameter: Tensor, student: nn.Module) -> float:
    """Weights and ranges move by a share of their size. The coarser the grids, the farther all must go."""
    size = float(parameter.detach().abs().mean())
    bits = {path: x.precision.weights.bits for path, x in student.named_modules() if isinstance(x, fq.nn.QuantLayer)}
    is_coarse = min(bits.values()) < 4
    if name.endswith("layer.weight"):
        return size * (0.15 if bits[name.removesuffix(".layer.weight")] < 4 else 0.04 if is_coarse else 0.02)
    rate = 0.03 * size if "acts_clip" in name else 0.01 if name.endswith("wts_scales") else 0.02
    return rate if is_coarse else rate / 4


def train_student(student: nn.Module, teacher: nn.Module, data: Labelled) -> None:
    with fq.nn.live_norms(student):
        trained = ((name, x) for name, x in student.named_parameters() if x.requires_grad)
        groups = {name: {"params": [x], "lr": rate_of(name, x, student)} for name, x in trained}
        # Codes flip for as long as weights or scales move at all, so the rest gets the last word.
        rest = [dict(group) for name, group in groups.items() if not name.endswith(("layer.weight", "wts_scales"))]
        train(student, list(groups.values()), data, STEPS - LAST_STEPS, teacher)
        train(student, rest, data, LAST_STEPS, teacher)


def float_model(data: Labelled) -> nn.Module:
    model = small_net()
    train(model, [{"params": model.parameters(), "lr": 0.02}], data, 2000)
    return model


def scores_of_file(student: nn.Module, images: Tensor) -> Tensor:
    with tempfile.TemporaryDirectory() as folder:
        path = fq.export_onnx(student, images[:2], Path(folder, "digits.onnx"), input_names=["x"])
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return torch.from_numpy(session.run(None, {"x": images.numpy()})[0])


def accuracy(scores: Tensor, labels: Tensor) -> float:
    return float((scores.argmax(1) == labels).double().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="w2a4")
    precision = parser.parse_args().precision
    torch.manual_seed(0)
    training, (images, labels) = digits()
    model = float_model(training)
    print(f"float: {accuracy(model(images), labels):.1%}")
    student = fq.quantize(model, images[:2], distorted(training[0]), precision, min_snr_db=None)
    print(f"{precision}, after quantize: {accuracy(scores_of_file(student, images), labels):.1%}")
    train_student(student, model, training)
    print(f"{precision}, after {STEPS} steps: {accuracy(scores_of_file(student, images), labels):.1%}")


if __name__ == "__main__":
    main()
