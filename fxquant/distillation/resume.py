"""Keeps the result of each finished stage of a distillation, so that a run that was killed can go on."""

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
from functools import partial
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
        self.ranks = ranks
        self.folder = None if folder is None else Path(folder).expanduser()
        self._sources: Sources = {}
        self._earlier_stages = ""
        """A digest of the results of all stages so far."""
        self._warned_of: set[str] = set()
        if self.folder is None:
            return
        self._sources = {key: digest(value) for key, value in {"release": own_code(), **settings()}.items()}
        if problem := self._from_first_rank(partial(prepare_folder, self.folder)):
            raise CheckpointError(f"cannot use the checkpoint folder `{folder}`: {problem}")

    @contextmanager
    def seeded(self, name: str) -> Iterator[None]:
        """Random numbers that do not depend on which stages ran before."""
        with isolated(seed=zlib.crc32(name.encode()) + self.ranks.rank), torch.no_grad():
            yield

    def stage(
        self,
        name: str,
        modules: Iterable[nn.Module],
        work: Callable[[], str | None],
        loss: Callable[[], Any] = tuple,
        method: Callable[[], Any] = tuple,
    ) -> str | None:
        """Do `work`, which changes `modules`, or give them what it left last time. Either way, return its remark.

        `loss` gives the value that `work` starts from, and `method` a sample of how it goes on. Code alone does not
        tell apart two closures of one function.
        """
        if self.folder is None:
            with self.seeded(name):
                return work()
        state = {
            f"{number}.{key}": tensor
            for number, module in enumerate(modules)
            for key, tensor in (*module.named_parameters(), *module.named_buffers())
        }
        with self.seeded(name):
            own_loss = digest([self._sources["loss"], self.ranks.gather(loss())])
            own_method = digest(self.ranks.gather(method()))
        sources = self._sources | {"loss": own_loss, "method": own_method, "earlier stages": self._earlier_stages}
        if found := self._from_first_rank(partial(self._find, self.folder, name, sources)):
            description, saved = found
            remark = description["remark"]
            for key, tensor in state.items():
                tensor.copy_(saved[key])
        else:
            with self.seeded(name):
                remark = work()
            if self.ranks.rank == 0:
                self._keep(self.folder, name, sources, remark, state)
        self._earlier_stages = digest([self._earlier_stages, fingerprint(state.values())])
        return remark

    def _from_first_rank(self, function: Callable[[], Any]) -> Any:
        """Only the first rank calls `function`, and all ranks get its result."""
        own = function() if self.ranks.rank == 0 else None
        return self.ranks.gather(own)[0]

    def _find(self, folder: Path, name: str, sources: Sources) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
        damage = None
        for path in itertools.takewhile(Path.exists, _paths(folder, name, sources)):
            try:
                return read_tensors(path)
            except CheckpointError as error:
                damage = f"{error}; that stage is computed again"
        if damage:
            self._warn_once("damage", damage)
        elif "mismatch" not in self._warned_of and (reason := self._mismatch(folder, name, sources)):
            self._warn_once("mismatch", f"the stages in `{folder}` {reason}; they are left alone, and computed again")
        return None

    def _mismatch(self, folder: Path, name: str, sources: Sources) -> str | None:
        """How the nearest other version of this stage differs, or at the start of a run, the nearest of any stage."""
        others = list(folder.glob(f"{name}.*safetensors"))
        if not others and not self._earlier_stages:
            others = list(folder.glob("graph*.safetensors"))
        if not others:
            return None
        nearest = min((_differing_sources(path, sources) for path in others), key=len)
        return (
            "were written by another release of fxquant"
            if "release" in nearest
            else f"differ from this run in {', '.join(nearest)}"
        )

    def _keep(self, folder: Path, name: str, sources: Sources, remark: str | None, state: dict[str, Tensor]) -> None:
        try:
            path = next(itertools.filterfalse(Path.exists, _paths(folder, name, sources)))
            write_tensors(path, {"sources": sources, "remark": remark}, state)
        except CheckpointError as error:  # The run itself is worth more than its backup.
            self._warn_once("write", f"{error}; the run goes on without keeping that stage")

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned_of:
            self._warned_of.add(kind)
            logging.getLogger("fxquant").warning("%s", message)


def _differing_sources(path: Path, sources: Sources) -> list[str]:
    try:
        found = read_description(path).get("sources", {})
    except CheckpointError:
        found = {}
    differing = [key for key, value in sources.items() if found.get(key) != value]
    # Any other difference changes the earlier stages too, so they are named only if nothing else differs.
    causes = [key for key in differing if key != "earlier stages"]
    return causes or differing


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def own_code() -> list[int]:
    return [zlib.crc32(path.read_bytes()) for path in sorted(Path(__file__).parents[1].rglob("*.py"))]


def _paths(folder: Path, name: str, sources: Sources) -> Iterator[Path]:
    """Where a stage may lie. The later places serve when the earlier places hold damaged files."""
    return (folder / f"{name}.{digest(sources)}.{number}.safetensors" for number in itertools.count())


def prepare_folder(folder: Path) -> str | None:
    """Why nothing can be kept there, which is better known before the long work."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return summary(error)
    for leftover in folder.glob(f"{DRAFT_PREFIX}*"):  # A write that was cut short leaves these behind.
        shutil.rmtree(leftover, ignore_errors=True)
    return None
