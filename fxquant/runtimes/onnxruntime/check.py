"""Checks a file in ONNX Runtime. The graph as written must match closely, and the optimizer may round otherwise."""

from pathlib import Path

import onnx

from fxquant.export import Draft, Outcome, isolation
from fxquant.export.job import Run
from fxquant.runtimes.onnxruntime import run

NAME = "ONNX Runtime"


def load_as_written(path: Path) -> Run:
    """Each node then computes what the ONNX standard says, so any runtime's file can be checked this way."""
    return _load(path, optimizes=False)


def load_optimized(path: Path, threads: int = 0) -> Run:
    return _load(path, optimizes=True, threads=threads)


def _load(path: Path, optimizes: bool, threads: int = 0) -> Run:
    onnx.checker.check_model(path)
    return isolation.on_tensors(isolation.start(run.load, path, optimizes, threads))


def problem_as_written(draft: Draft) -> str | None:
    return draft.find_problem(NAME, load_as_written)


def problem_optimized(draft: Draft) -> str | None:
    if draft.find_problem(NAME, load_optimized) is None:  # This one run usually settles both questions.
        return None
    return problem_as_written(draft) or draft.find_problem(NAME, load_optimized, Outcome.beyond_arithmetic)
