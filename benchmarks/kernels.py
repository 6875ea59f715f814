"""`quant_max` against eager PyTorch, and a QAT step against torch.ao's. The GPU rows appear if there is a GPU."""

import copy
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


def eager(x: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return (x * scale).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype), x.abs().max()


def finished(job: Callable[[], Any], device: str) -> Callable[[], Any]:
    return job if device == "cpu" else lambda: (job(), torch.cuda.synchronize())


def casts(device: str, count: int, dtype: torch.dtype) -> list[list[str]]:
    x, scale = torch.randn(count, device=device, dtype=dtype), torch.tensor([37.0], device=device)
    jobs = {f"{name} {mode}": partial(fq.quant_max, x, scale, name, mode) for name, mode in CASTS}
    jobs |= {f"eager {name}": partial(eager, x, scale, to) for name, to in DTYPES.items()}
    jobs |= {f"compiled {name}": partial(torch.compile(eager), x, scale, to) for name, to in DTYPES.items()}
    jobs["copy"] = partial(torch.empty_like(x).copy_, x)
    times = in_turns({name: finished(job, device) for name, job in jobs.items()}, 7)
    rows = []
    for name, mode in CASTS:
        own = times[f"{name} {mode}"]
        against = [f"{times[f'{way} {name}'] / own:.1f}" if name in DTYPES else "" for way in ("eager", "compiled")]
        bandwidth = (x.element_size() + 1) / own / (2 * x.element_size() / times["copy"])
        rows.append(
            [device, str(dtype), f"{name} {mode}", *against, f"{own / times['fp8_e4m3 rint']:.2f}", f"{bandwidth:.0%}"]
        )
    return rows


def qat_step(device: str) -> float:
    """Our time for a step of ResNet-18 on 16 images, as a share of torch.ao's."""
    model, x = torchvision.models.resnet18().to(device), torch.randn(16, 3, 224, 224, device=device)
    ours = fq.recipe(x).without(fq.passes.Equalize, fq.passes.Distill)(fq.capture(model, x[:2]))
    with warnings.catch_warnings(action="ignore"):
        theirs = quantize_fx.prepare_qat_fx(copy.deepcopy(model).train(), get_default_qat_qconfig_mapping("x86"), (x,))

    def step(student: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(student(x), torch.arange(16, device=device)).backward()
        optimizer.step()

    students = {"ours": ours.train(), "theirs": theirs.to(device)}
    jobs = {name: partial(step, each, torch.optim.SGD(each.parameters(), 1e-5)) for name, each in students.items()}
    times = in_turns({name: finished(job, device) for name, job in jobs.items()}, 3)
    return times["ours"] / times["theirs"]


def main() -> None:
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
        "of a copy's bandwidth",
    ]
    print(tabulate(rows, headers, "github", disable_numparse=True), end="\n\n", flush=True)
    for device in sizes:
        print(f"One QAT step on {device}, {torch.get_num_threads()} threads: {qat_step(device):.2f} of torch.ao's time")


if __name__ == "__main__":
    main()
