"""`quantize(evaluate=, max_drop=)` beside NNCF's accuracy control, with the same images, metric, bound and runtime.

Every fourth calibration image calibrates. Half of the validation images make the metric, and neither tool sees the
other half. Each tool runs in a process of its own, and its file is kept in `--folder`; delete a file to make it again.
"""

import argparse
import json
import multiprocessing
import os
import resource
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor, nn

import fxquant as fq
from benchmarks.measures import in_turns
from benchmarks.options import parser_with_images
from benchmarks.rivals import write_float
from benchmarks.subjects import BATCH, Subject, open_file
from fxquant.algorithms.metrics import divergences
from fxquant.export import isolation

MODELS = ["mobilenetv3_small_100.lamb_in1k", "efficientnet_b0.ra_in1k"]
HEADERS = ["tool", "CPU seconds", "calls", "time / float", "score", "unseen score", "unseen KL"]
_CALIBRATION_STRIDE = 4


@dataclass
class Task:
    calibration: Tensor
    images: Tensor
    labels: Tensor
    unseen_images: Tensor
    unseen_labels: Tensor

    @staticmethod
    def of(subject: Subject, metric: str, float_file: Path) -> "Task":
        """For `agreement`, the labels are the float model's own answers."""
        images = torch.cat(list(subject.batches("val")))
        if metric == "top1":
            labels = torch.tensor([int(path.name.partition("_")[0]) for path in subject.paths("val")])
        else:
            labels = logits_of(open_file(float_file, "onnxruntime"), images).argmax(1)
        calibration = torch.cat(list(subject.batches("calib")))[::_CALIBRATION_STRIDE].clone()
        return Task(calibration, images[::2].clone(), labels[::2], images[1::2].clone(), labels[1::2])


def logits_of(run: Callable[[np.ndarray], np.ndarray], images: Tensor) -> Tensor:
    return torch.from_numpy(np.concatenate([run(image[None].numpy()) for image in images]))


def with_fxquant(subject: Subject, task: Task, options: argparse.Namespace, _: Path, path: Path) -> dict[str, float]:
    calls = 0

    def top1(model: nn.Module) -> float:
        nonlocal calls
        calls += 1
        answers = torch.cat([model(batch).argmax(1) for batch in task.images.split(BATCH)])
        return float((answers == task.labels).double().mean())

    model, example, data = subject.model(), task.calibration[:1], task.calibration.split(BATCH)
    started = time.process_time()
    with isolation.in_this_process():  # The time of the worker, which checks the file, must count too.
        student = fq.quantize(model, example, data, target=options.runtime, evaluate=top1, max_drop=options.max_drop)
        # OpenVINO gets a batch of one, as it does from NNCF.
        fq.export_onnx(student, example, path, free_batch=options.runtime != "openvino")
    return {"seconds": time.process_time() - started, "calls": calls}


def with_nncf(_: Subject, task: Task, options: argparse.Namespace, source: Path, path: Path) -> dict[str, float]:
    """At its default settings, on the runtime's own graph. Its time does not include writing the float file."""
    import nncf
    import onnx
    import onnxruntime
    import openvino

    calls = 0

    def top1(model: Any, samples: Iterable[tuple[np.ndarray, int]]) -> tuple[float, list[float]]:
        nonlocal calls
        calls += 1
        if options.runtime == "onnxruntime":
            settings = onnxruntime.SessionOptions()
            settings.intra_op_num_threads = 1
            model = partial(onnxruntime.InferenceSession(model.SerializeToString(), settings).run, None)
        hits = [float(model({"x": image})[0].argmax() == label) for image, label in samples]
        return float(np.mean(hits)), hits

    calibration = nncf.Dataset([{"x": image[None].numpy()} for image in task.calibration])
    labelled = [(image[None].numpy(), int(label)) for image, label in zip(task.images, task.labels, strict=True)]
    validation = nncf.Dataset(labelled, lambda sample: {"x": sample[0]})
    started = time.process_time()
    if options.runtime == "onnxruntime":
        model, save = onnx.load(source), onnx.save
    else:
        model, save = openvino.Core().read_model(source), partial(openvino.save_model, compress_to_fp16=False)
        model.reshape([1, *task.images.shape[1:]])
    result = nncf.quantize_with_accuracy_control(
        model, calibration, validation, top1, max_drop=options.max_drop, subset_size=len(task.calibration)
    )
    save(result, path)
    return {"seconds": time.process_time() - started, "calls": calls}


TOOLS = {"nncf": with_nncf, "fxquant": with_fxquant}


def make(tool: str, subject: Subject, options: argparse.Namespace, source: Path, path: Path) -> None:
    # On one core, no runtime spends CPU time on threads that wait.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    resource.setrlimit(resource.RLIMIT_CPU, (options.limit, options.limit))
    costs = TOOLS[tool](subject, Task.of(subject, options.metric, source), options, source, path)
    path.with_suffix(".json").write_text(json.dumps(costs))


def file_of(tool: str, subject: Subject, options: argparse.Namespace, source: Path) -> Path | None:
    """None if the tool failed, or ran past the limit."""
    suffix = "xml" if (tool, options.runtime) == ("nncf", "openvino") else "onnx"
    path = options.folder / f"{subject.name}-{options.runtime}-{options.metric}-{options.max_drop}-{tool}.{suffix}"
    costs = path.with_suffix(".json")
    if not path.exists() or not costs.exists():
        process = multiprocessing.get_context("spawn").Process(target=make, args=(tool, subject, options, source, path))
        process.start()
        process.join()
        if process.exitcode:
            print(f"{tool} made no file for {subject.name}: exit code {process.exitcode}", flush=True)
            return None
    return path


def table(task: Task, paths: dict[str, Path], runtime: str) -> str:
    """All figures come from the files."""
    runs = {tool: open_file(path, runtime) for tool, path in paths.items()}
    image = task.images[:1].numpy()
    times = in_turns({tool: partial(run, image) for tool, run in runs.items()}, clock=time.process_time)
    unseen = {tool: logits_of(run, task.unseen_images) for tool, run in runs.items()}
    rows = []
    for tool, path in paths.items():
        costs = ["", ""]
        if tool in TOOLS:
            made = json.loads(path.with_suffix(".json").read_text())
            costs = [f"{made['seconds']:.0f}", made["calls"]]
        score = (logits_of(runs[tool], task.images).argmax(1) == task.labels).double().mean()
        unseen_score = (unseen[tool].argmax(1) == task.unseen_labels).double().mean()
        kl = divergences(unseen["float"], unseen[tool]).mean()
        rows.append(
            [tool, *costs, f"{times[tool] / times['float']:.2f}", f"{score:.1%}", f"{unseen_score:.1%}", f"{kl:.4f}"]
        )
    return f"{tabulate(rows, HEADERS, 'github', disable_numparse=True)}\n\nFloat: {1000 * times['float']:.1f} ms."


def main() -> None:
    parser = parser_with_images(__doc__, MODELS)
    parser.add_argument("--runtime", choices=["onnxruntime", "openvino"], default="onnxruntime")
    parser.add_argument("--metric", choices=["top1", "agreement"], default="top1")
    parser.add_argument("--max-drop", type=float, default=0.01)
    parser.add_argument("--tools", nargs="+", choices=list(TOOLS), default=list(TOOLS))
    parser.add_argument("--limit", type=int, default=3600, help="the CPU seconds after which a tool is stopped")
    parser.add_argument("--folder", type=Path, default=Path("build/bench/accuracy-control"))
    options = parser.parse_args()
    os.environ.update(NNCF_CI="1", CI="true")  # no telemetry
    options.folder.mkdir(parents=True, exist_ok=True)
    for subject in (Subject(name, options.images) for name in options.models):
        source = options.folder / f"{subject.name}-float.onnx"
        if not source.exists():
            write_float(subject.model(), next(subject.batches("calib")), source)
        paths = {tool: path for tool in options.tools if (path := file_of(tool, subject, options, source))}
        print(f"\n### {subject.name} in {options.runtime}: {options.metric} may drop by {options.max_drop}\n")
        print(table(Task.of(subject, options.metric, source), {"float": source, **paths}, options.runtime), flush=True)


if __name__ == "__main__":
    main()
