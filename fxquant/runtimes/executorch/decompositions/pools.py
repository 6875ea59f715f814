"""Pools."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.runtimes.executorch.decompositions.registry import aten, decomposes, require_fixed
from fxquant.targets.windows import per_axis


@decomposes(aten.avg_pool2d.default)
def _avg_pool(
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Any:
    """XNNPACK leaves padding out of the count, and has no `ceil_mode`."""
    kernel, stride, padding = per_axis(kernel, 2), per_axis(stride or kernel, 2), per_axis(padding, 2)
    if kernel == [1, 1]:
        return x[..., :: stride[0], :: stride[1]] * (1 / (divisor or 1))
    if not ceil_mode and not divisor and not (counts_padding and any(padding)):
        return NotImplemented
    require_fixed(*x.shape[-2:])
    # The input is padded with zeros, and each mean is then corrected by the number of values that torch counts.
    widths: list[int] = []
    counts = []
    counts_whole_windows = not divisor
    for size, window, step, pad in zip(x.shape[-2:], kernel, stride, padding, strict=True):
        overhang = step - 1 if ceil_mode else 0
        last_start = range(-pad, min(size + pad - window + overhang + 1, size), step)[-1]
        low, high = (-pad, size + pad) if counts_padding else (0, size)
        starts = torch.arange(-pad, last_start + 1, step, dtype=x.dtype)
        widths = [pad, max(last_start + window - size, 0), *widths]
        counts.append((starts + window).clamp(max=high) - starts.clamp(min=low))
        if low > -pad or last_start + window > high:
            counts_whole_windows = False
    if any(widths):
        x = F.pad(x, widths)
    pooled = F.avg_pool2d(x, kernel, stride)
    if counts_whole_windows:
        return pooled
    return pooled * (math.prod(kernel) / (divisor or counts[0][:, None] * counts[1]))


@decomposes(aten.adaptive_avg_pool2d.default, aten._adaptive_avg_pool2d.default)
def _adaptive_avg_pool(x: Tensor, sizes: Sequence[int]) -> Tensor:
    sizes = per_axis(sizes, 2)
    if set(sizes) == {1}:
        return x.mean((-2, -1), keepdim=True)
    require_fixed(*x.shape[-2:], *sizes)
    if not any(length % size for length, size in zip(x.shape[-2:], sizes, strict=True)):
        return F.avg_pool2d(x, [length // size for length, size in zip(x.shape[-2:], sizes, strict=True)])
    for axis, size in zip((-2, -1), sizes, strict=True):
        length = x.shape[axis]
        windows = [(index * length // size, math.ceil((index + 1) * length / size)) for index in range(size)]
        x = torch.cat([x.narrow(axis, start, end - start).mean(axis, keepdim=True) for start, end in windows], axis)
    return x


@decomposes(aten.adaptive_max_pool2d.default)
def _adaptive_max_pool(x: Tensor, sizes: Sequence[int]) -> Any:
    if list(sizes) == [1, 1]:
        return x.amax((-2, -1), keepdim=True), x.flatten(-2).argmax(-1)[..., None, None]
    require_fixed(*x.shape[-2:])
    if any(length % size for length, size in zip(x.shape[-2:], sizes, strict=True)):
        return NotImplemented
    kernel = [length // size for length, size in zip(x.shape[-2:], sizes, strict=True)]
    return torch.max_pool2d(x, kernel), aten.max_pool2d_with_indices(x, kernel)[1]


@decomposes(aten.max_pool2d.default)
def _max_pool(
    x: Tensor, kernel: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), ceil_mode: bool = False
) -> Any:
    """XNNPACK takes only batches, no window of one value, and no stride beyond the window."""
    kernel = per_axis(kernel, 2)
    rows, columns = per_axis(stride or kernel, 2)
    if x.dim() == 3:
        return torch.max_pool2d(x[None], kernel, stride, padding, dilation, ceil_mode)[0]
    if kernel == [1, 1]:
        return x[..., ::rows, ::columns]
    if rows > kernel[0] or columns > kernel[1]:
        return aten.max_pool2d_with_indices(x, kernel, stride, padding, dilation, ceil_mode)[0]
    return NotImplemented


@decomposes(aten.max_pool1d.default)
def _max_pool1d(
    x: Tensor, kernel: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), ceil_mode: bool = False
) -> Tensor:
    options = ([1, *kernel], [1, *(stride or kernel)], [0, *padding], [1, *dilation], ceil_mode)
    return torch.max_pool2d(x.unsqueeze(-2), *options).squeeze(-2)
