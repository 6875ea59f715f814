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
from fxquant.cli.sampling import spread
from fxquant.errors import DataError, summary

_BATCH = 8
_READABLE = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"}
_UNREADABLE = {".heic", ".heif", ".hif", ".jxl", ".jp2", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"}
_UNREADABLE |= {".exr", ".psd", ".svg", ".dcm"}


def find_images(folder: Path, most: int) -> list[Path]:
    """Up to `most`, spread evenly over the folders below. Hidden files and files of other kinds are passed over."""
    if not folder.is_dir():
        raise DataError(f"`{folder}` is not a folder")
    found, visited = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        is_new = (real := os.path.realpath(parent)) not in visited  # a link may lead back up
        visited.add(real)
        folders[:] = sorted(name for name in folders if is_new and not name.startswith("."))
        paths = (Path(parent, name) for name in sorted(names) if is_new and not name.startswith("."))
        found += [path for path in paths if path.suffix.lower() in _READABLE | _UNREADABLE and path.is_file()]
    others = Counter(suffix for path in found if (suffix := path.suffix.lower()) in _UNREADABLE)
    counts = ", ".join(f"{count} {suffix}" for suffix, count in others.most_common())
    notice = f"{others.total()} in a format that cannot be read ({counts}); convert them to JPEG or PNG"
    if not (found := [path for path in found if path.suffix.lower() in _READABLE]):
        kinds = f"but for {notice}" if others else f"({', '.join(sorted(_READABLE))})"
        raise DataError(f"`{folder}` holds no images {kinds}")
    if others:
        print(f"fxquant: of the pictures, left out {notice}", file=sys.stderr)
    return [found[index] for index in spread(len(found), most)]


def read_batches(
    paths: list[Path], prepare: Callable[[Image.Image], Tensor], given_white: float | None = None
) -> Iterator[Tensor]:
    """A file that cannot be read is named and left out. `given_white` is for pictures of more than 8 bits."""
    white = given_white or white_of(paths)
    if white and not given_white:
        print(f"fxquant: in pictures of more than 8 bits, took {white:g} for white (see --white)", file=sys.stderr)
    waiting: list[Tensor] = []
    for path in paths:
        try:
            image = read_image(path, white, is_white_known=given_white is not None)
        except Exception as error:  # Pillow's decoders raise errors of many kinds.
            print(f"fxquant: skipped `{path}`: {summary(error)}", file=sys.stderr)
            continue
        x = prepare(image)
        if len(waiting) == _BATCH or (waiting and waiting[0].shape != x.shape):
            yield torch.stack(waiting)
            waiting = []
        waiting.append(x)
    if not waiting:
        raise DataError(f"none of the {len(paths)} images could be read")
    yield torch.stack(waiting)
