"""What keeps masked logits from stretching the range of a softmax's input."""

import math

from torch import Tensor

from fxquant.graph.nodes import Leaf


class LogitFloor(Leaf):
    """Raises each logit to at least `depth` below the largest along `axis`, where a softmax ignores it just as well.

    The quantizer that follows is calibrated on the raised logits. Its lowest code then does this module's work, so a
    file leaves the module out. A row whose logits all lie below `masked` is wholly masked, and becomes level.
    """

    fx_kind = "clamp"
    fx_bounds = (-math.inf, math.inf)

    def __init__(self, axis: int, depth: float, masked: float) -> None:
        super().__init__()
        self.axis, self.depth, self.masked = axis, depth, masked

    def forward(self, x: Tensor) -> Tensor:
        largest = x.detach().amax(self.axis, keepdim=True)
        return x.maximum(largest - self.depth).masked_fill(largest < self.masked, 0.0)

    def lowest_floor(self, result: Tensor) -> float:
        """The quantizer's range must reach this far down, or a masked logit would keep some weight."""
        return float(result.amax(self.axis).min()) - self.depth
