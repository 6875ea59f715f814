"""How far a file may be from the student if its arithmetic is coarser, as on an NPU or in float16.

Such kernels miss a few codes in a hundred by one, which adds about as much noise as quantizing does.
"""

from torch import Tensor

from fxquant.export.checking import Outcome
from fxquant.graph.trees import tensors_in
from fxquant.nn import quantizers_off

_TIMES_THE_NOISE = 2
_TIMES_THE_NOISE_OF_FEW = 4
"""The noise of an output with few values varies more."""
_MANY_VALUES = 64
_ALWAYS_ALLOWED = 0.01
"""A share of the output's norm, for a student that has next to no noise of its own."""


def beyond_own_noise(outcome: Outcome) -> str | None:
    with quantizers_off(outcome.student):
        in_float = tensors_in(outcome.call.dry_run(outcome.student))
    for index, (want, got, unrounded) in enumerate(zip(outcome.expected, outcome.actual, in_float, strict=True)):
        if got.numel() != want.numel():
            return f"output {index} has shape {list(got.shape)} instead of {list(want.shape)}"
        error = _distance(want, got.reshape(want.shape))
        noise = _distance(want, unrounded) if unrounded.shape == want.shape else 0.0
        factor = _TIMES_THE_NOISE if want.numel() >= _MANY_VALUES else _TIMES_THE_NOISE_OF_FEW
        if want.is_floating_point():
            size = float(want.double().nan_to_num(0, 0, 0).norm())
            allowed = _ALWAYS_ALLOWED * size
        else:  # So many of the decisions may fall the other way.
            size = want.numel() ** 0.5
            allowed = _ALWAYS_ALLOWED**0.5 * size
        if not error <= max(factor * noise, allowed):
            return f"output {index} is off by {error:.3g} in {size:.3g}, more than rounding accounts for"
    return None


def _distance(want: Tensor, other: Tensor) -> float:
    """For integers it is the root of the number that differ. A mask's infinities count only if one side lacks them."""
    if not want.is_floating_point():
        return float((want != other).sum()) ** 0.5
    return float((want.double() - other).masked_fill(want == other, 0).norm())
