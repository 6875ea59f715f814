"""What Ultralytics' predictor and validator expect of a file: its outputs, its sizes and its metadata."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fxquant.graph.calls import Call
from fxquant.graph.info import StudentInfo, info_of
from fxquant.graph.preprocessing import is_frames
from fxquant.graph.trees import tensors_in

if TYPE_CHECKING:
    from fxquant.export.job import ExportJob

_BOX_VALUES = 4


def predictor_metadata(job: "ExportJob") -> dict[str, Any]:
    """The entries that the predictor reads. It is empty unless the model is a YOLO."""
    info = info_of(job.model)
    if info.yolo is None:
        return {}
    (x,), (dynamic_axes,) = tensors_in(job.interface.example), job.interface.free
    batch, channels, height, width = (x.permute(0, 3, 1, 2) if is_frames(x) else x).shape
    return info.yolo | {
        "names": dict(enumerate(info.labels or ())),
        "batch": batch,
        "channels": channels,
        "imgsz": [height, width],
        "args": {"dynamic": len(dynamic_axes.keys() - {0}) > 0},
    }


def pixels_per_unit(info: StudentInfo, y: Tensor, call: Call) -> Tensor:
    """What turns the predictions `y` for `call` from shares of the picture's size into pixels. It broadcasts over `y`.

    Only the coordinates of boxes and keypoints have another factor than 1.
    """
    facts, classes = info.yolo or {}, len(info.labels or ())
    height, width = tensors_in(call)[0].shape[2:]
    if facts["task"] == "classify":
        return torch.ones(1)
    axis = 2 if facts["end2end"] else 1
    factors = torch.ones(y.shape[axis])
    factors[0:_BOX_VALUES:2], factors[1:_BOX_VALUES:2] = width, height
    if facts["task"] == "pose":
        first = _BOX_VALUES + (2 if facts["end2end"] else classes)  # An end-to-end head gives a score and a class.
        values_per_point = facts["kpt_shape"][1]
        factors[first::values_per_point], factors[first + 1 :: values_per_point] = width, height
    return factors.reshape([-1 if each == axis else 1 for each in range(3)])
