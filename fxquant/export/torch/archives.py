"""The zip files that torch writes, without the paths of the machine that wrote them."""

import io
import os
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

import torch

_ONLY_FOR_DEBUGGING = (".debug_pkl", "traced_inputs.pkl")
_ALIGNMENT = 64


def write_archive(content: io.BytesIO, path: Path) -> None:
    """torch's own writer ends the process when the disk is full, so it writes to memory, and Python to the disk."""
    with zipfile.ZipFile(content) as source, path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for entry in source.infolist():
            if not entry.filename.endswith(_ONLY_FOR_DEBUGGING):
                data, own = source.read(entry), zipfile.ZipInfo(entry.filename)
                own.compress_type, own.extra = entry.compress_type, _padding(file.tell() + 30 + len(entry.filename))
                data = b"" if entry.filename.endswith(".cpp") else data  # torch 2.11 needs the sources' names
                archive.writestr(own, _without_folders(data) if entry.filename.endswith(".so") else data)


def _padding(offset: int) -> bytes:
    """An extra field that aligns the data after it, as torch does, so that tensors can be mapped into memory."""
    size = -(offset + 4) % _ALIGNMENT
    return b"FB" + size.to_bytes(2, "little") + bytes(size)


def _without_folders(library: bytes) -> bytes:
    """A compiled library names its sources in assertions. Text of the same length leaves all offsets as they are."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    folders: set[str | Path] = {
        Path(torch.__file__).parents[1],
        cache_dir(),
        tempfile.gettempdir(),
        Path.home(),
        Path.cwd(),
    }
    folders |= {sys.prefix, sys.base_prefix, sysconfig.get_path("include")}
    for folder in sorted(map(os.fsencode, folders), key=len, reverse=True):
        if len(folder) >= 4:  # shorter text could occur among the weights by chance
            library = library.replace(folder + b"/", b"/".ljust(len(folder), b"_") + b"/")
    return library
