"""Accuracy in the 8-bit float formats: from the file in ONNX Runtime, or from the student where no file can hold it."""

import tempfile
from pathlib import Path

import torch
from tabulate import tabulate

import fxquant as fq
from benchmarks.measures import agreement, with_interval
from benchmarks.options import parser_with_images
from benchmarks.subjects import MOBILENET_V2, RESNET18, Subject, open_file
from fxquant.algorithms.metrics import divergences


@torch.no_grad()
def main() -> None:
    options = parser_with_images(__doc__, [RESNET18, MOBILENET_V2]).parse_args()
    for subject in (Subject(name, options.images) for name in options.models):
        model, data, scoring = subject.model(), list(subject.batches("calib")), list(subject.batches("val"))
        exact, rows = torch.cat([model(batch) for batch in scoring]), []
        for precision in ("fp8_e4m3", "fp8_e5m2", "hif8"):
            student = fq.quantize(model, data[0][:2], data, precision)
            if precision == "hif8":
                found = torch.cat([student(batch) for batch in scoring])
            else:
                with tempfile.TemporaryDirectory() as folder:
                    run = open_file(fq.export_onnx(student, data[0][:2], Path(folder, "model.onnx")), "onnxruntime")
                found = torch.cat([torch.from_numpy(run(batch.numpy())) for batch in scoring])
            rows.append([subject.name, precision, with_interval(divergences(exact, found)), agreement(exact, found)])
        print(
            tabulate(rows, ["model", "precision", "KL (95% interval)", "agreement"], "github"), end="\n\n", flush=True
        )


if __name__ == "__main__":
    main()
