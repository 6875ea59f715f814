"""The modules ahead of a layer that reads a block format."""

from collections.abc import Callable

import torch
from torch import Tensor

from fxquant.formats.blocks import in_blocks
from fxquant.formats.fake import with_gradient_of
from fxquant.graph.layers import Geometry, widened
from fxquant.graph.nodes import Leaf
from fxquant.nn.quantizers import DynamicQuantizer


class BlockQuantizer(DynamicQuantizer):
    """Rounds each block of channels with a scale that it finds from that block. Gradients pass straight through."""

    def forward(self, x: Tensor, quantize: Callable[..., Tensor] | None = None) -> Tensor:
        """`quantize(blocks, scales, zero_points, grid)` takes the place of the format's own rounding."""
        if not self.enabled or (type(x) is Tensor and not x.numel()):  # An empty tensor has no peak.
            return x
        if quantize is None:
            return self.rounded(x, self.scheme.round)

        def by_caller(tokens: Tensor) -> Tensor:
            blocks = in_blocks(tokens, int(self.scheme.per))
            peaks = blocks.abs().amax(-1, keepdim=True)
            return quantize(blocks, *self.scheme.fit(-peaks, peaks), self.grid).flatten(-2)[..., : tokens.shape[-1]]

        return self.rounded(x, by_caller)

    def rounded(self, x: Tensor, round_last_axis: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply `round_last_axis` along the channels of `x`, with a straight-through gradient."""
        rounded = round_last_axis(x.detach().movedim(self.axis, -1)).movedim(-1, self.axis)
        return with_gradient_of(x, rounded)


def hadamard(size: int) -> Tensor:
    """Sylvester's matrix for a power of two, scaled so that it is its own inverse."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / size**0.5


class BlockRotation(Leaf):
    """Takes `offsets` off the channels, divides them by `factors`, and mixes each `size` of them by a Hadamard matrix.

    The values of a block are then of like size, so that their shared scale suits them all. The layers that read the
    result undo all three steps in their weights. The channels lie on `axis`.
    """

    never_writes_buffers = True
    offsets: Tensor
    factors: Tensor
    matrix: Tensor

    def __init__(self, offsets: Tensor, factors: Tensor, size: int, axis: int) -> None:
        super().__init__()
        self.axis = axis
        self.size = size
        self.register_buffer("offsets", offsets)
        self.register_buffer("factors", factors)
        self.register_buffer("matrix", hadamard(size).to(factors))

    def _rotated(self, x: Tensor) -> Tensor:
        """The channels are the last axis of `x`."""
        if self.size == 1:
            return x
        blocks = x.reshape(*x.shape[:-1], x.shape[-1] // self.size, self.size)
        return (blocks @ self.matrix.to(x.dtype)).flatten(-2)

    def forward(self, x: Tensor) -> Tensor:
        tokens = (widened(x).movedim(self.axis, -1) - self.offsets) / self.factors
        return self._rotated(tokens).movedim(-1, self.axis).to(x.dtype)

    def undo(self, x: Tensor) -> Tensor:
        """The input for which the module returns `x`."""
        return (self._rotated(x.movedim(self.axis, -1)) * self.factors + self.offsets).movedim(-1, self.axis)

    def absorbed(self, geometry: Geometry, rows: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """The rows and the bias with which a layer gives from this module's result what it gave from its input."""
        bias = bias + geometry.scale_inputs(rows, self.offsets).sum(1)
        return self._rotated(geometry.scale_inputs(rows, self.factors)), bias

    def extra_repr(self) -> str:
        return f"size={self.size}"
