"""The process in which runtimes load and run files.

It is started by its path, and reads each loader's module by its path too, since importing fxquant takes seconds.
"""

import functools
import importlib.util
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

_IDLE_SECONDS = 60
"""After this time, a worker that holds no file ends, and so gives its memory back."""


@functools.cache
def _module_at(path: str) -> ModuleType:
    spec: Any = importlib.util.spec_from_file_location("loader", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _as_in_caller(directory: str | None, environment: dict[str, str], import_path: list[str]) -> Iterator[None]:
    """The worker leaves the directory afterwards, since the caller may delete it."""
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment.items() - os.environ.items())
    sys.path[:] = import_path
    importlib.invalidate_caches()
    _leave_directory()
    if directory is not None:
        with suppress(OSError):  # It may be gone when a file is loaded again.
            os.chdir(directory)
    try:
        yield
    finally:
        _leave_directory()


def _leave_directory() -> None:
    os.chdir(os.path.dirname(sys.executable))


def timed(run: Callable[[], Any], seconds: float, is_on_cpu: bool) -> tuple[float, Any]:
    """The least time of the runs that fit into `seconds`, and the last result. Other work can only add time."""
    times: list[float] = []
    cpu_started, end = time.process_time(), time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        started = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - started)
    mean_cpu_seconds = (time.process_time() - cpu_started) / len(times)
    has_fine_cpu_clock = time.process_time() < time.process_time() < time.process_time()
    if is_on_cpu and has_fine_cpu_clock:  # On a busy machine, every run of a slow file is interrupted.
        return min(*times, mean_cpu_seconds), result
    return min(times), result


def serve() -> None:
    """Answers each request with an error's text or None, and a result."""
    requests = os.fdopen(0, "rb")
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a runtime prints must not mix with the answers.
    files: dict[int, Callable[..., Any]] = {}
    while True:
        timer = threading.Timer(_IDLE_SECONDS, os._exit, [0])
        if not files:
            timer.start()
        if not requests.peek(1):
            os._exit(0)
        timer.cancel()
        pickle.dump(_answer(files, *pickle.load(requests)), answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()


def _answer(files: dict[int, Callable[..., Any]], action: str, key: int, arguments: Any) -> tuple[str | None, Any]:
    try:
        if action == "run":
            return None, files[key](*arguments)
        if action == "time":
            inputs, seconds = arguments
            return None, timed(lambda: files[key](*inputs), seconds, is_on_cpu=True)
        if action == "load":
            surroundings, source, name, *given = arguments
            with _as_in_caller(*surroundings):
                files[key] = getattr(_module_at(source), name)(*given)
        else:
            files.pop(key, None)
    except Exception as error:
        return f"{type(error).__name__}: {error}", None
    return None, None


if __name__ == "__main__":
    serve()
