"""A file that is loaded in the worker process. One worker serves all exports, and a new one follows a crash."""

import atexit
import inspect
import itertools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from fxquant.errors import ExportError
from fxquant.export.isolation import worker
from fxquant.internals.patching import holding

Loader = Callable[..., Callable[..., Any]]
"""Imports a runtime, loads a file in it, and returns a function that runs the file."""

_LAST_LINES = 8
"""Of what a runtime printed before it crashed, the error quotes this many lines."""
_IS_ISOLATED = ContextVar("is_isolated", default=True)
_TURN: ContextVar["_Turn | None"] = ContextVar("turn", default=None)


class Crash(ExportError):
    """The runtime ended its process."""


class _Retired(Exception):
    """The worker had ended by itself, after a time without work."""


@dataclass
class _Turn:
    """Asks the worker to run a file again and again for `seconds`, and takes its answer."""

    seconds: float
    least_seconds: float | None = None


def _working_directory() -> str | None:
    """None if it has been deleted."""
    try:
        return os.getcwd()
    except OSError:
        return None


def _import_path() -> list[str]:
    has_directory = _working_directory() is not None
    return [os.path.abspath(entry) for entry in sys.path if has_directory or os.path.isabs(entry)]


class _Worker:
    _by_parent: ClassVar[dict[int, "_Worker"]] = {}  # A forked process must not share its parent's pipes.

    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        self._parent = os.getpid()
        self._unused: list[int] = []
        # -P keeps the script's own folder off the path.
        command = [sys.executable, "-P", worker.__file__]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(_import_path())}
        self._process: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, env=environment
        )
        atexit.register(self._stop)

    @classmethod
    def current(cls) -> "_Worker":
        found = cls._by_parent.get(os.getpid())
        if found is None or not found.is_alive:
            found = cls._by_parent[os.getpid()] = _Worker()
        return found

    @property
    def is_alive(self) -> bool:
        return self._parent == os.getpid() and self._process.poll() is None

    def ask(self, action: str, key: int, arguments: Any) -> Any:
        with self._lock:
            self._close_unused()
            problem, result = self._exchange(action, key, arguments)
        if problem:
            raise ExportError(problem)
        return result

    def release(self, key: int) -> None:
        """The garbage collector may call this in the middle of another request, and then the file has to wait."""
        self._unused.append(key)
        if self.is_alive and self._lock.acquire(blocking=False):
            try:
                with suppress(Crash, _Retired):
                    self._close_unused()
            finally:
                self._lock.release()

    def _close_unused(self) -> None:
        while self._unused:
            self._exchange("close", self._unused.pop(), ())

    def _exchange(self, *request: Any) -> tuple[str | None, Any]:
        logged = os.fstat(self._log.fileno()).st_size
        try:
            pickle.dump(request, self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise self._why_it_ended(logged) from None
        except BaseException:  # After Ctrl-C, the next request would get this one's answer.
            self._stop()
            raise

    def _why_it_ended(self, logged: int) -> Exception:
        status = self._process.wait()
        self._log.seek(logged)
        last_lines = self._log.read().decode(errors="replace").splitlines()[-_LAST_LINES:]
        self._stop()
        if not status:
            return _Retired()
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return Crash("\n".join([f"it crashed ({cause})", *last_lines]))

    def _stop(self) -> None:
        if self.is_alive:
            self._process.kill()
            self._process.wait()
        for file in (self._process.stdin, self._process.stdout, self._log):
            with suppress(OSError):
                file.close()
        atexit.unregister(self._stop)


class _Session:
    """A file in the worker. The runtime's errors become `ExportError`s."""

    _keys = itertools.count()

    def __init__(self, loader: Loader, arguments: list[Any]) -> None:
        self._key = next(self._keys)
        # The worker outlives changes to these, and after a crash the same file must be loaded again.
        surroundings = (_working_directory(), dict(os.environ), _import_path())
        self._request = [surroundings, inspect.getfile(loader), loader.__name__, *arguments]
        try:
            self._load()
        except _Retired:
            self._load()

    def _load(self) -> None:
        self._worker = _Worker.current()
        self._worker.ask("load", self._key, self._request)
        weakref.finalize(self, self._worker.release, self._key).atexit = False

    def __call__(self, *arguments: Any) -> Any:
        if not self._worker.is_alive:
            self._load()
        turn = _TURN.get()
        if turn is None:
            return self._worker.ask("run", self._key, arguments)
        turn.least_seconds, result = self._worker.ask("time", self._key, (arguments, turn.seconds))
        return result


def start(loader: Loader, *arguments: Any) -> Callable[..., Any]:
    """What `loader(*arguments)` returns, but living in the worker. The loader's module must not import fxquant."""
    plain = [os.path.abspath(x) if isinstance(x, os.PathLike) else x for x in arguments]
    if _IS_ISOLATED.get():
        return _Session(loader, plain)
    return loader(*plain)


@contextmanager
def in_this_process() -> Iterator[None]:
    """Files that are loaded inside run in this process, so that their time does not include that of a pipe."""
    with holding(_IS_ISOLATED, False):
        yield


def least_seconds(run: Callable[[], Any], seconds: float, is_on_cpu: bool = True) -> float:
    """The time of `run()`, which is repeated for `seconds`. If it runs a file in the worker, only the file is timed."""
    turn = _Turn(seconds)
    with holding(_TURN, turn):
        least, _ = worker.timed(run, seconds, is_on_cpu)
    return least if turn.least_seconds is None else turn.least_seconds


def on_tensors(run: Callable[[list[Any]], Any]) -> Callable[[list[Tensor]], list[Tensor]]:
    """For a runtime that takes and returns NumPy arrays."""
    return lambda tensors: [torch.as_tensor(y) for y in run([x.numpy() for x in tensors])]
