"""Keeps the result of each finished stage of a distillation, so that one that was killed can go on."""

import hashlib
import itertools
import json
import logging
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.errors import CheckpointError, summary
from fxquant.files import DRAFT_PREFIX
from fxquant.graph.state import isolated
from fxquant.graph.trees import fingerprint
from fxquant.running.ranks import Ranks
from fxquant.tensor_files import read_description, read_tensors, write_tensors

Sources = dict[str, str]
"""A digest of each thing that a stage is computed from, under the name that a message gives it."""


class ResumeFolder:
    """Without a folder it keeps nothing. Only the first rank reads and writes, and it never changes a stage's file."""

    def __init__(
        self, folder: str | os.PathLike[str] | None, ranks: Ranks, settings: Callable[[], dict[str, Any]]
    ) -> None:
        self.ranks, self._told = ranks, set[str]()
        self.folder = None if folder is None else Path(folder).expanduser()
        if self.folder:
            self._sources = {key: _digest(value) for key, value in {"release": _own_code(), **settings()}.items()}
            self._earlier = ""
            if problem := ranks.gather(None if ranks.rank else _prepare(self.folder))[0]:
                raise CheckpointError(f"cannot use the checkpoint folder `{folder}`: {problem}")

    @contextmanager
    def seeded(self, name: str) -> Iterator[None]:
        """Random numbers that do not depend on which stages ran before."""
        with isolated(seed=zlib.crc32(name.encode()) + self.ranks.rank), torch.no_grad():
            yield

    def stage(
        self, name: str, modules: Iterable[nn.Module], work: Callable[[], Any], loss: Callable[[], Any] = tuple
    ) -> None:
        """Do `work`, which changes `modules`, or give them what it left last time.

        `loss` gives the value that `work` starts from. Code alone does not tell apart two closures of one function.
        """
        if self.folder is None:
            with self.seeded(name):
                work()
            return
        state = {
            f"{number}.{key}": tensor
            for number, module in enumerate(modules)
            for key, tensor in (*module.named_parameters(), *module.named_buffers())
        }
        with self.seeded(name):
            own_loss = _digest([self._sources["loss"], self.ranks.gather(loss())])
        sources = self._sources | {"loss": own_loss, "earlier stages": self._earlier}
        if saved := self.ranks.gather(None if self.ranks.rank else self._find(self.folder, name, sources))[0]:
            for key, tensor in state.items():
                tensor.copy_(saved[key])
        else:
            with self.seeded(name):
                work()
            if not self.ranks.rank:
                self._keep(self.folder, name, sources, state)
        self._earlier = _digest([self._earlier, fingerprint(state.values())])

    def _find(self, folder: Path, name: str, sources: Sources) -> dict[str, Tensor] | None:
        damage = None
        for path in itertools.takewhile(Path.exists, _paths(folder, name, sources)):
            try:
                return read_tensors(path)[1]
            except CheckpointError as error:
                damage = f"{error}; that stage is computed again"
        if damage:
            self._tell("damage", damage)
        elif "mismatch" not in self._told and (reason := self._mismatch(folder, name, sources)):
            self._tell("mismatch", f"the stages in `{folder}` {reason}; they are left alone, and computed again")
        return None

    def _mismatch(self, folder: Path, name: str, sources: Sources) -> str | None:
        """How the nearest other version of this stage differs; at the start of a run, the nearest of any stage."""
        others, reasons = list(folder.glob(f"{name}.*safetensors")), []
        for path in others if others or self._earlier else folder.glob("graph*.safetensors"):
            try:
                found = read_description(path).get("sources", {})
            except CheckpointError:
                found = {}
            differing = [key for key, value in sources.items() if found.get(key) != value]
            reasons.append([key for key in differing if key != "earlier stages"] or differing)
        if not reasons:
            return None
        nearest = min(reasons, key=len)
        return "are of another release" if "release" in nearest else f"differ from this run in {', '.join(nearest)}"

    def _keep(self, folder: Path, name: str, sources: Sources, state: dict[str, Tensor]) -> None:
        try:
            path = next(itertools.filterfalse(Path.exists, _paths(folder, name, sources)))
            write_tensors(path, {"sources": sources}, state)
        except CheckpointError as error:  # the run itself is worth more than its backup
            self._tell("write", f"{error}; the run goes on without keeping that stage")

    def _tell(self, kind: str, message: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            logging.getLogger("fxquant").warning("%s", message)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def _own_code() -> list[int]:
    return [zlib.crc32(path.read_bytes()) for path in sorted(Path(__file__).parents[1].rglob("*.py"))]


def _paths(folder: Path, name: str, sources: Sources) -> Iterator[Path]:
    """Where a stage may lie. The later places serve when the earlier ones hold damaged files."""
    return (folder / f"{name}.{_digest(sources)}.{number}.safetensors" for number in itertools.count())


def _prepare(folder: Path) -> str | None:
    """Why nothing can be kept there, which is better known before the long work."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return summary(error)
    for leftover in folder.glob(f"{DRAFT_PREFIX}*"):  # of a write that was cut short
        shutil.rmtree(leftover, ignore_errors=True)
    return None
