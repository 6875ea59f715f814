"""The pass that evens out the channels of tensors. The work lies in `fxquant.equalization`."""

from typing import Any

import torch

from fxquant.equalization.equalize import equalize
from fxquant.equalization.groups import balance_groups
from fxquant.equalization.output_ranges import keep_parts_apart, take_offsets_off
from fxquant.equalization.rotation import rotate_blocks
from fxquant.graph.module import Captured
from fxquant.passes.base import TargetPass
from fxquant.running.batches import Batches
from fxquant.targets import DEFAULT_TARGET, Target


class Equalize(TargetPass, tends_shapes=True):
    """Rescale channels that share a quantization range, so that less is lost to rounding. The outputs stay the same.

    Each channel of a tensor is divided by a factor, which the layers that read the tensor undo. The pass also
    subtracts a large offset from an output, and gives separate ranges to parts of an output that differ in scale.
    It centres, scales and rotates the inputs of layers in a narrow block format, and scales the inputs of Linears
    with grouped weights. With `data=None`, it only adds the modules that would hold the factors.
    """

    def __init__(self, data: Any, target: str | Target = DEFAULT_TARGET) -> None:
        super().__init__(target)
        self.data = None if data is None else Batches.of(data)

    @torch.no_grad()
    def apply(self, model: Captured) -> Captured:
        if self.data and self.target.allows_float:
            take_offsets_off(model, self.data.for_ranges(model))
        elif self.data and self.target.joins_outputs_in_float:
            keep_parts_apart(model, self.data.for_ranges(model), self.target)
        equalize(model, self.data, self.target)
        if self.data:
            rotate_blocks(model, self.data.for_ranges(model))
        if self.data and self.target.allows_float:
            balance_groups(model, self.data.for_ranges(model))
        return model
