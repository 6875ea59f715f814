"""Whether two results differ, and by how much."""

import math
from typing import Any

import torch

from fxquant.graph.trees import describe, tensors_in

_MIN_TOLERANCE_IN_EPSILONS = 32  # Half precision cannot meet a tolerance that was chosen for float32.
_ABSOLUTE_TOLERANCE = 1e-7  # A tensor of zeros has no scale for a relative tolerance.
_MIN_POWER_RATIO = 1e-30  # Infinite noise must still have a logarithm.


def difference(expected: Any, actual: Any, tolerance: float = 1e-4) -> str | None:
    """Why two results differ, or None. `tolerance` is relative to each tensor's largest value."""
    if type(expected) is not type(actual) or describe(expected) != describe(actual):
        return (
            f"{type(actual).__name__} ({describe(actual)}) instead of {type(expected).__name__} ({describe(expected)})"
        )
    for want, got in zip(tensors_in(expected), tensors_in(actual), strict=True):
        if want.shape != got.shape or want.dtype != got.dtype:
            return f"{got.dtype} {list(got.shape)} instead of {want.dtype} {list(want.shape)}"
        if torch.equal(want, got):
            continue
        if not want.is_floating_point():
            return f"{int((want != got).sum())} of {want.numel()} values differ"
        largest = float(want.detach().nan_to_num(0, 0, 0).abs().max())
        allowed = max(tolerance, _MIN_TOLERANCE_IN_EPSILONS * torch.finfo(want.dtype).eps) * largest
        allowed += _ABSOLUTE_TOLERANCE
        if not torch.allclose(want, got, rtol=0, atol=allowed, equal_nan=True):
            return f"an error of {float((want - got).detach().abs().max()):.3g} in values up to {largest:.3g}"
    return None


class Noise:
    """Signal and noise energy, summed over the finite float values of many results."""

    def __init__(self, signal: float = 0.0, noise: float = 0.0) -> None:
        self.signal, self.noise = signal, noise

    def add(self, expected: Any, actual: Any) -> "Noise":
        for want, got in zip(tensors_in(expected), tensors_in(actual), strict=False):
            if want.is_floating_point() and want.shape == got.shape:  # A detector's counts may differ.
                want, got = want.detach().float(), got.detach().float()
                finite = want.isfinite()
                self.signal += float(want.where(finite, 0).square().sum())
                self.noise += float((want - got).where(finite, 0).square().sum().nan_to_num(math.inf))
        return self

    @property
    def decibels(self) -> float:
        """The signal-to-noise ratio; NaN when nothing was compared."""
        if not self.noise:
            return math.inf if self.signal else math.nan
        return 10 * math.log10(max(self.signal / self.noise, _MIN_POWER_RATIO))
