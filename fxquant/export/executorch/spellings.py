"""ATen ops that XNNPACK lacks, spelled with those that it has. Every size is a plain number here.

A function that returns `NotImplemented` leaves its op as it is.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten
_SPELLINGS: dict[Any, Callable[..., Any]] = {}
_KEPT_WHOLE = (
    aten.linear.default,
    aten.max_pool2d.default,
    aten.hardswish.default,
    aten.prelu.default,
    aten.upsample_bilinear2d.vec,
)


def decompositions() -> dict[Any, Callable[..., Any]]:
    usual = torch.export.default_decompositions().materialize()
    return {op: spelling for op, spelling in usual.items() if op not in _KEPT_WHOLE} | _SPELLINGS


def _spells(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _SPELLINGS.update(dict.fromkeys(ops, function))
        return function

    return register


def _resized(x: Tensor, axis: int, *sizes: int) -> list[int]:
    """Its shape with `sizes` in place of one axis."""
    return [*x.shape[: axis % x.dim()], *sizes, *x.shape[axis % x.dim() + 1 :]]


def _pair(sizes: Sequence[int]) -> list[int]:
    return list(sizes) * (2 // len(sizes))


@_spells(aten.alias.default)
def _alias(x: Tensor) -> Tensor:
    return x.view(x.shape)


@_spells(aten.unsqueeze.default)
def _unsqueeze(x: Tensor, axis: int) -> Tensor:
    axis %= x.dim() + 1
    return x.view([*x.shape[:axis], 1, *x.shape[axis:]])


@_spells(aten.squeeze.dims)
def _squeeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.view([size for axis, size in enumerate(x.shape) if size > 1 or not {axis, axis - x.dim()} & {*axes}])


@_spells(aten.select.int)
def _select(x: Tensor, axis: int, index: int) -> Tensor:
    return x.narrow(axis, index, 1).view(_resized(x, axis))


@_spells(aten.split_with_sizes.default)
def _split(x: Tensor, sizes: Sequence[int], axis: int = 0) -> list[Tensor]:
    return [x.narrow(axis, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


@_spells(aten.slice.Tensor)
def _slice(x: Tensor, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    taken = range(x.shape[axis])[start:end:step]
    if step == 1 or not taken:
        return NotImplemented
    x, axis = x.narrow(axis, taken[0], min(len(taken) * step, x.shape[axis] - taken[0])), axis % x.dim()
    if missing := len(taken) * step - x.shape[axis]:
        x = F.pad(x, [0, 0] * (x.dim() - 1 - axis) + [0, missing])
    runs = x.reshape(math.prod(x.shape[:axis]) * len(taken), step, -1)
    return runs.narrow(1, 0, 1).reshape(_resized(x, axis, len(taken)))


def _gather(x: Tensor, axis: int, indices: Sequence[int]) -> Tensor:
    axis, times = axis % x.dim(), len(indices) // x.shape[axis]
    if times and list(indices) == [index // times for index in range(times * x.shape[axis])]:
        rows = x.reshape(math.prod(x.shape[: axis + 1]), -1)
        return x if times == 1 else torch.cat([rows] * times, 1).view(_resized(x, axis, len(indices)))
    starts = [place for place, index in enumerate(indices) if not place or index != indices[place - 1] + 1]
    runs = zip(starts, [*starts[1:], len(indices)], strict=True)
    return torch.cat([x.narrow(axis, indices[start], end - start) for start, end in runs], axis)


@_spells(aten.cat.default)
def _concat(parts: Sequence[Tensor], axis: int = 0) -> Any:
    return _alias(parts[0]) if len(parts) == 1 else NotImplemented


@_spells(aten.expand.default)
def _expand(x: Tensor, sizes: Sequence[int], implicit: bool = False) -> Any:
    if not x.is_floating_point() or 0 in sizes:
        return NotImplemented
    x = x.view([1] * (len(sizes) - x.dim()) + list(x.shape))
    for axis, size in enumerate(sizes):
        x = x if size in (-1, x.shape[axis]) else _gather(x, axis, [0] * size)
    return x


@_spells(aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec)
def _resize_nearest(x: Tensor, sizes: Sequence[int] | None, factors: Sequence[float] | None) -> Tensor:
    x = x.movedim(1, -1)  # so that whole pixels are copied
    for axis in range(x.dim() - 2, 0, -1):
        length = x.shape[axis]
        size = sizes[axis - 1] if sizes else int(length * factors[axis - 1])  # type: ignore[index]
        step = _float32(1 / factors[axis - 1] if factors and size not in (length, 2 * length) else length / size)
        x = _gather(x, axis, [min(int(_float32(index * step)), length - 1) for index in range(size)])
    return x.movedim(-1, 1)


def _float32(number: float) -> float:
    return float(np.float32(number))


@_spells(aten.pad.default)
def _pad(x: Tensor, widths: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    if mode == "constant" and min(widths, default=0) >= 0:
        return torch.constant_pad_nd(x, widths, value or 0.0)
    for axis, before, after in zip(range(-1, -x.dim() - 1, -1), widths[::2], widths[1::2], strict=False):
        size = x.shape[axis]
        if mode == "constant":
            x = x.narrow(axis, max(-before, 0), size - max(-before, 0) - max(-after, 0))
        else:
            kind = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}[mode]
            indices = np.pad(np.arange(size), (max(before, 0), max(after, 0)), kind).tolist()  # type: ignore[call-overload]
            x = _gather(x, axis, indices[max(-before, 0) :][: before + size + after])
    return torch.constant_pad_nd(x, [max(width, 0) for width in widths], value or 0.0) if mode == "constant" else x


@_spells(aten.mean.dim)
def _mean(x: Tensor, axes: Sequence[int] | None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """XNNPACK has only the global pool of an image."""
    axes = sorted(axis % max(x.dim(), 1) for axis in axes or range(x.dim()))
    is_pool = x.dim() == 4 and axes == [2, 3]
    if (is_pool and keepdim) or dtype or not x.is_floating_point() or not axes:
        return NotImplemented
    others = [axis for axis in range(x.dim()) if axis not in axes]
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis in others]
    if not is_pool:
        x = x.permute(*others, *axes) if others + axes != sorted(others + axes) else x
        x = x.reshape(math.prod(shape), 1, 1, -1)
    return x.mean((2, 3), keepdim=True).view(shape)


@_spells(aten.sum.dim_IntList)
def _sum(x: Tensor, axes: Sequence[int] | None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if dtype or not x.is_floating_point() or not x.numel():
        return NotImplemented
    mean = x.mean(axes, keepdim)
    return mean * float(x.numel() // mean.numel())


def _normalized(x: Tensor, width: int, eps: float) -> Tensor:
    rows = x.reshape(-1, width)
    centered = rows - rows.mean(1, keepdim=True)
    return (centered * ((centered * centered).mean(1, keepdim=True) + eps).rsqrt()).view(x.shape)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    x = x if weight is None else x * weight.view(shape)
    return x if bias is None else x + bias.view(shape)


@_spells(aten.layer_norm.default)
def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Any:
    return _affine(_normalized(x, math.prod(shape), eps), weight, bias, shape)


@_spells(aten.group_norm.default)
def _group_norm(x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Tensor:
    return _affine(_normalized(x, math.prod(x.shape[1:]) // groups, eps), weight, bias, [-1] + [1] * (x.dim() - 2))


@_spells(aten._native_batch_norm_legit_no_training.default)
def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, _: float, eps: float) -> Any:
    gain = (variance + eps).rsqrt() * (1.0 if weight is None else weight)
    shift = (0.0 if bias is None else bias) - mean * gain
    return _affine(x, gain, shift, [-1] + [1] * (x.dim() - 2)), mean.new_empty(0), mean.new_empty(0)


@_spells(aten._softmax.default, aten._safe_softmax.default)
def _softmax(x: Tensor, axis: int, *_: Any) -> Any:
    if axis % max(x.dim(), 1) >= x.dim() - 1:
        return NotImplemented
    return x.transpose(axis, -1).softmax(-1).transpose(axis, -1)


@_spells(aten.scaled_dot_product_attention.default)
def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Any = None, dropout: float = 0.0, causal: bool = False, **options: Any
) -> Tensor:
    if mask is not None or dropout or causal or options.get("enable_gqa"):
        return aten._scaled_dot_product_attention_math(query, key, value, mask, dropout, causal, **options)[0]
    scale = query.shape[-1] ** -0.5 if options.get("scale") is None else options["scale"]
    return ((query * scale) @ key.transpose(-1, -2)).softmax(-1) @ value


@_spells(aten.hardsigmoid.default)
def _hardsigmoid(x: Tensor) -> Tensor:
    return (x * (1 / 6) + 0.5).clamp(0.0, 1.0)


@_spells(aten.silu.default)
def _silu(x: Tensor) -> Tensor:
    return x * x.sigmoid()


@_spells(aten.clamp.Tensor)
def _clamp(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    x = x if low is None else x.maximum(low)
    return x if high is None else x.minimum(high)


@_spells(aten.avg_pool2d.default)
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
    kernel, stride, padding = _pair(kernel), _pair(stride or kernel), _pair(padding)
    if kernel == [1, 1]:
        return x[..., :: stride[0], :: stride[1]] * (1 / (divisor or 1))
    if not ceil_mode and not divisor and not (counts_padding and any(padding)):
        return NotImplemented
    widths, counts, is_even = [], [], not divisor
    for size, window, step, pad in zip(x.shape[-2:], kernel, stride, padding, strict=True):
        last = range(-pad, min(size + pad - window + (step - 1) * ceil_mode + 1, size), step)[-1]
        low, high = (-pad, size + pad) if counts_padding else (0, size)
        starts = torch.arange(-pad, last + 1, step, dtype=x.dtype)
        widths = [pad, max(last + window - size, 0), *widths]
        counts.append((starts + window).clamp(max=high) - starts.clamp(min=low))
        is_even &= low <= -pad and last + window <= high
    pooled = F.avg_pool2d(F.pad(x, widths) if any(widths) else x, kernel, stride)
    return pooled if is_even else pooled * (math.prod(kernel) / (divisor or counts[0][:, None] * counts[1]))


@_spells(aten._adaptive_avg_pool2d.default)
def _adaptive_avg_pool(x: Tensor, sizes: Sequence[int]) -> Tensor:
    if not any(length % size for length, size in zip(x.shape[-2:], sizes, strict=True)):
        return F.avg_pool2d(x, [length // size for length, size in zip(x.shape[-2:], sizes, strict=True)])
    for axis, size in zip((-2, -1), sizes, strict=True):
        ends = [(index * x.shape[axis] // size, -((index + 1) * -x.shape[axis] // size)) for index in range(size)]
        x = torch.cat([x.narrow(axis, start, end - start).mean(axis, keepdim=True) for start, end in ends], axis)
    return x


@_spells(aten.max_pool1d.default)
def _max_pool1d(
    x: Tensor, kernel: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), ceil_mode: bool = False
) -> Tensor:
    options = ([1, *kernel], [1, *(stride or kernel)], [0, *padding], [1, *dilation], ceil_mode)
    return torch.max_pool2d(x.unsqueeze(-2), *options).squeeze(-2)
