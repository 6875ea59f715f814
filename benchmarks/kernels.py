"""`quant_max` against eager PyTorch, and a QAT step against torch.ao's. The GPU rows appear if there is a GPU."""

import argparse
import copy
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torchvision
from tabulate import tabulate
from torch import Tensor, nn
from torch.ao.quantization import get_default_qat_qconfig_mapping, quantize_fx

import fxquant as fq
from benchmarks.measures import in_turns

CASTS = [("fp8_e4m3", "rint"), ("fp8_e5m2", "rint"), ("hif8", "round"), ("hif8", "hybrid")]
DTYPES = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
QAT_MODELS = ["resnet18", "mobilenet_v2", "mobilenet_v3_small"]
LAYOUTS = {"contiguous": torch.contiguous_format, "channels last": torch.channels_last}
CLOCKS = {"cpu": time.process_time, "cuda": time.perf_counter}  # Other work on the machine adds no CPU time.


def eager(x: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return (x * scale).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype), x.abs().max()


def finished(job: Callable[[], Any], device: str) -> Callable[[], Any]:
    return job if device == "cpu" else lambda: (job(), torch.cuda.synchronize())


def casts(device: str, count: int, dtype: torch.dtype) -> list[list[str]]:
    x, scale = torch.randn(count, device=device, dtype=dtype), torch.tensor([37.0], device=device)
    jobs = {f"{name} {mode}": partial(fq.quant_max, x, scale, name, mode) for name, mode in CASTS}
    jobs |= {f"eager {name}": partial(eager, x, scale, to) for name, to in DTYPES.items()}
    jobs |= {f"compiled {name}": partial(torch.compile(eager), x, scale, to) for name, to in DTYPES.items()}
    jobs["read"] = x.view(torch.float32).sum
    times = in_turns({name: finished(job, device) for name, job in jobs.items()}, 7, CLOCKS[device])
    rows = []
    for name, mode in CASTS:
        own = times[f"{name} {mode}"]
        against = [f"{times[f'{way} {name}'] / own:.1f}" if name in DTYPES else "" for way in ("eager", "compiled")]
        ratios = own / times["fp8_e4m3 rint"], times["read"] / own
        rows.append([device, str(dtype), f"{name} {mode}", *against, *(f"{ratio:.2f}" for ratio in ratios)])
    return rows


def qat_step(device: str, name: str, rounds: int) -> list[str]:
    """Our time for a step on 16 images as a share of torch.ao's, for each layout of the images."""
    model, x = torchvision.models.get_model(name).to(device), torch.randn(16, 3, 224, 224, device=device)
    ours = fq.recipe(x[:2]).without(fq.passes.Equalize, fq.passes.Distill, fq.passes.Repair)(fq.capture(model, x[:2]))
    with warnings.catch_warnings(action="ignore"):
        theirs = quantize_fx.prepare_qat_fx(copy.deepcopy(model).train(), get_default_qat_qconfig_mapping("x86"), (x,))

    def step(student: nn.Module, optimizer: torch.optim.Optimizer, images: Tensor) -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(student(images), torch.arange(16, device=device)).backward()
        optimizer.step()

    students = {"ours": ours.train(), "theirs": theirs.to(device)}
    jobs = {}
    for side, student in students.items():
        optimizer = torch.optim.SGD(student.parameters(), 1e-5)
        for layout, memory_format in LAYOUTS.items():
            images = x.contiguous(memory_format=memory_format)
            jobs[f"{side} {layout}"] = finished(partial(step, student, optimizer, images), device)
    times = in_turns(jobs, rounds, CLOCKS[device])
    return [device, name, *(f"{times[f'ours {layout}'] / times[f'theirs {layout}']:.2f}" for layout in LAYOUTS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", default=QAT_MODELS, help="torchvision's names, for the QAT step")
    parser.add_argument("--rounds", type=int, default=3, help="of the QAT step")
    options = parser.parse_args()
    torch.set_num_threads(1)
    sizes = {"cpu": 1 << 24} | ({"cuda": 1 << 28} if torch.cuda.is_available() else {})
    rows = [
        row
        for device in sizes
        for dtype in (torch.float32, torch.bfloat16)
        for row in casts(device, sizes[device], dtype)
    ]
    headers = [
        "device",
        "input",
        "cast",
        "times as fast as eager",
        "as torch.compile",
        "time against E4M3",
        "of a plain read's speed",
    ]
    print(tabulate(rows, headers, "github", disable_numparse=True), end="\n\n", flush=True)
    steps = [qat_step(device, name, options.rounds) for device in sizes for name in options.models]
    print(tabulate(steps, ["device", "a QAT step, of torch.ao's time", *LAYOUTS], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
