"""Times files beside the float model: in torch, and in those of their runtimes that read ONNX."""

import functools
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxquant.export import Runtime, isolation
from fxquant.export.messages import quiet
from fxquant.graph.calls import Call
from fxquant.graph.state import preserved
from fxquant.graph.trees import tensors_in, with_tensors
from fxquant.internals.torch import without_older_exporters_log
from fxquant.runtimes.timing import Timer, file_timer, in_turns, is_large

TORCH = "PyTorch"
_OPSET = 20  # This is the newest opset that torch's older exporter writes.


class Times(NamedTuple):
    """The milliseconds of one run on the example."""

    of_files: dict[str, float]
    of_float: dict[str, float]
    """By the name of the runtime."""


@torch.no_grad()
def times_beside_float(
    files: Mapping[str, Timer], runtimes: Iterable[Runtime], model: nn.Module, example: Call, threads: int, rounds: int
) -> Times:
    """`model` and `example` are in float32 on the CPU. `runtimes` are those of the files."""
    with tempfile.TemporaryDirectory() as folder, _torch_threads(threads), preserved(model.modules()):
        floats: dict[str, Timer] = {TORCH: functools.partial(isolation.least_seconds, lambda: example.on(model))}
        floats |= _onnx_timers(runtimes, model, example, Path(folder, "float.onnx"), threads)
        milliseconds = [1000 * seconds for seconds in in_turns([*files.values(), *floats.values()], rounds)]
    of_files, of_float = milliseconds[: len(files)], milliseconds[len(files) :]
    return Times(dict(zip(files, of_files, strict=True)), dict(zip(floats, of_float, strict=True)))


@contextmanager
def _torch_threads(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _onnx_timers(
    runtimes: Iterable[Runtime], model: nn.Module, example: Call, path: Path, threads: int
) -> dict[str, Timer]:
    """A runtime that cannot run the float file is left out."""
    readers = {runtime.name: runtime for runtime in runtimes if runtime.suffix == ".onnx"}
    if not readers or is_large(model) or not _write_float(model, example, path):
        return {}
    timers = {}
    for name, runtime in readers.items():
        with suppress(Exception):  # A user's runtime raises errors of its own.
            timers[name] = file_timer(runtime, runtime.load_with_threads(path, threads), example)
    return timers


class _OnFlatTensors(nn.Module):
    def __init__(self, model: nn.Module, example: Call) -> None:
        super().__init__()
        self.model, self.example = model, example
        self.training = False

    def forward(self, *tensors: Tensor) -> Any:
        call = with_tensors(self.example, tensors)
        return tuple(tensors_in(self.model(*call.args, **call.kwargs)))


def _write_float(model: nn.Module, example: Call, path: Path) -> bool:
    """torch's older exporter is several times as quick. It freezes sizes and branches, which suits a timed run."""
    inputs = tuple(tensors_in(example.copy()))
    try:
        with quiet(), without_older_exporters_log():
            torch.onnx.export(_OnFlatTensors(model, example), inputs, path, dynamo=False, opset_version=_OPSET)
    except Exception:  # The time in torch then stands alone.
        return False
    return True
