"""Resizing in ONNX. Its Resize finds sizes and positions by other float arithmetic than torch's.

So Resize serves only where the two are known to agree. Elsewhere the file computes torch's own indices, and gathers.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.export.decompositions.mode import decomposes_for_onnx, require
from fxquant.export.decompositions.pools import adaptive_pool, scaled_sizes
from fxquant.internals.torch import is_jit_tracing, statically_known_true, without_dispatch_modes
from fxquant.targets.windows import per_axis

_PROBED_SIZE = 4096  # A dynamic size is tried at this length, since float error grows with the position.
_EXACT_STEPS = 16  # float32 holds a size times a multiple of 1/16, up to a million.
_SAFE_FRACTION = 0.01  # No runtime's rounding takes a product this far from a whole number across it.
_SMALL_OUTPUT = 128  # Up to this height plus width, torch runs another kernel for nearest resizing.
_MIN_ENLARGEMENT = 1.5  # A smaller factor can leave a size of 2 or more as it is, and then torch only copies the axis.
_CUBIC_COEFFICIENT = -0.75  # torch's bicubic filter has this coefficient.
_ANTIALIASED_CUBIC_COEFFICIENT = -0.5  # With antialiasing, torch takes Pillow's coefficient.
_LANCZOS_REACH = 3


class _Axis(NamedTuple):
    """Each size is an int, or dynamic. `factor` is None where torch takes the positions from the sizes."""

    before: Any
    after: Any
    factor: float | None

    @property
    def is_static(self) -> bool:
        return type(self.before) is int and type(self.after) is int

    @property
    def never_shrinks(self) -> bool:
        if self.is_static:
            return self.after >= self.before
        return self.factor is not None and self.factor >= 1

    def step(self) -> Tensor:
        """The distance from one output to the next, in input positions."""
        if self.factor:
            return torch.tensor(1 / self.factor, dtype=torch.float32)
        return _quotient(self.before, self.after)

    def keeps_size(self) -> Tensor:
        return _as_tensor(self.before) == _as_tensor(self.after)


@decomposes_for_onnx(F.interpolate)
def resize(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
    *,
    shrinks_bicubically: bool = False,
) -> Any:
    """`shrinks_bicubically` says that the runtime's Resize can. ONNX Runtime's cannot, between integer convs."""
    rank = input.dim() - 2
    sizes = per_axis(size, rank) if scale_factor is None else scaled_sizes(input, scale_factor)
    if mode == "area":
        return adaptive_pool(True, rank, input, sizes, even_if_static=True)
    if antialias and isinstance(sizes[1], torch.SymInt):  # For a width of one, torch repeats the first row.
        require((sizes[1] > 1) | (sizes[0] == 1))
    factors = per_axis(None if recompute_scale_factor or align_corners else scale_factor, rank)
    axes = [_Axis(*each) for each in zip(input.shape[2:], sizes, factors, strict=True)]
    is_by_size = not any(factors) or all(map(_is_whole, axes))
    sizes_agree = not antialias and (is_by_size or all(map(_agrees_on_factor, axes)))
    if sizes_agree and _positions_agree(axes, mode, shrinks_bicubically):
        if mode != "linear" or is_jit_tracing():
            return F.interpolate(input, sizes, mode=mode, align_corners=align_corners) if is_by_size else NotImplemented
        if is_by_size or factors[0] % 1 == 0:  # In one dimension, only this operator becomes a Resize, and by its size.
            return torch.ops.aten.upsample_linear1d(input, sizes, bool(align_corners))
    return _gathered(input, axes, mode, bool(align_corners), antialias)


def _positions_agree(axes: list[_Axis], mode: str, shrinks_bicubically: bool) -> bool:
    """Whether a runtime's Resize reads the input where torch does."""
    if mode == "bicubic":
        return shrinks_bicubically or all(axis.never_shrinks for axis in axes)
    if mode == "nearest":
        return all(map(_agrees_on_nearest, axes))
    return mode != "nearest-exact"


def _gathered(input: Tensor, axes: list[_Axis], mode: str, align_corners: bool, antialias: bool) -> Tensor:
    # A runtime's integer convs keep the channels last, and a gather then copies whole pixels.
    last = len(axes) + 1  # The older exporter takes no negative axis in `movedim`.
    x = input.movedim(1, last)
    for dim, axis in reversed(list(enumerate(axes, 1))):
        if mode.startswith("nearest"):
            x = x.index_select(dim, _nearest(axis, mode, axes))
        else:
            x = _weighted_sum(x, dim, axis, mode, align_corners, antialias)
    return x.movedim(last, 1).contiguous()


def _as_tensor(size: Any) -> Tensor:
    return size.long() if isinstance(size, Tensor) else torch.scalar_tensor(size, dtype=torch.long)


def _quotient(above: Any, below: Any) -> Tensor:
    """`above / below`, rounded once as in torch. OpenVINO divides floats inexactly, so integers do most of the work."""
    digits, rest = above // below, above % below
    for _ in range(2):  # Each step finds eight more bits, so that 32 bits hold every product.
        digits, rest = digits * 256 + rest * 256 // below, rest * 256 % below
    return (_as_tensor(digits).float() + _as_tensor(rest).float() / _as_tensor(below).float()) / 256**2


def _is_whole(axis: _Axis) -> bool:
    """Whether the factor says no more than the sizes do."""
    return axis.is_static and axis.before * (axis.factor or 0) == axis.after


def _agrees_on_factor(axis: _Axis) -> bool:
    """Whether a runtime finds the same size from the factor, and torch takes no shortcut for an unchanged size."""
    assert axis.factor is not None
    is_exact = axis.factor * _EXACT_STEPS % 1 == 0
    if not axis.is_static:
        return is_exact and not 1 < axis.factor < _MIN_ENLARGEMENT
    is_safe = _SAFE_FRACTION < axis.before * axis.factor % 1 < 1 - _SAFE_FRACTION
    return (is_exact or is_safe) and (axis.before != axis.after or axis.factor == 1)


def _agrees_on_nearest(axis: _Axis) -> bool:
    if axis.is_static:
        return _picks_alike(*axis)
    if axis.factor:
        is_simple = axis.factor % 1 == 0 or math.log2(axis.factor) % 1 == 0
        return is_simple and _picks_alike(_PROBED_SIZE, int(_PROBED_SIZE * axis.factor), axis.factor)
    if isinstance(axis.before, Tensor):  # The older exporter knows nothing of how sizes are related.
        return False
    return any(statically_known_true(axis.after == axis.before * times) for times in (1, 2, 4, 8))


def _picks_alike(before: int, after: int, factor: float | None) -> bool:
    """Whether torch picks what a runtime does, be that by a float32 division or exactly, from the sizes."""
    ratio = factor or after / before
    places = np.arange(after)
    with without_dispatch_modes():
        ramp = torch.arange(before, dtype=torch.float32)[None, None]
        picked = F.interpolate(ramp, None if factor else after, factor)[0, 0].tolist()
    in_float32 = np.floor(places.astype(np.float32) / np.float32(ratio))
    exact = places * before // after
    takes_shortcut = after == 2 * before and ratio != 2
    return picked == in_float32.tolist() == exact.tolist() and not takes_shortcut


def _nearest(axis: _Axis, mode: str, axes: list[_Axis]) -> Tensor:
    """The input position that each output takes."""
    before = _as_tensor(axis.before)
    step = axis.step()
    if mode == "nearest" and axis.factor and len(axes) == 2:
        is_small = _as_tensor(axes[0].after + axes[1].after) <= _SMALL_OUTPUT
        step = torch.where(is_small & axis.keeps_size(), 1.0, step)
        step = torch.where(is_small & (2 * before == _as_tensor(axis.after)), 0.5, step)
    places = torch.arange(axis.after).float()
    if mode == "nearest-exact":
        places = places + 0.5
    return torch.minimum((places * step).floor().long(), before - 1)


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def _cubic(a: float) -> Callable[[Tensor], Tensor]:
    def weight(distance: Tensor) -> Tensor:
        near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
        far = ((distance - 5) * distance + 8) * distance * a - 4 * a
        return torch.where(distance < 1, near, torch.where(distance < 2, far, 0.0))

    return weight


def _lanczos(distance: Tensor) -> Tensor:
    angle = (distance * math.pi).clamp(min=1e-6)  # The formula is 0 / 0 at the centre.
    reach = _LANCZOS_REACH
    return torch.where(distance < reach, reach * angle.sin() * (angle / reach).sin() / (angle * angle), 0.0)


def _filter(mode: str, antialias: bool) -> tuple[int, Callable[[Tensor], Tensor]]:
    """How far the filter reaches to each side, and its weight at a distance."""
    if mode == "bicubic":
        return 2, _cubic(_ANTIALIASED_CUBIC_COEFFICIENT if antialias else _CUBIC_COEFFICIENT)
    if mode == "lanczos":
        return _LANCZOS_REACH, _lanczos
    return 1, _triangle


def _weighted_sum(x: Tensor, dim: int, axis: _Axis, mode: str, align_corners: bool, antialias: bool) -> Tensor:
    before, after = _as_tensor(axis.before), _as_tensor(axis.after)
    step = axis.step()
    if align_corners:
        # The last factor gives a single output the step zero. The file computes it, as the size may be dynamic.
        step = (before - 1).float() / (after - 1).clamp(min=1).float() * (after > 1)
    if antialias or mode != "bicubic":  # torch copies an axis that keeps its size, whatever the factor.
        step = torch.where(axis.keeps_size(), 1.0, step)
    centres = (torch.arange(axis.after).float() + 0.5) * step - 0.5
    reach, weight = _filter(mode, antialias)
    if not antialias:
        first = centres.floor().long() - (reach - 1)
        taps = [first + offset for offset in range(2 * reach)]
        shape = [-1] + [1] * (x.dim() - 1 - dim)
        terms = [
            x.index_select(dim, torch.minimum(tap.clamp(min=0), before - 1)) * weight((tap - centres).abs()).view(shape)
            for tap in taps
        ]
        return sum(terms[1:], terms[0])
    # The filter widens with the step, so it has no fixed number of taps. A matrix holds them all.
    weights = weight((torch.arange(axis.before)[:, None] - centres).abs() / step.clamp(min=1))
    return (x.transpose(dim, -1) @ (weights / weights.sum(0))).transpose(dim, -1)
