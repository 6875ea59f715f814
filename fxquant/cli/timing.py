"""The size and the time of each file that `quantize` wrote, beside the float model's."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from fxquant.accuracy.result import FileRow, Time
from fxquant.choosing.baselines import TORCH, times_beside_float
from fxquant.choosing.candidates import why_not_timed
from fxquant.cli.files import kind_of, on_tokens
from fxquant.cli.folders import model_files
from fxquant.cli.subjects import Subject
from fxquant.errors import summary
from fxquant.export import Runtime
from fxquant.export.deployed import as_files_take
from fxquant.files import total_bytes
from fxquant.graph.calls import Call
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured
from fxquant.graph.redaction import without_folders
from fxquant.graph.trees import map_tensors, with_tensors
from fxquant.runtimes.catalog import onnx_reader_for
from fxquant.runtimes.timing import Timer, file_timer
from fxquant.targets import as_target

_THREADS = 1  # A time on one thread holds on a busy machine too.
_ROUNDS = 3  # The summary is a guide, and must add little to the command's time.


def file_rows(paths: Sequence[Path], target: str, subject: Subject, student: Captured, example: Any) -> list[FileRow]:
    """The files are written already, so nothing that goes wrong here is an error."""
    names = {path: f"{path.name}/" if path.is_dir() else path.name for path in paths}
    rows = {path: FileRow(name, total_bytes(model_files(path))) for path, name in names.items()}
    timed = {}
    for path in paths:
        runtime = _runtime_of(path, target)
        if runtime and (reason := why_not_timed(runtime)):
            rows[path] = replace(rows[path], why_not_timed=reason)
        elif runtime:
            timed[path] = runtime
    try:
        measured = _measured(timed, subject, student, Call.of(map_tensors(Tensor.cpu, example))) if timed else {}
    except Exception as error:
        measured = {path: {"why_not_timed": without_folders(summary(error))} for path in timed}
    return [replace(row, **measured.get(path, {})) for path, row in rows.items()]


def _runtime_of(path: Path, target: str) -> Runtime | None:
    """None for a saved student."""
    if path.suffix.lower() == ".onnx":
        return onnx_reader_for(as_target(target))
    return getattr(kind_of(path), "runtime", None)


def _measured(
    runtimes: dict[Path, Runtime], subject: Subject, student: Captured, example: Call
) -> dict[Path, dict[str, Any]]:
    """The fields of each file's row."""
    for_files = as_files_take(info_of(student), example)
    timers = {str(path): _timer(path, runtime, for_files) for path, runtime in runtimes.items()}
    # A float file without a KV cache would not do the same work.
    for_float = [] if subject.onnx_options.get("kv_cache") else runtimes.values()
    times = times_beside_float(timers, for_float, subject.model.cpu(), example, _THREADS, _ROUNDS)

    sample = f"{example.kwargs['input_ids'].shape[1]} tokens" if subject.takes_text else f"one {subject.noun}"
    if subject.has_decoder:
        sample += f" and an answer of {example.kwargs['decoder_input_ids'].shape[1]} tokens at once,"
    fields = {}
    for path, runtime in runtimes.items():
        float_runtime = runtime.name if runtime.name in times.of_float else TORCH
        of_file = Time(times.of_files[str(path)], runtime.name)
        of_float = Time(times.of_float[float_runtime], float_runtime)
        fields[path] = {"time": of_file, "float_time": of_float, "timed_on": f"{sample} on one thread"}
    return fields


def _timer(path: Path, runtime: Runtime, example: Call) -> Timer:
    run = runtime.load_with_threads(path, _THREADS)
    if not example.kwargs:
        return file_timer(runtime, run, example)
    shapes = runtime.input_shapes(path)

    def run_on_tokens(tensors: list[Tensor]) -> list[Tensor]:
        return on_tokens(run, shapes, **with_tensors(example, tensors).kwargs)

    return file_timer(runtime, run_on_tokens, example)
