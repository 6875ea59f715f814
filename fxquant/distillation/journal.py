"""Keeps the result of each finished stage of a distillation, so that one that was killed can go on."""

import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from fxquant.distillation.team import Team
from fxquant.errors import CheckpointError, summary
from fxquant.files import DRAFT_PREFIX, staged
from fxquant.graph.state import isolated

_VERSION = 1
_SETTINGS = "settings.json"


class Journal:
    """Without a folder it keeps nothing. Only the first rank writes, and all ranks must see the folder."""

    def __init__(
        self, folder: str | os.PathLike[str] | None, team: Team, settings: Callable[[], dict[str, Any]]
    ) -> None:
        self.team, self.finished = team, set[str]()
        self.folder = None if folder is None else Path(folder).expanduser()
        if self.folder:
            wanted = {"version": _VERSION, **settings()}
            try:
                self.finished = team.gather(set() if team.rank else _open(self.folder, wanted))[0]
            except (OSError, ValueError) as error:
                raise CheckpointError(f"cannot use the checkpoint folder `{folder}`: {summary(error)}") from error

    @contextmanager
    def seeded(self, name: str) -> Iterator[None]:
        """Random numbers that do not depend on which stages ran before."""
        with isolated(seed=zlib.crc32(name.encode()) + self.team.rank), torch.no_grad():
            yield

    def stage(self, name: str, modules: Iterable[nn.Module], work: Callable[[], Any]) -> None:
        """Do `work`, which changes `modules`, or give them what it left last time."""
        state = {
            f"{number}.{key}": tensor
            for number, module in enumerate(modules)
            for key, tensor in (*module.named_parameters(), *module.named_buffers())
        }
        path = self.folder / f"{name}.safetensors" if self.folder else None
        if path and path.name in self.finished:
            try:
                saved = safetensors.torch.load_file(path)
                for key, tensor in state.items():
                    tensor.copy_(saved[key])
            except (OSError, KeyError, RuntimeError, safetensors.SafetensorError) as error:
                raise CheckpointError(
                    f"`{path}` is damaged ({summary(error)}); delete it to redo that stage"
                ) from error
            return
        with self.seeded(name):
            work()
        if path and not self.team.rank:
            with staged(path, CheckpointError) as draft:
                safetensors.torch.save_file({key: x.detach().contiguous() for key, x in state.items()}, draft)


def _open(folder: Path, wanted: dict[str, Any]) -> set[str]:
    folder.mkdir(parents=True, exist_ok=True)
    names = {path.name for path in folder.iterdir() if not path.name.startswith(".")}
    if _SETTINGS in names:
        found = dict(json.loads((folder / _SETTINGS).read_bytes()))
        if differing := [key for key, value in wanted.items() if found.get(key) != value]:
            raise CheckpointError(
                f"the checkpoint folder `{folder}` was made with other settings: it differs in {', '.join(differing)}. "
                "Use the same ones, or a new folder"
            )
    elif names:
        raise CheckpointError(
            f"`{folder}` holds other files and no {_SETTINGS}; a checkpoint needs a folder of its own"
        )
    else:
        with staged(folder / _SETTINGS, CheckpointError) as draft:
            draft.write_text(json.dumps(wanted, indent=2))
    for leftover in folder.glob(f"{DRAFT_PREFIX}*"):  # of a write that was cut short
        shutil.rmtree(leftover)
    return names
