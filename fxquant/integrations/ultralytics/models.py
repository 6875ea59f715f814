"""A YOLO as it predicts, without the feature maps that it returns for its training loss."""

from typing import Any

from torch import nn

from fxquant.graph.module import shallow_copy
from fxquant.graph.preprocessing import Preprocessing
from fxquant.integrations.ultralytics.wrapper import is_instance
from fxquant.internals.torch import child_dict, forward_hooks

LETTERBOX_GRAY = 114
LETTERBOX = f"letterbox: keep the aspect ratio, centre the picture, and pad it with {LETTERBOX_GRAY}"
CENTRE_CROP = "cover the frame, keeping the aspect ratio, and crop the centre"

_TASKS = {"Segment": "segment", "Pose": "pose", "OBB": "obb", "Detect": "detect", "Classify": "classify"}
"""By the class of the head. The first three extend `Detect`, and so come before it."""


def task_of(model: Any) -> str | None:
    """None for any model but a YOLO with one of the known heads."""
    if not is_instance(model, "nn.tasks", "BaseModel"):
        return None
    head = model.model[-1]
    return next((task for name, task in _TASKS.items() if is_instance(head, "nn.modules.head", name)), None)


def facts_of(model: Any) -> dict[str, Any]:
    """What the predictor must know, under the names by which it looks for them in a file."""
    head = model.model[-1]
    facts: dict[str, Any] = {"task": task_of(model), "stride": int(max(model.stride))}
    facts["end2end"] = bool(getattr(head, "end2end", False))
    if facts["task"] == "pose":
        facts["kpt_shape"] = [int(size) for size in head.kpt_shape]
    return facts


def class_names(model: Any) -> list[str]:
    """A class that has no name goes by its number."""
    head = model.model[-1]
    count = head.linear.out_features if task_of(model) == "classify" else head.nc
    names = getattr(model, "names", None) or {}
    by_index = {int(index): name for index, name in (names.items() if isinstance(names, dict) else enumerate(names))}
    return [str(by_index.get(index, index)) for index in range(count)]


def preprocessing_of(model: Any) -> Preprocessing:
    return Preprocessing(resize=CENTRE_CROP if task_of(model) == "classify" else LETTERBOX)


def only_predicting(model: Any) -> Any:
    """A YOLO that shares the weights of `model`, and returns `(predictions, {})`. Any other is returned as it is.

    The model's own second result holds feature maps. No file returns them, so they must not be judged or repaired.
    """
    if task_of(model) is None or _with_no_feature_maps in forward_hooks(model.model[-1]).values():
        return model
    result, layers, head = (
        shallow_copy(each, type(each), hooks=True) for each in (model, model.model, model.model[-1])
    )
    vars(head)["export"] = True  # It then also decodes keypoints without writing into a tensor.
    head.register_forward_hook(_with_no_feature_maps)
    child_dict(layers)[next(reversed(child_dict(layers)))] = head
    child_dict(result)["model"] = layers
    return result


def _with_no_feature_maps(head: nn.Module, inputs: Any, result: Any) -> Any:
    """Callers take the predictions at index 0, as they do from the model."""
    return result if head.training else (result, {})
