"""All of torchvision's private names that fxquant uses.

`tests/internals/test_torchvision.py` states the assumptions.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor
from torchvision.models.detection import _utils, roi_heads, rpn, transform

from fxquant.internals.patching import patched
from fxquant.internals.torch import shape_as_tensor

DETECTOR_PARTS = (transform.GeneralizedRCNNTransform, rpn.RegionProposalNetwork, roi_heads.RoIHeads)
_usual_resizing = transform._resize_image_and_masks


def is_detection_code(filename: str) -> bool:
    folder = Path(torchvision.__file__).parent
    return any(Path(filename).is_relative_to(folder / part) for part in ("ops", "models/detection"))


@contextmanager
def mending_export_code() -> Iterator[None]:
    """Inside, two of torchvision's functions are replaced. Other threads' models still compute what they did."""
    with ExitStack() as stack:
        stack.enter_context(patched(transform, "_resize_image_and_masks", _resized))
        if torch.jit.is_tracing():
            stack.enter_context(patched(_utils.BoxCoder, "decode", _decoded))
        yield


def _resized(
    image: Tensor,
    shorter: int,
    longer: int,
    target: dict[str, Tensor] | None = None,
    fixed_size: tuple[int, int] | None = None,
) -> tuple[Tensor, dict[str, Tensor] | None]:
    """torchvision exports the scale in float32, which for some pictures gives one pixel fewer than the model."""
    if fixed_size is not None or target is not None:
        return _usual_resizing(image, shorter, longer, target, fixed_size)
    sizes = shape_as_tensor(image)[-2:].double()
    scale = (torch.tensor([shorter, longer]).double() / torch.stack([sizes.min(), sizes.max()])).min()
    height, width = (sizes * scale).long().unbind()
    size: list[int] = [int(height), int(width)] if torch.jit.is_scripting() else _as_traced(height, width)
    return F.interpolate(image[None], size, mode="bilinear")[0], target


@torch.jit.unused
def _as_traced(height: Tensor, width: Tensor) -> list[int]:
    """In a trace, `int` would freeze the sizes."""
    return [height, width]  # type: ignore[list-item]


def _decoded(coder: Any, codes: Tensor, boxes: list[Tensor]) -> Tensor:
    """torchvision branches on whether there is any box, and a trace would keep only one side."""
    corners = coder.decode_single(codes.flatten(1), torch.cat(boxes))
    return corners.reshape(-1, corners.shape[1] // 4, 4)
