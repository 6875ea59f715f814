"""Convs of every rank, transposed convs and Linear, seen as one thing: a matrix with a row per output channel."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.internals.torch import ConvNd, conv_padding, convolution_without_tf32

WEIGHTED = (ConvNd, nn.Linear)


def widened(x: Tensor) -> Tensor:
    """At least float32: half precision is too coarse for scales and statistics."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


@dataclass(frozen=True)
class Geometry:
    """Everything about a layer but its weights. A Linear is a conv with no kernel dimensions."""

    in_channels: int
    out_channels: int
    groups: int = 1
    kernel: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    """In the order that `F.pad` takes: before and after, with the last dimension first."""
    padding_mode: str = "zeros"
    output_padding: tuple[int, ...] | None = None
    """It is None unless the conv is transposed."""

    @staticmethod
    def of(layer: Any) -> "Geometry":
        if isinstance(layer, nn.Linear):
            return Geometry(layer.weight.shape[1], layer.weight.shape[0])
        in_channels, out_channels = layer.weight.shape[1] * layer.groups, layer.weight.shape[0]
        if layer.transposed:
            in_channels, out_channels = out_channels, in_channels
        return Geometry(
            in_channels,
            out_channels,
            layer.groups,
            tuple(layer.weight.shape[2:]),
            tuple(layer.stride),
            tuple(layer.dilation),
            conv_padding(layer),
            layer.padding_mode,
            tuple(layer.output_padding) if layer.transposed else None,
        )

    @property
    def is_transposed(self) -> bool:
        return self.output_padding is not None

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.in_channels == self.out_channels

    @property
    def channel_axis(self) -> int:
        """Counted from the end, so that it holds with or without a batch."""
        return -1 - len(self.kernel)

    @property
    def pads_first(self) -> bool:
        """Whether padding is a step of its own, because it is uneven or not zeros."""
        return any(self.padding) and (self.padding_mode != "zeros" or self.padding[::2] != self.padding[1::2])

    @property
    def conv_options(self) -> tuple[list[int], list[int], list[int], int]:
        """Stride, padding, dilation and groups, for an input that is padded already if the layer `pads_first`."""
        padding = [0] * len(self.kernel) if self.pads_first else list(self.padding[::-2])
        return list(self.stride), padding, list(self.dilation), self.groups

    def output_sizes(self, sizes: Sequence[Any]) -> list[Any]:
        """The result's sizes along the kernel's dimensions, for an input of these `sizes` as `apply` takes it."""
        stride, padding, dilation, _ = self.conv_options
        results = []
        for axis, size in enumerate(sizes):
            reach = dilation[axis] * (self.kernel[axis] - 1) + 1 - 2 * padding[axis]
            if self.output_padding is None:
                results.append((size - reach) // stride[axis] + 1)
            else:
                results.append((size - 1) * stride[axis] + reach + self.output_padding[axis])
        return results

    def per_channel(self, values: Tensor) -> Tensor:
        """Shape a vector to broadcast along the channels of an activation."""
        return values.reshape(-1, *[1] * len(self.kernel))

    def to_rows(self, weight: Tensor) -> Tensor:
        """`[out_channels, K]`, with K ordered by kernel position and then input channel, as integer kernels read it."""
        if self.is_transposed:
            weight = weight.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(0, 1)
        return weight.movedim(1, -1).flatten(1)

    def to_filters(self, rows: Tensor) -> Tensor:
        """`[out_channels, in_channels / groups, *kernel]`."""
        if not self.kernel:
            return rows.contiguous()
        filters = rows.unflatten(1, (*self.kernel, -1)).movedim(-1, 1)
        return filters.clone(memory_format=torch.contiguous_format)  # Otherwise the outputs would be channels-last.

    def to_weight(self, filters: Tensor) -> Tensor:
        """The layout that torch stores."""
        if not self.is_transposed:
            return filters
        return filters.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(0, 1)

    def scale_inputs(self, rows: Tensor, factors: Tensor) -> Tensor:
        """Multiply each weight by the factor of the input channel that it reads."""
        grouped = rows.reshape(self.groups, self.out_channels // self.groups, -1, self.in_channels // self.groups)
        return (grouped * factors.reshape(self.groups, 1, 1, -1)).reshape(rows.shape)

    def pad(self, x: Tensor) -> Tensor:
        return F.pad(x, self.padding, "constant" if self.padding_mode == "zeros" else self.padding_mode)

    def apply(self, x: Tensor, filters: Tensor, bias: Tensor | None, allows_tf32: bool = True) -> Tensor:
        """Compute the layer. If it `pads_first`, `x` must be padded already.

        cuDNN's convs use TF32 by default. Its error moves values to other codes than a file gives them.
        """
        rank = len(self.kernel)
        if rank and not allows_tf32 and x.is_cuda and not torch.compiler.is_exporting():
            if x.dim() == rank + 1:  # A conv also takes a single sample.
                return self.apply(x[None], filters, bias, allows_tf32)[0]
            return convolution_without_tf32(x, self.to_weight(filters), bias, self.conv_options, self.output_padding)
        function, arguments = self.torch_call(filters, bias)
        return function(x, *arguments)

    def torch_call(self, filters: Tensor, bias: Tensor | None) -> tuple[Callable[..., Tensor], tuple[Any, ...]]:
        """The function of torch's that computes the layer, and its arguments after the input."""
        rank = len(self.kernel)
        if not rank:
            return F.linear, (filters, bias)
        stride, padding, dilation, groups = self.conv_options
        if self.is_transposed:
            options = stride, padding, self.output_padding, groups, dilation
            return getattr(F, f"conv_transpose{rank}d"), (self.to_weight(filters), bias, *options)
        return getattr(F, f"conv{rank}d"), (filters, bias, stride, padding, dilation, groups)


def norm_gain(norm: Any) -> Tensor:
    if norm is None:
        return torch.ones(())
    gain = torch.rsqrt(widened(norm.running_var) + norm.eps)
    return gain if norm.weight is None else gain * norm.weight


def folded(layer: Any, norm: Any = None, row_gains: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The rows and bias of `layer` followed by `norm` in eval mode. It never divides by gamma, which may be zero.

    `row_gains` go into the rows in place of the norm's own gains.
    """
    rows = Geometry.of(layer).to_rows(widened(layer.weight))
    bias = rows.new_zeros(len(rows)) if layer.bias is None else widened(layer.bias)
    if norm is None:
        return rows, bias
    gain = norm_gain(norm)
    bias = (bias - norm.running_mean) * gain
    if norm.bias is not None:
        bias = bias + norm.bias
    return rows * (gain if row_gains is None else row_gains)[:, None], bias


@torch.no_grad()
def fold(layer: Any, norm: Any) -> nn.Module:
    """A new layer that computes `norm(layer(x))`."""
    geometry = Geometry.of(layer)
    rows, bias = folded(layer, norm)
    result: nn.Module = copy.deepcopy(layer)
    for name, value in {"weight": geometry.to_weight(geometry.to_filters(rows)), "bias": bias}.items():
        setattr(result, name, nn.Parameter(value.to(layer.weight.dtype).contiguous(), layer.weight.requires_grad))
    return result
