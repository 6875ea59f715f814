"""The Triton kernels: `quant_max`, fake quantization, and rounding with error feedback.

Each does in one launch what takes plain torch many. On a GPU, launches and passes over memory are most of the time.
"""

import warnings

import torch
import triton
import triton.language as tl
from torch import Tensor

from fxquant.errors import summary

_BLOCK = 4096  # Each block writes one maximum, so larger blocks leave less to reduce, and need more registers.
_ROUNDING_BLOCK = 2048  # The backward pass holds several values for each of a block's, so its blocks are smaller.
_PANEL = 64  # So many inputs are rounded in one launch. Their weights stay in registers.
_ROWS = 4  # One warp rounds so many rows of a panel. The inputs come one by one, so few rows mean a short wait.


def can_compile() -> bool:
    """Whether a kernel runs here. Triton needs a C compiler, Python's headers and a GPU that it knows."""
    try:
        one = torch.ones((), device="cuda", dtype=torch.float32)
        fake_quantize(one, one, one, 0, 1)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton has no one class for these failures.
        warnings.warn(
            f"Triton cannot compile here, so CUDA runs slower, in plain torch: {summary(error)}", stacklevel=2
        )
        return False
    return True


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
    """Fill `y` from a contiguous `x`, and return its largest magnitude. The CPU kernel has the same table."""
    y = y.view(torch.uint8)
    blocks = triton.cdiv(x.numel(), _BLOCK)
    is_bfloat16 = x.dtype == torch.bfloat16
    largest = x.new_empty(blocks, dtype=torch.int32)  # As integers, magnitudes keep their order, with NaN on top.
    source = x.view(torch.int16) if is_bfloat16 else x
    with torch.cuda.device_of(x):
        _cast[(blocks,)](source, y, largest, scale, table, x.numel(), is_hybrid, is_bfloat16, _BLOCK)
    return largest.amax(0, keepdim=True).view(torch.float32).to(x.dtype)


@triton.jit
def _clamped(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Unlike `tl.clamp`, this keeps NaN."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def _nearest(x: tl.tensor) -> tl.tensor:
    """Ties go to even. From 2²³ on, float32 holds only integers, so adding 2²³ rounds."""
    size = tl.abs(x)
    size = tl.where(size < 8388608.0, (size + 8388608.0) - 8388608.0, size)
    return tl.where(x < 0, -size, size)


@triton.jit
def _round(
    x: tl.tensor,
    y: tl.tensor,
    scale: tl.tensor,
    zero_point: tl.tensor,
    lowest: float,
    highest: float,
    count: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    exists = offsets < count
    step, zero = tl.load(scale), tl.load(zero_point)
    steps = tl.div_rn(tl.load(x + offsets, exists, other=0).to(tl.float32), step)  # Plain `/` is approximate.
    tl.store(y + offsets, _nearest(_clamped(steps, lowest - zero, highest - zero)) * step, exists)


@triton.jit
def _round_backward(
    x: tl.tensor,
    gradient: tl.tensor,
    for_x: tl.tensor,
    sums: tl.tensor,
    scale: tl.tensor,
    zero_point: tl.tensor,
    lowest: float,
    highest: float,
    count: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    offsets = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    exists = offsets < count
    step, zero = tl.load(scale), tl.load(zero_point)
    low, high = lowest - zero, highest - zero
    steps = tl.div_rn(tl.load(x + offsets, exists, other=0).to(tl.float32), step)
    gradients = tl.load(gradient + offsets, exists, other=0).to(tl.float32)
    is_inside = (steps >= low - 0.5) & (steps <= high + 0.5)
    codes = _nearest(_clamped(steps, low, high))
    tl.store(for_x + offsets, tl.where(is_inside, gradients, 0.0), exists)
    tl.store(sums + block, tl.sum(tl.where(is_inside, codes - steps, codes) * gradients))
    tl.store(sums + tl.num_programs(0) + block, tl.sum(tl.where(is_inside, 0.0, gradients)) * -step)


def _laid_out_like(result: Tensor, x: Tensor) -> Tensor:
    """`x` with the strides of `result`, which has no gaps. A kernel can then read both in the order of memory."""
    return x if x.stride() == result.stride() else torch.empty_like(result, dtype=x.dtype).copy_(x)


def fake_quantize(x: Tensor, scale: Tensor, zero_point: Tensor, lowest: float, highest: float) -> Tensor:
    """Round to an integer grid with one scale, and back. No number is read on the host, so nothing waits."""
    y = torch.empty_like(x)
    blocks = triton.cdiv(x.numel(), _ROUNDING_BLOCK)
    grid = scale, zero_point, float(lowest), float(highest)
    with torch.cuda.device_of(x):
        _round[(blocks,)](_laid_out_like(y, x), y, *grid, x.numel(), _ROUNDING_BLOCK)
    return y


def fake_quantize_backward(
    x: Tensor, gradient: Tensor, scale: Tensor, zero_point: Tensor, lowest: float, highest: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `x`, the scale and the zero point."""
    for_x = torch.empty_like(x)
    blocks = triton.cdiv(x.numel(), _ROUNDING_BLOCK)
    sums = scale.new_empty(2, blocks)  # Atomic adds would save a launch, but their order differs from run to run.
    inputs = _laid_out_like(for_x, x), _laid_out_like(for_x, gradient)
    grid = scale, zero_point, float(lowest), float(highest)
    with torch.cuda.device_of(x):
        _round_backward[(blocks,)](*inputs, for_x, sums, *grid, x.numel(), _ROUNDING_BLOCK)
    for_scale, for_zero_point = sums.sum(1).unbind()
    return for_x, for_scale, for_zero_point


@triton.jit
def _line(tile: tl.tensor, is_chosen: tl.tensor) -> tl.tensor:
    """The one chosen line of a tile. Triton cannot index a tile by a variable."""
    return tl.sum(tl.where(is_chosen, tile, 0.0), 0)


@triton.jit(do_not_specialize=["start", "width", "rows", "grid_lines"])  # Each new kind of number would compile again.
def _round_panel(
    aims: tl.tensor,
    errors: tl.tensor,
    codes: tl.tensor,
    links: tl.tensor,
    grids: tl.tensor,
    partners: tl.tensor,
    most: float,
    start: int,
    width: int,
    rows: int,
    grid_lines: int,
    PANEL: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    programs_per_group = tl.cdiv(rows, ROWS)
    group = (tl.program_id(0) // programs_per_group).to(tl.int64)
    row = tl.program_id(0) % programs_per_group * ROWS + tl.arange(0, ROWS)
    is_row = row < rows
    inputs = start + tl.arange(0, PANEL)[:, None]
    places = (group * width + inputs) * rows + row[None, :]
    exists = (inputs < width) & is_row[None, :]
    panel_aims = tl.load(aims + places, exists, other=0)
    weights = tl.load(errors + places, exists, other=0)
    panel_errors = tl.zeros_like(weights)
    panel_codes = tl.zeros_like(weights)
    for current in range(start, tl.minimum(start + PANEL, width)):
        is_current = inputs == current
        grid = grids + ((group * grid_lines + current % grid_lines) * rows + row) * 3
        scale = tl.load(grid, is_row, other=1)
        steps = tl.div_rn(_line(panel_aims, is_current), scale)
        partner = tl.load(partners + current)
        if partner < current:  # The other code of the pair is fixed already, in this panel or an earlier one.
            fixed = tl.load(codes + (group * width + partner) * rows + row, is_row & (partner < start), other=0)
            fixed += _line(panel_codes, inputs == partner)
            steps = _clamped(steps + fixed, -most, most) - fixed
        code = _nearest(_clamped(steps, tl.load(grid + 1, is_row, other=0), tl.load(grid + 2, is_row, other=0)))
        error = _line(weights, is_current) - code * scale
        panel_codes = tl.where(is_current, code[None, :], panel_codes)
        panel_errors = tl.where(is_current, error[None, :], panel_errors)
        panel_aims += (
            tl.load(links + (group * width + current) * width + inputs, inputs < width, other=0) * error[None, :]
        )
    tl.store(codes + places, panel_codes, exists)
    tl.store(errors + places, panel_errors, exists)


def round_with_feedback(
    aims: Tensor, weights: Tensor, links: Tensor, grids: tuple[Tensor, ...], partners: Tensor, most: float
) -> tuple[Tensor, Tensor]:
    """As `round_with_feedback` in `algorithms/feedback.py`, for a grid of integers."""
    groups, width, rows = aims.shape
    aims, errors = (x.clone(memory_format=torch.contiguous_format) for x in (aims, weights))
    codes, links = torch.empty_like(aims), links.contiguous()
    lines = max(x.shape[1] for x in grids)
    packed = torch.stack([x.expand(groups, lines, rows) for x in grids], -1).contiguous()
    launch = _round_panel[(groups * triton.cdiv(rows, _ROWS),)]
    with torch.cuda.device_of(aims):
        for start in range(0, width, _PANEL):
            sizes = start, width, rows, lines, _PANEL, _ROWS
            launch(aims, errors, codes, links, packed, partners, float(most), *sizes, num_warps=1)
            stop = start + _PANEL
            if stop < width:
                aims[:, stop:].baddbmm_(links[:, start:stop, stop:].mT, errors[:, start:stop])
    return codes, errors
