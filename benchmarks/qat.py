"""The training recipe of `examples/train_with_labels.py`, against no training and Brevitas's QAT at twice the steps."""

import argparse
import copy
import statistics
from collections import defaultdict
from collections.abc import Iterator

import torch
from brevitas.graph.calibrate import calibration_mode
from brevitas.graph.quantize import layerwise_quantize
from brevitas.nn import QuantConv2d, QuantLinear
from brevitas.quant import ShiftedUint8WeightPerChannelFloatMSE, Uint8ActPerTensorFloat
from tabulate import tabulate
from torch import Tensor, nn

import fxquant as fq
from examples import train_with_labels as recipe
from fxquant.algorithms.metrics import divergences

UNTRAINED = "fxquant, no training"


def with_brevitas(model: nn.Module, images: Tensor, precision: str) -> nn.Module:
    """With our widths, learned scales, and BatchNorms that stay float and go on training."""
    widths, student = fq.formats.Precision.of(precision), copy.deepcopy(model)
    first, *_, last = (each for each in student.modules() if isinstance(each, (nn.Conv2d, nn.Linear)))
    options = {
        "weight_quant": ShiftedUint8WeightPerChannelFloatMSE,
        "weight_bit_width": lambda module: 8 if module in (first, last) else widths.weights.bits,
        "input_quant": Uint8ActPerTensorFloat,
        "input_bit_width": lambda module: 8 if module in (first, last) else widths.activations.bits,
        "input_high_percentile_q": 99.9,
    }
    student = layerwise_quantize(student, {nn.Conv2d: (QuantConv2d, options), nn.Linear: (QuantLinear, options)})
    with torch.no_grad(), calibration_mode(student):
        student(images)
    return student


def results(
    model: nn.Module, training: recipe.Labelled, images: Tensor, precision: str, rates: list[float]
) -> Iterator[tuple[str, Tensor]]:
    data = recipe.distorted(training[0])
    student = fq.quantize(model, images[:2], data, precision, min_snr_db=None)
    yield UNTRAINED, recipe.scores_of_file(student, images)
    recipe.train_student(student, model, training)
    yield f"fxquant, {recipe.STEPS} steps", recipe.scores_of_file(student, images)
    for rate in rates:
        rival = with_brevitas(model, data, precision)
        recipe.train(rival, [{"params": rival.parameters(), "lr": rate}], training, 2 * recipe.STEPS, model)
        yield f"Brevitas, {2 * recipe.STEPS} steps at {rate:g}", rival(images).detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="each splits and trains anew")
    parser.add_argument("--precisions", nargs="+", default=["w4a4", "w2a4"])
    parser.add_argument("--rates", nargs="*", type=float, default=[0.03], help="of Brevitas")
    options, found = parser.parse_args(), defaultdict(list)
    for seed in options.seeds:
        torch.manual_seed(seed)
        training, (images, labels) = recipe.digits()
        model = recipe.float_model(training)
        exact = model(images).detach()
        found["float", ""].append((recipe.accuracy(exact, labels), 0.0))
        for precision in options.precisions:
            for name, scores in results(model, training, images, precision, options.rates):
                found[precision, name].append((recipe.accuracy(scores, labels), divergences(exact, scores).mean()))
    rows = []
    for key, pairs in found.items():
        accuracies, errors = ([float(x) for x in each] for each in zip(*pairs, strict=True))
        spread = f"{min(accuracies):.1%} to {max(accuracies):.1%}"
        before = found.get((key[0], UNTRAINED), ())
        gains = ", ".join(f"{100 * (own - other):+.1f}" for own, (other, _) in zip(accuracies, before, strict=False))
        rows.append([*key, f"{statistics.fmean(accuracies):.1%} ({spread})", gains, f"{statistics.fmean(errors):.3f}"])
    headers = ["precision", "method", "accuracy (lowest to highest)", "points over no training, by seed", "KL"]
    print(tabulate(rows, headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
