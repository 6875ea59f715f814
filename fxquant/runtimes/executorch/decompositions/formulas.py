"""Reductions, norms and activations."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxquant.runtimes.executorch.decompositions.table import aten, spells


def _as_rows(x: Tensor, axes: Sequence[int] | None, keepdim: bool) -> tuple[Tensor, list[int]]:
    """XNNPACK reduces only images. Gives one of a single row for each result, and the shape of the results."""
    axes = sorted(axis % x.dim() for axis in axes or range(x.dim()))
    others = [axis for axis in range(x.dim()) if axis not in axes]
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis in others]
    x = x.permute(*others, *axes) if others + axes != sorted(others + axes) else x
    return x.reshape(math.prod(shape), 1, 1, -1), shape


@spells(aten.mean.dim)
def _mean(x: Tensor, axes: Sequence[int] | None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    is_pool = x.dim() == 4 and sorted(axis % 4 for axis in axes or ()) == [2, 3]
    if (is_pool and keepdim) or dtype or not x.is_floating_point() or not x.dim():
        return NotImplemented
    if x.dim() == 3 and [axis % 3 for axis in axes or ()] == [2]:  # as 1-D convs hold it, so the views cancel
        return x.unsqueeze(2).mean((2, 3), keepdim=True).view([*x.shape[:2]] + [1] * keepdim)
    images, shape = (x, list(x.shape[:2])) if is_pool else _as_rows(x, axes, keepdim)
    return images.mean((2, 3), keepdim=True).view(shape)


@spells(aten.amax.default)
def _largest(x: Tensor, axes: Sequence[int] = (), keepdim: bool = False) -> Any:
    if not x.is_floating_point() or not x.dim():
        return NotImplemented
    rows, shape = _as_rows(x, axes, keepdim)
    return (rows if rows.shape[3] == 1 else torch.max_pool2d(rows, [1, rows.shape[3]])).view(shape)


@spells(aten._log_softmax.default)
def _log_softmax(x: Tensor, axis: int, *_: Any) -> Tensor:
    x = x - x.amax(axis, keepdim=True)
    return x - x.exp().sum(axis, keepdim=True).log()


@spells(aten.sum.dim_IntList)
def _sum(x: Tensor, axes: Sequence[int] | None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if dtype or not x.is_floating_point() or not x.numel():
        return NotImplemented
    mean = x.mean(list(axes or range(x.dim())), keepdim)
    return mean * float(x.numel() // mean.numel())


def _normalized(x: Tensor, width: int, eps: float) -> Tensor:
    rows = x.reshape(-1, width)
    centered = rows - rows.mean(1, keepdim=True)
    return (centered * ((centered * centered).mean(1, keepdim=True) + eps).rsqrt()).view(x.shape)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    x = x if weight is None else x * weight.view(shape)
    return x if bias is None else x + bias.view(shape)


@spells(aten.layer_norm.default)
def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Any:
    return _affine(_normalized(x, math.prod(shape), eps), weight, bias, shape)


@spells(aten.group_norm.default)
def _group_norm(x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Tensor:
    return _affine(_normalized(x, math.prod(x.shape[1:]) // groups, eps), weight, bias, [-1] + [1] * (x.dim() - 2))


@spells(aten.instance_norm.default)
def _instance_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, measures: bool, *options: Any) -> Any:
    momentum, eps = options[:2]
    if measures:
        return _group_norm(x, x.shape[1], weight, bias, eps)
    return _batch_norm(x, weight, bias, mean, variance, momentum, eps)[0]


@spells(aten._native_batch_norm_legit_no_training.default)
def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, _: float, eps: float) -> Any:
    gain = (variance + eps).rsqrt() * (1.0 if weight is None else weight)
    shift = (0.0 if bias is None else bias) - mean * gain
    return _affine(x, gain, shift, [-1] + [1] * (x.dim() - 2)), mean.new_empty(0), mean.new_empty(0)


@spells(aten._softmax.default, aten._safe_softmax.default)
def _softmax(x: Tensor, axis: int, *_: Any) -> Any:
    if axis % max(x.dim(), 1) >= x.dim() - 1:
        return NotImplemented
    return x.transpose(axis, -1).softmax(-1).transpose(axis, -1)


@spells(aten.scaled_dot_product_attention.default)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any = None,
    dropout: float = 0.0,
    causal: bool = False,
    **options: Any,
) -> Tensor:
    if mask is not None or dropout or causal or options.get("enable_gqa"):
        return aten._scaled_dot_product_attention_math(query, key, value, mask, dropout, causal, **options)[0]
    scale = query.shape[-1] ** -0.5 if options.get("scale") is None else options["scale"]
    return ((query * scale) @ key.transpose(-1, -2)).softmax(-1) @ value


@spells(aten.hardsigmoid.default)
def _hardsigmoid(x: Tensor) -> Tensor:
    return (x * (1 / 6) + 0.5).clamp(0.0, 1.0)


@spells(aten.silu.default)
def _silu(x: Tensor) -> Tensor:
    return x * x.sigmoid()


@spells(aten.elu.default)
def _elu(x: Tensor, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Tensor:
    return x.relu() * scale + (((-x).relu() * -input_scale).exp() - 1.0) * (alpha * scale)


@spells(aten.prelu.default)
def _prelu(x: Tensor, slopes: Tensor) -> Tensor:
    return x.relu() - (-x).relu() * slopes.view([-1] + [1] * (x.dim() - 2))


@spells(aten.softplus.default)
def _softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Any:
    if threshold < 20 or beta <= 0:  # from there on, the two sides agree in float32
        return NotImplemented
    return x.relu() + ((x.abs() * -beta).exp() + 1.0).log() * (1 / beta)


@spells(aten.mish.default)
def _mish(x: Tensor) -> Tensor:
    return x * _softplus(x).tanh()


@spells(aten.pow.Tensor_Scalar)
def _power(x: Tensor, exponent: float) -> Any:
    spelled = {0.5: torch.sqrt, -0.5: torch.rsqrt, 2: lambda x: x * x, 3: lambda x: x * x * x}.get(exponent)
    return spelled(x) if spelled and x.is_floating_point() else NotImplemented


@spells(aten.clamp.Tensor)
def _clamp(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    x = x if low is None else x.maximum(low)
    return x if high is None else x.minimum(high)
