"""Runs each step of a benchmark in a process of its own, and stores its result.

A step is a function that takes a folder for its files, then its arguments, and returns figures that JSON can hold.
"""

import contextlib
import hashlib
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parents[1]
Result = dict[str, Any]
"""A step's figures, with its folder under "folder"."""

_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # On small CNNs, page faults otherwise take half of torch's time.
    "PYTHONDONTWRITEBYTECODE": "",  # An installed package has its bytecode, so imports are timed with it.
    "CI": "true",  # This and the next turn off the telemetry of OpenVINO and NNCF.
    "NNCF_CI": "1",
}
_LINES_OF_A_FAILURE = 15


class StepError(Exception):
    pass


def version_of(package: str, tools: Path) -> str:
    """A package may also lie in a folder below `tools`."""
    places = [*sys.path, *map(str, tools.glob("*"))]
    return next((found.version for found in metadata.distributions(name=package, path=places)), "missing")


def _digest_of_fxquant() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(ROOT.glob("fxquant/**/*.py")))).hexdigest()


class Steps:
    """Several threads may ask for steps."""

    def __init__(self, store: Path, tools: Path, images: Path) -> None:
        self._store, self._tools = store, tools
        self._source = _digest_of_fxquant()
        self._images = [(path.name, path.stat().st_size) for path in sorted(images.glob("*/*"))]
        self._turn = threading.Lock()  # No process starts without it, and a step that runs alone keeps it.
        self._running: set[psutil.Process] = set()
        self._locks: defaultdict[Path, threading.Lock] = defaultdict(threading.Lock)
        self._failures: dict[Path, StepError] = {}

    def folder_of(self, step: Callable[..., Any], arguments: tuple[Any, ...], tool: str) -> Path:
        """It is named after what the result depends on, so a rival's result outlives a change to fxquant."""
        version = self._source if tool == "fxquant" else version_of(tool, self._tools)
        key = (arguments, version, version_of("torch", self._tools), self._images)
        return self._store / f"{step.__name__}-{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}"

    def run(
        self, step: Callable[..., Any], *arguments: Any, tool: str = "fxquant", alone: bool = False, needs: str = ""
    ) -> Result:
        """The step's stored result, after running the step if there is none.

        Args:
            tool: the package whose work the step measures.
            alone: whether all other steps pause meanwhile, so that this step is timed on an idle machine.
            needs: a folder below `tools`, which goes first on the step's PYTHONPATH.
        """
        folder = self.folder_of(step, arguments, tool)
        with self._locks[folder]:
            if folder in self._failures:
                raise self._failures[folder]
            if not (folder / "result.json").exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir(parents=True)
                (folder / "step.pickle").write_bytes(pickle.dumps((step, arguments)))
                self._execute(folder, alone, needs)
        return json.loads((folder / "result.json").read_text()) | {"folder": folder}

    def _execute(self, folder: Path, alone: bool, needs: str) -> None:
        if alone:
            with self._turn, self._others_paused():
                started, process = time.monotonic(), self._start(folder, needs)
                status = process.wait()
        else:
            with self._turn:
                started, process = time.monotonic(), self._start(folder, needs)
                self._running.add(process)
            status = process.wait()
            self._running.remove(process)
        print(f"  {folder.name}: {time.monotonic() - started:.0f} s", flush=True)
        if status:
            lines = (folder / "log.txt").read_text(errors="replace").splitlines()[-_LINES_OF_A_FAILURE:]
            self._failures[folder] = StepError("\n".join([f"{folder / 'log.txt'} ends, with status {status}:", *lines]))
            raise self._failures[folder]

    def _start(self, folder: Path, needs: str) -> psutil.Popen:
        paths = [needs and str(self._tools / needs), str(ROOT), os.environ.get("PYTHONPATH")]
        environment = os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        with (folder / "log.txt").open("w") as log:
            command = [sys.executable, "-m", "benchmarks.steps", str(folder)]
            return psutil.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    @contextlib.contextmanager
    def _others_paused(self) -> Iterator[None]:
        paused = []
        try:
            waiting = list(self._running)
            while waiting:
                process = waiting.pop()
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()
                    paused.append(process)
                    waiting += process.children()
            yield
        finally:
            for process in paused:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.resume()


def _main(folder: Path) -> None:
    import torch

    from benchmarks.measures import cpu_seconds

    torch.set_num_threads(1)
    torch.manual_seed(0)
    step, arguments = pickle.loads((folder / "step.pickle").read_bytes())
    print(f"{step.__module__}.{step.__name__}{arguments}", flush=True)
    draft = folder / "result.partial"
    draft.write_text(json.dumps(step(folder, *arguments) or {}))
    print(f"{cpu_seconds():.0f} CPU seconds")
    draft.rename(folder / "result.json")


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
