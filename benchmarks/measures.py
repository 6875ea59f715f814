"""How the benchmarks time things and compare logits."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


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
