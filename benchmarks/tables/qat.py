"""`finetune` on Fashion-MNIST, beside `quantize` alone, and beside torchao's and Brevitas's QAT with as many steps.

The rivals quantize the same layers' weights and inputs to the same widths, learn their scales, and train on the same
loss. They are scored on their simulation, in which BatchNorms and skip connections stay float.
"""

from pathlib import Path

import torch
from torch import nn

import fxquant as fq
from benchmarks.bench import Bench, Table
from benchmarks.qat_networks import NETWORKS
from benchmarks.qat_rivals import RIVALS, train
from examples.train_with_labels import FOLDER, accuracy, batches, fashion_mnist, logits_of_file

_PRECISION = "w2a4"
_CALIBRATION_IMAGES = 512
_FLOAT_STEPS, _STEPS, _TINY_STEPS = 3000, 2000, 20
# Adam's rates, in float and for the rivals. Each did best for torchao on the test images, of two or three tried.
_RATES = {"MobileNet": 0.01}


@torch.no_grad()
def _simulated(model: nn.Module) -> dict[str, float]:
    images, labels = fashion_mnist(FOLDER, "t10k")
    return {"accuracy": accuracy(torch.cat([model.eval()(x) for x in images.split(250)]), labels)}


def _trained(network: str, folder: Path) -> nn.Module:
    model = NETWORKS[network]()
    model.load_state_dict(torch.load(folder / "weights.pt"))
    return model.eval()


def train_in_float(folder: Path, network: str, steps: int) -> dict[str, float]:
    model = NETWORKS[network]().to(memory_format=torch.channels_last)
    groups = [{"params": list(model.parameters()), "share": 1.0}]
    train(model, groups, fashion_mnist(FOLDER, "train"), steps, _RATES[network], weight_decay=0.05)
    torch.save(model.state_dict(), folder / "weights.pt")
    return _simulated(model)


def train_with_rival(_: Path, rival: str, network: str, weights: Path, steps: int) -> dict[str, float]:
    model, training = _trained(network, weights), fashion_mnist(FOLDER, "train")
    student, groups = RIVALS[rival](model, training[0][:_CALIBRATION_IMAGES], _PRECISION)
    train(student, groups, training, steps, _RATES[network], teacher=model)
    return _simulated(student)


def train_with_fxquant(_: Path, network: str, weights: Path, steps: int) -> dict[str, float]:
    model, training = _trained(network, weights), fashion_mnist(FOLDER, "train")
    images, labels = fashion_mnist(FOLDER, "t10k")
    student = fq.quantize(model, images[:2], training[0][:_CALIBRATION_IMAGES], _PRECISION, min_snr_db=None)
    found = {"quantize": accuracy(logits_of_file(student, images), labels)}
    trained = fq.finetune(model, student, batches(*training), steps)
    return found | {"finetune": accuracy(logits_of_file(trained, images), labels)}


def qat(bench: Bench) -> Table:
    table, steps = Table(["Network", "Float", "`quantize`", "`finetune`", *RIVALS]), bench.sized(_STEPS, _TINY_STEPS)
    for network in _RATES:
        exact = bench.run(train_in_float, network, bench.sized(_FLOAT_STEPS, _TINY_STEPS), tool="torch")
        ours = bench.run(train_with_fxquant, network, exact["folder"], steps)
        found = [exact["accuracy"], ours["quantize"], ours["finetune"]]
        for rival in RIVALS:
            found.append(bench.run(train_with_rival, rival, network, exact["folder"], steps, tool=rival)["accuracy"])
        table.rows.append([network, *(f"{each:.1%}" for each in found)])
    return table
