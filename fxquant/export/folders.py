"""Writing a folder so that it appears whole or not at all, and so that no file of the user's is lost."""

import hashlib
import json
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fxquant.errors import ExportError
from fxquant.files import DRAFT_PREFIX, copy_permissions

MANIFEST = "fxquant.json"
"""It lists each file that fxquant wrote with its SHA-256. Only such a file, unchanged, is ever replaced."""


class _Obstacle(Exception):
    """Why the folder may not be written."""


def require_writable_folder(path: str | os.PathLike[str]) -> None:
    """Try the place ahead of the long work, and leave it as it is."""
    with _workplace(path):
        pass


@contextmanager
def staged_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give an empty folder, which takes the place of `path` if no error is raised.

    An earlier export at `path` is replaced, and the files that the user has added to it stay.
    """
    with _workplace(path) as (final, work):
        draft = work / "new"
        draft.mkdir()
        yield draft
        _write_manifest(draft)
        if final.exists():
            _take_over(final, draft, _own_files(final))  # The folder may have changed while the draft was written.
            _exchange(final, draft)
        else:
            final.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(final)


def written_files(folder: Path) -> dict[str, str] | None:
    """The SHA-256 of each file that fxquant wrote, by its relative path. None for any other folder."""
    try:
        files = json.loads((folder / MANIFEST).read_bytes())["sha256"]
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None
    return files if isinstance(files, dict) else None


@contextmanager
def _workplace(path: str | os.PathLike[str]) -> Iterator[tuple[Path, Path]]:
    """Gives the final path, and a private folder on the same file system, which is removed afterwards."""
    if not isinstance(path, (str, os.PathLike)):
        raise ExportError(f"the folder must be a string or a Path, not a {type(path).__name__}")
    try:
        final = Path(path).expanduser().resolve()
        if final.exists():
            _own_files(final)
        work = next(parent for parent in final.parents if parent.exists()) / (DRAFT_PREFIX + secrets.token_hex(6))
        # On Windows a private folder gives its files a private access list, which they keep when they move.
        work.mkdir(0o777 if sys.platform == "win32" else 0o700)
        try:
            yield final, work
        finally:
            shutil.rmtree(work, ignore_errors=True)
    except _Obstacle as obstacle:
        raise ExportError(f"cannot write `{path}`: {obstacle}") from None
    except OSError as error:
        raise ExportError(f"cannot write `{path}`: {error.strerror or error}") from error


def _own_files(folder: Path) -> set[Path]:
    """The files in `folder` that a new export replaces. Raises if the folder may not be replaced."""
    if not folder.is_dir():
        raise _Obstacle("it is a file, and a folder is needed")
    written = written_files(folder)
    if written is None and (folder / MANIFEST).exists():
        raise _Obstacle(
            f"its `{MANIFEST}` is damaged, so your files cannot be told from fxquant's. Name another folder"
        )
    if written is None and any(folder.iterdir()):
        raise _Obstacle("it holds files, and fxquant did not write it. Name a new or an empty folder")
    if os.path.ismount(folder) or Path.cwd().is_relative_to(folder):
        raise _Obstacle("a mount point or the current folder cannot be replaced. Name a new folder inside it")
    if not os.access(folder, os.W_OK):
        raise _Obstacle("the folder is read-only")
    own = {folder / MANIFEST}
    for file in _files_in(folder):
        name = file.relative_to(folder).as_posix()
        if written and name in written:
            if _digest(file) != written[name]:
                raise _Obstacle(f"`{name}` in it has been edited, and would be lost. Move it, or name another folder")
            own.add(file)
    return own


def _files_in(folder: Path) -> list[Path]:
    """Links are neither listed nor followed."""
    found = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sorted(file for file in found if file.is_file() and not file.is_symlink())


def _digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _write_manifest(draft: Path) -> None:
    digests = {file.relative_to(draft).as_posix(): _digest(file) for file in _files_in(draft)}
    (draft / MANIFEST).write_text(json.dumps({"sha256": digests}, indent=2) + "\n", "utf-8")
    for file in _files_in(draft):
        with file.open("rb+") as content:
            os.fsync(content.fileno())


def _take_over(old: Path, new: Path, own: set[Path]) -> None:
    """Give `new` all that the user has put into `old`, and the permissions of `old`, which stays as it is."""
    for entry in old.iterdir():
        twin = new / entry.name
        is_folder = entry.is_dir() and not entry.is_symlink()
        if entry in own:
            if twin.is_file() and sys.platform != "win32":
                copy_permissions(entry, twin)
        elif is_folder and not twin.is_file():
            twin.mkdir(exist_ok=True)
            _take_over(entry, twin, own)
        elif twin.exists():
            raise _Obstacle(f"fxquant did not write `{entry}`, which would be lost. Move it, or name another folder")
        else:
            _link(entry, twin)
    if sys.platform != "win32":
        copy_permissions(old, new)


def _link(file: Path, twin: Path) -> None:
    """A hard link takes no room. Some file systems have none."""
    try:
        os.link(file, twin, follow_symlinks=False)
    except (OSError, NotImplementedError):
        shutil.copy2(file, twin, follow_symlinks=False)


def _exchange(final: Path, draft: Path) -> None:
    """The old folder waits outside the workplace, so that it survives even if it cannot be put back."""
    aside = final.with_name(f"{final.name}{DRAFT_PREFIX}{secrets.token_hex(6)}")
    try:
        final.rename(aside)
        draft.rename(final)
    except BaseException:
        if aside.exists() and not final.exists():
            aside.rename(final)
        raise
    shutil.rmtree(aside, ignore_errors=True)
