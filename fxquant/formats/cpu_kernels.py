"""Loops that Numba compiles on first use. Each reads its input once.

Numba widens integers to 64 bits, which halves the vector width; the casts to `int32` undo that.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numba.extending
import numpy as np
import torch
from llvmlite import ir  # type: ignore[import-untyped]
from numpy import float32, int32, uint8, uint16, uint64
from torch import Tensor

_PER_THREAD = 1 << 20  # Fewer values do not pay for a thread.
_BLOCK = 2048  # A block stays in the first cache between two loops, and its float32 sum loses little.
_HALF_PATTERNS = 1 << 16
_FRACTION_BITS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}
_CACHE_LINE = 64
_STRIP = 128  # The cast asks for memory in strips of so many values, which is too few to fill the queue of requests.
_BYTES_AHEAD = 2048  # The CPU's own prefetcher stops at the end of each page.

_intrinsic: Any = numba.extending.intrinsic
_kernel: Any = numba.njit(nogil=True, error_model="numpy")
_summing_kernel: Any = numba.njit(nogil=True, error_model="numpy", fastmath={"reassoc"})


@_intrinsic
def _pointer(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(address), generate


@_intrinsic
def _prefetch(_: Any, pointer: Any) -> Any:
    """Ask for a cache line that will be read soon. Any address is allowed."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        for_reading, into_first_cache, as_data = (ir.Constant(ir.IntType(32), option) for option in (0, 3, 1))
        operands = [args[0], for_reading, into_first_cache, as_data]
        function_type = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        builder.call(builder.module.declare_intrinsic("llvm.prefetch", [args[0].type], function_type), operands)

    return numba.types.void(pointer), generate


def _in_parallel(kernel: Callable[..., Any], tensors: list[Tensor], *constants: Any) -> list[Any]:
    """Call `kernel(count, *addresses, *constants)` on shares of tensors that lie alike in dense memory.

    A NumPy view would take longer than a small kernel, and its tensor could never be resized again.
    The threads are plain ones, as many as torch uses: Numba's own pool would change torch's OpenMP settings.
    """
    count = tensors[0].numel()
    threads = 1 if count < 2 * _PER_THREAD else min(torch.get_num_threads(), count // _PER_THREAD)
    if threads == 1:
        return [kernel(count, *map(Tensor.data_ptr, tensors), *constants)]
    size = -(-count // threads)
    own, *others = (
        (min(size, count - start), *(x.data_ptr() + start * x.element_size() for x in tensors))
        for start in range(0, count, size)
    )
    with ThreadPoolExecutor(threads - 1) as pool:
        futures = [pool.submit(kernel, *share, *constants) for share in others]
        return [kernel(*own, *constants), *(future.result() for future in futures)]


def _laid_out_like(result: Tensor, x: Tensor) -> Tensor:
    """`x` in memory of the layout of `result`. torch may also keep a negation, or a tensor of zeros, as a mere flag."""
    is_alike = (x.is_contiguous() and result.is_contiguous()) or x.stride() == result.stride()
    if is_alike and x.data_ptr() and not x.is_neg():
        return x
    return torch.empty_like(result, dtype=x.dtype).copy_(x)


@_kernel
def _round(count: int, x_address: int, y_address: int, scale: Any, low: Any, high: Any) -> None:
    x, y = numba.carray(_pointer(x_address), count, float32), numba.carray(_pointer(y_address), count, float32)
    scale, low, high = float32(scale), float32(low), float32(high)
    for i in range(count):
        steps = x[i] / scale
        steps = low if steps < low else steps  # Comparisons let NaN through.
        y[i] = np.rint(high if steps > high else steps) * scale


@_summing_kernel
def _round_backward(
    count: int, x_address: int, gradient_address: int, inside_address: int, scale: Any, low: Any, high: Any
) -> tuple[float, float]:
    x = numba.carray(_pointer(x_address), count, float32)
    gradient = numba.carray(_pointer(gradient_address), count, float32)
    inside = numba.carray(_pointer(inside_address), count, float32)
    scale, low, high = float32(scale), float32(low), float32(high)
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


def _numbers(scale: Tensor, zero_point: Tensor, lowest: float, highest: float) -> tuple[float, float, float]:
    """The scale, and the ends of the grid in steps from zero."""
    offset = zero_point.item()
    return scale.item(), lowest - offset, highest - offset


def round_within(scale: float, low: float, high: float, x: Tensor) -> Tensor:
    """The nearest multiples of `scale`, from `low` to `high` times that."""
    y, count, address = torch.empty_like(x), x.numel(), x.data_ptr()
    if count < _PER_THREAD and address and x.is_contiguous() and not x.is_neg():
        _round(count, address, y.data_ptr(), scale, low, high)  # The helpers below take longer than a small tensor.
    else:
        _in_parallel(_round, [_laid_out_like(y, x), y], scale, low, high)
    return y


def fake_quantize(x: Tensor, scale: Tensor, zero_point: Tensor, lowest: float, highest: float) -> Tensor:
    return round_within(*_numbers(scale, zero_point, lowest, highest), x)


def fake_quantize_backward(
    x: Tensor, gradient: Tensor, scale: Tensor, zero_point: Tensor, lowest: float, highest: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `x`, of the scale and of the zero point."""
    inside = torch.empty_like(x)
    tensors = [_laid_out_like(inside, x), _laid_out_like(inside, gradient), inside]
    numbers = _numbers(scale, zero_point, lowest, highest)
    for_scale, outside = map(sum, zip(*_in_parallel(_round_backward, tensors, *numbers), strict=True))
    return inside, scale.new_full((), for_scale), scale.new_full((), -outside * numbers[0])


@functools.cache
def _encoder(dtype: torch.dtype) -> Any:
    """As `_cast`, for a format that is laid out like a float32. Arithmetic is vectorized, and a lookup is not.

    Adding a power of two whose last bit is one step of the format rounds a value, and leaves its steps in the low bits.
    Each format has a kernel of its own, because Numba would shift by a variable in 64 bits.
    """
    dropped_bits = 23 - _FRACTION_BITS[dtype]
    least_normal, highest = (float32(value).view(int32) for value in (torch.finfo(dtype).tiny, torch.finfo(dtype).max))
    # The low byte takes off the exponent of the least normal value. It is even, so that ties still go to even.
    to_adder = int32(dropped_bits << 23 | -(int(least_normal) >> dropped_bits) & 0xFF)

    def encode(count: int, x_address: int, y_address: int, scale: Any) -> int:
        x, y = numba.carray(_pointer(x_address), count, float32), numba.carray(_pointer(y_address), count, uint8)
        scale, largest = float32(scale), int32(0)
        for start in range(0, count, _STRIP):
            for line in range(0, 4 * _STRIP, _CACHE_LINE):
                _prefetch(_pointer(x_address + 4 * start + _BYTES_AHEAD + line))
            for i in range(uint64(start), uint64(min(start + _STRIP, count))):  # A signed index would be checked.
                largest = max(largest, int32(float32(x[i]).view(int32) & 0x7FFFFFFF))
                product = float32(x[i] * scale)
                bits = float32(product if product == product else float32(0)).view(int32)
                magnitude = min(int32(bits & 0x7FFFFFFF), highest)
                exponent = max(int32(magnitude & 0x7F800000), least_normal)
                rounded = float32(int32(magnitude).view(float32) + int32(exponent + to_adder).view(float32))
                y[i] = int32(rounded.view(int32) + int32(exponent >> dropped_bits)) | int32(bits >> 24) & 0x80
        return int(largest)

    return _kernel(encode)


@_kernel
def _cast(count: int, x_address: int, y_address: int, scale: Any, table: Any, is_hybrid: bool) -> int:
    """Look each code up in `Float8Format.table`, and return the bits of the largest magnitude.

    As integers, magnitudes keep their order, with NaN above Inf.
    """
    x, y = numba.carray(_pointer(x_address), count, float32), numba.carray(_pointer(y_address), count, uint8)
    scale, largest = float32(scale), int32(0)
    keys = np.empty(_BLOCK, uint16)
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
def _cast_halves(count: int, x_address: int, y_address: int, table: Any) -> int:
    x, y = numba.carray(_pointer(x_address), count, uint16), numba.carray(_pointer(y_address), count, uint8)
    largest = uint16(0)
    for start in range(0, len(x), _BLOCK):
        values, codes = x[start : start + _BLOCK], y[start:]
        for i in range(len(values)):
            largest = max(largest, uint16(values[i] & 0x7FFF))
        for i in range(len(values)):
            codes[i] = table[values[i]]
    return int(largest)


def quant_max(x: Tensor, scale: Tensor, table: Tensor, is_hybrid: bool, y: Tensor) -> Tensor:
    """Fill a contiguous `y`, which has the format's type, from `x`, and return the largest magnitude in `x`."""
    if x.dtype == torch.float32 or x.numel() < _HALF_PATTERNS:
        tensors = [_laid_out_like(y, x.float()), y]
        if y.dtype in _FRACTION_BITS:
            largest = max(_in_parallel(_encoder(y.dtype), tensors, scale.item()))
        else:
            largest = max(_in_parallel(_cast, tensors, scale.item(), table.numpy(), is_hybrid))
        return torch.tensor([largest], dtype=torch.int32).view(torch.float32).to(x.dtype)
    # There are few 16-bit patterns, so each is cast once.
    patterns = torch.arange(_HALF_PATTERNS).to(torch.uint16).view(x.dtype)
    codes = torch.empty(_HALF_PATTERNS, dtype=y.dtype)
    quant_max(patterns.float(), scale, table, is_hybrid, codes)
    largest = max(_in_parallel(_cast_halves, [_laid_out_like(y, x), y], codes.view(torch.uint8).numpy()))
    return torch.tensor([largest], dtype=torch.int16).view(x.dtype)
