"""`fxquant.amct` beside a reimplementation of AMCT's recipe, with the same data and default arguments."""

import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from tabulate import tabulate

import fxquant as fq
from benchmarks import amct_recipe
from benchmarks.measures import agreement, with_interval
from benchmarks.options import parser_with_images
from benchmarks.subjects import MOBILENET_V2, RESNET18, Subject, open_file
from fxquant import amct
from fxquant.algorithms.metrics import divergences


def compare(subject: Subject, count: int, folder: Path) -> list[list[str]]:
    model, scoring = subject.model(), list(subject.batches("val"))
    loader = list(torch.cat(list(subject.batches("calib")))[:count].split(8))
    example, config = loader[0][:2], folder / "config.json"
    with torch.no_grad():
        exact = torch.cat([model(batch) for batch in scoring])

    started = time.perf_counter()
    amct.create_distill_config(config, model, example)
    student = amct.distill(model, amct.create_distill_model(config, model, example), config, loader)
    seconds = {"fxquant.amct": time.perf_counter() - started}
    amct.save_distill_model(student, f"{folder}/", example, folder / "record.txt", ["x"], None, {"x": [0]})

    # timm subclasses BatchNorm, which AMCT would not take. The normalized graph has plain modules.
    plain, started = fq.passes.Normalize()(fq.capture(model, example)), time.perf_counter()
    student = amct_recipe.distill(plain, json.loads(config.read_text())["distill_group"], loader)
    seconds["reimplementation"] = time.perf_counter() - started
    with torch.no_grad():
        shapes = ({0: torch.export.Dim.DYNAMIC},)
        torch.onnx.export(
            student, (example,), folder / "rival.onnx", input_names=["x"], dynamic_shapes=shapes, verbose=False
        )

    rows = []
    for tool, file in zip(seconds, ("fake_quant_model.onnx", "rival.onnx"), strict=True):
        run = open_file(folder / file, "onnxruntime")
        found = torch.from_numpy(np.concatenate([run(batch.numpy()) for batch in scoring]))
        scores = with_interval(divergences(exact, found)), agreement(exact, found)
        rows.append([subject.name, tool, *scores, f"{seconds[tool] / seconds['fxquant.amct']:.1f}"])
    return rows


def main() -> None:
    parser = parser_with_images(__doc__, [RESNET18, MOBILENET_V2])
    parser.add_argument("--count", type=int, default=64, help="calibration images, in batches of 8")
    options = parser.parse_args()
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            rows = compare(Subject(name, options.images), options.count, Path(folder))
        headers = ["model", "tool", "KL (95% interval)", "agreement", "time"]
        print(tabulate(rows, headers, "github", disable_numparse=True), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
