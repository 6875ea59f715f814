"""Reductions, norms and activations."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxquant.runtimes.executorch.decompositions.registry import aten, decomposes, require_fixed
from fxquant.targets import formulas

_SOFTPLUS_IS_LINEAR = 20.0
"""From this input on, `softplus(x)` equals `x` in float32. So a threshold this high makes no difference."""
_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    0.5: torch.sqrt,
    -0.5: torch.rsqrt,
    2: formulas.square,
    3: lambda x: x * x * x,
}


def _reduced_sizes(x: Tensor, axes: Sequence[int] | None) -> list[int]:
    return [x.shape[axis] for axis in axes or range(x.dim())]


def _as_rows(x: Tensor, axes: Sequence[int] | None, keepdim: bool) -> tuple[Tensor, list[int]]:
    """XNNPACK reduces only images. Returns an image of one row for each result, and the results' shape."""
    axes = sorted(axis % x.dim() for axis in axes or range(x.dim()))
    others = [axis for axis in range(x.dim()) if axis not in axes]
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis in others]
    if others + axes != list(range(x.dim())):
        x = x.permute(*others, *axes)
    return x.reshape(math.prod(shape), 1, 1, math.prod(x.shape[len(others) :])), shape


@decomposes(aten.mean.dim)
def _mean(x: Tensor, axes: Sequence[int] | None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    is_pool = x.dim() == 4 and sorted(axis % 4 for axis in axes or ()) == [2, 3]
    if (is_pool and keepdim) or dtype or not x.is_floating_point() or not x.dim():
        return NotImplemented
    if x.dim() == 3 and [axis % 3 for axis in axes or ()] == [2]:
        # A 1-D conv holds its result as an image of one row too, so the views cancel.
        shape = [*x.shape[:2], 1] if keepdim else list(x.shape[:2])
        return x.unsqueeze(2).mean((2, 3), keepdim=True).view(shape)
    if is_pool:
        return x.mean((2, 3), keepdim=True).view(x.shape[:2])
    images, shape = _as_rows(x, axes, keepdim)
    return images.mean((2, 3), keepdim=True).view(shape)


@decomposes(aten.amax.default)
def _largest(x: Tensor, axes: Sequence[int] = (), keepdim: bool = False) -> Any:
    if not x.is_floating_point() or not x.dim():
        return NotImplemented
    require_fixed(*_reduced_sizes(x, axes))
    rows, shape = _as_rows(x, axes, keepdim)
    if rows.shape[3] > 1:
        rows = torch.max_pool2d(rows, [1, rows.shape[3]])
    return rows.view(shape)


@decomposes(aten._log_softmax.default)
def _log_softmax(x: Tensor, axis: int, *_: Any) -> Tensor:
    x = x - x.amax(axis, keepdim=True)
    return x - x.exp().sum(axis, keepdim=True).log()


@decomposes(aten.sum.dim_IntList)
def _sum(x: Tensor, axes: Sequence[int] | None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if dtype or not x.is_floating_point() or not x.numel():
        return NotImplemented
    sizes = _reduced_sizes(x, axes) if x.dim() else []
    require_fixed(*sizes)
    return x.mean(list(axes or range(x.dim())), keepdim) * float(math.prod(sizes))


def _standardized_rows(x: Tensor, width: int, eps: float) -> Tensor:
    return formulas.standardized(x.reshape(-1, width), (1,), eps).view(x.shape)


def _with_channel_gains(x: Tensor, gain: Tensor | None, bias: Tensor | None) -> Tensor:
    rank = x.dim()
    return formulas.with_gain_and_bias(x, formulas.along_channels(gain, rank), formulas.along_channels(bias, rank))


@decomposes(aten.layer_norm.default)
def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Any:
    return formulas.with_gain_and_bias(_standardized_rows(x, math.prod(shape), eps), weight, bias)


@decomposes(aten.group_norm.default)
def _group_norm(x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Tensor:
    return _with_channel_gains(_standardized_rows(x, math.prod(x.shape[1:]) // groups, eps), weight, bias)


@decomposes(aten.instance_norm.default)
def _instance_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    uses_input_statistics: bool,
    momentum: float,
    eps: float,
    *_: Any,
) -> Any:
    if uses_input_statistics:
        return _group_norm(x, x.shape[1], weight, bias, eps)
    return _batch_norm(x, weight, bias, mean, variance, momentum, eps)[0]


@decomposes(aten._native_batch_norm_legit_no_training.default)
def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, _: float, eps: float) -> Any:
    gain = (variance + eps).rsqrt() * (1.0 if weight is None else weight)
    shift = (0.0 if bias is None else bias) - mean * gain
    return _with_channel_gains(x, gain, shift), mean.new_empty(0), mean.new_empty(0)


@decomposes(aten._softmax.default, aten._safe_softmax.default)
def _softmax(x: Tensor, axis: int, *_: Any) -> Any:
    if axis % max(x.dim(), 1) >= x.dim() - 1:
        return NotImplemented
    return x.transpose(axis, -1).softmax(-1).transpose(axis, -1)


@decomposes(aten.scaled_dot_product_attention.default)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any = None,
    dropout: float = 0.0,
    causal: bool = False,
    **options: Any,
) -> Tensor:
    """`export/decompositions/attention.py` has made the mask a finite bias, so no row of logits is all -inf."""
    if dropout or options.get("enable_gqa"):
        return aten._scaled_dot_product_attention_math(query, key, value, mask, dropout, causal, **options)[0]
    scale = query.shape[-1] ** -0.5 if options.get("scale") is None else options["scale"]
    logits = (query * scale) @ key.transpose(-1, -2)
    if causal:
        mask = torch.arange(query.shape[-2])[:, None] >= torch.arange(key.shape[-2])
    if mask is not None:
        logits = logits + (torch.where(mask, 0.0, torch.finfo(logits.dtype).min) if mask.dtype == torch.bool else mask)
    return logits.softmax(-1) @ value


decomposes(aten.hardsigmoid.default)(formulas.hardsigmoid)
decomposes(aten.silu.default)(formulas.silu)


@decomposes(aten.elu.default)
def _elu(x: Tensor, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Tensor:
    return x.relu() * scale + (((-x).relu() * -input_scale).exp() - 1.0) * (alpha * scale)


@decomposes(aten.prelu.default)
def _prelu(x: Tensor, slopes: Tensor) -> Tensor:
    return x.relu() - (-x).relu() * slopes.view([-1] + [1] * (x.dim() - 2))


@decomposes(aten.softplus.default)
def _softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Any:
    if threshold < _SOFTPLUS_IS_LINEAR or beta <= 0:
        return NotImplemented
    return x.relu() + ((x.abs() * -beta).exp() + 1.0).log() * (1 / beta)


@decomposes(aten.mish.default)
def _mish(x: Tensor) -> Tensor:
    return x * _softplus(x).tanh()


@decomposes(aten.pow.Tensor_Scalar)
def _power(x: Tensor, exponent: float) -> Any:
    if exponent not in _POWERS or not x.is_floating_point():
        return NotImplemented
    return _POWERS[exponent](x)


@decomposes(aten.clamp.Tensor)
def _clamp(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    if low is not None:
        x = x.maximum(low)
    if high is not None:
        x = x.minimum(high)
    return x
