"""More images from the same ones. The teacher says what is right for any input, so no label has to survive."""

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
