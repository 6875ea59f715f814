"""What the command's files and reports say of the model: its name, its preprocessing and its labels."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torchvision
from torch import Tensor, fx

from fxquant.choosing.candidates import takes_channels_last
from fxquant.cli.files import kind_of
from fxquant.cli.models import source_and_name
from fxquant.cli.preparation import input_line, preprocessing_of, required_preprocessing
from fxquant.cli.subjects import Subject
from fxquant.errors import ConfigError, summary
from fxquant.graph.info import info_of
from fxquant.graph.preprocessing import Preprocessing
from fxquant.nn import ActivationQuantizer
from fxquant.targets import target_of

_AFTER_THE_SCORES = {"segment": "mask coefficients", "pose": "keypoints", "obb": "an angle"}
_IMAGENET_TAG = re.compile(r"in\d+k(_\d+)?$")  # The last part of timm's tag names the data set of the head.


class Description(NamedTuple):
    """These are options of `quantize`."""

    preprocess: Preprocessing | None
    labels: list[str] | None

    @staticmethod
    def of(subject: Subject, options: argparse.Namespace) -> "Description":
        labels = _read_labels(options.labels) if options.labels else _pretrained_labels(subject.model, options)
        if subject.read is None:
            if options.preprocess:
                raise ConfigError(f"--preprocess is for pictures, and `{options.model}` takes none")
            return Description(None, labels)
        find = required_preprocessing if options.preprocess else preprocessing_of
        return Description(find(subject.read.prepare), labels)

    def input_lines(self, example: Any, paths: Sequence[Path]) -> list[str]:
        """`paths` are the files that were written. A model that takes no pictures has no such line."""
        if not isinstance(example, Tensor) or example.dim() != 4:
            return []
        channels_last = [path for path in paths if takes_channels_last(getattr(kind_of(path), "runtime", None))]
        return [input_line(self.preprocess, example, channels_last)]

    def print_unknown_transform(self, subject: Subject) -> None:
        """It is no part of the report, since the text of a user's own object may hold a path."""
        if subject.preparation and (self.preprocess is None or self.preprocess.resize is None):
            print("The model's own transform is", *subject.preparation.split())


def output_lines(student: fx.GraphModule) -> list[str]:
    """A YOLO's outputs have no names, and hold several things side by side."""
    info = info_of(student)
    if info.yolo is None or info.yolo["task"] == "classify":
        return []
    task, classes = info.yolo["task"], len(info.labels or ())
    parts = ["4 values of a box", "its score and its class" if info.yolo["end2end"] else f"{classes} class scores"]
    if task in _AFTER_THE_SCORES:
        parts.append(_AFTER_THE_SCORES[task])
    line = f"Each prediction holds {', then '.join(parts)}"
    lines = [f"{line}. The second output is the mask prototypes" if task == "segment" else line]
    bits = {module.grid.bits for module in student.modules() if isinstance(module, ActivationQuantizer)}
    if not target_of(student).allows_float and max(bits, default=0) <= 8:
        lines.append(
            "Coordinates are decoded in 8 bits, which can cost mAP even where the verdict is good. "
            "--override '*.dfl.conv=w8a16' gives the boxes 16 bits, and --precision w8a16 everything"
        )
    return lines


def public_name(model: str) -> str:
    """The model as the user named it, but without the folders of a file."""
    source, colon, name = model.partition(":")
    if not colon or source not in ("hf", "timm", "torchvision", "ultralytics"):
        return Path(model).name
    library, colon, name = name.rpartition(":") if source == "timm" else ("", "", name)
    path = Path(name).expanduser()
    return f"{source}:{library}{colon}{path.resolve().name if path.exists() else name}"


def _read_labels(path: Path) -> list[str]:
    try:
        lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").rstrip().splitlines()]
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"cannot read `{path}`: {summary(error)}") from error
    if not lines or not all(lines):
        raise ConfigError(f"`{path}` must have the name of one class on each line, with no blank line between them")
    return lines


def _pretrained_labels(model: Any, options: argparse.Namespace) -> list[str] | None:
    """Those that a library keeps apart from its model. With other weights, the classes may be others too."""
    source, name = source_and_name(options.model)
    if options.weights or options.model.endswith(".pt2"):
        return None
    if source == "torchvision":
        architecture, _, version = name.partition(".")
        return torchvision.models.get_model_weights(architecture)[version or "DEFAULT"].meta.get("categories")
    config = model.pretrained_cfg if source in ("", "timm") else {}
    if _IMAGENET_TAG.search(config.get("tag") or "") and not config.get("label_names"):
        from timm.data import ImageNetInfo, infer_imagenet_subset

        if subset := infer_imagenet_subset(model):
            classes = ImageNetInfo(subset)
            return [classes.index_to_description(index) for index in range(classes.num_classes())]
    return None
