"""Checks that a file can do what each quantizer of the user's own does, and refuses with the cause if it cannot.

A file holds the codes of weights, so these may be rounded in any way that ends on the grid. An activation is rounded
by the runtime, always to nearest, so there the user's module must do the same.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fxquant.errors import ExportError, summary
from fxquant.formats import Scheme
from fxquant.nn import OwnActivationQuantizer, OwnWeightQuantizer, QuantLayer
from fxquant.nn.own import is_near, names_its_grid

_PROBES = 1 << 14  # This gives each step of an 8-bit grid about 30 values.
_NEAR_A_TIE = 0.005  # Within this many steps of a tie, float error may decide the rounding.
_FLOAT_ERROR = 1e-6  # This share of a large code is float error too.
_SMALL_PROBE = 1 / 16  # A second probe of small values shows a quantizer that takes its range from its input.


@torch.no_grad()
def fix_own_grids(model: nn.Module) -> None:
    """`model` is the export's copy of the student. Each layer takes over the zero points of the user's module."""
    for name, module in model.named_modules():
        if isinstance(module, OwnActivationQuantizer) and module.enabled and module.own is not None:
            _require(_why_not_a_grid(module) or _why_not_nearest(module), name, module.own)
        if isinstance(module, QuantLayer) and isinstance(module.weight_quantizer, OwnWeightQuantizer):
            quantizer = module.weight_quantizer
            if quantizer.enabled and quantizer.own is not None:
                _require(_why_not_a_grid(quantizer) or _why_off_grid(module, quantizer), name, quantizer.own)
                quantizer.wts_offsets.copy_(quantizer.named_grid()[1][: len(quantizer.wts_offsets)].round())


def _require(problem: str | None, name: str, own: nn.Module) -> None:
    if problem:
        raise ExportError(
            f"no file can hold the quantizer {type(own).__name__} of `{name}`: {problem}. "
            "The student still runs in torch, and fxquant.save keeps it"
        )


def _why_not_a_grid(quantizer: OwnActivationQuantizer | OwnWeightQuantizer) -> str | None:
    if not names_its_grid(quantizer.own):
        return "it has no method scale_and_zero_point() that names its grid"
    return _why_not_allowed(quantizer.scheme, *quantizer.named_grid())


def _why_not_allowed(scheme: Scheme, scale: Tensor, zero_point: Tensor) -> str | None:
    grid = scheme.format
    is_usable = scale.isfinite() & (scale > 0)
    if not is_usable.all():
        return f"it has the scale {_first(scale, ~is_usable)}, and a scale must be above zero"
    if scheme.power_of_two and not _is_power_of_two(scale).all():
        return f"it has the scale {_first(scale, ~_is_power_of_two(scale))}, and its scheme asks for powers of two"
    if scheme.has_zero_points:
        allowed = zero_point.round().clamp(grid.lowest, grid.highest)
        wanted = f"a whole number from {grid.lowest} to {grid.highest}"
    else:
        allowed = scheme.fit(-scale, scale)[1]
        wanted = f"{float(allowed.max()):g} in this scheme"
    is_wrong = ~is_near(zero_point, allowed)
    if is_wrong.any():
        return f"it has the zero point {_first(zero_point, is_wrong)}, which must be {wanted}"
    return None


def _why_off_grid(layer: QuantLayer, quantizer: OwnWeightQuantizer) -> str | None:
    steps = quantizer.steps_of(layer.rows_to_round()[0])
    is_off = ~is_near(steps, quantizer.grid.snap(steps, quantizer.zero_points))
    if not is_off.any():
        return None
    return (
        f"{int(is_off.sum())} of its {is_off.numel()} weights are not on the grid of {quantizer.grid.name}; "
        f"one has the code {_first(steps + quantizer.zero_points, is_off)}"
    )


def _why_not_nearest(quantizer: OwnActivationQuantizer) -> str | None:
    grid = quantizer.grid
    scale, zero_point = quantizer.scale_and_zero_point()
    for steps, counts in _probes(quantizer, scale, zero_point):
        try:
            found = quantizer(steps * scale) / scale
        except Exception as error:
            return f"it fails on evenly spaced test values, and a file must round each value alone ({summary(error)})"
        is_off = ~is_near(found, grid.snap(found, zero_point))
        if is_off.any():
            return (
                f"its values are not on the grid of {grid.name}; one has the code {_first(found + zero_point, is_off)}"
            )
        expected = grid.snap(steps, zero_point)
        differs = ~is_near(found, expected) & counts
        if differs.any():
            given, own, nearest = (_first(x + zero_point, differs) for x in (steps, found, expected))
            return f"it rounds {given} to the code {own}, and a runtime rounds that to {nearest}"
    return None


def _probes(quantizer: OwnActivationQuantizer, scale: Tensor, zero_point: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Inputs in steps from zero, each with a mask of the values whose rounding is beyond doubt."""
    grid = quantizer.grid
    span = grid.highest - grid.lowest

    def in_steps(codes: Tensor) -> Tensor:
        steps = codes.view(-1, *[1] * max(1, scale.dim())) - zero_point
        return steps.clamp(min=0) if quantizer.limits[0] == 0 else steps

    ramp = in_steps(torch.linspace(grid.lowest - span / 2, grid.highest + span / 2, _PROBES))
    for steps in (ramp, ramp * _SMALL_PROBE):
        doubt = _NEAR_A_TIE + _FLOAT_ERROR * steps.abs()
        yield steps, grid.snap(steps - doubt, zero_point) == grid.snap(steps + doubt, zero_point)
    if grid.is_uniform:  # Only with such a scale is a tie exact, and then ties are common.
        yield (
            in_steps(torch.arange(grid.lowest, min(grid.highest, grid.lowest + _PROBES)) + 0.5),
            _is_power_of_two(scale),
        )


def _is_power_of_two(scale: Tensor) -> Tensor:
    return torch.frexp(scale).mantissa == 0.5


def _first(values: Tensor, mask: Tensor) -> str:
    return f"{float(values[mask][0]):.5g}"
