"""What every file says of itself. Each writer stores these texts in its format's own metadata."""

import json
from collections.abc import Mapping
from typing import Any

from torch import fx

from fxquant.export.job import ExportJob
from fxquant.graph.info import info_of
from fxquant.graph.preprocessing import is_frames
from fxquant.graph.trees import tensors_in

KEYS = ("preprocessing", "labels", "needs")
"""`"needs"` is the oldest release of a runtime that reads the file. That runtime's writer adds it."""

Metadata = dict[str, str]
"""JSON, under each of the `KEYS` of which something is known."""


def metadata_of(job: ExportJob, *, channels_last: bool = False, dtype: str | None = None) -> Metadata:
    """The options are for a file that holds a float picture in another layout or type than the job's example has."""
    info = info_of(job.model)
    preprocessing = None
    if info.preprocessing is not None:
        (x,) = tensors_in(job.interface.example)
        height, width = picture_size(job)
        preprocessing = info.preprocessing | {
            "in_file": is_frames(x),
            "dtype": dtype or str(x.dtype).removeprefix("torch."),
            "layout": "NHWC" if is_frames(x) or channels_last else "NCHW",
            "height": height,
            "width": width,
        }
    return _as_texts(preprocessing=preprocessing, labels=info.labels)


def metadata_of_student(student: fx.GraphModule) -> Metadata:
    """A saved student has no input of its own, and only says what its files will do."""
    info = info_of(student)
    return _as_texts(preprocessing=info.preprocessing, labels=info.labels)


def picture_size(job: ExportJob) -> tuple[int | None, int | None]:
    """The height and width of the file's one input. A size that the user made dynamic is None."""
    interface = job.interface
    (x,), (labels,) = tensors_in(interface.example), interface.free

    def size(axis: int) -> int | None:
        is_dynamic = axis in labels and labels[axis] not in interface.implied
        return None if is_dynamic else x.shape[axis]

    return (size(1), size(2)) if is_frames(x) else (size(2), size(3))


def parsed(texts: Mapping[str, str]) -> dict[str, Any]:
    """Entries that other tools wrote are left out."""
    return {key: json.loads(texts[key]) for key in KEYS if key in texts}


def _as_texts(**values: Any) -> Metadata:
    return {key: json.dumps(value) for key, value in values.items() if value is not None}
