"""A picture file as 8-bit RGB, which is what a model's preprocessing takes."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fxquant.errors import DataError

_WHITES = (255, 1023, 4095, 16_383, 65_535)  # Cameras and scanners store 8 to 16 bits in files that have 16 or more.
_DARKEST = 1 / 16  # A picture whose brightest value is below this share of white is on some other scale.
_LIGHT_INK = 192  # A drawing whose darkest ink is this light would hardly show on white.


def read_image(path: Path, white: float | None = None, is_white_known: bool = False) -> Image.Image:
    """`white` is the value of white in a picture of more than 8 bits. By default its brightest value decides."""
    with Image.open(path) as image:
        image.verify()  # A PNG that ends in zeros may still decode, but its checksums fail.
        if image.format == "JPEG" and _ends_in_zeros(path.read_bytes()):
            raise DataError("the file is truncated: its last scan has no end")
    with Image.open(path) as image:
        is_deep = _is_deep(image)
        upright = ImageOps.exif_transpose(image)
    if is_deep:
        upright = _in_8_bits(upright, white or white_of([path]) or 1, is_white_known)
    return _flattened(upright)


def white_of(paths: Iterable[Path]) -> float | None:
    """The smallest usual value of white that holds all the pictures of more than 8 bits, or None if there are none."""
    peaks = []
    are_floats = True
    for path in paths:
        with suppress(Exception), Image.open(path) as image:  # `ImageReader` names a picture that is damaged.
            if _is_deep(image):
                peaks.append(float(_values(image).max()))
                are_floats &= image.mode == "F"
    if not peaks:
        return None
    whites = (1, *_WHITES) if are_floats else _WHITES
    return next((white for white in whites if max(peaks) <= white), max(peaks))


def _ends_in_zeros(jpeg: bytes) -> bool:
    """The decoder would take zeros within a scan for picture data. Zeros after its end are only padding."""
    end_of_image, start_of_scan = b"\xff\xd9", b"\xff\xda"
    return jpeg.endswith(bytes(8)) and jpeg.rfind(end_of_image) < jpeg.rfind(start_of_scan)


def _is_deep(image: Image.Image) -> bool:
    """The image must not have been loaded, since only its decoder knows that colours have 16 bits."""
    return _is_deep_grey(image) or any(re.search(";16[BLN]", str(tile.args)) for tile in getattr(image, "tile", ()))


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _values(image: Image.Image) -> np.ndarray:
    if not _is_deep_grey(image):  # Pillow keeps only the upper byte of a 16-bit colour.
        return np.asarray(image.convert("RGB"), np.float32) * 256
    values = np.asarray(image, np.float32)
    if not np.isfinite(values).all() or values.min() < 0:
        raise DataError("it has values that are negative or not finite; save it with black as 0")
    return values


def _in_8_bits(image: Image.Image, white: float, is_white_known: bool) -> Image.Image:
    values = _values(image)
    if not _is_deep_grey(image) and white != _WHITES[-1]:
        raise DataError("its colours fill only a part of their 16 bits; save it with 8, or give --white 65535")
    if not is_white_known and 0 < values.max() < _DARKEST * white:
        raise DataError(f"its values reach only {values.max():g} where white is {white:g}; give --white")
    if not _is_deep_grey(image):
        return image
    return Image.fromarray((values * (255 / white)).clip(0, 255).round().astype(np.uint8))


def _flattened(image: Image.Image) -> Image.Image:
    """The picture on a background that shows it. A drawing may have one colour, and its whole shape in its alpha."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    ink = np.asarray(image.convert("L"))[np.asarray(image.getchannel("A")) > 0]
    if not ink.size:  # Some programs write zeros into an alpha that they do not use.
        return image.convert("RGB")
    background = Image.new("RGBA", image.size, "black" if ink.min() >= _LIGHT_INK else "white")
    return Image.alpha_composite(background, image).convert("RGB")
