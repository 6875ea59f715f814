"""The quantizers that hand their work to a module of the user's own, which a `Scheme` names."""

import copy
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.errors import ConfigError, summary
from fxquant.formats import Format, PairLimit, Scheme
from fxquant.formats.format import SMALLEST_SCALE
from fxquant.graph.layers import widened
from fxquant.nn.quantizers import ActivationQuantizer
from fxquant.nn.weights import WeightQuantizer

# Another formula for the same grid differs by float error. These tolerances are in steps, and as a share of the code.
_TOLERANCE = 1e-3
_RELATIVE_TOLERANCE = 4e-6


@dataclass(frozen=True)
class StartingGrid:
    """The argument from which a quantizer of your own is made: the calibrated scale and zero point.

    Attributes:
        scheme: the `Scheme` that names your quantizer.
        scale: it broadcasts over the tensor that your quantizer gets.
        zero_point: it has the shape of `scale`.
        weights: the weights, with one row for each channel or group. It is None for an activation.
    """

    scheme: Scheme
    scale: Tensor
    zero_point: Tensor
    weights: Tensor | None = None

    @property
    def lowest(self) -> float:
        """The format's lowest code."""
        return self.scheme.format.lowest

    @property
    def highest(self) -> float:
        """The format's highest code."""
        return self.scheme.format.highest

    @property
    def low(self) -> Tensor:
        """The value of the lowest code, which is the low end of the calibrated range."""
        return (self.lowest - self.zero_point) * self.scale

    @property
    def high(self) -> Tensor:
        """The value of the highest code."""
        return (self.highest - self.zero_point) * self.scale


def is_near(steps: Tensor, codes: Tensor) -> Tensor:
    """Where `steps` are `codes` but for float error."""
    return torch.isclose(steps, codes, rtol=_RELATIVE_TOLERANCE, atol=_TOLERANCE)


def names_its_grid(own: nn.Module | None) -> bool:
    return hasattr(own, "scale_and_zero_point")


def _name_of(factory: Any) -> str:
    if isinstance(factory, functools.partial):
        return _name_of(factory.func)
    return str(getattr(factory, "__name__", type(factory).__name__))


def require_usable(scheme: Scheme) -> None:
    """Refuse a scheme whose own quantizer could not be heeded, or could not be saved."""
    if scheme.quantizer is None:
        return
    if scheme.dynamic:
        raise ConfigError(
            f"the quantizer {_name_of(scheme.quantizer)} finds its own scales, so its scheme cannot be dynamic; "
            "leave out dynamic=True"
        )
    if _name_of(scheme.quantizer) == "<lambda>":
        raise ConfigError(
            "a saved student names its quantizer, and a lambda has no name; pass a class, or a functools.partial of it"
        )


def _made_from(start: StartingGrid, like: nn.Module) -> nn.Module:
    """A new module of the user's, in the mode of `like`. A first call shows the usual mistakes at once."""
    factory: Any = start.scheme.quantizer
    name = _name_of(factory)
    try:
        own = factory(start)
    except Exception as error:
        raise ConfigError(f"{name}(start) failed, where `start` is a StartingGrid: {summary(error)}") from error
    if not isinstance(own, nn.Module):
        raise ConfigError(f"{name}(start) gave a {type(own).__name__}, and not a torch.nn.Module")
    own.to(start.scale.device).train(like.training)
    if names_its_grid(own):
        _grid_of(own, start.scale)
    return own


def _grid_of(own: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and the zero point that the user's module names, in the shape and type of `like`."""
    found = own.scale_and_zero_point()
    try:
        parts = [torch.as_tensor(part).detach().to(like) for part in found]
        scale, zero_point = (part.reshape(()) if part.numel() == 1 else part for part in parts)
        return scale.expand_as(like), zero_point.expand_as(like)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ConfigError(
            f"{type(own).__name__}.scale_and_zero_point() must give two numbers, or two tensors of the shape "
            f"{list(like.shape)} that the scheme's scales have: {summary(error)}"
        ) from error


def _call(own: nn.Module, x: Tensor) -> Tensor:
    y = own(x)
    if not isinstance(y, Tensor) or y.shape != x.shape:
        found = f"the shape {list(y.shape)}" if isinstance(y, Tensor) else f"a {type(y).__name__}"
        raise ConfigError(
            f"the quantizer {type(own).__name__} gave {found} for a tensor of the shape {list(x.shape)}; "
            "its forward must return a tensor of the same shape"
        )
    return y


def _usable_scale(scale: Tensor) -> Tensor:
    """Training may take a scale to zero or below. The user's module deals with that, and an export refuses it."""
    return scale.abs().clamp(min=SMALLEST_SCALE)


class OwnActivationQuantizer(ActivationQuantizer):
    """Rounds an activation with the user's module `own`, which calibration makes from the range that it found."""

    own: nn.Module | None
    start_scale: Tensor
    start_zero_point: Tensor

    def __init__(
        self, scheme: Scheme, limits: tuple[float, float] = (-math.inf, math.inf), shape: Sequence[int] = ()
    ) -> None:
        super().__init__(scheme, limits, shape=None)
        self.register_module("own", None)
        self.register_buffer("start_scale", torch.ones(shape, dtype=torch.float32))
        self.register_buffer("start_zero_point", torch.zeros(shape, dtype=torch.float32))

    @property
    def range_shape(self) -> torch.Size:
        return self.start_scale.shape

    @torch.no_grad()
    def set_range(self, low: Tensor, high: Tensor) -> None:
        scale, zero_point = self.scheme.fit(low.to(self.start_scale), high.to(self.start_scale))
        self.start_scale.copy_(scale)
        self.start_zero_point.copy_(zero_point.round())
        self.own = _made_from(StartingGrid(self.scheme, scale, zero_point.round()), self)

    def named_grid(self) -> tuple[Tensor, Tensor]:
        """The scale and the zero point as the user's module names them, or else as they were at the start."""
        if not names_its_grid(self.own):
            return self.start_scale, self.start_zero_point
        return _grid_of(self.own, self.start_scale)

    def scale_and_zero_point(self) -> tuple[Tensor, Tensor]:
        scale, zero_point = self.named_grid()
        return _usable_scale(scale), zero_point.round()

    def forward(self, x: Tensor) -> Tensor:
        if not self.enabled or self.own is None or not x.numel():
            return x
        return _call(self.own, widened(x)).to(x.dtype)


class OwnWeightQuantizer(WeightQuantizer):
    """Rounds weights with the user's module `own`, which sees them with their `corrections` added.

    `base_steps` and `wts_offsets` hold the grid that the module started from.
    """

    never_writes_buffers = False
    own: nn.Module | None

    def __init__(self, rows: Tensor, grid: Scheme | Format, pair_limit: PairLimit | None = None) -> None:
        super().__init__(rows, grid, pair_limit)
        self.register_module("own", None)
        self.corrections = torch.zeros_like(rows)  # They train by gradients here, so half precision would not do.

    def use(self, scheme: Scheme) -> None:
        if replace(scheme, quantizer=None) != replace(self.scheme, quantizer=None):
            self.own = None
        super().use(scheme)
        self.learns_steps = self.wts_scales.requires_grad = False

    def _by_scale(self, rows: Tensor) -> Tensor:
        """The weights as the user's module sees them. Each group is a row, and a short last group is padded."""
        size = self.scheme.group_size
        return F.pad(rows, (0, -rows.shape[1] % size)).reshape(-1, size) if size else rows

    def _as_named(self, values: Tensor) -> Tensor:
        """Scales or zero points in the shape in which they broadcast over `_by_scale`."""
        values = values.expand_as(self.base_steps)
        return values.flatten()[0] if self.scheme.per == "tensor" else values.reshape(-1, 1)

    def _made_for(self, weights: Tensor, scales: Tensor, zero_points: Tensor) -> nn.Module:
        parts = self._as_named(scales), self._as_named(zero_points), self._by_scale(weights)
        return _made_from(StartingGrid(self.scheme, *(part.detach().clone() for part in parts)), self)

    def _corrected(self, rows: Tensor) -> Tensor:
        return torch.addcmul(rows, self.corrections, self.by_column(self.base_steps))

    def start_from(self, rows: Tensor) -> None:
        """Start the user's module from the grid and the corrections that were just stored."""
        new = self._made_for(self._corrected(rows), self.base_steps, self.wts_offsets)
        if self.own is None:
            self.own = new
        else:  # The tensors stay the same objects, so that a solver's work can be undone.
            self.own.load_state_dict(new.state_dict())

    @torch.no_grad()
    def keeps_solutions(self) -> bool:
        """Whether the user's module, started from a solver's grid, leaves the weights on that grid as they are."""
        if self.own is None:
            return True
        scales = 2 * self.base_steps
        zero_points = self.wts_offsets.detach()
        if self.scheme.has_zero_points:
            zero_points = zero_points + torch.where(zero_points < self.grid.highest, 1, -1)
        every_code = torch.linspace(self.grid.lowest, self.grid.highest, self.corrections.shape[1]).to(scales)
        offsets, steps = self.by_column(zero_points), self.by_column(scales)
        codes = self.grid.snap((every_code - offsets).expand_as(self.corrections).clone(), offsets)
        trial = copy.deepcopy(self.own).eval()
        trial.load_state_dict(self._made_for(codes * steps, scales, zero_points).state_dict())
        return bool(is_near(self._rounded_by(trial, codes * steps) / steps, codes).all())

    def _rounded_by(self, own: nn.Module, rows: Tensor) -> Tensor:
        return _call(own, self._by_scale(rows)).reshape(len(rows), -1)[:, : rows.shape[1]]

    def named_grid(self) -> tuple[Tensor, Tensor]:
        """The scales and zero points as the user's module names them, or else as they were at the start."""
        if not names_its_grid(self.own):
            return self.base_steps, self.wts_offsets.detach().expand_as(self.base_steps)
        parts = _grid_of(self.own, self._as_named(self.base_steps))
        if self.scheme.per == "tensor":
            scales, zero_points = (part.expand_as(self.base_steps) for part in parts)
        else:
            scales, zero_points = (part.reshape_as(self.base_steps) for part in parts)
        return scales, zero_points

    def scales(self) -> Tensor:
        return _usable_scale(self.named_grid()[0])

    def zero_points_of(self, picked: Any) -> Tensor:
        return self.by_column(self.named_grid()[1].round(), picked)

    def steps_of(self, rows: Tensor) -> Tensor:
        """What the user's module makes of the weights, in units of its scales."""
        assert self.own is not None
        return self._rounded_by(self.own, self._corrected(rows)) / self.by_column(self.scales())

    def forward(
        self, rows: Tensor, smallest: Tensor | None = None, may_overwrite: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The scales carry no gradient, so that all gradients are those of the user's module."""
        if self.own is None:
            return super().forward(rows, smallest, may_overwrite)
        steps, scales = self.steps_of(rows), self.scales()
        if not names_its_grid(self.own):
            return steps, scales
        zero_points = self.zero_points
        nearest = self.grid.snap(steps.detach(), zero_points)
        is_on_grid = is_near(steps.detach(), nearest)
        if smallest is not None:  # A row that is all but dead needs a larger scale, for its bias to fit int32.
            larger = self._scales_at_least(smallest)
            steps = steps * self.by_column(scales / larger)
            nearest, scales = self.grid.snap(steps.detach(), zero_points), larger
        if limit := self.binding_pair_limit:
            limit.enforce(nearest)
        return torch.where(is_on_grid, nearest + (steps - steps.detach()), steps), scales
