"""A file's metadata as extra files, which TorchScript and `torch.export` keep in the folder `extra` of their zip."""

import io
import zipfile
from pathlib import Path

from fxquant.export.metadata import KEYS, Metadata


def add_extra_files(content: io.BytesIO, metadata: Metadata) -> None:
    """`content` is an archive of torch's, all of whose entries lie in one folder."""
    with zipfile.ZipFile(content, "a") as archive:
        for key, text in metadata.items():
            archive.writestr(_entry(archive, key), text)


def read_extra_files(path: Path) -> Metadata:
    """This loads no model, and so runs no code of the file's."""
    with zipfile.ZipFile(path) as archive:
        entries = {key: _entry(archive, key) for key in KEYS}
        return {key: archive.read(entry).decode() for key, entry in entries.items() if entry in archive.namelist()}


def _entry(archive: zipfile.ZipFile, key: str) -> str:
    folder = archive.namelist()[0].partition("/")[0]
    return f"{folder}/extra/{key}.json"
