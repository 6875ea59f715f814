"""The scales of weights in a block format: those of its standard, and better ones that it can hold too."""

from torch import Tensor

from fxquant.formats import ExponentFormat, Scheme
from fxquant.formats.blocks import block_scales, in_blocks

# A block's scale is also tried as if its peak were so many times as large. A larger scale can pay even where nothing
# is clipped, since the top of a float's grid is coarse: at 1.5, FP4's peak has the code 4, which has 3 beside it.
_STRETCHES = (0.72, 0.8, 0.87, 0.93, 1.07, 1.15, 1.3, 1.4, 1.5, 1.6)
_STRETCHES_OF_POWERS = (0.5, 2.0)
_PEAK_OF_DEAD_MATRIX = 1e-2  # Where all weights are zero, any scale holds them.


def _peaks(blocks: Tensor) -> Tensor:
    """A block of zeros counts as the smallest of the others, so that training can still move its weights."""
    peaks = blocks.abs().amax(-1, keepdim=True)
    is_live = peaks > 0
    return peaks.where(is_live, peaks[is_live].min() if is_live.any() else _PEAK_OF_DEAD_MATRIX)


def standard_codes(weight: Tensor, scheme: Scheme) -> Tensor:
    """The weights rounded to nearest, in steps of the standard's scales."""
    assert scheme.scale_format
    blocks = in_blocks(weight, int(scheme.per))
    steps = block_scales(_peaks(blocks), scheme.format, scheme.scale_format).steps(blocks)
    return scheme.format.snap_(steps, steps.new_zeros(())).flatten(-2)[..., : weight.shape[-1]]


def settle_ties(weight: Tensor, scales: Tensor, scheme: Scheme) -> Tensor:
    """`weight / scales`, but for the few weights that the standard's arithmetic rounds the other way."""
    steps = weight / scales
    codes = standard_codes(weight, scheme)
    return steps.where(scheme.format.snap(steps, steps.new_zeros(())) == codes, codes)


def fit_block_scales(weight: Tensor, scheme: Scheme, importance: Tensor | None) -> Tensor:
    """A scale for each block: the standard's, or with an `importance` the one of least weighted squared error."""
    size = int(scheme.per)
    blocks = in_blocks(weight, size)
    peaks = _peaks(blocks)
    best, _ = scheme.fit(-peaks, peaks)
    if importance is None:
        return best[..., 0]
    importance = in_blocks(importance, size)

    def errors_of(scales: Tensor) -> Tensor:
        rounded = scheme.format.snap_(blocks / scales, blocks.new_zeros(())).mul_(scales)
        return rounded.sub_(blocks).square_().mul_(importance).sum(-1, keepdim=True)

    least = errors_of(best)
    for stretch in _STRETCHES_OF_POWERS if isinstance(scheme.scale_format, ExponentFormat) else _STRETCHES:
        stretched = peaks * stretch
        if scheme.has_tensor_scale:  # The largest peak sets the tensor's scale, which all the tries must share.
            stretched = stretched.clamp(max=peaks.max()).where(peaks < peaks.max(), peaks)
        scales, _ = scheme.fit(-stretched, stretched)
        errors = errors_of(scales)
        best = scales.where(errors < least, best)
        least = least.minimum(errors)
    return best[..., 0]
