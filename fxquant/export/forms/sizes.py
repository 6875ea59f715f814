"""Functions that an exporter ties to one size, or takes only at one rank."""

import functools
import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxquant.export.forms.mode import form_of
from fxquant.targets.windows import per_axis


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
    size = input.shape[dim]
    return split(input, [size // chunks] * chunks, dim) if statically_known_true(size % chunks == 0) else NotImplemented


def _is_free(sizes: Any) -> bool:
    return any(isinstance(size, torch.SymInt) for size in sizes)


def _adaptive(is_mean: bool, rank: int, input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    """The exporter fixes the windows. As a mask for each axis, they follow the input's size."""
    wanted = per_axis(output_size, rank)
    if return_indices or not _is_free((*input.shape[-rank:], *wanted)):
        return NotImplemented
    if all(isinstance(size, int) and size == 1 for size in wanted):
        return (input.mean if is_mean else input.amax)(list(range(-rank, 0)), keepdim=True)
    for axis, count in ((axis, count) for axis, count in enumerate(wanted, -rank) if count is not None):
        places, windows, size = torch.arange(input.shape[axis])[:, None], torch.arange(count), input.shape[axis]
        is_inside, rows = (
            ((places + 1) * count > windows * size) & (places * count < (windows + 1) * size),
            input.movedim(axis, -1),
        )
        if is_mean:
            input = (rows @ (is_inside / is_inside.sum(0)).to(input.dtype)).movedim(-1, axis)
        else:
            input = rows[..., None].masked_fill(~is_inside, -math.inf).amax(-2).movedim(-1, axis)
    return input.contiguous()


def _whole_pool(is_mean: bool, rank: int, input: Tensor, kernel_size: Any, padding: Any) -> Any:
    """A global pool, written with the input's size as its window."""
    window = per_axis(kernel_size, rank)
    if not _is_free(window) or any(per_axis(padding, rank)):
        return NotImplemented
    is_whole = all(statically_known_true(own == size) for own, size in zip(window, input.shape[-rank:], strict=True))
    return _adaptive(is_mean, rank, input, 1) if is_whole else NotImplemented


def _max_pool(
    rank: int, input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, *_: Any, **__: Any
) -> Any:
    return _whole_pool(False, rank, input, kernel_size, padding)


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
        return NotImplemented
    mean = _whole_pool(True, rank, input, kernel_size, padding)
    if not divisor_override:
        return mean
    mean = getattr(F, f"avg_pool{rank}d")(input, kernel_size, stride, padding) if mean is NotImplemented else mean
    return mean * math.prod(per_axis(kernel_size, rank)) / divisor_override


for _rank, (_name, _pool) in itertools.product((1, 2, 3), {"avg": _avg_pool, "max": _max_pool}.items()):
    form_of(getattr(F, f"adaptive_{_name}_pool{_rank}d"))(functools.partial(_adaptive, _name == "avg", _rank))
    form_of(getattr(F, f"{_name}_pool{_rank}d"))(functools.partial(_pool, _rank))


@form_of(F.interpolate)
def area(input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **_: Any) -> Any:
    if mode != "area":
        return NotImplemented
    if size is None:
        factors = zip(input.shape[2:], per_axis(scale_factor, input.dim() - 2), strict=True)
        size = [torch.sym_int(length * factor) for length, factor in factors]
    return _adaptive(True, input.dim() - 2, input, size)
