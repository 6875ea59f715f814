"""How a frame of 8-bit pixels becomes the input of an image model."""

import math
from dataclasses import KW_ONLY, asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from fxquant.errors import ConfigError, DataError

WHITE = 255
"""The highest value of a pixel."""

_COLORS = {"RGB": 3, "BGR": 3, "gray": 1}
_PIXEL_TOLERANCE = 0.02  # In levels of a pixel. Float32 is far more exact, and other values miss by 0.25 on average.


@dataclass(frozen=True)
class Preprocessing:
    """Describes how uint8 pixels become the model's input, so that an exported file can do or record that step.

    The model takes `(pixel / 255 - mean) / std`, as `[batch, channels, height, width]`.

    Args:
        mean: one number, or one for each channel, as for torchvision's `Normalize`.
        std: one number, or one for each channel.
        in_file: whether an exported file normalizes, and so takes uint8 frames `[batch, height, width, channels]`.
            Otherwise the file takes what the model takes, and only records the preprocessing.
        colors: the order of the channels, in the frame and in the model's input: `"RGB"`, `"BGR"` or `"gray"`.
            By default it is `"RGB"` for three channels, and `"gray"` for one.
        resize: in words, how a picture is brought to the frame's size. A file never resizes.
    """

    mean: Any = 0.0
    std: Any = 1.0
    _: KW_ONLY
    in_file: bool = True
    colors: str | None = None
    resize: str | None = None

    def __post_init__(self) -> None:
        mean, std = _numbers(self.mean, "mean"), _numbers(self.std, "std")
        object.__setattr__(self, "mean", mean)
        object.__setattr__(self, "std", std)
        if min(std) <= 0:
            raise ConfigError(f"std must be above 0, not {list(std)}")
        if len({len(mean), len(std)} - {1}) > 1:
            raise ConfigError(f"mean has {len(mean)} numbers and std has {len(std)}; give one, or one for each channel")
        if self.colors is not None and self.colors not in _COLORS:
            raise ConfigError(f"colors must be one of {list(_COLORS)}, not {self.colors!r}")
        if not isinstance(self.resize, str | None):
            raise ConfigError(f"resize is a description in words, not {self.resize!r}; a file does no resizing")

    def __call__(self, frames: Tensor) -> Tensor:
        """The model's input for uint8 frames `[batch, height, width, channels]`."""
        if not is_frames(frames):
            found = f"{frames.dtype} {list(frames.shape)}" if isinstance(frames, Tensor) else type(frames).__name__
            raise DataError(f"frames must be a uint8 tensor [batch, height, width, channels], not {found}")
        mean, std = self._mean_and_std(frames.shape[3], frames.device)
        return ((frames / WHITE - mean) / std).permute(0, 3, 1, 2).contiguous()

    def to_frames(self, x: Tensor) -> Tensor:
        """The frames that come nearest to giving the model's input `x`."""
        return self._pixels(x).round().clamp(0, WHITE).to(torch.uint8).contiguous()

    def explains(self, x: Tensor) -> bool:
        """Whether `x` is exactly what this preprocessing gives for some uint8 frames."""
        if x.dim() != 4 or not self._suits(x.shape[1]) or not x.numel() or x.min() == x.max():
            return False
        return bool((self._pixels(x) - self.to_frames(x)).abs().max() <= _PIXEL_TOLERANCE)

    def gain_and_shift(self, channels: int) -> tuple[Tensor, Tensor]:
        """For each channel, so that the model takes `pixel * gain + shift`."""
        mean, std = self._mean_and_std(channels, torch.device("cpu"))
        return 1 / (WHITE * std), -mean / std

    def as_dict(self, channels: int) -> dict[str, Any]:
        """The arguments of an equal `Preprocessing`, with nothing left to a default."""
        self._require_suited(channels)
        colors = self.colors or next((name for name, count in _COLORS.items() if count == channels), None)
        lists = {name: list(getattr(self, name)) * (channels // len(getattr(self, name))) for name in ("mean", "std")}
        return asdict(self) | lists | {"colors": colors}

    def _pixels(self, x: Tensor) -> Tensor:
        mean, std = self._mean_and_std(x.shape[1], x.device)
        return (x.permute(0, 2, 3, 1).float() * std + mean) * WHITE

    def _mean_and_std(self, channels: int, device: torch.device) -> tuple[Tensor, Tensor]:
        self._require_suited(channels)
        mean, std = (torch.tensor(each, dtype=torch.float32, device=device) for each in (self.mean, self.std))
        return mean.expand(channels), std.expand(channels)

    def _suits(self, channels: int) -> bool:
        has_the_colors = self.colors is None or _COLORS[self.colors] == channels
        return has_the_colors and {len(self.mean), len(self.std)} <= {1, channels}

    def _require_suited(self, channels: int) -> None:
        if not self._suits(channels):
            raise ConfigError(f"the pictures have {channels} channels, unlike the mean, std or colors of {self}")


def is_frames(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype == torch.uint8 and x.dim() == 4


def _numbers(given: Any, name: str) -> tuple[float, ...]:
    try:
        exact = torch.as_tensor(given, dtype=torch.float64).flatten().tolist()
    except (TypeError, ValueError, RuntimeError):
        exact = []
    if not exact or not all(map(math.isfinite, exact)):
        raise ConfigError(f"{name} must be a finite number, or one for each channel, not {given!r}")
    return tuple(float(f"{number:.7g}") for number in exact)  # A float32's 0.485 then reads as 0.485.
