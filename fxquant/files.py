"""Writes files atomically. A replaced file keeps its permissions, and an input of the run is never overwritten."""

import ctypes
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import safetensors

from fxquant.errors import Error, ExportError

DRAFT_PREFIX = ".fxquant-"
METADATA_KEY = "fxquant"
"""Every safetensors file that fxquant writes has this key in its metadata."""
_ACCESS_LIST = "system.posix_acl_access"
_kept: list[set[str]] = []
"""The paths that were given to `keep`, with one set for each `keeping` block that is open."""


@contextmanager
def keeping() -> Iterator[None]:
    """Inside, `staged` replaces no file that was given to `keep`."""
    _kept.append(set())
    try:
        yield
    finally:
        _kept.pop()


def keep(path: object) -> None:
    """Protect a file that this run reads. Anything but a path, such as a file descriptor, is passed over."""
    if _kept and isinstance(path, (str, bytes, os.PathLike)):
        _kept[-1].add(os.path.abspath(os.fsdecode(path)))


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
            raise failure(f"cannot write `{path}`: the file is read-only; choose another path or make it writable")
        _require_replaceable(final, path, failure)
        folder = final.with_name(DRAFT_PREFIX + secrets.token_hex(6))
        # On Windows a private folder gives its files a private access list, which they keep when they move.
        folder.mkdir(0o777 if sys.platform == "win32" else 0o700)
        try:
            yield folder / final.name
            _move_all(folder, final, path, failure)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        raise failure(f"cannot write `{path}`: {error.strerror or error}") from error


def _move_all(folder: Path, final: Path, path: object, failure: type[Error]) -> None:
    """Move the drafts in `folder` beside `final`. None moves unless all are on the disk and may replace their files."""
    # In this order `model.onnx.data` moves before `model.onnx`, which refers to it.
    drafts = sorted(folder.iterdir(), reverse=True)
    for draft in drafts:
        _require_replaceable(final.with_name(draft.name), path, failure)
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
    for draft in drafts:
        _move(draft, final.with_name(draft.name), final)


def _require_replaceable(file: Path, path: object, failure: type[Error]) -> None:
    """`path` is the one that the user gave, for the message."""
    if not file.is_file():
        return
    for read in set().union(*_kept):
        if os.path.exists(read) and file.samefile(read):
            raise failure(
                f"cannot write `{path}`: this run reads `{read}`, which would be overwritten; choose another path"
            )
    if _holds_foreign_weights(file):
        raise failure(
            f"cannot write `{path}`: `{file}` holds weights that fxquant did not write, which would be overwritten; "
            "choose another path"
        )


def _holds_foreign_weights(file: Path) -> bool:
    """The model's own weights may be the only copy. `keep` misses them, as safetensors opens files outside Python."""
    with suppress(safetensors.SafetensorError, OSError), safetensors.safe_open(file, "np") as content:
        return METADATA_KEY not in (content.metadata() or {})
    return False


def _move(draft: Path, destination: Path, main_file: Path) -> None:
    """The draft gets the permissions of the file that it replaces. A new data file gets those of `main_file`."""
    if sys.platform == "win32":
        if destination.exists():
            # Unlike a rename, this keeps the old file's access list.
            if not ctypes.windll.kernel32.ReplaceFileW(str(destination), str(draft), None, 0, None, None):
                raise ctypes.WinError()
            return
    elif destination.exists():
        copy_permissions(destination, draft)
    elif main_file.exists():
        copy_permissions(main_file, draft)
    draft.replace(destination)


def total_bytes(paths: Iterable[Path]) -> int:
    """The size of those paths that are files."""
    return sum(path.stat().st_size for path in paths if path.is_file())


def copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    with suppress(OSError):  # The user may not belong to the old group.
        os.chown(new, -1, status.st_gid)
    with suppress(OSError):  # Only root may give a file away.
        os.chown(new, status.st_uid, -1)
    if sys.platform == "linux":
        # Either file may have no access list, and the file system may support none.
        with suppress(OSError):
            os.removexattr(new, _ACCESS_LIST)
        with suppress(OSError):
            os.setxattr(new, _ACCESS_LIST, os.getxattr(old, _ACCESS_LIST))
    mode = stat.S_IMODE(status.st_mode)
    if new.stat().st_gid != status.st_gid:
        mode &= ~stat.S_IRWXG  # What the old group was allowed must not pass to another group.
    if mode != stat.S_IMODE(new.stat().st_mode):  # FAT and some network drives have one mode, and refuse chmod.
        new.chmod(mode)
