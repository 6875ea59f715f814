"""The folder that gets the files. The user has not named them, so no file that is there already is replaced."""

import filecmp
import itertools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fxquant.errors import ExportError
from fxquant.files import keep, keeping, staged, total_bytes


@contextmanager
def writable_folder(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """Makes the folder and tries it, ahead of the long work. A new folder that stays empty is removed again."""
    if not isinstance(folder, (str, os.PathLike)):
        raise ExportError(f"the folder must be a string or a Path, not a {type(folder).__name__}")
    path = Path(folder).expanduser()
    is_new = not path.exists()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        raise ExportError(f"cannot write into `{folder}`: it is a file, and a folder is needed") from None
    except OSError as error:
        raise ExportError(f"cannot write into `{folder}`: {error.strerror or error}") from error
    try:
        with staged(free_path(path, "trial", "")):
            pass
        yield path
    finally:
        if is_new:
            with suppress(OSError):
                path.rmdir()


def free_path(folder: Path, name: str, suffix: str) -> Path:
    """The first of `name`, `name-2`, `name-3` and so on that no file has, with any suffix."""
    return next(path for path in _paths(folder, name, suffix) if not _files_of(path))


@contextmanager
def replacing_nothing(folder: Path) -> Iterator[None]:
    """A user's runtime may write further files under names of its own. Inside, it is an error if one exists."""
    with keeping():
        for path in folder.iterdir():
            keep(path)
        yield


def without_duplicate(new: Path, name: str, suffix: str) -> Path:
    """If an earlier run wrote the same bytes, its file stands for the `new` one, which is removed."""
    if _files_of(new) != [new]:
        return new
    for earlier in itertools.takewhile(lambda path: path != new, _paths(new.parent, name, suffix)):
        is_lone_file = _files_of(earlier) == [earlier] and os.access(earlier, os.R_OK)
        if is_lone_file and filecmp.cmp(earlier, new, shallow=False):
            new.unlink()
            return earlier
    return new


def bytes_of(path: Path) -> int:
    return total_bytes(_files_of(path))


def remove(path: Path) -> None:
    """For a path that `free_path` gave."""
    for file in _files_of(path):
        file.unlink()


def file_name_of(name: str) -> str:
    """A user's target may have any name."""
    return re.sub(r"[^\w-]+", "_", name) or "target"


def _paths(folder: Path, name: str, suffix: str) -> Iterator[Path]:
    stem = file_name_of(name)
    yield folder / f"{stem}{suffix}"
    for number in itertools.count(2):
        yield folder / f"{stem}-{number}{suffix}"


def _files_of(path: Path) -> list[Path]:
    """The file, and any that differs from it only in its suffix, such as the weights of a large model."""
    stem = path.name.partition(".")[0].casefold()  # A file system may ignore case.
    return [file for file in path.parent.iterdir() if file.name.partition(".")[0].casefold() == stem]
