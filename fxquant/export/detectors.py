"""torchvision's detectors. They have a second path of code for the older exporter, with a few faults to mend."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torchvision.models.detection import _utils, roi_heads, rpn, transform

from fxquant.graph.module import OPAQUE

_PARTS = (transform.GeneralizedRCNNTransform, rpn.RegionProposalNetwork, roi_heads.RoIHeads)


def has_detector(model: nn.Module) -> bool:
    return any(isinstance(module, _PARTS) for module in model.modules()) and any(
        OPAQUE in vars(module) for module in model.modules()
    )


def is_torchvisions(filename: str) -> bool:
    """Whether this code was written to be traced. What it reads into Python is then the same for every picture."""
    folder = Path(torchvision.__file__).parent
    return any(Path(filename).is_relative_to(folder / part) for part in ("ops", "models/detection"))


@contextmanager
def exact_forms() -> Iterator[None]:
    resize, decode = transform._resize_image_and_masks, _utils.BoxCoder.decode

    def resized(image: Tensor, shorter: int, longer: int, target: Any = None, fixed_size: Any = None) -> Any:
        """torchvision traces the scale in float32, which for some pictures gives one pixel fewer than the model."""
        if fixed_size or not torch.jit.is_tracing():
            return resize(image, shorter, longer, target, fixed_size)
        sizes = torch.stack(image.shape[-2:]).double()  # type: ignore[arg-type]
        scale = (torch.tensor([shorter, longer]).double() / torch.stack([sizes.min(), sizes.max()])).min()
        size: Any = (sizes * scale).long().unbind()
        return F.interpolate(image[None], size, mode="bilinear")[0], target

    def decoded(coder: Any, codes: Tensor, boxes: list[Tensor]) -> Tensor:
        """torchvision branches on whether there is any box."""
        if not torch.jit.is_tracing():
            return decode(coder, codes, boxes)
        corners = coder.decode_single(codes.flatten(1), torch.cat(boxes))
        return corners.reshape(-1, corners.shape[1] // 4, 4)

    with (
        mock.patch.object(transform, "_resize_image_and_masks", resized),
        mock.patch.object(_utils.BoxCoder, "decode", decoded),
    ):
        yield
