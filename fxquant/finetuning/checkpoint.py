"""Keeps the state of a training run in a folder, so that a run that was killed can go on."""

import logging
from pathlib import Path
from typing import Any

from torch import Tensor

from fxquant.distillation.resume import digest, own_code, prepare_folder
from fxquant.errors import CheckpointError
from fxquant.running.ranks import Ranks
from fxquant.tensor_files import FilePath, read_tensors, write_tensors

Progress = dict[str, Any]
"""The numbers and flags of a run's state."""

_log = logging.getLogger("fxquant")


class Checkpoint:
    """One file for each run, named by a digest of its `settings`. Only the first rank reads and writes."""

    def __init__(self, folder: FilePath, settings: Any, ranks: Ranks) -> None:
        self.ranks = ranks
        self.path = Path(folder).expanduser() / f"finetune.{digest([own_code(), ranks.gather(settings)])}.safetensors"
        self._has_warned = False
        if problem := ranks.gather(prepare_folder(self.path.parent) if ranks.rank == 0 else None)[0]:
            raise CheckpointError(f"cannot use the checkpoint folder `{folder}`: {problem}")

    def read(self) -> tuple[Progress, dict[str, Tensor]] | None:
        found: tuple[Progress, dict[str, Tensor]] | None = self._read() if self.ranks.rank == 0 else None
        return self.ranks.gather(found)[0]

    def write(self, progress: Progress, tensors: dict[str, Tensor]) -> None:
        if self.ranks.rank > 0:
            return
        try:
            write_tensors(self.path, progress, tensors)
        except CheckpointError as error:  # The run itself is worth more than its backup.
            if not self._has_warned:
                _log.warning("%s; training goes on without a checkpoint", error)
            self._has_warned = True

    def _read(self) -> tuple[Progress, dict[str, Tensor]] | None:
        if not self.path.exists():
            if any(self.path.parent.glob("finetune.*.safetensors")):
                _log.warning(
                    "`%s` holds the checkpoint of a run with another student, data, loss, number of steps or release; "
                    "that file is left alone, and training starts anew",
                    self.path.parent,
                )
            return None
        try:
            return read_tensors(self.path)
        except CheckpointError as error:
            _log.warning("%s; training starts anew", error)
            return None
