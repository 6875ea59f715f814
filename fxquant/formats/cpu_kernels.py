"""Loops that Numba compiles on first use. Each reads its input once.

Numba widens integers to 64 bits, which halves the vector width; the casts to `int32` undo that.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch
from numpy import float32, int32
from torch import Tensor

_PER_THREAD = 1 << 20  # Fewer values do not pay for a thread.
_BLOCK = 2048  # A block stays in the first cache between two loops, and its float32 sum loses little.
_HALF_PATTERNS = 1 << 16

_kernel: Any = numba.njit(nogil=True, error_model="numpy")
_summing_kernel: Any = numba.njit(nogil=True, error_model="numpy", fastmath={"reassoc"})


def _in_parallel(kernel: Callable[..., Any], tensors: list[Tensor], *constants: Any) -> list[Any]:
    """Plain threads, as many as torch uses: Numba's own pool would change torch's OpenMP settings."""
    threads = min(torch.get_num_threads(), tensors[0].numel() // _PER_THREAD)
    arrays = [x.detach().numpy().reshape(-1) for x in tensors]
    if threads <= 1:
        return [kernel(*arrays, *constants)]
    own, *others = zip(*(np.array_split(array, threads) for array in arrays), strict=True)
    with ThreadPoolExecutor(threads - 1) as pool:
        futures = [pool.submit(kernel, *share, *constants) for share in others]
        return [kernel(*own, *constants), *(future.result() for future in futures)]


@_kernel
def _round(x: Any, y: Any, scale: Any, low: Any, high: Any) -> None:
    for i in range(len(x)):
        steps = x[i] / scale
        steps = low if steps < low else steps  # Comparisons let NaN through.
        y[i] = np.rint(high if steps > high else steps) * scale


@_summing_kernel
def _round_backward(x: Any, gradient: Any, inside: Any, scale: Any, low: Any, high: Any) -> tuple[float, float]:
    for_scale, outside = 0.0, 0.0
    for start in range(0, len(x), _BLOCK):
        values, given, passed = x[start : start + _BLOCK], gradient[start:], inside[start:]
        block_scale, block_outside = float32(0), float32(0)
        for i in range(len(values)):
            steps, incoming = values[i] / scale, given[i]
            is_inside = (steps >= low - float32(0.5)) & (steps <= high + float32(0.5))
            kept = incoming if is_inside else float32(0)
            passed[i] = kept
            block_scale += (np.rint(min(max(steps, low), high)) - (steps if is_inside else float32(0))) * incoming
            block_outside += float32(0) if is_inside else incoming
        for_scale += float(block_scale)
        outside += float(block_outside)
    return for_scale, outside


def _numbers(*scalars: Tensor) -> list[np.float32]:
    return [float32(x.item()) for x in scalars]


def _in_memory_order(result: Tensor, *inputs: Tensor) -> list[Tensor]:
    """The inputs and then the result, all contiguous, with their axes in the order of the result's memory."""
    order = sorted(range(result.dim()), key=result.stride, reverse=True)  # `dim_order` takes longer than the kernel.
    return [*(x.permute(order).contiguous() for x in inputs), result.permute(order)]


def fake_quantize(x: Tensor, scale: Tensor, low: Tensor, high: Tensor) -> Tensor:
    y = torch.empty_like(x)
    _in_parallel(_round, _in_memory_order(y, x), *_numbers(scale, low, high))
    return y


def fake_quantize_backward(
    x: Tensor, gradient: Tensor, scale: Tensor, low: Tensor, high: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `x` and of the scale, and the sum of the gradient outside the range."""
    inside = torch.empty_like(x)
    sums = _in_parallel(_round_backward, _in_memory_order(inside, x, gradient), *_numbers(scale, low, high))
    for_scale, outside = scale.new_tensor(sums).sum(0)
    return inside, for_scale, outside


@_kernel
def _cast(x: Any, y: Any, scale: Any, table: Any, is_hybrid: bool) -> int:
    """Look each code up in `Float8Format.table`, and return the bits of the largest magnitude.

    As integers, magnitudes keep their order, with NaN above Inf.
    """
    largest = int32(0)
    keys = np.empty(_BLOCK, np.uint16)
    for start in range(0, len(x), _BLOCK):
        values, codes = x[start : start + _BLOCK], y[start:]
        for i in range(len(values)):
            largest = max(largest, int32(float32(values[i]).view(int32) & 0x7FFFFFFF))
            bits = float32(values[i] * scale).view(int32)
            if is_hybrid:  # This is the comparison of `HiFloat8Format.encode`, on exponents with their bias of 127.
                exponent = int32(bits & 0x7F800000)
                is_near = (exponent >= int32(120 << 23)) & (exponent <= int32(134 << 23))
                cut = int32(bits >> 7) if is_near else int32(bits >> 8)
                cut = int32(bits >> 9) if exponent < int32(112 << 23) else cut
                cut = int32(bits >> 10 | 0x2000) if exponent == int32(104 << 23) else cut
                flag = int32(cut & 0x3FFF) >= int32(bits & 0x3FFF)
            else:
                flag = int32(bits & 0x7FFFF) != 0
            is_nan = int32(bits & 0x7FFFFFFF) > int32(0x7F800000)
            keys[i] = int32(0) if is_nan else int32(int32(bits >> 18) & 0x3FFE | int32(flag))
        for i in range(len(values)):  # The lookup has its own loop, so that the loop above is vectorized.
            codes[i] = table[keys[i]]
    return int(largest)


@_kernel
def _cast_halves(x: Any, y: Any, table: Any) -> int:
    largest = np.uint16(0)
    for start in range(0, len(x), _BLOCK):
        values, codes = x[start : start + _BLOCK], y[start:]
        for i in range(len(values)):
            largest = max(largest, np.uint16(values[i] & 0x7FFF))
        for i in range(len(values)):
            codes[i] = table[values[i]]
    return int(largest)


def quant_max(x: Tensor, scale: Tensor, table: Tensor, is_hybrid: bool, y: Tensor) -> Tensor:
    """Fill the bytes `y` from a contiguous `x`, and return its largest magnitude."""
    if x.dtype == torch.float32 or x.numel() < _HALF_PATTERNS:
        largest = max(_in_parallel(_cast, [x.float(), y], *_numbers(scale), table.numpy(), is_hybrid))
        return torch.tensor([largest], dtype=torch.int32).view(torch.float32).to(x.dtype)
    # There are few 16-bit patterns, so each is cast once.
    patterns = torch.arange(_HALF_PATTERNS).to(torch.uint16).view(x.dtype)
    codes = torch.empty(_HALF_PATTERNS, dtype=torch.uint8)
    quant_max(patterns.float(), scale, table, is_hybrid, codes)
    largest = max(_in_parallel(_cast_halves, [x.view(torch.uint16), y], codes.numpy()))
    return torch.tensor([largest], dtype=torch.int16).view(x.dtype)
