"""Times the files of several students beside each other, in their real runtime."""

import math
import os
import tempfile
import time
from pathlib import Path

from torch import Tensor

from fxquant.errors import Error
from fxquant.export import Runtime, isolation
from fxquant.export.job import Run, in_float32
from fxquant.export.messages import quiet
from fxquant.graph.module import Captured
from fxquant.graph.trees import tensors_in
from fxquant.runtimes.catalog import runtime_for
from fxquant.targets import target_of

_MOST_PARAMETERS = 100_000_000  # The export of a larger student takes minutes, and several times its memory.
_ROUNDS = 5
_STEADY = 1.1  # If two measurements differ by more than this factor, the machine is too busy to time anything.
_SECONDS_PER_TURN = 0.05  # A turn holds several runs, since the first ones find the caches full of another file.


def seconds_of_files(students: list[Captured]) -> list[float] | None:
    """The least time of a run on the example. None if the files cannot be timed here, or only at a great cost."""
    example, runtime = students[0].example, runtime_for(target_of(students[0]))
    is_large = sum(x.numel() for x in students[0].parameters()) > _MOST_PARAMETERS
    if example is None or is_large or not runtime.runs_at_real_speed or not runtime.is_installed:
        return None
    inputs = [runtime.as_stored(x.detach().cpu()) for x in tensors_in(in_float32(example))]
    with tempfile.TemporaryDirectory() as folder, quiet():
        try:
            runs = []
            for index, student in enumerate(students):
                path = Path(folder, f"{index}{runtime.suffix}")
                runtime.export(student, example, path, free_batch=False, verify=False)
                runs.append(_loaded_here(runtime, path, inputs))
            first, second = _in_turns(runs, inputs), _in_turns(runs, inputs)
        except (Error, ImportError):  # A student that cannot be exported here is of use all the same.
            return None
    if any(max(pair) > _STEADY * min(pair) for pair in zip(first, second, strict=True)):
        return None
    return list(map(min, first, second))


def _loaded_here(runtime: Runtime, path: Path, inputs: list[Tensor]) -> Run:
    """The pipe to the worker would add to the time. The file runs there once, so that a crash is only an error."""
    runtime.load(path)(inputs)
    variables = set(os.environ)
    with isolation.in_this_process():
        run = runtime.load(path)
    for name in os.environ.keys() - variables:  # A loader may set variables that are meant for the worker alone.
        del os.environ[name]
    return run


def _in_turns(runs: list[Run], inputs: list[Tensor]) -> list[float]:
    rounds = [[_least_seconds(run, inputs) for run in runs] for _ in range(_ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def _least_seconds(run: Run, inputs: list[Tensor]) -> float:
    """Other work on the machine can only add time."""
    least, end = math.inf, time.perf_counter() + _SECONDS_PER_TURN
    while (started := time.perf_counter()) < end:
        run(inputs)
        least = min(least, time.perf_counter() - started)
    return least
