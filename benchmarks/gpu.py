"""On a CUDA device: the time of `quantize`, of a QAT step beside torch.ao's, and of `quant_max` beside Inductor.

The weights and the images are random, since only time is measured. Name parts to run only those:

    python -m benchmarks.gpu quantize qat quant_max
"""

import copy
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import timm
import torch
from tabulate import tabulate
from torch import Tensor, nn
from torch.ao.quantization import get_default_qat_qconfig_mapping, quantize_fx

import fxquant as fq
from benchmarks.measures import in_turns
from benchmarks.tables.calls import eager

DEVICE = "cuda"
MODELS = ["resnet18", "resnet50", "mobilenetv3_large_100", "deit_small_patch16_224"]
QAT_JOBS = [("resnet18", 64), ("resnet18", 256), ("resnet50", 128)]


def seconds_of(jobs: Mapping[str, Callable[[], Any]], calls: int, rounds: int) -> dict[str, float]:
    """Each job is called several times before the host waits, as it is in a loop."""

    def repeat(job: Callable[[], Any]) -> None:
        for _ in range(calls):
            job()
        torch.cuda.synchronize()

    times = in_turns({name: partial(repeat, job) for name, job in jobs.items()}, rounds)
    return {name: seconds / calls for name, seconds in times.items()}


def model_for(name: str, images: Tensor) -> nn.Module:
    """Its BatchNorms get the statistics of the images, or the activations would fade away."""
    model = timm.create_model(name).to(DEVICE)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            nn.init.ones_(norm.weight)  # timm starts each residual branch at zero.
    torch.optim.swa_utils.update_bn([images[:32]], model, DEVICE)
    return model.eval()


def time_quantize(name: str, precision: str, images: Tensor) -> list[str]:
    model = model_for(name, images)
    torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    fq.quantize(model, images[:2].to(DEVICE), images.split(32), precision, min_snr_db=None)
    torch.cuda.synchronize()
    return [name, precision, f"{time.perf_counter() - started:.1f}", f"{torch.cuda.max_memory_allocated() / 1e9:.1f}"]


def quantize() -> None:
    images = torch.randn(256, 3, 224, 224)
    time_quantize(MODELS[0], "w8a8", images[:32])  # This loads CUDA's libraries and compiles the kernels.
    rows = [time_quantize(name, "w8a8", images) for name in MODELS]
    rows.append(time_quantize(MODELS[0], "w4a8", images))
    show(rows, "model", "precision", "seconds for 256 images", "peak GB")


def training_step(model: nn.Module, x: Tensor) -> Callable[[], None]:
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    labels = torch.arange(len(x), device=DEVICE)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()

    return step


def time_qat(name: str, batch: int) -> list[str]:
    import torchvision

    model, x = torchvision.models.get_model(name).to(DEVICE), torch.randn(batch, 3, 224, 224, device=DEVICE)
    ours = fq.recipe(x[:8]).without(fq.passes.Equalize, fq.passes.Distill, fq.passes.Repair)(fq.capture(model, x[:2]))
    with warnings.catch_warnings(action="ignore"):
        theirs = quantize_fx.prepare_qat_fx(copy.deepcopy(model).train(), get_default_qat_qconfig_mapping("x86"), (x,))
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(ours).train(), (x,), allow_unused_input=True)
    models = {"float": model.train(), "torch.ao": theirs.to(DEVICE), "ours": ours.train(), "graphed": graphed}
    times = seconds_of({label: training_step(each, x) for label, each in models.items()}, calls=2, rounds=3)
    return [name, str(batch), *(f"{seconds * 1e3:.1f}" for seconds in times.values())]


def qat() -> None:
    rows = [time_qat(*job) for job in QAT_JOBS]
    show(rows, "model", "batch", "float, ms", "`prepare_qat_fx`", "fxquant", "fxquant in a CUDA graph")


def time_quant_max(dtype: torch.dtype) -> list[str]:
    x, scale = torch.randn(1 << 28, device=DEVICE, dtype=dtype), torch.tensor([37.0], device=DEVICE)
    jobs = {
        "e4m3": partial(fq.quant_max, x, scale, "fp8_e4m3"),
        "hif8": partial(fq.quant_max, x, scale, "hif8", "hybrid"),
        "inductor": partial(torch.compile(eager), x, scale, torch.float8_e4m3fn),
        "eager": partial(eager, x, scale, torch.float8_e4m3fn),
        "copy": partial(torch.empty_like(x).copy_, x),
    }
    return [str(dtype), *(f"{seconds * 1e3:.2f}" for seconds in seconds_of(jobs, calls=10, rounds=5).values())]


def quant_max() -> None:
    rows = [time_quant_max(dtype) for dtype in (torch.float32, torch.bfloat16)]
    show(rows, "2²⁸ values of", "E4M3, ms", "HiFloat8, hybrid", "Inductor, E4M3", "eager, E4M3", "a copy")


def show(rows: list[list[str]], *headers: str) -> None:
    print(tabulate(rows, headers, "github", disable_numparse=True), end="\n\n", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (quantize, qat, quant_max)}
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA device")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    for name in sys.argv[1:] or parts:
        torch.manual_seed(0)
        parts[name]()


if __name__ == "__main__":
    main()
