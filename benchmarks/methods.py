"""Compares training methods, your own included, with the stock ones on timm models. Scores come from exported files.

A method is a dict of arguments for `fq.quantize` and `fq.distill`, or a function that makes one from a `Precision`.
Name one of yours as `MODULE:NAME`, which may also be a `Rounding`:

    python -m benchmarks.methods --images FOLDER --methods fast thorough my_file:MyRounding
"""

import argparse
import pkgutil
import sys
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor, nn

import fxquant as fq
from benchmarks.measures import agreement, with_interval
from benchmarks.options import parser_with_images
from benchmarks.subjects import BATCH, RESNET18, Subject, open_file
from fxquant.algorithms.learned_rounding import ROUNDINGS
from fxquant.algorithms.metrics import divergences
from fxquant.distillation.options import training_settings
from fxquant.formats import Precision

HEADERS = ["model", "precision", "method", "KL (95% interval)", "agreement", "CPU seconds", "remark"]
_USUAL_METHODS = ["fast", "thorough", "adaround", "lsq", "pact"]
_FOR_THE_RECIPE = ("precision", "target", "overrides", "ranges")


def adaround(precision: Precision) -> dict[str, Any]:
    """As in its paper, it starts from the float weights, so no solver comes before it."""
    return {"rounding": pkgutil.resolve_name("examples.algorithms.adaround:AdaRound"), "solver": "nearest"}


def lsq(precision: Precision) -> dict[str, Any]:
    quantizer = pkgutil.resolve_name("examples.algorithms.lsq:LSQ")
    weights = replace(precision.weight_scheme, symmetric=True, quantizer=quantizer)
    activations = replace(precision.input_scheme, quantizer=quantizer)
    return {"precision": Precision(weights, activations), "effort": "thorough"}


def pact(precision: Precision) -> dict[str, Any]:
    activations = replace(precision.input_scheme, quantizer=pkgutil.resolve_name("examples.algorithms.pact:PACT"))
    return {"precision": replace(precision, activations=activations), "effort": "thorough"}


METHODS = {
    "fast": {},
    "thorough": {"effort": "thorough"},
    **{name: {"rounding": name} for name in ROUNDINGS},
    "adaround": adaround,
    "lsq": lsq,
    "pact": pact,
}


def arguments_of(name: str, precision: str) -> dict[str, Any]:
    method = METHODS[name] if name in METHODS else pkgutil.resolve_name(name)
    rounding = fq.algorithms.Rounding
    if isinstance(method, rounding) or (isinstance(method, type) and issubclass(method, rounding)):
        method = {"rounding": method}
    elif callable(method):
        method = method(Precision.of(precision))
    if not isinstance(method, dict):
        raise TypeError(f"`{name}` gives a {type(method).__name__}, and not a dict of arguments")
    return {"precision": precision} | method


def student_of(model: nn.Module, images: Tensor, arguments: dict[str, Any], steps: int | None) -> nn.Module:
    """Each method starts from the same calibrated student, and no layer is widened afterwards."""
    arguments = dict(arguments)
    shaping = {key: arguments.pop(key) for key in _FOR_THE_RECIPE if key in arguments}
    if training_settings(arguments):
        arguments.setdefault("effort", "thorough")
    if arguments.get("effort") == "thorough":
        arguments.setdefault("steps", steps)
    data = fq.passes.Batches(images.split(BATCH))
    calibrating = fq.recipe(data, **shaping).without(fq.passes.Distill, fq.passes.Repair)
    return fq.passes.Distill(data, **arguments)(calibrating(fq.capture(model, images[:2])))


def logits_of_file(student: nn.Module, images: Tensor) -> Tensor:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "student.onnx")
        fq.export_onnx(student, images[:2], path)
        run = open_file(path, "onnxruntime")
        return torch.cat([torch.from_numpy(run(batch.numpy())) for batch in images.split(BATCH)])


def scores(model: nn.Module, calib: Tensor, val: Tensor, exact: Tensor, *method: Any) -> list[str]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", fq.AccuracyWarning)
        started = time.process_time()
        student = student_of(model, calib, *method)
        seconds = time.process_time() - started
    undone = [str(each.message) for each in caught if "has had no effect" in str(each.message)]
    for message in undone:
        print(message, file=sys.stderr)
    logits = logits_of_file(student.cpu(), val)
    remark = "partly or wholly undone" if undone else ""
    return [with_interval(divergences(exact, logits)), agreement(exact, logits), f"{seconds:.0f}", remark]


def images_of(subject: Subject, part: str, count: int | None, size: int) -> Tensor:
    """`count` images, spread evenly over the folder."""
    images = torch.cat([F.interpolate(x, size, mode="bilinear", antialias=True) for x in subject.batches(part)])
    count = min(count or len(images), len(images))
    return images[torch.arange(count) * len(images) // count]


def options_of_command() -> argparse.Namespace:
    parser = parser_with_images(__doc__, [RESNET18])
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--methods", nargs="+", default=_USUAL_METHODS, help=f"of {list(METHODS)}, or MODULE:NAME")
    parser.add_argument("--precisions", nargs="+", default=["w4a4", "w2a4"])
    parser.add_argument("--size", type=int, default=224, help="the side of an image")
    parser.add_argument("--calib", type=int, help="the number of calibration images; by default all")
    parser.add_argument("--steps", type=int, help="for each block; by default as for effort='thorough'")
    parser.add_argument("--device", default="cpu", help="where the students are made; the files run on the CPU")
    options = parser.parse_args()
    for name in options.methods:  # A mistyped name should not come to light after an hour.
        try:
            arguments_of(name, options.precisions[0])
        except (ImportError, AttributeError, TypeError, ValueError) as error:
            parser.error(f"cannot use the method `{name}`: {error}")
    return options


def main() -> None:
    options, rows = options_of_command(), []
    for name in options.models:
        subject = Subject(name, options.images)
        model = subject.model()
        calib = images_of(subject, "calib", options.calib, options.size).to(options.device)
        val = images_of(subject, "val", None, options.size)
        with torch.no_grad():
            exact = torch.cat([model(batch) for batch in val.split(BATCH)])
        model.to(options.device)
        print(f"{name}: {len(calib)} images to fit and {len(val)} to score, of {options.size} pixels", flush=True)
        for precision in options.precisions:
            for method in options.methods:
                found = scores(model, calib, val, exact, arguments_of(method, precision), options.steps)
                rows.append([name, precision, method, *found])
                print(*rows[-1], file=sys.stderr, flush=True)
    print(tabulate(rows, HEADERS, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
