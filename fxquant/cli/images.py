"""Images in a folder, as people keep them."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from fxquant.cli.pixels import read_image, white_of
from fxquant.cli.sampling import BATCH, spread
from fxquant.errors import DataError, summary

_READABLE = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"}
_UNREADABLE = {".heic", ".heif", ".hif", ".jxl", ".jp2", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"}
_UNREADABLE |= {".exr", ".psd", ".svg", ".dcm"}


def find_images(folder: Path, most: int) -> list[Path]:
    """Up to `most`, spread evenly over the folders below. Hidden files and files of other kinds are passed over."""
    if not folder.is_dir():
        raise DataError(f"`{folder}` is not a folder")
    files = list(visible_files(folder))
    readable = [path for path in files if path.suffix.lower() in _READABLE and path.is_file()]
    unreadable = [path for path in files if path.suffix.lower() in _UNREADABLE and path.is_file()]
    if not readable and unreadable:
        raise DataError(f"`{folder}` holds no images but for {_counted(unreadable)}")
    if not readable:
        raise DataError(f"`{folder}` holds no images ({', '.join(sorted(_READABLE))})")
    if unreadable:
        print(f"fxquant: of the pictures, left out {_counted(unreadable)}", file=sys.stderr)
    return [readable[index] for index in spread(len(readable), most)]


def visible_files(folder: Path) -> Iterator[Path]:
    """All that lies below `folder` and is not hidden, in the order of the names."""
    visited = set()
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        if real in visited:  # A link may lead back up.
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def _counted(unreadable: list[Path]) -> str:
    by_suffix = Counter(path.suffix.lower() for path in unreadable)
    counts = ", ".join(f"{count} {suffix}" for suffix, count in by_suffix.most_common())
    return f"{len(unreadable)} in a format that cannot be read ({counts}); convert them to JPEG or PNG"


class ImageReader:
    """Reads and prepares pictures. `given_white` is for those of more than 8 bits, or else is found in `paths`."""

    def __init__(
        self, paths: list[Path], prepare: Callable[[Image.Image], Tensor], given_white: float | None = None
    ) -> None:
        self.prepare, self.is_white_known = prepare, given_white is not None
        self.white = given_white or white_of(paths)
        if self.white and not given_white:
            message = f"in pictures of more than 8 bits, took {self.white:g} for white (see --white)"
            print(f"fxquant: {message}", file=sys.stderr)
        self._skipped: set[Path] = set()

    def __call__(self, path: Path) -> Tensor | None:
        """A file that cannot be read is named, the first time."""
        if path in self._skipped:
            return None
        try:
            image = read_image(path, self.white, is_white_known=self.is_white_known)
        except Exception as error:  # Pillow's decoders raise errors of many kinds.
            print(f"fxquant: skipped `{path}`: {summary(error)}", file=sys.stderr)
            self._skipped.add(path)
            return None
        return self.prepare(image)


def read_batches(paths: list[Path], read: ImageReader) -> Iterator[Tensor]:
    """A file that cannot be read is left out."""
    waiting: list[Tensor] = []
    for x in map(read, paths):
        if x is None:
            continue
        if len(waiting) == BATCH or (waiting and waiting[0].shape != x.shape):
            yield torch.stack(waiting)
            waiting = []
        waiting.append(x)
    if not waiting:
        raise DataError(f"none of the {len(paths)} images could be read")
    yield torch.stack(waiting)
