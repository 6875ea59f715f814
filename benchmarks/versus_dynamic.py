"""A model from its ONNX files, beside ONNX Runtime's `quantize_dynamic`."""

import argparse
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from onnxruntime import quantization
from tabulate import tabulate
from torch import Tensor, nn

import fxquant as fq
from benchmarks.measures import in_turns, on_one_thread
from fxquant.algorithms.metrics import divergences
from fxquant.graph.trees import tensors_in

Run = Callable[[Any], list[Tensor]]
RIVALS = ("quantize_dynamic", "quantize_dynamic, reduce_range")


@dataclass
class Subject:
    model: nn.Module
    data: list[dict[str, Any]]
    held_out: list[dict[str, Any]]
    error: Callable[[Tensor, Tensor], Tensor]
    """Of a file's first output, after the float one."""
    free_dims: dict[str, Any] = field(default_factory=dict)
    more: Callable[[Run, Run], str] | None = None
    """A further measure of a file, after the float one."""


def kl(exact: Tensor, found: Tensor) -> Tensor:
    return divergences(exact.flatten(0, -2), found.flatten(0, -2)).mean()


def noise(exact: Tensor, found: Tensor) -> Tensor:
    return (found - exact).square().sum() / exact.square().sum()


def opened(path: Path, may_saturate: bool = True) -> Run:
    session = onnxruntime.InferenceSession(path, on_one_thread(may_saturate))
    names = [port.name for port in session.get_inputs()]

    def run(inputs: Any) -> list[Tensor]:
        feed = {name: x.numpy() for name, x in zip(names, tensors_in(inputs), strict=True)}
        return [torch.as_tensor(y) for y in session.run(None, feed)]

    return run


def folded(path: Path, scratch: Path) -> onnx.ModelProto:
    """ONNX Runtime's quantizers find some weights only once constants are folded, and trip over stated shapes."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(scratch)
    onnxruntime.InferenceSession(path, options, disabled_optimizers=["MatMulAddFusion"])
    (model := onnx.load(scratch)).graph.ClearField("value_info")
    return model


def write(tool: str, subject: Subject, path: Path) -> None:
    example = first_of(subject.data[0], 2)
    if tool in RIVALS:
        source = folded(path.with_name("float.onnx"), path)
        kinds = ["MatMul", "Gather", "LSTM"]  # with its integer convs, a file is slower than float
        quantization.quantize_dynamic(source, path, kinds, per_channel=True, reduce_range="reduce" in tool)
        return
    if tool == "float":
        shapes = {name: dict.fromkeys([0, *subject.free_dims.get(name, ())], torch.export.Dim.AUTO) for name in example}
        options: Any = {"dynamic_shapes": shapes, "external_data": False, "verbose": False}
        torch.onnx.export(subject.model, (), path, kwargs=example, **options)
        return
    precision = tool.removesuffix(", no data")
    student = fq.quantize(subject.model, example, subject.data if precision == tool else None, precision)
    fq.export_onnx(student, example, path, free_dims=subject.free_dims)


def first_of(batch: dict[str, Any], count: int) -> dict[str, Any]:
    return {name: x[:count] if isinstance(x, Tensor) else x for name, x in batch.items()}


def mean_errors(subject: Subject, runs: Mapping[str, Run], batches: list[dict[str, Any]]) -> dict[str, float]:
    """Of each file, against the file named "float"."""
    errors = dict.fromkeys(runs, 0.0)
    for batch in batches:
        outputs = {tool: run(batch)[0] for tool, run in runs.items()}
        for tool, output in outputs.items():
            errors[tool] += float(subject.error(outputs["float"], output)) / len(batches)
    return errors


def compare(name: str, subject: Subject, settings: list[str], folder: Path) -> None:
    """Files that are in the folder already are not made again."""
    tools, seconds = ["float", *RIVALS, *settings], {}
    paths = {tool: folder / f"{tool}.onnx" for tool in tools}
    for tool in (tool for tool in tools if not paths[tool].exists()):
        started = time.process_time()
        write(tool, subject, paths[tool])
        seconds[tool] = f"{time.process_time() - started:.0f}"
    runs, one = {tool: opened(path) for tool, path in paths.items()}, first_of(subject.held_out[0], 1)
    started = time.perf_counter()
    runs["float"](one)
    rounds = max(12, min(300, int(4 / (time.perf_counter() - started))))
    times = in_turns({tool: partial(run, one) for tool, run in runs.items()}, rounds)
    errors = mean_errors(subject, runs, subject.held_out)
    rows = []
    for tool in tools:
        size, share = paths[tool].stat().st_size / 1e6, times[tool] / times["float"]
        more = subject.more(runs["float"], runs[tool]) if subject.more else ""
        rows.append((tool, f"{errors[tool]:.3g}", f"{size:.2f}", f"{share:.3f}", seconds.get(tool, ""), more))
    headers = (name, subject.error.__name__, "MB", "time", "CPU seconds to make", "")
    print(tabulate(rows, headers, "github", disable_numparse=True), flush=True)


def main(subjects: Mapping[str, Callable[[str], Subject]], description: str | None) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--models", nargs="+", default=list(subjects), choices=list(subjects))
    parser.add_argument("--settings", nargs="+", default=["w8a8", "w8a8-dynamic, no data"])
    parser.add_argument("--keep", type=Path, help="a folder that keeps the files, so that they are made only once")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.models:
            torch.manual_seed(0)
            (folder := Path(options.keep or scratch, name.rpartition("/")[2])).mkdir(parents=True, exist_ok=True)
            compare(name, subjects[name](name), options.settings, folder)
