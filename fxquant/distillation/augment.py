"""Variations of the data's images. The teacher says what is right for any input, so no label has to survive."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.graph.calls import Call
from fxquant.graph.trees import map_tensors, tensors_in

_SMALLEST_SIDE = 8  # A smaller map is hardly an image, and a crop would leave little of it.
# A variation should differ from its image, and still be like the data.
_SHIFT_PARTS = 3  # Shifts span this part of a side, half of it in each direction.
_SMALLEST_CROP, _CROP_SPAN = 0.65, 0.3  # A crop's side is from 65% to 95% of the image's side.


def holds_images(call: Call) -> bool:
    tensors = tensors_in(call)
    are_images = (x.dim() == 4 and x.is_floating_point() and min(x.shape[2:]) >= _SMALLEST_SIDE for x in tensors)
    return all(are_images) and all(x.isfinite().all() for x in tensors)


def augmented(call: Call) -> Call:
    """Mirrored or not, and then either zoomed or shifted. All tensors of the call move alike."""
    mirror, choice, zoom, down, right = torch.rand(5).tolist()

    def varied(images: Tensor) -> Tensor:
        x = images.flip(3) if mirror < 0.5 else images
        x = _shifted(x, down, right) if choice < 0.5 else _zoomed(x, zoom, down, right)
        return torch.empty_like(images).copy_(x)  # This keeps the memory format.

    return map_tensors(varied, call)


def _shifted(x: Tensor, down: float, right: float) -> Tensor:
    height, width = x.shape[2:]
    shifts = round((down - 0.5) * height / _SHIFT_PARTS), round((right - 0.5) * width / _SHIFT_PARTS)
    return x.roll(shifts, (2, 3))


def _zoomed(x: Tensor, zoom: float, down: float, right: float) -> Tensor:
    height, width = x.shape[2:]
    share = _SMALLEST_CROP + _CROP_SPAN * zoom
    rows, columns = round(height * share), round(width * share)
    crop = x.narrow(2, int(down * (height - rows)), rows).narrow(3, int(right * (width - columns)), columns)
    return F.interpolate(crop, (height, width), mode="bicubic")
