"""Sound files in a folder, as clips of one channel at the model's sampling rate."""

import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fxquant.cli.images import visible_files
from fxquant.cli.sampling import spread
from fxquant.errors import ConfigError, DataError, summary

_READABLE = {".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf", ".sph"}
_UNREADABLE = {".m4a", ".aac", ".wma", ".amr", ".webm", ".mp4", ".mka"}
_USUAL_SECONDS = 10  # This is the length of a clip for a model that takes any. Attention over more is slow.
_LEAST_SECONDS = 0.25  # A shorter clip holds hardly a word, and may be shorter than a model's first window.


class _Clip(NamedTuple):
    path: Path
    start: int
    frames: int


def find_sounds(folder: Path) -> list[Path]:
    """All below `folder`. Hidden files and files of other kinds are passed over."""
    if not all(map(importlib.util.find_spec, ("soundfile", "soxr"))):
        raise ConfigError('--audio needs: pip install "fxquant[audio]"')
    if not folder.is_dir():
        raise DataError(f"`{folder}` is not a folder")
    files = [path for path in visible_files(folder) if path.is_file()]
    readable = [path for path in files if path.suffix.lower() in _READABLE]
    others = [path.suffix.lower() for path in files if path.suffix.lower() in _UNREADABLE]
    left_out = f"{len(others)} that cannot be read ({', '.join(sorted(set(others)))}); convert them to WAV or FLAC"
    if not readable:
        detail = f"but for {left_out}" if others else f"({', '.join(sorted(_READABLE))})"
        raise DataError(f"`{folder}` holds no sound files {detail}")
    if others:
        _say(f"of the sound files, left out {left_out}")
    return readable


def sound_samples(paths: list[Path], extractor: Any, most: int) -> list[dict[str, Tensor]]:
    """The model's inputs for up to `most` clips from all over the files. With no files, for one second of noise."""
    rate = extractor.sampling_rate
    if paths:
        seconds = getattr(extractor, "chunk_length", None) or _USUAL_SECONDS
        sounds = list(read_clips(paths, rate, seconds, most))
    else:
        sounds = [np.random.default_rng(0).uniform(-0.1, 0.1, rate).astype(np.float32)]
    return [dict(extractor(sound, sampling_rate=rate, return_tensors="pt")) for sound in sounds]


def read_clips(paths: list[Path], rate: int, seconds: float, most: int) -> Iterator[np.ndarray]:
    """A long file gives several clips. A file that cannot be read is named, and left out."""
    clips = [clip for index in spread(len(paths), 2 * most) for clip in _clips_of(paths[index], seconds)]
    has_any = False
    for index in spread(len(clips), most):
        try:
            sound = _read(clips[index], rate)
        except (RuntimeError, ValueError) as error:
            _say(f"skipped a part of `{clips[index].path}`: {summary(error)}")
            continue
        has_any = True
        yield sound
    if not has_any:
        raise DataError(f"none of the {len(paths)} sound files could be used")


def _clips_of(path: Path, seconds: float) -> list[_Clip]:
    import soundfile

    try:
        header = soundfile.info(path)
    except RuntimeError as error:
        _say(f"skipped `{path}`: {summary(error)}")
        return []
    step = int(seconds * header.samplerate)
    starts = range(0, header.frames - int(_LEAST_SECONDS * header.samplerate) + 1, step)
    if not starts:
        _say(f"skipped `{path}`: it is shorter than {_LEAST_SECONDS} seconds")
    return [_Clip(path, start, step) for start in starts]


def _read(clip: _Clip, rate: int) -> np.ndarray:
    import soundfile
    import soxr

    channels, own_rate = soundfile.read(clip.path, clip.frames, clip.start, dtype="float32", always_2d=True)
    if len(channels) < int(_LEAST_SECONDS * own_rate):
        raise ValueError("the file ends before its header says")
    if not np.isfinite(channels).all():
        raise ValueError("it holds NaN or Inf")
    return soxr.resample(channels.mean(1), own_rate, rate)


def _say(message: str) -> None:
    print(f"fxquant: {message}", file=sys.stderr)
