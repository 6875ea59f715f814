"""The zip files that torch writes, without the paths of the machine that wrote them."""

import io
import os
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

import torch

from fxquant.export.metadata import Metadata
from fxquant.export.torch.metadata import add_extra_files
from fxquant.internals.torch import inductor_cache_folder

_ONLY_FOR_DEBUGGING = (".debug_pkl", "traced_inputs.pkl")
_REPETITIVE = ("models/model.json", "sample_inputs/model.pt")  # A program's graph and its zeros can outweigh its codes.
_ALIGNMENT = 64  # torch aligns each entry's data so, which lets a reader map tensors into memory.
_HEADER_SIZE = 30  # A zip entry's header has this many bytes, before its name and its extra field.
_EXTRA_HEADER_SIZE = 4  # An extra field begins with its tag and its size.
_SHORTEST_FOLDER = 4  # Shorter text could occur among the weights by chance.


def write_archive(content: io.BytesIO, path: Path, metadata: Metadata) -> None:
    """torch's own writer ends the process when the disk is full, so it writes to memory, and Python to the disk."""
    add_extra_files(content, metadata)
    with zipfile.ZipFile(content) as source, path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for entry in source.infolist():
            if entry.filename.endswith(_ONLY_FOR_DEBUGGING):
                continue
            header = zipfile.ZipInfo(entry.filename)
            header.compress_type = zipfile.ZIP_DEFLATED if entry.filename.endswith(_REPETITIVE) else entry.compress_type
            header.extra = _padding(file.tell() + _HEADER_SIZE + len(entry.filename))
            archive.writestr(header, _data_to_keep(entry.filename, source.read(entry)))


def _data_to_keep(name: str, data: bytes) -> bytes:
    if name.endswith(".cpp"):
        return b""  # The entry itself stays, since torch 2.11 needs the sources' names.
    if name.endswith(".so"):
        return _without_folders(data)
    return data


def _padding(offset: int) -> bytes:
    """An extra field that aligns the data after it, with the tag that torch gives such a field."""
    size = -(offset + _EXTRA_HEADER_SIZE) % _ALIGNMENT
    return b"FB" + size.to_bytes(2, "little") + bytes(size)


def _without_folders(library: bytes) -> bytes:
    """A compiled library names its sources in assertions. Text of the same length leaves all offsets as they are."""
    folders: set[str | Path] = {
        Path(torch.__file__).parents[1],
        inductor_cache_folder(),
        tempfile.gettempdir(),
        Path.home(),
        Path.cwd(),
        sys.prefix,
        sys.base_prefix,
        sysconfig.get_path("include"),
    }
    for folder in sorted(map(os.fsencode, folders), key=len, reverse=True):
        if len(folder) >= _SHORTEST_FOLDER:
            library = library.replace(folder + b"/", b"/".ljust(len(folder), b"_") + b"/")
    return library
