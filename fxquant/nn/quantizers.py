"""What all quantizers share, and the quantizers of activations."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.errors import Error
from fxquant.formats import Format, Scheme, fake_quantize, round_through
from fxquant.formats.fake import EagerRounding, with_gradient_of
from fxquant.formats.precision import activation_scheme
from fxquant.graph.layers import widened
from fxquant.graph.nodes import Leaf
from fxquant.graph.shortcuts import Shortcut
from fxquant.nn.caching import Caching, may_cache


class Quantizer(Leaf):
    """The base class of all quantizers. It passes values through unchanged until calibration sets `enabled`."""

    def __init__(self, grid: Scheme | Format) -> None:
        super().__init__()
        self.scheme = activation_scheme(grid)
        self.enabled = False

    @property
    def grid(self) -> Format:
        """The number format that values are rounded to."""
        return self.scheme.format

    def own_parameters(self) -> list[nn.Parameter]:
        """The trainable parameters of the user's own module, if the quantizer has one."""
        return [x for child in self.children() for x in child.parameters() if x.requires_grad]

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def keep_precision(tensor: Tensor) -> Tensor:
            result = function(tensor)
            if min(result.element_size(), tensor.element_size()) < 4:  # `half()` would flush small scales to zero.
                return tensor.to(result.device)
            return result

        return super()._apply(keep_precision, recurse)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.enabled)

    def set_extra_state(self, state: Tensor) -> None:
        self.enabled = bool(state)

    def extra_repr(self) -> str:
        return str(self.scheme) if self.enabled else f"{self.scheme}, off"


def quantizers_in(student: nn.Module) -> list[Quantizer]:
    return [module for module in student.modules() if isinstance(module, Quantizer)]


@contextmanager
def quantizers_off(student: nn.Module) -> Iterator[nn.Module]:
    """A context in which `student` computes in float, from its unrounded weights."""
    enabled = [quantizer for quantizer in quantizers_in(student) if quantizer.enabled]
    try:
        for quantizer in enabled:
            quantizer.enabled = False
        yield student
    finally:
        for quantizer in enabled:
            quantizer.enabled = True


class ActivationQuantizer(Quantizer, Caching):
    """Fake-quantizes an activation over a learnable range, from `acts_clip_min` to `acts_clip_max`.

    Args:
        grid: the scheme, or only the number format.
        limits: the range always holds zero, and stays within these two numbers.
        shape: the shape of the range's ends, which broadcast over the tensor. With None, a subclass gives the scale.
    """

    fx_kind = "quantize"

    def __init__(
        self,
        grid: Scheme | Format,
        limits: tuple[float, float] = (-math.inf, math.inf),
        shape: Sequence[int] | None = (),
    ) -> None:
        super().__init__(grid)
        self.limits = limits
        self.is_preset = False
        """Whether the range was given by the user, so that calibration must leave it."""
        if shape is not None:
            self.acts_clip_min = nn.Parameter(torch.full(shape, max(-1.0, limits[0]), dtype=torch.float32))
            self.acts_clip_max = nn.Parameter(torch.full(shape, min(1.0, limits[1]), dtype=torch.float32))

    def scale_and_zero_point(self) -> tuple[Tensor, Tensor]:
        """The scale and the rounded zero point of the present range."""
        low = clamp_through(self.acts_clip_min, self.limits[0], 0.0)
        high = clamp_through(self.acts_clip_max, 0.0, self.limits[1])
        scale, zero_point = self.scheme.fit(low, high)
        return scale, round_through(zero_point)

    @property
    def clips(self) -> list[Tensor]:
        """The parameters for the low and the high end of the range. It is empty if the range is fixed or dynamic."""
        return [self.acts_clip_min, self.acts_clip_max] if hasattr(self, "acts_clip_min") else []

    @property
    def range_shape(self) -> torch.Size | None:
        """The shape of the ends that `set_range` takes. It is None if the range comes from elsewhere."""
        return self.acts_clip_min.shape if self.clips else None

    @torch.no_grad()
    def set_range(self, low: Tensor, high: Tensor) -> None:
        """Set the two ends of the range, as tensors of `range_shape`."""
        self.acts_clip_min.copy_(low)
        self.acts_clip_max.copy_(high)

    def ends(self) -> tuple[float, float]:
        """The lowest and the highest value that the quantizer can return."""
        scale, zero_point = (x.detach() for x in self.scale_and_zero_point())
        lows = (self.grid.lowest - zero_point) * scale
        highs = (self.grid.highest - zero_point) * scale
        return float(lows.min()), float(highs.max())

    def forward(self, x: Tensor) -> Tensor:
        if not self.enabled:
            return x
        if may_cache(x):
            return self.cached(self._eager_rounding)(x)
        return fake_quantize(x, *self.scale_and_zero_point(), self.grid)

    def shortcut(self) -> Shortcut | None:
        """The rounding with its cached scale, for a graph in eval mode."""
        return self._shortcut(EagerRounding.for_float32)

    def _eager_rounding(self) -> EagerRounding:
        return EagerRounding(*self.scale_and_zero_point(), self.grid)


def why_uncalibrated(student: nn.Module) -> str | None:
    """Single quantizers may be off, where the data never came. All of one kind are off only by mistake."""
    quantizers = quantizers_in(student)
    of_weights = [each for each in quantizers if not isinstance(each, ActivationQuantizer)]
    of_activations = [each for each in quantizers if isinstance(each, ActivationQuantizer)]
    for kind, found in (("weight", of_weights), ("activation", of_activations)):
        if found and not any(each.enabled for each in found):
            return (
                f"all its {kind} quantizers are off. Run the Calibrate pass, which turns them on; "
                "it takes a range estimator of your own as ranges="
            )
    return None


def clamp_through(x: Tensor, low: float, high: float) -> Tensor:
    """Clamp, but let a value that training pushed outside find its way back."""
    if low >= high:  # A value that is pinned to one point gets a gradient of zero.
        return x * 0 + high
    return with_gradient_of(x, x.detach().clamp(low, high))


class FixedQuantizer(ActivationQuantizer):
    """An activation quantizer with a scale and a zero point that a runtime prescribes, and that do not train."""

    fixed: Tensor

    def __init__(self, grid: Scheme | Format, scale: float, zero_point: int) -> None:
        super().__init__(grid, shape=None)
        self.is_preset = True
        self.register_buffer("fixed", torch.tensor([scale, zero_point], dtype=torch.float32))

    def scale_and_zero_point(self) -> tuple[Tensor, Tensor]:
        return self.fixed[0], self.fixed[1]


class DynamicQuantizer(ActivationQuantizer):
    """A quantizer that takes its range from each input, or from each token. The channels lie on `axis`."""

    def __init__(self, grid: Scheme, axis: int) -> None:
        super().__init__(grid, shape=None)
        self.axis = axis

    def scale_and_zero_point(self) -> tuple[Tensor, Tensor]:
        raise Error("a dynamic quantizer has no scale until it is given a tensor")

    def forward(self, x: Tensor, quantize: Callable[..., Tensor] = fake_quantize) -> Tensor:
        if not self.enabled:
            return x
        tokens = x.movedim(self.axis, -1)
        rows = tokens.reshape(-1, tokens.shape[-1])
        values = widened(rows.detach())
        low, high = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
        if self.scheme.per == "tensor":
            low, high = low.min(), high.max()
        scale, zero_point = self.scheme.fit(low.clamp(max=0), high.clamp(min=0))
        return quantize(rows, scale, zero_point.round(), self.grid).reshape(tokens.shape).movedim(-1, self.axis)


def mixes_samples(student: nn.Module) -> bool:
    """Whether a scale comes from a whole batch, so that a sample's result depends on the others."""
    schemes = [each.scheme for each in student.modules() if isinstance(each, DynamicQuantizer)]
    return any(scheme.per == "tensor" or scheme.has_tensor_scale for scheme in schemes)
