"""Tells a student how its pictures are prepared and what its classes are called, for its files to record."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from fxquant.errors import ConfigError
from fxquant.graph.calls import Call
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured
from fxquant.graph.preprocessing import Preprocessing
from fxquant.graph.trees import tensors_in
from fxquant.passes.base import Pass

Labels = Iterable[str] | Mapping[int, str]


class Describe(Pass, tends_shapes=True):
    """Record a student's image preprocessing and class labels, which its exported files then carry.

    The arguments are as for `quantize`. None keeps what the student has recorded already.
    """

    def __init__(self, preprocess: Preprocessing | None = None, labels: Labels | None = None) -> None:
        if not isinstance(preprocess, Preprocessing | None):
            raise ConfigError(f"preprocess must be a fxquant.Preprocessing(mean, std), not {preprocess!r}")
        self.preprocess = preprocess
        self.labels = None if labels is None else _in_order(labels)

    def apply(self, model: Captured) -> Captured:
        info = info_of(model)
        if self.preprocess is not None:
            channels = picture_channels(model.example)
            if channels is None:
                found = ", ".join(f"{x.dtype} {list(x.shape)}" for x in tensors_in(model.example))
                raise ConfigError(
                    "preprocess is for a model that takes only floats [batch, channels, height, width], "
                    f"but this model takes {found}"
                )
            info.preprocessing = self.preprocess.as_dict(channels)
        if self.labels is not None:
            classes = len(info.labels or ()) if info.yolo else class_count(model)
            if classes not in (None, len(self.labels)):
                raise ConfigError(f"there are {len(self.labels)} labels for the model's {classes} classes")
            info.labels = self.labels
        return model


def picture_channels(example: Call | None) -> int | None:
    """None unless the call's one argument is a batch of pictures."""
    arguments = [*example.args, *example.kwargs.values()] if example else []
    if len(arguments) != 1 or not isinstance(arguments[0], Tensor):
        return None
    (x,) = arguments
    return x.shape[1] if x.dim() == 4 and x.is_floating_point() else None


def class_count(model: Captured) -> int | None:
    """None unless all that the model returns is a row of logits for each sample."""
    outputs = tensors_in(model.example.dry_run(model)) if model.example else []
    is_classifier = len(outputs) == 1 and outputs[0].dim() == 2 and outputs[0].is_floating_point()
    return outputs[0].shape[1] if is_classifier and outputs[0].shape[1] > 1 else None


def _in_order(labels: Any) -> list[str]:
    if isinstance(labels, Mapping):
        if set(labels) != set(range(len(labels))):
            raise ConfigError(f"the keys of labels must be the numbers from 0 to {len(labels) - 1}")
        labels = [labels[index] for index in range(len(labels))]
    names = list(labels) if isinstance(labels, Iterable) and not isinstance(labels, (str, set)) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"labels must be a list of names in the order of the classes, not {labels!r:.60}")
    return [str(name) for name in names]
