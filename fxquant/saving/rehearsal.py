"""Opens a file as `load` will, before `save` moves it into place. There is no model, so the student gives the code."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxquant.errors import CheckpointError, summary
from fxquant.graph.copying import clone
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured, first_float, shallow_copy
from fxquant.graph.state import isolated
from fxquant.saving.allowed import find_allowed, name_of
from fxquant.saving.modules import ModuleReader, ModuleWriter, Record
from fxquant.saving.probes import require_answers
from fxquant.saving.user_code import UserCode
from fxquant.saving.values import Reader, Writer
from fxquant.tensor_files import read_tensors


def rehearse_load(writer: ModuleWriter, draft: Path) -> None:
    try:
        with isolated(seed=0), torch.no_grad():
            description, tensors = read_tensors(draft)
            values = Reader(tensors, first_float(writer.student).device, _WrittenCode(writer.values))
            student = _Reader(writer.values.modules, values).student(description["modules"])
            require_answers(student, description, tensors)
    except Exception as error:
        raise CheckpointError(f"the student cannot be saved, since `load` would fail: {summary(error)}") from error


class _WrittenCode(UserCode):
    """Finds all that the file names, as if the caller had passed it."""

    def __init__(self, written: Writer) -> None:
        self._named = {name_of(item): item for item in written.named}
        self._instances = {name_of(type(item)): item for item in written.incomplete}

    def find(self, name: str) -> Any:
        return find_allowed(name) or self._named[name]

    def instance(self, name: str, need: str) -> Any:
        return self._instances[name]


class _Reader(ModuleReader):
    """Where a record needs a module for its code, it gets a copy of the one that it was written from."""

    def __init__(self, written: list[nn.Module], values: Reader) -> None:
        super().__init__(nn.Module(), values)
        self._copies = clone(nn.ModuleList(written))

    def sources(self, records: list[Record]) -> list[nn.Module | None]:
        return [_source(record, module) for record, module in zip(records, self._copies, strict=True)]


def _source(record: Record, module: nn.Module) -> nn.Module | None:
    lacks_attributes = record["lacks"] and not find_allowed(record["class"])
    if not ("script" in record or record["origin"] or lacks_attributes):
        return None
    model_class = info_of(module).stands_for if isinstance(module, Captured) else None
    return module if model_class is None else shallow_copy(module, model_class, hooks=True)
