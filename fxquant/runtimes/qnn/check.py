"""How far the HTP may be from the student.

Its kernels miss a few codes in a hundred by one, which adds about as much noise as quantizing does.
"""

from fxquant.export import Outcome
from fxquant.graph.trees import tensors_in
from fxquant.nn import quantizers_off

_TIMES_THE_NOISE = 2
_TIMES_THE_NOISE_OF_FEW = 4
"""The noise of an output with few values varies more."""
_MANY_VALUES = 64
_ALWAYS_ALLOWED = 0.01
"""A share of the output's norm, for a student that has next to no noise of its own."""


def beyond_htp_arithmetic(outcome: Outcome) -> str | None:
    with quantizers_off(outcome.student):
        in_float = tensors_in(outcome.call.dry_run(outcome.student))
    for index, (want, got, unrounded) in enumerate(zip(outcome.expected, outcome.actual, in_float, strict=True)):
        if got.numel() != want.numel():
            return f"output {index} has shape {list(got.shape)} instead of {list(want.shape)}"
        error = float((want.double() - got.reshape(want.shape)).norm())
        noise = float((want.double() - unrounded).norm())
        size = float(want.double().norm())
        factor = _TIMES_THE_NOISE if want.numel() >= _MANY_VALUES else _TIMES_THE_NOISE_OF_FEW
        if not error <= max(factor * noise, _ALWAYS_ALLOWED * size):
            return f"output {index} is off by {error:.3g} in {size:.3g}, more than rounding accounts for"
    return None
