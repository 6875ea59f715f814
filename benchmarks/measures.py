"""How the benchmarks time things and compare logits."""

import contextlib
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import psutil
import torch
from torch import Tensor


def on_one_thread(may_saturate: bool = True) -> onnxruntime.SessionOptions:
    """On an x86 CPU without VNNI, products of weights at their full range saturate, unless slower kernels run them.

    The rivals' files have such weights. They are scored with `may_saturate=False`, which shows them at their best.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if not may_saturate:
        options.add_session_config_entry("session.x64quantprecision", "1")
    return options


def in_turns(
    jobs: Mapping[str, Callable[[], Any]], rounds: int = 50, clock: Callable[[], float] = time.perf_counter
) -> dict[str, float]:
    """The lower quartile of the seconds. Taking turns lets a busy moment slow all alike."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            job()  # the others have just emptied the cache
            started = clock()
            job()
            times[name].append(clock() - started)
    return {name: float(np.quantile(own, 0.25)) for name, own in times.items()}


def with_interval(values: Tensor) -> str:
    draws = torch.randint(len(values), (2000, len(values)), generator=torch.Generator().manual_seed(0))
    low, high = np.quantile(values[draws].mean(1), [0.025, 0.975])
    return f"{values.mean():.4f} ({low:.4f} to {high:.4f})"


def agreement(exact: Tensor, other: Tensor) -> str:
    return f"{(exact.argmax(1) == other.argmax(1)).double().mean():.1%}"


def cpu_seconds() -> float:
    """Of this process and all its descendants, running or ended. fxquant checks each file in a worker process."""
    total, own = 0.0, psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            used = process.cpu_times()
            total += used.user + used.system + used.children_user + used.children_system
    return total


def costs_of(job: Callable[[], Any]) -> dict[str, float]:
    """The job's CPU seconds, and this process's peak of memory. `getrusage` would count its parent's peak too."""
    started = cpu_seconds()
    job()
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return {"seconds": cpu_seconds() - started, "GB": int(status["VmHWM"].split()[0]) * 1024 / 1e9}
