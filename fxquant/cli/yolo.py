"""A YOLO of Ultralytics' as the command's model, with the preprocessing of its predictor."""

import argparse
import importlib.util
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torchvision import transforms
from torchvision.transforms.functional import pil_to_tensor

from fxquant.cli.preparation import Prepare, ResizeAndCentreCrop
from fxquant.errors import ConfigError, ModelError
from fxquant.graph.preprocessing import WHITE
from fxquant.integrations.ultralytics.models import LETTERBOX, LETTERBOX_GRAY, facts_of, task_of

SOURCE = "ultralytics"

_USUAL_SIDE = 640
_USUAL_SIDE_TO_CLASSIFY = 224


class Letterbox:
    in_words = LETTERBOX

    def __init__(self, height: int, width: int) -> None:
        self.height, self.width = height, width

    def __call__(self, picture: Image.Image) -> Tensor:
        ratio = min(self.height / picture.height, self.width / picture.width)
        height, width = max(round(picture.height * ratio), 1), max(round(picture.width * ratio), 1)
        # The predictor resizes with OpenCV, which unlike Pillow does not smooth a picture that it shrinks.
        pixels = F.interpolate(pil_to_tensor(picture)[None].float(), (height, width), mode="bilinear")[0].round()
        top, left = (self.height - height) // 2, (self.width - width) // 2
        margins = (left, self.width - width - left, top, self.height - height - top)
        return F.pad(pixels, margins, value=LETTERBOX_GRAY) / WHITE


def from_checkpoint(name: str) -> nn.Module:
    """The file is a pickle of the whole model, whose classes Python imports as it reads."""
    path = Path(name).expanduser()
    if not path.is_file():
        raise ModelError("there is no such file")
    if importlib.util.find_spec(SOURCE) is None:
        raise ModelError(f"{SOURCE} is not installed")
    content = torch.load(path, "cpu", weights_only=False)
    model: Any = (content.get("ema") or content.get("model")) if isinstance(content, dict) else content
    if task_of(model) is None:
        raise ModelError("it holds no YOLO for detection, segmentation, pose, oriented boxes or classification")
    model.args = content.get("train_args") if isinstance(content, dict) else getattr(model, "args", None)
    return model.float().requires_grad_()  # A finished checkpoint is frozen, and in half precision.


def preprocessing_for(model: Any, options: argparse.Namespace, size_of_file: tuple[int, int] | None) -> Prepare:
    if options.mean or options.std:
        raise ConfigError("--mean and --std are not for a YOLO, whose predictor only divides the pixels by 255")
    facts = facts_of(model)
    classifies = facts["task"] == "classify"
    height, width = options.size or size_of_file or _size_in_training(model, classifies)
    if height % facts["stride"] or width % facts["stride"]:
        raise ConfigError(f"--size must be a multiple of the model's stride, {facts['stride']}, not {height} x {width}")
    steps: list[Any] = [Letterbox(height, width)]
    if classifies:
        steps = [ResizeAndCentreCrop(height, width), transforms.ToTensor()]
    if next(model.parameters()).shape[1] == 1:
        steps.insert(0, transforms.Grayscale())
    return transforms.Compose(steps)


def _size_in_training(model: Any, classifies: bool) -> tuple[int, int]:
    arguments: Any = getattr(model, "args", None)
    size = arguments.get("imgsz") if hasattr(arguments, "get") else None
    sides = size or (_USUAL_SIDE_TO_CLASSIFY if classifies else _USUAL_SIDE)
    sides = [sides] if isinstance(sides, int) else sides
    stride = facts_of(model)["stride"]
    height, width = (-(-side // stride) * stride for side in (sides[0], sides[-1]))  # Training rounds up too.
    return height, width
