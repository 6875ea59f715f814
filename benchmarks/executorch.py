"""`export_executorch` beside PT2E's `XNNPACKQuantizer` and the float file, at batch 1 on one thread."""

from functools import partial

import torch
from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
from tabulate import tabulate

import fxquant as fq
from benchmarks.device_runs import Trial, parse
from benchmarks.measures import in_turns
from benchmarks.pt2e import write_as_it_is, write_with_pt2e
from fxquant.runtimes.executorch.run import load
from tests.pte_contents import Contents


def rows_of(trial: Trial) -> list[list[str]]:
    writers = {
        "float": partial(write_as_it_is, trial.teacher, (trial.example,)),
        "PT2E": partial(write_with_pt2e, trial.teacher, [(photo,) for photo in torch.cat(trial.data).split(1)]),
        "fxquant": lambda path: fq.export_executorch(trial.student("executorch"), trial.example, path),
    }
    paths = {name: trial.file(f"{name}.pte", write) for name, write in writers.items()}
    runs = {name: load(str(path)) for name, path in paths.items()}
    times = in_turns({name: partial(run, [trial.example]) for name, run in runs.items()})
    rows = []
    for name in ("PT2E", "fxquant"):
        kl, contents = trial.kl(lambda photo, run=runs[name]: run([photo])[0]), Contents.of(paths[name])
        sizes = [f"{paths[name].stat().st_size / 1e6:.2f}", f"{times[name] / times['float']:.2f}"]
        counts = [len(contents.graphs), len(contents.outside), contents.nodes(on_integers=False).total()]
        rows.append([trial.name, name, f"{kl:.4f}", *sizes, *map(str, counts)])
    return [
        *rows,
        [trial.name, "fxquant's ONNX file", f"{trial.kl_in_onnx_runtime(trial.onnx_file('onnxruntime')):.4f}"],
    ]


def main() -> None:
    options = parse(__doc__, scored=200)
    _unsafe_reset_threadpool(1)
    rows = [row for name in options.models for row in rows_of(Trial(name, options))]
    headers = ["Model", "Flow", "KL", "MB", "Time / float", "Delegates", "Kernels outside", "Float ops inside"]
    print(tabulate(rows, headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
