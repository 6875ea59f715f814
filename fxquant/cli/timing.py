"""The lines of `quantize`'s summary that give each file's time beside the float model's."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from fxquant.choosing.baselines import TORCH, times_beside_float
from fxquant.choosing.candidates import why_not_timed
from fxquant.choosing.result import in_three_digits
from fxquant.cli.files import kind_of, on_tokens
from fxquant.cli.subjects import Subject
from fxquant.errors import summary
from fxquant.export import Runtime
from fxquant.graph.calls import Call
from fxquant.graph.trees import map_tensors, with_tensors
from fxquant.runtimes.catalog import onnx_reader_for
from fxquant.runtimes.timing import Timer, file_timer
from fxquant.targets import as_target

_THREADS = 1  # A time on one thread holds on a busy machine too.
_ROUNDS = 3  # The summary is a guide, and must add little to the command's time.


def time_lines(paths: Sequence[Path], target: str, subject: Subject, example: Any) -> list[str]:
    """The files are written already, so nothing that goes wrong here is an error."""
    runtimes = {str(path): runtime for path in paths if (runtime := _runtime_of(path, target))}
    reasons = {name: reason for name, runtime in runtimes.items() if (reason := why_not_timed(runtime))}
    lines = [f"{name} is not timed: {reason}" for name, reason in reasons.items()]
    timed = {name: runtime for name, runtime in runtimes.items() if name not in reasons}
    if not timed:
        return lines
    try:
        return _measured_lines(timed, subject, Call.of(map_tensors(Tensor.cpu, example))) + lines
    except Exception as error:
        return [f"the files are not timed: {summary(error)}"]


def _runtime_of(path: Path, target: str) -> Runtime | None:
    """None for a saved student."""
    if path.suffix.lower() == ".onnx":
        return onnx_reader_for(as_target(target))
    return getattr(kind_of(path), "runtime", None)


def _measured_lines(runtimes: dict[str, Runtime], subject: Subject, example: Call) -> list[str]:
    timers = {name: _timer(Path(name), runtime, example) for name, runtime in runtimes.items()}
    # A float file without a KV cache would not do the same work.
    for_float = [] if subject.onnx_options.get("kv_cache") else runtimes.values()
    times = times_beside_float(timers, for_float, subject.model.cpu(), example, _THREADS, _ROUNDS)

    sample = f"{example.kwargs['input_ids'].shape[1]} tokens" if subject.takes_text else "one image"
    lines = []
    for name, runtime in runtimes.items():
        float_runtime = runtime.name if runtime.name in times.of_float else TORCH
        of_file, of_float = times.of_files[name], times.of_float[float_runtime]
        lines.append(
            f"{name} takes {in_three_digits(of_file)} ms in {runtime.name} for {sample} on one thread, which is "
            f"{of_file / of_float:.2f} of float's {in_three_digits(of_float)} ms in {float_runtime}"
        )
    return lines


def _timer(path: Path, runtime: Runtime, example: Call) -> Timer:
    run = runtime.load_with_threads(path, _THREADS)
    if not example.kwargs:
        return file_timer(runtime, run, example)
    shapes = runtime.input_shapes(path)

    def run_on_tokens(tensors: list[Tensor]) -> list[Tensor]:
        return on_tokens(run, shapes, **with_tensors(example, tensors).kwargs)

    return file_timer(runtime, run_on_tokens, example)
