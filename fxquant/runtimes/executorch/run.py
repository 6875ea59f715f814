"""Loads a `.pte` file in ExecuTorch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any


def load(path: str, threads: int = 0) -> Callable[..., Any]:
    """All files of a process share one pool of threads. With no `threads`, it stays as it is."""
    from executorch.extension.pybindings import portable_lib
    from executorch.runtime import Runtime

    if threads and threads != portable_lib._threadpool_get_thread_count():
        portable_lib._unsafe_reset_threadpool(threads)
    program = Runtime.get().load_program(Path(path).read_bytes())
    method = program.load_method("forward")

    def run(tensors: list[Any], keeps_alive: Any = program) -> list[Any]:
        return [y.clone() for y in method.execute([in_plain_layout(x) for x in tensors])]

    return run


def in_plain_layout(x: Any) -> Any:
    """The tensor with the strides of a new one. An axis of size one may have any stride, and still be contiguous."""
    return x.contiguous().view(-1).view(x.shape)
