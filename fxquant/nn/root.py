"""The inverse square root, which is the only step of a decomposed norm that is no plain arithmetic."""

from torch import Tensor

from fxquant.graph.nodes import Leaf


class InverseRoot(Leaf):
    """`rsqrt(max(x, least))`. An input that was rounded to zero saturates, as in an integer kernel."""

    fx_kind = "rsqrt"

    def __init__(self, least: float) -> None:
        super().__init__()
        self.least = least

    def forward(self, x: Tensor) -> Tensor:
        return x.clamp(min=self.least).rsqrt()
