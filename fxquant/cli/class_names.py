"""Which of a model's classes a subfolder's name stands for. Each reading is checked against the model's answers."""

import importlib.util
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor

Indices = dict[str, int]
Answers = dict[str, list[int]]
"""By subfolder, the classes that the model gives to some of the pictures there."""

_IMAGENET_CLASSES = 1000
_LEAST_AGREEMENT = 0.25  # This is a share of the way from chance to full agreement.
_LEAST_ANSWERS = 3  # Fewer pictures do not show what the model takes a subfolder for.


class NoMapping(Exception):
    """The message says why the names cannot be read as classes."""


def class_indices(
    model: Any, names: list[str], subfolders: list[str], logits: dict[str, Tensor]
) -> tuple[Indices, str]:
    """The class of each name, and how it was found. `subfolders` also has those in which no picture was read."""
    classes = next(iter(logits.values())).shape[1]
    answers = {name: x.argmax(1).tolist() for name, x in logits.items()}
    readings = [
        (how, indices)
        for how, indices in _readings(model, names, subfolders, classes)
        if all(0 <= indices.get(name, -1) < classes for name in names)
    ]
    if not readings:
        raise NoMapping(
            f"there are {len(names)} subfolders for the model's {classes} classes, and their names are "
            "neither class numbers nor the model's own names. Name each by its class's number"
        )
    how, indices = max(readings, key=lambda reading: _agreement(reading[1], answers))
    agreement, chance = _agreement(indices, answers), 1 / classes
    if agreement < chance + _LEAST_AGREEMENT * (1 - chance):
        raise NoMapping(f"read {how}, they agree with the model on only {agreement:.0%} of the pictures")
    _refuse_swaps(indices, answers, how)
    return indices, f"read {how}, they agree with the model on {agreement:.0%} of the pictures that were tried"


def _readings(model: Any, names: list[str], subfolders: list[str], classes: int) -> Iterator[tuple[str, Indices]]:
    for own in _own_names(model, classes):
        counts = Counter(map(_plain, own))
        by_name = {_plain(name): index for index, name in enumerate(own) if counts[_plain(name)] == 1}
        yield "as the model's own names", {name: by_name.get(_plain(name), -1) for name in names}
    if all(name.isdecimal() for name in names):
        yield "as numbers of classes", {name: int(name) for name in names}
    for listed in (subfolders, names):
        if len(listed) == classes:  # torchvision's `ImageFolder` numbers the classes like this.
            yield "in sorted order", {name: index for index, name in enumerate(sorted(listed))}


def _own_names(model: Any, classes: int) -> Iterator[list[str]]:
    """The lists of class names that transformers and timm keep."""
    if by_index := getattr(getattr(model, "config", None), "id2label", None):
        yield [str(by_index.get(index)) for index in range(classes)]
    if listed := getattr(model, "pretrained_cfg", {}).get("label_names"):
        yield list(listed)
    if classes == _IMAGENET_CLASSES and importlib.util.find_spec("timm"):
        from timm.data import ImageNetInfo

        yield ImageNetInfo().label_names()


def _plain(name: str) -> str:
    return name.casefold().replace("_", " ")


def _agreement(indices: Indices, answers: Answers) -> float:
    return sum(found.count(indices[name]) for name, found in answers.items()) / sum(map(len, answers.values()))


def _refuse_swaps(indices: Indices, answers: Answers, how: str) -> None:
    """A model may take one class for another. If it mistakes that other too, the names are out of order."""
    majorities = {}
    for name, found in answers.items():
        answer, count = Counter(found).most_common(1)[0]
        if len(found) >= _LEAST_ANSWERS and count > len(found) / 2:
            majorities[name] = answer
    mistaken = {indices[name]: name for name, answer in majorities.items() if answer != indices[name]}
    for index, name in mistaken.items():
        if majorities[name] in mistaken:
            raise NoMapping(
                f"read {how}, `{name}` is class {index}, but the model takes it for class {majorities[name]}. "
                "Name each subfolder by its class's number"
            )
