"""Decompositions of the functions whose ONNX operators TensorRT's parser rejects."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.export.onnx.decompositions import OnnxDecompositions
from fxquant.targets.windows import ceil_padding, per_axis

_LONGEST_TRANSFORM = 2048  # Its matrices have 2 * n * n entries, and a longer one would outweigh most models.


class TensorRtDecompositions(OnnxDecompositions):
    def __init__(self) -> None:
        super().__init__()
        for rank in (1, 2, 3):
            pool = getattr(F, f"max_pool{rank}d")
            self.table[pool] = functools.partial(_max_pool, rank, self.table[pool])
        self.table |= {
            F.fold: _fold,
            torch.index_add: _index_add,
            Tensor.index_add: _index_add,
            Tensor.index_add_: lambda x, *args, **kwargs: x.copy_(_index_add(x, *args, **kwargs)),
            torch.index_put: _index_put,
            Tensor.index_put: _index_put,
            Tensor.index_put_: _index_put_in_place,
        }
        for kind in ("fft", "ifft", "rfft", "irfft"):
            self.table[getattr(torch.fft, kind)] = functools.partial(_transform_along_one, kind)
            self.table[getattr(torch.fft, f"{kind}2")] = functools.partial(_transform, kind, (-2, -1))
            self.table[getattr(torch.fft, f"{kind}n")] = functools.partial(_transform, kind, None)


def _max_pool(
    rank: int,
    undilated: Callable[..., Any],
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Along each axis in turn, a dilated pool is the maximum of a few shifted slices."""
    if set(per_axis(dilation, rank)) == {1} or return_indices:
        return undilated(input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)
    settings = (per_axis(each, rank) for each in (kernel_size, stride or kernel_size, padding, dilation))
    x = input
    for axis, size, step, before, gap in zip(range(-rank, 0), *settings, strict=True):
        reach = (size - 1) * gap
        after = ceil_padding(before, reach + 1, step) if ceil_mode else before
        if before or after:
            x = F.pad(x, [0, 0] * (-1 - axis) + [before, after], value=-math.inf)
        later_axes = (slice(None),) * (-1 - axis)
        shifted = [x[..., slice(start, start - reach or None, step), *later_axes] for start in range(0, reach + 1, gap)]
        x = functools.reduce(torch.maximum, shifted)
    return x


def _fold(
    input: Tensor, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Any:
    """A transposed conv, each of whose filters puts one value of a patch in its place."""
    sizes, kernel, dilation, padding, stride = (
        per_axis(each, 2) for each in (output_size, kernel_size, dilation, padding, stride)
    )
    # How far the window can move along each axis.
    free = [
        size + 2 * pad - gap * (k - 1) - 1 for size, pad, gap, k in zip(sizes, padding, dilation, kernel, strict=True)
    ]
    count = math.prod(kernel)
    patches = input.reshape(-1, count, *(room // step + 1 for room, step in zip(free, stride, strict=True)))
    filters = torch.eye(count, dtype=input.dtype).reshape(count, 1, *kernel)
    planes = F.conv_transpose2d(patches, filters, stride=stride, dilation=dilation)
    # No window reaches the last few positions, unless the stride divides what is free.
    rows, columns = padding
    planes = F.pad(planes, (0, stride[1] - 1, 0, stride[0] - 1))
    planes = planes[..., rows : rows + sizes[0], columns : columns + sizes[1]]
    return planes.reshape(*input.shape[:-2], input.shape[-2] // count, *sizes)


def _index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    """ScatterElements takes a reduction, and ScatterND does not."""
    spread = index.long().reshape(-1, *[1] * (input.dim() - 1 - dim % input.dim())).expand_as(source)
    return input.scatter_add(dim, spread, source if alpha == 1 else source * alpha)


def _index_put(input: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False) -> Any:
    """The indexed axes become one axis of rows."""
    if not accumulate or not all(isinstance(each, Tensor) and each.dtype != torch.bool for each in indices):
        return NotImplemented
    rows: Any = 0
    for index, size in zip(indices, input.shape, strict=False):
        rows = rows * size + index % size
    row_shape = input.shape[len(indices) :]
    source = values.expand(*rows.shape, *row_shape).reshape(-1, *row_shape)
    return _index_add(input.flatten(0, len(indices) - 1), 0, rows.flatten(), source).reshape(input.shape)


def _index_put_in_place(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    result = _index_put(x, *args, **kwargs)
    return result if result is NotImplemented else x.copy_(result)


def _transform_along_one(kind: str, input: Tensor, n: Any = None, dim: int = -1, norm: str | None = None) -> Any:
    return _transform(kind, None, input, None if n is None else [n], [dim], norm)


def _transform(kind: str, usual_axes: Any, input: Tensor, s: Any = None, dim: Any = None, norm: Any = None) -> Any:
    """A Fourier transform of a fixed length is a product with a matrix, along each axis in turn."""
    axes = dim if dim is not None else usual_axes or range(-len(s or input.shape), 0)
    axes = [axis % input.dim() for axis in ([axes] if isinstance(axes, int) else axes)]
    lengths = [input.shape[axis] for axis in axes]
    if not all(isinstance(size, int) for size in (*lengths, *(s or ()))):
        return NotImplemented
    if kind == "irfft":
        lengths[-1] = 2 * (lengths[-1] - 1)
    if s is not None:
        lengths = [own if given == -1 else given for own, given in zip(lengths, s, strict=True)]
    if max(lengths) > _LONGEST_TRANSFORM:
        return NotImplemented

    # Only the last axis is the real one. It comes first on the way to the spectrum, and last on the way back.
    is_inverse = kind.startswith("i")
    steps = [("ifft" if is_inverse else "fft", *each) for each in zip(axes[:-1], lengths[:-1], strict=True)]
    steps.insert(len(steps) if is_inverse else 0, (kind, axes[-1], lengths[-1]))
    parts = torch.view_as_real(input) if input.is_complex() else input.float()[..., None]
    for step, axis, length in steps:
        rows = parts.movedim(axis, -2)
        matrix = _matrix(step, length, rows.shape[-2], norm)[:, : rows.shape[-1]]
        parts = (rows.flatten(-2) @ matrix.flatten(0, 1).flatten(1)).unflatten(-1, matrix.shape[2:]).movedim(-2, axis)
    return parts[..., 0] if kind == "irfft" else torch.view_as_complex(parts.contiguous())


def _matrix(kind: str, length: int, inputs: int, norm: str | None) -> Tensor:
    """`[inputs, 2, outputs, 2]`, for the real and imaginary parts of both sides. A real result has only one."""
    is_inverse = kind.startswith("i")
    bins = length // 2 + 1
    places = torch.arange(inputs)[:, None]
    angles = (places * torch.arange(bins if kind == "rfft" else length) % length) * (2 * math.pi / length)
    cosines, sines = angles.cos(), angles.sin() * (1.0 if is_inverse else -1.0)
    matrix = torch.stack([torch.stack([cosines, sines], -1), torch.stack([-sines, cosines], -1)], 1)
    weights = (places < (bins if kind == "irfft" else length)).float()  # A longer input is cut short.
    if kind == "irfft":  # Each bin but the first and the middle one also stands for its mirror image.
        weights = weights * (1 + (2 * places % length != 0).float())
        matrix = matrix[..., :1]
    is_divided = is_inverse != (norm == "forward")
    divisor = length**0.5 if norm == "ortho" else length if is_divided else 1
    return matrix * (weights / divisor)[..., None, None]
