"""The Triton kernel of `quant_max`. It looks codes up in the same table as the CPU kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096  # Each block writes one maximum, so larger blocks leave less to reduce, and need more registers.


@triton.jit
def _cast(
    x: tl.tensor,
    y: tl.tensor,
    largest: tl.tensor,
    scale: tl.tensor,
    table: tl.tensor,
    count: tl.int64,  # Triton would read `int` as 32 bits.
    IS_HYBRID: tl.constexpr,
    IS_BFLOAT16: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    offsets = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    values = tl.load(x + offsets, inside, other=0)
    values = (values.to(tl.int32) << 16).to(tl.float32, bitcast=True) if IS_BFLOAT16 else values.to(tl.float32)
    tl.store(largest + block, tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF))
    bits = (values * tl.load(scale)).to(tl.int32, bitcast=True)
    if IS_HYBRID:
        exponent = bits >> 23 & 0xFF
        cut = bits >> tl.where(exponent < 112, 9, tl.where((exponent >= 120) & (exponent <= 134), 7, 8))
        flag = (tl.where(exponent == 104, bits >> 10 | 0x2000, cut) & 0x3FFF) >= (bits & 0x3FFF)
    else:
        flag = (bits & 0x7FFFF) != 0
    keys = tl.where((bits & 0x7FFFFFFF) > 0x7F800000, 0, bits >> 18 & 0x3FFE | flag.to(tl.int32))
    tl.store(y + offsets, tl.load(table + keys), inside)


def quant_max(x: Tensor, scale: Tensor, table: Tensor, is_hybrid: bool, y: Tensor) -> Tensor:
    """Fill the bytes `y` from a contiguous `x`, and return its largest magnitude."""
    blocks = triton.cdiv(x.numel(), _BLOCK)
    is_bfloat16 = x.dtype == torch.bfloat16
    largest = x.new_empty(blocks, dtype=torch.int32)  # As integers, magnitudes keep their order, with NaN on top.
    source = x.view(torch.int16) if is_bfloat16 else x
    with torch.cuda.device_of(x):
        _cast[(blocks,)](source, y, largest, scale, table, x.numel(), is_hybrid, is_bfloat16, _BLOCK)
    return largest.amax(0, keepdim=True).view(torch.float32).to(x.dtype)
