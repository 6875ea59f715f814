"""Runs, scores and times the files of image models, in any runtime, on one thread."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.measures import in_turns
from benchmarks.steps import Result
from benchmarks.subjects import Subject, open_file
from fxquant.algorithms.metrics import divergences

Files = dict[str, tuple[str, Path]]
"""Each file's runtime and path, by a label."""


class Loaded:
    """A file as a function of one image. `run` takes the file's own layout and type, which `stored` gives."""

    def __init__(self, runtime: str, path: Path) -> None:
        self._runtime = runtime
        self._input_grid = self._output_grid = (0.0, 0)  # A scale of 0 stands for floats.
        if runtime == "litert":
            self.run = self._in_litert(path)
        elif runtime == "executorch":
            from fxquant.runtimes.executorch.run import load

            on_lists = load(str(path), threads=1)
            self.run = lambda x: on_lists([x])[0]
        else:
            self.run = open_file(path, runtime)

    def _in_litert(self, path: Path) -> Callable[[Any], Any]:
        from ai_edge_litert.interpreter import Interpreter

        interpreter = Interpreter(str(path), num_threads=1)
        interpreter.allocate_tensors()
        (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
        self._input_grid, self._output_grid = source["quantization"], result["quantization"]

        def run(x: Any) -> Any:
            interpreter.set_tensor(source["index"], x)
            interpreter.invoke()
            return interpreter.get_tensor(result["index"])

        return run

    def stored(self, image: Tensor) -> Any:
        if self._runtime == "executorch":
            return image
        if self._runtime == "litert":
            image = image.permute(0, 2, 3, 1).contiguous()
        scale, zero_point = self._input_grid
        if scale:
            image = ((image / scale).round() + zero_point).clamp(-128, 127).to(torch.int8)
        return image.numpy()

    def __call__(self, image: Tensor) -> Tensor:
        scale, zero_point = self._output_grid
        return (torch.as_tensor(self.run(self.stored(image))).float() - zero_point) * (scale or 1)


def score_file(subject: Subject, runtime: str, path: Path) -> None:
    """Keeps the file's logits beside it."""
    subject.save_logits(Loaded(runtime, path), path.parent, batch=1)


def logits_of(result: Result, kind: str) -> Tensor:
    """`kind` is "like" for the photos of val/, or "unlike" for `Subject.unlike_photos`."""
    return torch.load(result["folder"] / "logits.pt")[kind]


def kl_between(exact: Result, other: Result, kind: str) -> float:
    return float(divergences(logits_of(exact, kind), logits_of(other, kind)).mean())


def milliseconds(_: Path, groups: list[Files], side: int = 224, rounds: int = 40) -> dict[str, list[dict[str, float]]]:
    """A step that times the files of each group in turns, on one image of noise."""
    image, found = torch.randn(1, 3, side, side), []
    for files in groups:
        loaded = {label: Loaded(*file) for label, file in files.items()}
        times = in_turns({label: partial(file.run, file.stored(image)) for label, file in loaded.items()}, rounds)
        found.append({label: 1000 * seconds for label, seconds in times.items()})
    return {"groups": found}
