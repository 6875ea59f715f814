"""The data that `--finetune` trains on."""

import argparse
import sys
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fxquant.cli.class_names import NoMapping, class_indices
from fxquant.cli.images import ImageReader, find_images, read_batches
from fxquant.cli.sampling import BATCH, spread
from fxquant.cli.subjects import Subject
from fxquant.errors import AccuracyWarning
from fxquant.finetuning.objective import IGNORED_LABEL
from fxquant.finetuning.samples import in_batches, joined
from fxquant.graph.module import first_float
from fxquant.graph.trees import fingerprint, tensors_in

_IMAGES_IN_A_STEP = 32
_TOKENS_IN_A_STEP = 1024
_LEAST_IMAGES = 1024  # Even a short run reads so many, so that enough can be held out.
# The model is asked about so many pictures, of each subfolder and in all, to check what the subfolders' names mean.
_ASKED_OF_EACH = 16
_ASKED_IN_ALL = 1024


def training_data(subject: Subject, calibration: list[Any], for_report: list[Any], options: argparse.Namespace) -> Any:
    """The samples `for_report` stay out of it. A text model trains on the samples that it is quantized on."""
    read = subject.read
    if read is None:
        longest = max(sample["input_ids"].numel() for sample in calibration)
        return [joined(group) for group in in_batches(calibration, min(max(_TOKENS_IN_A_STEP // longest, 1), BATCH))]

    excluded = {fingerprint([sample[0]]) for sample in for_report}
    found = find_images(options.images, max(options.finetune * _IMAGES_IN_A_STEP, _LEAST_IMAGES))
    paths = [path for path in found if (x := read(path)) is not None and fingerprint([x]) not in excluded]
    labels = _labels(subject.model.to(options.device), options.images, paths, read)

    def collate(chosen: list[Path]) -> Any:
        pairs = [(x, path) for path in chosen if (x := read(path)) is not None]
        pairs = [(x, path) for x, path in pairs if x.shape == pairs[0][0].shape]
        images = torch.stack([x for x, _ in pairs])
        if not labels:
            return images
        return images, torch.tensor([labels.get(path, IGNORED_LABEL) for _, path in pairs])

    dataset: Any = paths
    return DataLoader(dataset, _IMAGES_IN_A_STEP, shuffle=True, collate_fn=collate)


def _labels(model: nn.Module, folder: Path, paths: list[Path], read: ImageReader) -> dict[Path, int]:
    """The class of each picture that lies in a subfolder. It is empty unless the model confirms the classes."""
    by_name = defaultdict(list)
    for path in paths:
        name, *below = path.relative_to(folder).parts
        if below:
            by_name[name].append(path)
    if len(by_name) < 2:
        _say(f"training on {len(paths)} images, without labels, since they lie in no subfolders of classes")
        return {}

    names = sorted(by_name)
    asked = [names[place] for place in spread(len(names), _ASKED_IN_ALL)]
    each = min(_ASKED_OF_EACH, _ASKED_IN_ALL // len(asked))
    subfolders = [path.name for path in folder.iterdir() if path.is_dir() and not path.name.startswith(".")]
    try:
        logits = {name: _logits(model, by_name[name], each, read) for name in asked}
        indices, how = class_indices(model, names, subfolders, logits)
    except NoMapping as reason:
        message = (
            f"the names of the subfolders are not used as labels, since {reason}. Training follows the model alone"
        )
        warnings.warn(message, AccuracyWarning, stacklevel=2)
        return {}
    _say(f"training on {len(paths)} images, with labels from {len(names)} subfolders: {how}")
    return {path: indices[name] for name in names for path in by_name[name]}


@torch.no_grad()
def _logits(model: nn.Module, paths: list[Path], most: int, read: ImageReader) -> Tensor:
    """The model's first output for up to `most` of the pictures."""
    batches = read_batches([paths[place] for place in spread(len(paths), most)], read)
    outputs = [tensors_in(model(x.to(first_float(model))))[0].cpu() for x in batches]
    if any(x.dim() != 2 or x.shape[1] < 2 or not x.is_floating_point() for x in outputs):
        raise NoMapping("the model gives no row of class logits for each picture")
    return torch.cat(outputs)


def _say(message: str) -> None:
    print(f"fxquant: {message}", file=sys.stderr)
