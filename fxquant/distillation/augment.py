"""More images from the same ones. The teacher says what is right for any input, so no label has to survive."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.graph.calls import Call
from fxquant.graph.trees import map_tensors, tensors_in

_SMALLEST_SIDE = 8


def holds_images(call: Call) -> bool:
    tensors = tensors_in(call)
    are_images = (x.dim() == 4 and x.is_floating_point() and min(x.shape[2:]) >= _SMALLEST_SIDE for x in tensors)
    return all(are_images) and all(x.isfinite().all() for x in tensors)


def augmented(call: Call) -> Call:
    """Mirrored or not, and then either zoomed or shifted. All tensors of the call move alike."""
    mirror, choice, zoom, down, right = torch.rand(5).tolist()

    def move(x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        x = x.flip(3) if mirror < 0.5 else x
        if choice < 0.5:
            return x.roll((round((down - 0.5) * height / 3), round((right - 0.5) * width / 3)), (2, 3))
        rows, columns = (round(side * (0.65 + 0.3 * zoom)) for side in (height, width))
        crop = x.narrow(2, int(down * (height - rows)), rows).narrow(3, int(right * (width - columns)), columns)
        return F.interpolate(crop, (height, width), mode="bicubic")

    return map_tensors(lambda x: torch.empty_like(x).copy_(move(x)), call)


def _recoloured(x: Tensor) -> Tensor:
    """Contrast, brightness and, for three channels, saturation and hue. No value leaves the batch's range."""
    if x.shape[1] != 3:
        return x
    contrast, brightness, saturation = torch.rand(3, len(x), 1, 1, 1).sub(0.5).to(x)
    grey = x.mean(1, keepdim=True)
    colour = (x - grey)[:, torch.randperm(3)] if torch.rand(()) < 0.25 else x - grey
    varied = (grey + colour * (1 + saturation)) * (1 + 0.6 * contrast) + 0.6 * brightness * x.std()
    return varied.clamp(x.min(), x.max())


def remixed(call: Call, other: Call) -> Call:
    """New pictures from two batches: both are moved, and one is blended into or pasted onto the other."""
    choice, share, down, right = torch.rand(4).tolist()
    first = augmented(call)
    if choice < 0.3 or [x.shape for x in tensors_in(call)] != [x.shape for x in tensors_in(other)]:
        return map_tensors(lambda x: x.copy_(_recoloured(x)), first)
    for x, y in zip(tensors_in(first), tensors_in(augmented(other)), strict=True):
        if choice < 0.55:
            x.lerp_(y, share / 2).div_(math.hypot(1 - share / 2, share / 2) ** 0.5)  # blends are pale
        else:
            rows, columns = (round(side * (0.35 + 0.4 * share)) for side in x.shape[2:])
            top, left = int(down * (x.shape[2] - rows)), int(right * (x.shape[3] - columns))
            x[..., top : top + rows, left : left + columns] = y[..., top : top + rows, left : left + columns]
        x.copy_(_recoloured(x))
    return first
