"""Safetensors files with a description in JSON, and one checksum over both."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fxquant.errors import CheckpointError, summary
from fxquant.files import METADATA_KEY, staged
from fxquant.graph.trees import fingerprint

FilePath = str | os.PathLike[str]


def _checksum(description: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    listed = [(name, str(tensors[name].dtype), fingerprint([tensors[name]])) for name in sorted(tensors)]
    return hashlib.sha256(json.dumps([description, listed]).encode()).hexdigest()


def write_tensors(
    path: FilePath, description: dict[str, Any], tensors: dict[str, Tensor], check: Callable[[Path], None] | None = None
) -> None:
    """Write the file whole or not at all. `check` is given the draft before it moves into place."""
    with staged(path, CheckpointError) as draft:
        # safetensors' `save_file` is not used, because it picks the permissions itself.
        draft.write_bytes(_content(description, tensors))
        if check:
            check(draft)


def _content(description: dict[str, Any], tensors: dict[str, Tensor]) -> bytes:
    tensors = {
        name: x.detach().to("cpu", memory_format=torch.contiguous_format, copy=True) for name, x in tensors.items()
    }
    text = json.dumps(description | {"checksum": _checksum(description, tensors)}, separators=(",", ":"))
    return safetensors.torch.save(tensors, {METADATA_KEY: text})


@contextmanager
def _opened(path: FilePath) -> Iterator[Any]:
    try:
        with safetensors.safe_open(Path(path).expanduser(), "pt") as file:
            yield file
    except OSError as error:
        raise CheckpointError(f"cannot read `{path}`: {summary(error)}") from error
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(f"`{path}` is truncated, or not written by fxquant.save ({summary(error)})") from error


def read_description(path: FilePath) -> dict[str, Any]:
    """The description alone. It is not checked against the checksum, which would need the tensors."""
    with _opened(path) as file:
        return dict(json.loads((file.metadata() or {})[METADATA_KEY]))


def read_unchecked(path: FilePath) -> dict[str, Tensor]:
    """The tensors alone, not checked against the checksum."""
    with _opened(path) as file:
        return {name: file.get_tensor(name).clone() for name in sorted(file.keys())}


def read_tensors(path: FilePath) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The description and the tensors, if they match the checksum."""
    description = read_description(path)
    tensors = read_unchecked(path)
    if description.pop("checksum", None) != _checksum(description, tensors):
        raise CheckpointError(f"`{path}` is damaged: its content does not match its checksum; copy or save it again")
    return description, tensors
