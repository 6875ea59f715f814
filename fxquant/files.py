"""Writing a file so that it appears whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fxquant.errors import Error, ExportError

DRAFT_PREFIX = ".fxquant-"


@contextmanager
def staged(path: str | os.PathLike[str], failure: type[Error] = ExportError) -> Iterator[Path]:
    """Give a place to write beside `path`. All that is written there moves into place if no error is raised."""
    if not isinstance(path, (str, os.PathLike)):
        raise failure(f"the path must be a string or a Path, not a {type(path).__name__}")
    try:
        final = Path(path).expanduser().resolve()
        if os.fspath(path).endswith(("/", os.sep)) or (final.exists() and not final.is_file()):
            raise failure(f"cannot write `{path}`: it is a folder or a device, and a file name is needed")
        if final.exists() and not os.access(final, os.W_OK):
            raise failure(f"cannot write `{path}`: the file is read-only")
        with tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=final.parent) as folder:
            yield Path(folder, final.name)
            for written in sorted(Path(folder).iterdir(), reverse=True):  # data files before the one that names them
                with written.open("rb+") as file:
                    os.fsync(file.fileno())
                written.replace(final.with_name(written.name))
    except OSError as error:
        raise failure(f"cannot write `{path}`: {error.strerror or error}") from error
