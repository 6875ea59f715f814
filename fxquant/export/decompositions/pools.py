"""Pools whose windows an exporter would tie to one size, and options of pools that it drops."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.export.decompositions.mode import decomposes, decomposes_for_onnx
from fxquant.internals.torch import statically_known_true
from fxquant.targets.windows import ceil_padding, per_axis

_FEW_WINDOWS = 64  # Up to this many windows, a product with a matrix is the quickest way to their means.


def _is_dynamic(sizes: Any) -> bool:
    return any(isinstance(size, torch.SymInt) for size in sizes)


def adaptive_pool(
    is_mean: bool,
    rank: int,
    input: Tensor,
    output_size: Any,
    return_indices: bool = False,
    even_if_static: bool = False,
) -> Any:
    """The exporter fixes the windows. Here they follow the input's size, axis by axis.

    ONNX has no adaptive pool, and the exporter misses some of a fixed size too.
    """
    wanted = per_axis(output_size, rank)
    sizes = input.shape[-rank:]
    is_needed = _is_dynamic((*sizes, *wanted))
    if even_if_static and not is_needed:
        pairs = list(zip(sizes, wanted, strict=True))  # A count of None keeps the size.
        is_needed = any(isinstance(size, Tensor) or size % (count or size) for size, count in pairs)
        if not is_needed and is_mean and rank == 3 and set(wanted) != {1}:
            return F.avg_pool3d(input, [size // (count or size) for size, count in pairs])
    if return_indices or not is_needed:
        return NotImplemented
    if all(isinstance(count, int) and count == 1 for count in wanted):
        reduce = input.mean if is_mean else input.amax
        return reduce(list(range(-rank, 0)), keepdim=True)
    for axis, count in enumerate(wanted, input.dim() - rank):
        if count is not None:
            input = _pooled_rows(is_mean, input.transpose(axis, -1), count).transpose(axis, -1)
    return input.contiguous()


def _pooled_rows(is_mean: bool, rows: Tensor, count: Any) -> Tensor:
    """Pool the last axis into `count` windows."""
    size = rows.shape[-1]
    windows = torch.arange(count)
    if is_mean and type(count) is int and count <= _FEW_WINDOWS:
        places = torch.arange(size)[:, None]
        is_inside = ((places + 1) * count > windows * size) & (places * count < (windows + 1) * size)
        return rows @ (is_inside / is_inside.sum(0)).to(rows.dtype)
    starts = _floor_of_ratio(windows[:, None], size, count)
    ends = -_floor_of_ratio(-1 - windows[:, None], size, count)
    longest = size // count + 2
    places = starts + torch.arange(longest)
    values = rows[..., torch.minimum(places, ends - 1)]  # A shorter window repeats its last value.
    if not is_mean:
        return values.amax(-1)
    return (values * (places < ends)).sum(-1) / (ends - starts)[:, 0]


def _floor_of_ratio(x: Tensor, above: Any, below: Any) -> Tensor:
    """`x * above // below`. OpenVINO divides integers as floats, so this corrects a float estimate by its remainder."""
    estimate = (x.float() * above / below).floor().long()
    rest = x * above - estimate * below
    return estimate + (rest >= below).long() - (rest < 0).long()


def _global_pool(is_mean: bool, rank: int, input: Tensor, kernel_size: Any, padding: Any) -> Any:
    """A global pool, written with the input's size as its window."""
    window = per_axis(kernel_size, rank)
    if not _is_dynamic(window) or any(per_axis(padding, rank)):
        return NotImplemented
    is_whole = all(statically_known_true(own == size) for own, size in zip(window, input.shape[-rank:], strict=True))
    return adaptive_pool(is_mean, rank, input, 1) if is_whole else NotImplemented


def _max_pool(
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """torch's 1-D max pool fixes the input's length, so a 2-D pool with a height of one replaces it."""
    pooled = _global_pool(False, rank, input, kernel_size, padding)
    if pooled is not NotImplemented:
        return pooled
    if rank > 1 or return_indices or not _is_dynamic(input.shape[-1:]):
        return NotImplemented
    kernel = [1, *per_axis(kernel_size, 1)]
    strides = [1, *per_axis(stride or kernel_size, 1)]
    pads = [0, *per_axis(padding, 1)]
    dilations = [1, *per_axis(dilation, 1)]
    return F.max_pool2d(input.unsqueeze(-2), kernel, strides, pads, dilations, ceil_mode).squeeze(-2)


def _avg_pool(
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    if divisor_override:
        return _avg_pool_with_divisor(rank, input, kernel_size, stride, padding, ceil_mode, divisor_override)
    return _global_pool(True, rank, input, kernel_size, padding)


def _avg_pool_with_divisor(
    rank: int, input: Tensor, kernel_size: Any, stride: Any, padding: Any, ceil_mode: bool, divisor: int
) -> Tensor:
    """The exporter drops `divisor_override`. So take the mean of whole windows, and rescale it."""
    kernel = per_axis(kernel_size, rank)
    if ceil_mode:  # The last window would be cut short, so the input is padded until that window is whole.
        before = per_axis(padding, rank)
        after = map(ceil_padding, before, kernel, per_axis(stride or kernel_size, rank))
        sides = list(zip(before, after, strict=True))
        input = F.pad(input, [width for pair in reversed(sides) for width in pair])
        padding = 0
    mean = _global_pool(True, rank, input, kernel_size, padding)
    if mean is NotImplemented:
        mean = getattr(F, f"avg_pool{rank}d")(input, kernel_size, stride, padding)
    return mean * math.prod(kernel) / divisor


def _register_pools(rank: int) -> None:
    decomposes(getattr(F, f"avg_pool{rank}d"))(functools.partial(_avg_pool, rank))
    decomposes(getattr(F, f"max_pool{rank}d"))(functools.partial(_max_pool, rank))
    for name, is_mean in (("avg", True), ("max", False)):
        function = getattr(F, f"adaptive_{name}_pool{rank}d")
        decomposes(function)(functools.partial(adaptive_pool, is_mean, rank))
        decomposes_for_onnx(function)(functools.partial(adaptive_pool, is_mean, rank, even_if_static=True))


for _rank in (1, 2, 3):
    _register_pools(_rank)


@decomposes(F.interpolate)
def area(input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **_: Any) -> Any:
    if mode != "area":
        return NotImplemented
    return adaptive_pool(True, input.dim() - 2, input, scaled_sizes(input, scale_factor) if size is None else size)


def scaled_sizes(input: Tensor, scale_factor: Any) -> list[Any]:
    """The sizes after resizing by a factor, in float64 as torch finds them."""

    def scaled(size: Any, factor: float) -> Any:
        if isinstance(factor, int | float) and factor % 1 == 0:
            return size * int(factor)
        if isinstance(size, Tensor):  # Under `torch.jit.trace`, a size is a tensor.
            return (size.double() * factor).long()
        return torch.sym_int(size * factor)

    return list(map(scaled, input.shape[2:], per_axis(scale_factor, input.dim() - 2)))
