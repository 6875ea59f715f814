"""Circular padding in ONNX, as slices."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.export.decompositions.mode import decomposes_for_onnx


@decomposes_for_onnx(F.pad)
def circular_pad(input: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    """OpenVINO lacks Pad's mode `wrap`, and for some graphs it crashes instead of saying so."""
    if mode != "circular":
        return NotImplemented
    for axis, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        size = input.shape[-axis] + min(before, 0) + min(after, 0)
        kept = input.narrow(-axis, max(-before, 0), size) if before < 0 or after < 0 else input
        pieces = [kept]
        if before > 0:
            pieces.insert(0, kept.narrow(-axis, size - before, before))
        if after > 0:
            pieces.append(kept.narrow(-axis, 0, after))
        input = torch.cat(pieces, -axis)
    return input
