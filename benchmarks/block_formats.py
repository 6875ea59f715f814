"""The KL divergence of students in block formats, beside torchao's rounding of the same layers."""

import copy
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from tabulate import tabulate
from torch import Tensor, nn
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

import fxquant as fq
from benchmarks.options import parser_with_images
from benchmarks.prose import token_rows
from benchmarks.subjects import DEIT, Subject

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH, CALIBRATION_ROWS, HELD_OUT_ROWS, BATCH = 128, 32, 8, 8
Rounding = Callable[[Tensor], Tensor]


def _mxfp4(mode: ScaleCalculationMode) -> Rounding:
    return lambda x: MXTensor.to_mx(x, torch.float4_e2m1fn_x2, 32, mode).dequantize(torch.float32)


def _nvfp4(x: Tensor) -> Tensor:
    return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max())).dequantize(torch.float32)


# `to_mx` takes FLOOR by default, which is the standard's rule, and torchao's config for inference takes RCEIL.
RIVALS = {"mxfp4": [_mxfp4(ScaleCalculationMode.FLOOR), _mxfp4(ScaleCalculationMode.RCEIL)], "nvfp4": [_nvfp4]}


class Task(NamedTuple):
    model: nn.Module
    data: list[Any]
    held_out: dict[str, list[Any]]


def image_task(name: str, images: Path) -> Task:
    subject = Subject(name, images)
    return Task(subject.model(), list(subject.batches("calib")), {"images": list(subject.batches("val"))})


def text_task(name: str, other_text: Path | None) -> Task:
    def batches(rows: Tensor) -> list[Any]:
        return [{"input_ids": part} for part in rows.split(BATCH)]

    rows = token_rows(name, HELD_OUT_ROWS + CALIBRATION_ROWS, LENGTH)
    held_out = {"like text": batches(rows[:HELD_OUT_ROWS])}
    if other_text:
        text = re.sub(r"\s+", " ", other_text.read_text().replace("\n%\n", "\n"))
        ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
        held_out["other text"] = batches(ids[0, : HELD_OUT_ROWS * LENGTH].view(-1, LENGTH))
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return Task(model, batches(rows[HELD_OUT_ROWS:]), held_out)


@torch.no_grad()
def log_probabilities(model: nn.Module, batch: Any) -> Tensor:
    logits = model(**batch)["logits"] if isinstance(batch, dict) else model(batch)
    return logits.flatten(0, -2).log_softmax(1)


def kl(exact: Iterable[Tensor], model: nn.Module, batches: list[Any]) -> float:
    pairs = zip(exact, (log_probabilities(model, batch) for batch in batches), strict=True)
    return float(torch.cat([(want.exp() * (want - got)).sum(1) for want, got in pairs]).mean())


def four_bit_layers(student: nn.Module) -> list[str]:
    layers = [(name, each) for name, each in student.named_modules() if isinstance(each, fq.nn.QuantLayer)]
    return [name for name, layer in layers if layer.precision.weights.bits == 4]


@torch.no_grad()
def rounded_by(rounding: Rounding, model: nn.Module, names: list[str], with_inputs: bool) -> nn.Module:
    """Only these layers are rounded. Those that a student holds in 8 bits stay float, which favours this side."""

    def round_input(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        (x,) = inputs
        return rounding(x.flatten(0, -2).contiguous()).view_as(x)

    result = copy.deepcopy(model)
    for layer in map(result.get_submodule, names):
        layer.weight.copy_(rounding(layer.weight.detach()))
        if with_inputs:
            layer.register_forward_pre_hook(round_input)
    return result


def compare(task: Task, precision: str, exact: dict[str, list[Tensor]]) -> list[list[str]]:
    started = time.process_time()
    student = fq.quantize(task.model, task.data[0], task.data, precision)
    seconds = time.process_time() - started
    ours = {kind: kl(exact[kind], student, batches) for kind, batches in task.held_out.items()}
    names = four_bit_layers(student)
    del student
    theirs: dict[str, list[float]] = {kind: [] for kind in ours}
    for rounding in RIVALS[precision.removeprefix("w")]:
        rival = rounded_by(rounding, task.model, names, with_inputs=not precision.startswith("w"))
        for kind, batches in task.held_out.items():
            theirs[kind].append(kl(exact[kind], rival, batches))
    rows = []
    for kind, own in ours.items():
        figures = ", ".join(f"{figure:.3f}" for figure in theirs[kind])
        rows.append([precision, kind, figures, f"{own:.3f}", f"{own / min(theirs[kind]):.2f}", f"{seconds:.0f}"])
    return rows


def main() -> None:
    parser = parser_with_images(__doc__, [DEIT, SMOLLM2])
    parser.add_argument("--precisions", nargs="+", default=["mxfp4", "nvfp4", "wmxfp4", "wnvfp4"])
    parser.add_argument("--other-text", type=Path, help="a file of text that is unlike Python's documentation")
    options = parser.parse_args()
    for name in options.models:
        task = text_task(name, options.other_text) if "/" in name else image_task(name, options.images)
        exact = {kind: [log_probabilities(task.model, x) for x in batches] for kind, batches in task.held_out.items()}
        headers = (name, "scored on", "torchao's KL", "our KL", "ratio to torchao's best", "CPU seconds")
        for precision in options.precisions:
            print(tabulate(compare(task, precision, exact), headers, "github", disable_numparse=True), flush=True)


if __name__ == "__main__":
    main()
