"""One cell of the benchmark: one tool on one model, in a process of its own. It leaves a file, logits and costs."""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

import fxquant as fq
from benchmarks.rivals import RIVALS
from benchmarks.subjects import Subject, open_file


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def runtime_of(tool: str) -> str:
    return "openvino" if tool.endswith("openvino") else "onnxruntime"


def _mixed_at_the_size_of(name: str, model: nn.Module, example: Tensor, data: Any) -> dict[str, str]:
    precision = fq.formats.Precision.of(name)
    first, *inner, last = (x.weight.numel() for x in model.modules() if isinstance(x, nn.Conv2d | nn.Linear))
    bits = (8 * (first + last) + precision.weights.bits * sum(inner)) / (first + last + sum(inner))
    return fq.choose_precisions(model, example, data, bits=bits, activation_bits=precision.activations.bits)


def with_fxquant(subject: Subject, setting: str, path: Path) -> dict[str, float]:
    """A precision, then any of -mixed, -thorough, -quarter, -nodata and -openvino."""
    precision, *words = setting.split("-")
    model, example = subject.model(), next(subject.batches("calib"))[:2]
    data = list(subject.batches("calib"))
    data = data[::4] if "quarter" in words else None if "nodata" in words else data
    effort = "thorough" if "thorough" in words else "fast"
    started, overrides = time.perf_counter(), None
    if "mixed" in words:
        overrides = _mixed_at_the_size_of(precision, model, example, data)
    student = fq.quantize(model, example, data, precision, runtime_of(setting), effort, overrides)
    costs = {"seconds": time.perf_counter() - started, "peak": peak_memory()}
    fq.export_onnx(student, example, path)
    return costs


def main(name: str, tool: str, images: str, source: str, output: str) -> None:
    """`tool` is a rival or a setting of fxquant. `source` is the float file."""
    subject, path = Subject(name, Path(images)), Path(output)
    if tool in RIVALS:
        costs = {"seconds": RIVALS[tool](subject, Path(source), path), "peak": peak_memory()}
    else:
        costs = with_fxquant(subject, tool, path)
    run = open_file(path, runtime_of(tool))
    np.save(path.with_suffix(".npy"), np.concatenate([run(batch.numpy()) for batch in subject.batches("val")]))
    path.with_suffix(".json").write_text(json.dumps(costs))


if __name__ == "__main__":
    main(*sys.argv[1:])
