"""Times files beside each other, in their real runtimes."""

import functools
import math
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from torch import Tensor, nn

from fxquant.errors import Error
from fxquant.export import Runtime, isolation
from fxquant.export.deployed import as_files_take
from fxquant.export.job import Run
from fxquant.export.messages import quiet
from fxquant.graph.calls import Call
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured
from fxquant.graph.trees import tensors_in
from fxquant.runtimes.catalog import runtime_for
from fxquant.targets import target_of

Timer = Callable[[float], float]
"""Runs something again and again for a number of seconds, and gives the seconds of one run."""

_MOST_PARAMETERS = 100_000_000
"""No file is written only to be timed for a larger model. That would take minutes, and several times its memory."""
_ROUNDS = 5
_STEADY = 1.1  # If two measurements differ by more than this factor, the machine is too busy to time anything.
_SECONDS_PER_TURN = 0.05  # A turn holds several runs, since the first ones find the caches full of another file.
_MOST_SECONDS = 6.0  # Files that need longer than this for all rounds are slow enough to be timed in a few runs.


def seconds_of_files(students: list[Captured]) -> list[float] | None:
    """The least time of a run on the example. None if the files cannot be timed here, or only at a great cost."""
    example, runtime = students[0].example, runtime_for(target_of(students[0]))
    if example is None or is_large(students[0]) or not runtime.runs_at_real_speed or not runtime.is_installed:
        return None
    with tempfile.TemporaryDirectory() as folder, quiet():
        try:
            timers = []
            for index, student in enumerate(students):
                path = Path(folder, f"{index}{runtime.suffix}")
                runtime.export(student, example, path, free_batch=False, verify=False)
                timers.append(file_timer(runtime, runtime.load(path), as_files_take(info_of(student), example)))
            first, second = in_turns(timers), in_turns(timers)
        except (Error, ImportError):  # A student that cannot be exported here is of use all the same.
            return None
    if any(max(pair) > _STEADY * min(pair) for pair in zip(first, second, strict=True)):
        return None
    return list(map(min, first, second))


def is_large(model: nn.Module) -> bool:
    return sum(x.numel() for x in model.parameters()) > _MOST_PARAMETERS


def inputs_for(runtime: Runtime, call: Call) -> list[Tensor]:
    """The tensors of a call, as the runtime's files take them."""
    return [runtime.as_stored(x.detach().cpu().contiguous()) for x in tensors_in(call)]


def file_timer(runtime: Runtime, run: Run, call: Call) -> Timer:
    """The file runs once here, so that a fault shows before anything is timed."""
    once = functools.partial(run, inputs_for(runtime, call))
    once()
    is_built_in = type(runtime).__module__.startswith("fxquant.")  # A user's runtime may wait for a device.
    return functools.partial(isolation.least_seconds, once, is_on_cpu=is_built_in)


def in_turns(timers: Sequence[Timer], rounds: int = _ROUNDS) -> list[float]:
    """The least seconds of each. Taking turns lets a busy moment slow all alike."""
    least = [math.inf] * len(timers)
    end = time.perf_counter() + _MOST_SECONDS
    for _ in range(rounds):
        least = [min(so_far, timer(_SECONDS_PER_TURN)) for so_far, timer in zip(least, timers, strict=True)]
        if time.perf_counter() > end:
            break
    return least
