"""The three kinds of torch file beside the float model in PyTorch, at batch 1 on one thread."""

import tempfile
from functools import partial
from pathlib import Path

import torch
from tabulate import tabulate

import fxquant as fq
from benchmarks.measures import in_turns
from benchmarks.options import parser_with_images
from benchmarks.subjects import RESNET18, Subject
from fxquant.algorithms.metrics import divergences

FILES = {
    fq.export_torchscript: torch.jit.load,
    fq.export_program: lambda path: torch.export.load(path).module(),
    fq.export_package: lambda path: torch._inductor.aoti_load_package(str(path)),
}


@torch.no_grad()
def main() -> None:
    options = parser_with_images(__doc__, [RESNET18]).parse_args()
    torch.set_num_threads(1)
    for subject in (Subject(name, options.images) for name in options.models):
        model, data, scoring = subject.model(), list(subject.batches("calib")), list(subject.batches("val"))
        student, example = fq.quantize(model, data[0][:2], data), data[0][:2]
        with tempfile.TemporaryDirectory() as folder:
            paths = {write: write(student, example, Path(folder, f"{write.__name__}.pt2")) for write in FILES}
            loaded = {write.__name__: FILES[write](path) for write, path in paths.items()}
            sizes = [path.stat().st_size / sum(x.nbytes for x in model.parameters()) for path in paths.values()]
        times = in_turns({name: partial(run, example[:1]) for name, run in {"float": model, **loaded}.items()}, 30)
        exact, simulated, *found = (torch.cat([run(x) for x in scoring]) for run in (model, student, *loaded.values()))
        rows = [
            [
                name,
                f"{times[name] / times['float']:.2f}",
                f"{size:.2f}",
                *(f"{divergences(y, own).mean():.2g}" for y in (exact, simulated)),
            ]
            for name, size, own in zip(loaded, sizes, found, strict=True)
        ]
        print(
            tabulate(
                rows,
                [subject.name, "latency", "size", "KL from float", "KL from the student"],
                "github",
                disable_numparse=True,
            )
        )


if __name__ == "__main__":
    main()
