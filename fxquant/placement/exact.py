"""The grids on which a short integer input lies without rounding, such as a camera's bytes divided by 255."""

import torch

from fxquant.formats import Scheme
from fxquant.graph.op_table import Trait
from fxquant.graph.ops import Op
from fxquant.placement.plan import Range
from fxquant.targets import FixedRange, Kernel

_STEP_OF_A_MASK = 1 / 64
"""A power of two holds 1 exactly. With a step of 1, a kernel could not add the mask to a tensor with fine steps."""
_CLOSE = 1e-6  # A shift within this many steps of a whole number of steps counts as whole.


def exact_range(op: Op, given: Range | None, kernels: list[Kernel]) -> Range | None:
    """The range that holds every result of `op`, if there is one. `given` is the exact range of its float input."""
    if given is None:
        return _of_cast(op, kernels) if op.has(Trait.CAST) and op.source else None
    numbers = op.node.args[1:]
    is_by_number = len(numbers) == 1 and isinstance(numbers[0], (int, float)) and not op.node.kwargs
    is_taken = any(kernel.takes(given.scheme) and kernel.output == "own" for kernel in kernels)
    if given.fixed is None or not op.has(Trait.ARITHMETIC) or not is_by_number or not is_taken:
        return None
    (number,), (scale, zero_point) = numbers, given.fixed
    assert isinstance(number, (int, float))
    if op.kind in ("mul", "div"):
        if not 0 < number < float("inf"):
            return None
        return Range(given.scheme, fixed=FixedRange(scale * number if op.kind == "mul" else scale / number, zero_point))
    moved = zero_point - number / scale if op.kind == "add" else zero_point + number / scale
    return _range(given.scheme, scale, moved)


def _of_cast(cast: Op, kernels: list[Kernel]) -> Range | None:
    assert cast.source is not None
    dtype = cast.source.dtype
    for scheme in filter(None, (kernel.inputs for kernel in kernels)):
        if dtype == torch.bool:
            return _range(scheme, _STEP_OF_A_MASK, 0)
        if dtype in (torch.uint8, torch.int8, torch.int16) and scheme.bits == torch.iinfo(dtype).bits:
            return _range(scheme, 1.0, scheme.format.lowest - torch.iinfo(dtype).min)
    return None


def _range(scheme: Scheme, scale: float, zero_point: float) -> Range | None:
    """None if the scheme cannot have this zero point."""
    if not scheme.format.lowest <= zero_point <= scheme.format.highest or abs(zero_point - round(zero_point)) > _CLOSE:
        return None
    if round(zero_point) and not scheme.has_zero_points:
        return None
    return Range(scheme, fixed=FixedRange(scale, round(zero_point)))
