"""An ONNX model on disk, with a second file for its weights where protobuf cannot hold them."""

import glob
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir

from fxquant.files import staged

_BRIDGE = ".bridge"
_LARGEST_PROTOBUF = 2**31 - 2**27
"""Protobuf's limit, less room for the graph itself."""


def is_large(model: ir.Model) -> bool:
    tensors = (value.const_value for value in model.graph.initializers.values())
    return sum(tensor.nbytes for tensor in tensors if tensor) > _LARGEST_PROTOBUF


def save(model: ir.Model, path: Path) -> None:
    ir.save(model, path, format="protobuf", external_data=f"{path.name}.data" if is_large(model) else None)


@contextmanager
def staged_model(path: str | os.PathLike[str]) -> Iterator[Path]:
    """As `staged`. A graph and its data file cannot be replaced at one stroke, so a bridge stands in meanwhile.

    The bridge is the new graph with its weights under another name. At every moment the graph has its own weights.
    """
    with staged(path) as draft:
        yield draft
        folder = draft.parents[1]
        data = f"{draft.name}.data"
        if draft.with_name(data).exists() and (folder / data).exists():
            with staged(path) as bridge:
                ir.save(ir.load(draft, "protobuf"), bridge, "protobuf", f"{data}.{secrets.token_hex(4)}{_BRIDGE}")
    for leftover in folder.glob(f"{glob.escape(data)}.*{_BRIDGE}"):
        leftover.unlink(missing_ok=True)
