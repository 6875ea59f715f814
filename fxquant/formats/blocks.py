"""Block formats: a few neighbouring values share a scale, which is itself rounded to a format."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.formats.format import Format

_SMALLEST_NORMAL = torch.finfo(torch.float32).tiny
_SMALLEST_TENSOR_SCALE = 2.0**-112  # The reciprocal of a block's whole scale must stay finite.
_WIDEST_WITH_TENSOR_SCALE = 8  # A scale format of more bits has range enough of its own.
E8M0_BIAS = 127


@dataclass(frozen=True)
class ExponentFormat(Format):
    """E8M0, the scales of OCP's MX formats: the powers of two from 2**-127 to 2**127.

    The standard takes the scale that puts a block's peak into the top binade of the elements, where the peak may be
    clipped. With `clips=False`, the scale is the smallest that clips nothing, as in NVIDIA's kernels. With
    `rounds_peak=True`, it doubles only for a peak that is nearer to the next binade than to the highest element.
    """

    clips: bool = True
    rounds_peak: bool = False

    bits = 8
    highest = 2.0**E8M0_BIAS
    smallest = 2.0**-E8M0_BIAS

    def __post_init__(self) -> None:
        name = "e8m0"
        if not self.clips:
            name = "e8m0-ceil"
        elif self.rounds_peak:
            name = "e8m0-round"
        vars(self).update(name=name)

    def scales_for(self, peaks: Tensor, elements: Format) -> Tensor:
        """The scale of each block, from its largest magnitude in `peaks` and the format of its `elements`."""
        # A logarithm is inexact next to a power of two, so a comparison settles each exponent.
        peaks = peaks.clamp(min=_SMALLEST_NORMAL)
        exponents = peaks.log2().round()
        top = math.floor(math.log2(elements.highest))
        exponents = exponents - (exponents.exp2() > peaks).to(peaks.dtype) - top
        if self.rounds_peak or not self.clips:
            limit = (elements.highest + 2 ** (top + 1)) / 2 if self.clips else elements.highest
            exponents = exponents + (peaks > exponents.exp2() * limit).to(peaks.dtype)
        return exponents.clamp(-E8M0_BIAS, E8M0_BIAS).exp2()


E8M0 = ExponentFormat()
"""The `scale_format` of the MX formats: a power of two in one byte."""


class BlockScales(NamedTuple):
    """The scales of a tensor's blocks, as a file holds them."""

    of_blocks: Tensor
    """These are values of the scale format."""
    of_tensor: Tensor | None = None
    """One float32 that multiplies them all, where the scale format has too little range, as NVFP4's has."""

    def whole(self) -> Tensor:
        return self.of_blocks if self.of_tensor is None else self.of_tensor * self.of_blocks

    def steps(self, blocks: Tensor) -> Tensor:
        """`blocks` divided by the scales. The arithmetic is that of GPU kernels, so that ties fall as they do there."""
        if self.of_tensor is None:
            return blocks / self.of_blocks.clamp(min=_SMALLEST_NORMAL)  # Such a kernel has no subnormal divisor.
        return blocks * (self.of_tensor.reciprocal() / self.of_blocks)


def has_tensor_scale(scale_format: Format) -> bool:
    return scale_format.bits <= _WIDEST_WITH_TENSOR_SCALE and not isinstance(scale_format, ExponentFormat)


Nearest = Callable[[Format, Tensor], Tensor]
"""Rounds values that lie within a format's range. An exporter brings a function that its files can hold."""


def own_nearest(grid: Format, x: Tensor) -> Tensor:
    return grid.nearest(x)


def block_scales(peaks: Tensor, elements: Format, scale_format: Format, nearest: Nearest = own_nearest) -> BlockScales:
    """The scales that the format's standard gives to all the blocks of one tensor, from their largest magnitudes."""
    if isinstance(scale_format, ExponentFormat):
        return BlockScales(scale_format.scales_for(peaks, elements))
    wanted = peaks / elements.highest
    of_tensor = None
    if has_tensor_scale(scale_format):
        of_tensor = (peaks.max() / (scale_format.highest * elements.highest)).clamp(min=_SMALLEST_TENSOR_SCALE)
        wanted = wanted / of_tensor
    return BlockScales(nearest(scale_format, wanted.clamp(scale_format.smallest, scale_format.highest)), of_tensor)


def split_scales(scales: Tensor, scale_format: Format) -> BlockScales | None:
    """The inverse of `BlockScales.whole`. None if the format cannot hold these scales.

    Where there is a tensor scale, the largest of the scales must have the highest value of the format.
    """
    if isinstance(scale_format, ExponentFormat):
        are_held = (torch.frexp(scales).mantissa == 0.5) & (scales >= scale_format.smallest)
        return BlockScales(scales) if are_held.all() else None
    guesses: list[Tensor | None] = [None]
    if has_tensor_scale(scale_format):
        guess = scales.max() / scale_format.highest  # The division may be off by one step of float32.
        guesses = [guess, guess.nextafter(2 * guess), guess.nextafter(0 * guess)]
    for of_tensor in guesses:
        wanted = scales if of_tensor is None else scales / of_tensor
        found = BlockScales(scale_format.nearest(wanted.clamp(0, scale_format.highest)), of_tensor)
        if torch.equal(found.whole(), scales):
            return found
    return None


def in_blocks(x: Tensor, size: int) -> Tensor:
    """`[..., blocks, size]`. Zeros fill a last block that is short."""
    if missing := -x.shape[-1] % size:
        x = F.pad(x, (0, missing))
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def round_blocks(
    x: Tensor, size: int, elements: Format, scale_format: Format, nearest: Nearest = own_nearest
) -> Tensor:
    """`x` rounded to nearest, in blocks along its last axis."""
    width = x.shape[-1]
    blocks = in_blocks(x, size)
    scales = block_scales(blocks.abs().amax(-1, keepdim=True), elements, scale_format, nearest)
    codes = nearest(elements, scales.steps(blocks).clamp_(elements.lowest, elements.highest))
    rounded = (codes * scales.whole()).flatten(-2)
    return rounded[..., :width] if width % size else rounded
