"""Circular padding in ONNX, as slices."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.export.decompositions.mode import onnx_form_of


@onnx_form_of(F.pad)
def circular_pad(input: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    """OpenVINO lacks Pad's mode `wrap`, and for some graphs it crashes instead of saying so."""
    if mode != "circular":
        return NotImplemented
    for axis, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        size = input.shape[-axis] + min(before, 0) + min(after, 0)
        kept = input.narrow(-axis, max(-before, 0), size) if before < 0 or after < 0 else input
        head = [kept.narrow(-axis, size - before, before)] if before > 0 else []
        tail = [kept.narrow(-axis, 0, after)] if after > 0 else []
        input = torch.cat([*head, kept, *tail], -axis)
    return input
