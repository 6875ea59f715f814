"""What a model's own preprocessing does to a picture, as numbers and words that a file can record."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchvision import transforms

from fxquant.errors import ConfigError
from fxquant.graph.preprocessing import WHITE, Preprocessing

Prepare = Callable[[Image.Image], Tensor]

_PROBE_SIZE = (300, 300)
_PROBE_COLORS = ((200, 90, 30), (17, 128, 241))  # No two channels are alike, so their order shows.
_DIGITS = 6  # Float32 holds no more, so this gives back the numbers that the model's author wrote.
_TO_FLOATS = ("ToTensor", "MaybeToTensor", "PILToTensor", "ToImage", "ConvertImageDtype", "ToDtype")
_ONLY_ON_VALUES = (*_TO_FLOATS, "Normalize", "Grayscale")
_PROCESSOR_SETTINGS = ("size", "crop_size", "crop_pct", "resample")


class ResizeAndCentreCrop(NamedTuple):
    height: int
    width: int

    def __call__(self, picture: Image.Image) -> Image.Image:
        return ImageOps.fit(picture, (self.width, self.height), Image.Resampling.BILINEAR)

    @property
    def in_words(self) -> str:
        return f"{self}, which is bilinear and keeps the aspect ratio"


def preprocessing_of(prepare: Prepare, in_file: bool = False) -> Preprocessing | None:
    """It is found from pictures of one colour, so `prepare` may be any function. None if no mean and std explain it."""
    try:
        black, white, *colored = (_centre_of(prepare, color) for color in ((0,) * 3, (WHITE,) * 3, *_PROBE_COLORS))
        std = 1 / (white - black)
        for colors in ("RGB", "BGR") if len(std) == 3 else ("gray",):
            found = Preprocessing(
                _rounded(-black * std), _rounded(std), in_file=in_file, colors=colors, resize=_resizing_of(prepare)
            )
            pixels = found.to_frames(torch.stack(colored)[..., None, None]).flatten(1).tolist()
            if pixels == [_pixel(color, colors) for color in _PROBE_COLORS]:
                return found
    except Exception:  # The user's function may refuse such a picture, or give something that is no picture.
        pass
    return None


def required_preprocessing(prepare: Prepare) -> Preprocessing:
    found = preprocessing_of(prepare, in_file=True)
    if found is None:
        raise ConfigError(
            "--preprocess needs a preprocessing that gives (pixel / 255 - mean) / std for each channel, and the "
            "model's own does something else. To replace it, give --size, --mean and --std"
        )
    return found


def input_line(preprocessing: Preprocessing | None, example: Tensor, channels_last: Sequence[Path]) -> str:
    """What a program must give the files. `channels_last` are those that take floats in that layout."""
    channels, *sides = example.shape[1:]
    colors = "" if preprocessing is None else f" in {preprocessing.colors}"
    if preprocessing is not None and preprocessing.in_file:
        shapes = f"uint8 {[*sides, channels]}{colors}"
    else:
        shapes = f"float32 {[channels, *sides]}{colors}"
        shapes += "".join(f", but channels last for {path.name}, as {[*sides, channels]}" for path in channels_last)
    if preprocessing is None:
        return f"Inputs are {shapes}, prepared by the model's own transform"
    steps = [preprocessing.resize or "the resizing of the model's own transform"]
    if not preprocessing.in_file:
        mean, std = list(preprocessing.mean), list(preprocessing.std)
        only_scales = set(mean) == {0} and set(std) == {1}
        steps.append("pixel / 255" if only_scales else f"(pixel / 255 - mean) / std, with mean={mean}, std={std}")
    return f"Inputs are {shapes}, prepared by: {'; then '.join(steps)}"


def _centre_of(prepare: Prepare, color: tuple[int, ...]) -> Tensor:
    x = prepare(Image.new("RGB", _PROBE_SIZE, color))
    _, height, width = x.shape
    if not x.is_floating_point():
        raise TypeError("the model takes no floats")
    return x[:, height // 2, width // 2].double()


def _pixel(color: tuple[int, int, int], colors: str) -> list[Any]:
    if colors == "gray":
        return [Image.new("RGB", (1, 1), color).convert("L").getpixel((0, 0))]
    return list(color if colors == "RGB" else reversed(color))


def _rounded(numbers: Tensor) -> list[float]:
    return [float(f"{number:.{_DIGITS}g}") + 0.0 for number in numbers.tolist()]  # Adding zero drops the sign of -0.


def _resizing_of(step: Any) -> str | None:
    """None if a step is unknown. The text of a user's own object may hold a path, and so is never taken."""
    name = type(step).__name__
    if hasattr(step, "in_words"):
        return str(step.in_words)
    if name == "Compose":
        parts = [_resizing_of(each) for each in step.transforms]
        return None if None in parts else ", then ".join(filter(None, parts))
    if name in _ONLY_ON_VALUES:
        return ""
    if name == "Resize" and not step.max_size:
        return f"resize {_target_of(step.size)} ({step.interpolation.value})"
    if name == "CenterCrop":
        return f"crop the centre to {step.size[0]} x {step.size[1]}"
    if name == "ImageClassification":  # These are the transforms of torchvision's weights.
        steps = [transforms.Resize(step.resize_size, step.interpolation), transforms.CenterCrop(step.crop_size)]
        return _resizing_of(transforms.Compose(steps))
    if name == "Processor":
        processor, _, config = repr(step).partition(" ")
        settings = {key: value for key, value in json.loads(config).items() if key in _PROCESSOR_SETTINGS}
        return f"resize as transformers' {processor} does, with {json.dumps(settings)}"
    return None


def _target_of(size: Any) -> str:
    sides = [size] if isinstance(size, int) else list(size)
    return f"the shorter side to {sides[0]}" if len(sides) == 1 else f"to {sides[0]} x {sides[1]}"
