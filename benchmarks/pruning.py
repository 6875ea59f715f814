"""What distillation wins back of a lossy pass on ResNet-18, and how fast the smaller file runs."""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from tabulate import tabulate
from torch import Tensor

import fxquant as fq
from benchmarks.measures import agreement, in_turns, with_interval
from benchmarks.subjects import RESNET18, Subject, open_file
from fxquant.algorithms.metrics import divergences
from fxquant.passes import Normalize, Pipeline
from passes.channel_pruning import PruneChannels
from passes.low_rank import LowRank

PASSES = {
    "none": [],
    "pruning": [PruneChannels(0.25)],
    "low-rank": [LowRank(0.5, ["layer[34].*.conv*"])],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder with calib/ and val/")
    parser.add_argument("--model", default=RESNET18)
    parser.add_argument("--passes", nargs="+", default=list(PASSES), choices=list(PASSES))
    options = parser.parse_args()
    subject = Subject(options.model, options.images)
    model, scoring = subject.model(), list(subject.batches("val"))
    example = scoring[0][:1]

    def scores(run: Callable) -> Tensor:
        return torch.cat([torch.from_numpy(run(batch.numpy())) for batch in scoring])

    with tempfile.TemporaryDirectory() as folder:

        def opened(graph: torch.nn.Module, name: str) -> tuple[Callable, float]:
            path = fq.export_onnx(graph, example, Path(folder, f"{name}.onnx"))
            return open_file(path, "onnxruntime"), path.stat().st_size / 1e6

        files = {"float": opened(fq.capture(model, example), "float")}
        exact = scores(files["float"][0])
        rows = {"float": ["float", "", "", "", "", ""]}
        for name in options.passes:
            started = time.process_time()
            student = fq.quantize(model, example, subject.batches("calib"), passes=PASSES[name])
            seconds = time.process_time() - started
            files[name] = opened(student, name)
            found = scores(files[name][0])
            errors = divergences(exact, found)
            alone = won_back = ""
            if PASSES[name]:
                changed = Pipeline(Normalize(), *PASSES[name])(fq.capture(model, example))
                lost = divergences(exact, scores(opened(changed, "alone")[0]))
                alone, won_back = with_interval(lost), f"{1 - errors.mean() / lost.mean():.0%}"
            rows[name] = [name, alone, with_interval(errors), won_back, agreement(exact, found), f"{seconds:.0f}"]
            print(rows[name], flush=True)
        times = in_turns({name: partial(run, example.numpy()) for name, (run, _) in files.items()})
    table = [[*row, f"{times[name] / times['float']:.2f}", f"{files[name][1]:.1f}"] for name, row in rows.items()]
    headers = ["passes", "KL, passes alone", "KL, student", "won back", "agreement", "CPU s", "latency / float", "MB"]
    print(tabulate(table, headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
