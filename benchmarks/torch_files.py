"""A student in eval mode and its three kinds of torch file, beside the float model, at batch 1 on one thread."""

import argparse
import itertools
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tabulate import tabulate
from torch import Tensor, nn

import fxquant as fq
from benchmarks.measures import in_turns
from benchmarks.options import parser_with_images
from benchmarks.subjects import BATCH, CNNS, DEIT, Subject
from fxquant.algorithms.metrics import divergences

MODELS = [*(name for name in CNNS if not name.startswith("resnet50")), DEIT]
HEADERS = ["of float in PyTorch", "of float in that runtime", "size", "KL from float", "KL from the student"]


class Kind(NamedTuple):
    write: Callable[..., Path]
    load: Callable[[str], Any]
    of_float: Callable[[nn.Module, Tensor], Any]
    """The float model as torch itself brings it to the same runtime."""


def float_program(model: nn.Module, x: Tensor) -> torch.export.ExportedProgram:
    return torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))


def float_package(model: nn.Module, x: Tensor) -> Any:
    path = torch._inductor.aoti_compile_and_package(float_program(model, x), inductor_configs={"freezing": True})
    return torch._inductor.aoti_load_package(path)


KINDS = {
    "torchscript": Kind(fq.export_torchscript, torch.jit.load, partial(torch.jit.trace, check_trace=False)),
    "program": Kind(
        fq.export_program, lambda path: torch.export.load(path).module(), lambda *both: float_program(*both).module()
    ),
    "package": Kind(fq.export_package, lambda path: torch._inductor.aoti_load_package(path), float_package),
}


def rows_of(subject: Subject, options: argparse.Namespace) -> list[list[str]]:
    batches = max(options.most_images // BATCH, 1)
    model = subject.model()
    data, scoring = (list(itertools.islice(subject.batches(part), batches)) for part in ("calib", "val"))
    example = data[0][:2]
    student = fq.quantize(model, example, data, target=options.target)
    ours, floats, sizes = {"student": student}, {"student": model}, {"student": ""}
    with tempfile.TemporaryDirectory() as folder:
        for name in options.files:
            path = KINDS[name].write(student, example, Path(folder, f"{name}.pt2"))
            ours[name] = KINDS[name].load(str(path))
            if name != "package" or options.float_package:
                floats[name] = KINDS[name].of_float(model, example)
            sizes[name] = f"{path.stat().st_size / sum(x.nbytes for x in model.parameters()):.2f}"
    runs = ours | {f"float {name}": run for name, run in floats.items()}
    times = in_turns({name: partial(run, example[:1]) for name, run in runs.items()}, options.rounds, time.process_time)
    exact = torch.cat([model(x) for x in scoring])
    logits = {name: torch.cat([run(x) for x in scoring]) for name, run in ours.items()}
    return [
        [
            name,
            *(f"{times[name] / times[f'float {each}']:.2f}" if each in floats else "" for each in ("student", name)),
            sizes[name],
            *(f"{divergences(y, logits[name]).mean():.2g}" for y in (exact, logits["student"])),
        ]
        for name in ours
    ]


@torch.no_grad()
def main() -> None:
    parser = parser_with_images(__doc__, MODELS)
    parser.add_argument("--files", nargs="*", choices=KINDS, default=list(KINDS), help="a package takes minutes")
    parser.add_argument("--target", default="onnxruntime", help="'pytorch' suits the program and the package")
    parser.add_argument("--float-package", action="store_true", help="also compile the float model")
    parser.add_argument("--most-images", type=int, default=256, help="to calibrate on, and to score on")
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.models:
        rows = rows_of(Subject(name, options.images), options)
        print(tabulate(rows, [name, *HEADERS], "github", disable_numparse=True), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
