"""Per-channel operations that channel equalization leaves in a graph."""

from functools import partial

from torch import Tensor

from fxquant.graph.nodes import Leaf
from fxquant.graph.shortcuts import Shortcut
from fxquant.nn.caching import Caching, may_cache


class ChannelClip(Caching):
    """A clip such as ReLU6, on values that were divided by `factors`.

    No factor exceeds one, so every channel passes `fx_bounds` unchanged, and a quantizer
    whose range lies within them makes this module redundant.
    """

    fx_kind = "clamp"
    factors: Tensor

    def __init__(self, bounds: tuple[float, float], factors: Tensor) -> None:
        super().__init__()
        self.fx_bounds = bounds
        self.register_buffer("factors", factors)

    def _ends(self) -> tuple[Tensor, Tensor]:
        low, high = self.fx_bounds
        return low / self.factors, high / self.factors

    def forward(self, x: Tensor) -> Tensor:
        if not may_cache(x):
            return x.clamp(*(end.to(x.dtype) for end in self._ends()))
        return _clamped(self.cached(self._ends), x)

    def shortcut(self) -> Shortcut | None:
        """The clip with its cached ends, for a graph in eval mode."""
        return self._shortcut(lambda ends: partial(_clamped, ends))


def _clamped(ends: tuple[Tensor, Tensor], x: Tensor) -> Tensor:
    """Two clamps to one tensor each are vectorized, and one clamp to two tensors is not."""
    low, high = ends
    return x.clamp(min=low.to(x.dtype)).clamp_(max=high.to(x.dtype))


class ChannelScale(Leaf):
    """Divides each channel by its equalization factor, where no neighboring layer could absorb `factors`."""

    factors: Tensor
    is_smoothing = False
    """Whether it stands ahead of layers that take the factors out again, and so serves only their input quantizer."""

    def __init__(self, factors: Tensor, is_smoothing: bool = False) -> None:
        super().__init__()
        self.is_smoothing = is_smoothing
        self.register_buffer("factors", factors)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factors.reciprocal().to(x.dtype)


class ChannelShift(Leaf):
    """Adds back the `offsets` that the layer before subtracted from its channels to narrow its output's range."""

    offsets: Tensor

    def __init__(self, offsets: Tensor) -> None:
        super().__init__()
        self.register_buffer("offsets", offsets)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.offsets.to(x.dtype)
