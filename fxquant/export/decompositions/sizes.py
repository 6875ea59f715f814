"""Functions that an exporter ties to one size, or takes only at one rank."""

import functools
import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxquant.export.decompositions.mode import form_of, onnx_form_of, require
from fxquant.targets.windows import ceil_padding, per_axis

_FEW_WINDOWS = 64  # up to which a product with a matrix is the quickest way to their means


@form_of(torch.linspace)
def linspace(start: Any, end: Any, steps: Any, *, dtype: Any = None, **_: Any) -> Any:
    if not isinstance(steps, torch.SymInt):
        return NotImplemented
    places = torch.arange(steps, dtype=torch.float64)
    return (places / places[-1].clamp(min=1) * (end - start) + start).to(dtype or torch.get_default_dtype())


@form_of(torch.split, Tensor.split, torch.split_with_sizes, Tensor.split_with_sizes)
def split(tensor: Tensor, sizes: Any = None, dim: int = 0, **_: Any) -> Any:
    """onnxscript fails on pieces of a free size."""
    if isinstance(sizes, torch.SymInt) and statically_known_true(tensor.shape[dim] == 2 * sizes):
        sizes = [sizes] * 2
    if not isinstance(sizes, (list, tuple)) or not any(isinstance(size, torch.SymInt) for size in sizes):
        return NotImplemented
    return tuple(tensor.narrow(dim, sum(sizes[:index]), size) for index, size in enumerate(sizes))


@form_of(torch.chunk, Tensor.chunk)
def chunk(input: Tensor, chunks: int, dim: int = 0) -> Any:
    """At some sizes torch gives fewer pieces than `chunks`. The file raises unless there are as many as it has."""
    size = input.shape[dim]
    if not isinstance(size, torch.SymInt):
        return NotImplemented
    if statically_known_true(size % chunks == 0):
        return split(input, [size // chunks] * chunks, dim)
    if not size.node.has_hint():
        return NotImplemented
    width, count = (size + chunks - 1) // chunks, len(range(0, size.node.hint, -(-size.node.hint // chunks)))
    require(((count - 1) * width < size) & (size <= count * width))
    return split(input, [width] * (count - 1) + [size - (count - 1) * width], dim)


def _is_free(sizes: Any) -> bool:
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
    is_needed = _is_free((*input.shape[-rank:], *wanted))
    if even_if_static and not is_needed:
        pairs = zip(input.shape[-rank:], wanted, strict=True)
        is_needed = any(isinstance(size, Tensor) or size % (count or size) for size, count in pairs)
        if not is_needed and is_mean and rank == 3:
            windows = [size // (count or size) for size, count in zip(input.shape[-rank:], wanted, strict=True)]
            return F.avg_pool3d(input, windows) if set(wanted) != {1} else NotImplemented
    if return_indices or not is_needed:
        return NotImplemented
    if all(isinstance(size, int) and size == 1 for size in wanted):
        return (input.mean if is_mean else input.amax)(list(range(-rank, 0)), keepdim=True)
    for axis, count in enumerate(wanted, input.dim() - rank):
        if count is not None:
            input = _pooled_rows(is_mean, input.transpose(axis, -1), count).transpose(axis, -1)
    return input.contiguous()


def _pooled_rows(is_mean: bool, rows: Tensor, count: Any) -> Tensor:
    size, windows = rows.shape[-1], torch.arange(count)
    if is_mean and type(count) is int and count <= _FEW_WINDOWS:
        places = torch.arange(size)[:, None]
        is_inside = ((places + 1) * count > windows * size) & (places * count < (windows + 1) * size)
        return rows @ (is_inside / is_inside.sum(0)).to(rows.dtype)
    # No window is longer than this. A shorter one repeats its last value.
    starts, ends = _floor_of_ratio(windows[:, None], size, count), -_floor_of_ratio(-1 - windows[:, None], size, count)
    places = starts + torch.arange(size // count + 2)
    values = rows[..., torch.minimum(places, ends - 1)]
    return (values * (places < ends)).sum(-1) / (ends - starts)[:, 0] if is_mean else values.amax(-1)


def _floor_of_ratio(x: Tensor, above: Any, below: Any) -> Tensor:
    """`x * above // below`. OpenVINO divides integers as floats, so this corrects a float estimate by its remainder."""
    estimate = (x.float() * above / below).floor().long()
    rest = x * above - estimate * below
    return estimate + (rest >= below).long() - (rest < 0).long()


def _whole_pool(is_mean: bool, rank: int, input: Tensor, kernel_size: Any, padding: Any) -> Any:
    """A global pool, written with the input's size as its window."""
    window = per_axis(kernel_size, rank)
    if not _is_free(window) or any(per_axis(padding, rank)):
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
    """In one dimension, torch's own fixes the input's length."""
    whole = _whole_pool(False, rank, input, kernel_size, padding)
    if whole is not NotImplemented or rank > 1 or return_indices or not _is_free(input.shape[-1:]):
        return whole
    given = zip((1, 1, 0, 1), (kernel_size, stride or kernel_size, padding, dilation), strict=True)
    kernel, strides, pads, dilations = ([neutral, *per_axis(each, 1)] for neutral, each in given)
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
    """The exporter drops a divisor."""
    if divisor_override and ceil_mode:
        kernel, strides, before = (per_axis(each, rank) for each in (kernel_size, stride or kernel_size, padding))
        sides = zip(before, map(ceil_padding, before, kernel, strides), strict=True)
        input, padding = F.pad(input, [width for pair in reversed(list(sides)) for width in pair]), 0
    mean = _whole_pool(True, rank, input, kernel_size, padding)
    if not divisor_override:
        return mean
    mean = getattr(F, f"avg_pool{rank}d")(input, kernel_size, stride, padding) if mean is NotImplemented else mean
    return mean * math.prod(per_axis(kernel_size, rank)) / divisor_override


for _rank, (_name, _pool) in itertools.product((1, 2, 3), {"avg": _avg_pool, "max": _max_pool}.items()):
    _adaptive = getattr(F, f"adaptive_{_name}_pool{_rank}d")
    _form = form_of(_adaptive)(functools.partial(adaptive_pool, _name == "avg", _rank))
    onnx_form_of(_adaptive)(functools.partial(_form, even_if_static=True))
    form_of(getattr(F, f"{_name}_pool{_rank}d"))(functools.partial(_pool, _rank))


@form_of(F.interpolate)
def area(input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **_: Any) -> Any:
    if mode != "area":
        return NotImplemented
    return adaptive_pool(True, input.dim() - 2, input, scaled_sizes(input, scale_factor) if size is None else size)


def scaled_sizes(input: Tensor, scale_factor: Any) -> list[Any]:
    """As torch finds them, in float64. Under `torch.jit.trace` a size is a tensor."""

    def scaled(size: Any, factor: float) -> Any:
        if isinstance(factor, int | float) and factor % 1 == 0:
            return size * int(factor)
        return (size.double() * factor).long() if isinstance(size, Tensor) else torch.sym_int(size * factor)

    return list(map(scaled, input.shape[2:], per_axis(scale_factor, input.dim() - 2)))
