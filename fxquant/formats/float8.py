"""The 8-bit floats, defined in plain PyTorch. Every cast saturates, and turns NaN into zero."""

import functools
import importlib.util
import math
from typing import Any

import torch
from torch import Tensor

from fxquant.errors import QuantMaxError
from fxquant.formats.format import Format
from fxquant.internals.torch import without_dispatch_modes

_PIECE = 1 << 22  # A strided tensor is copied this many values at a time, so that the copy takes little memory.
_KERNELS = {"cpu": ("numba", "cpu_kernels"), "cuda": ("triton", "gpu_kernels")}  # Each has a compiler and a module.


def _table_keys() -> tuple[Tensor, Tensor]:
    """For each entry of a kernel's table: the upper 13 bits of a float32, in their place, and a flag."""
    keys = torch.arange(1 << 14, dtype=torch.int32)
    return (keys >> 1) << 19, keys & 1


class Float8Format(Format):
    """An 8-bit float, such as `E4M3FN`, `E5M2` or `HIFLOAT8`. A cast saturates, and turns NaN into zero."""

    bits = 8
    round_modes: tuple[str, ...] = ("rint",)

    def __init__(self, name: str, dst_type: int, dtype: torch.dtype) -> None:
        self.name = name
        self.dst_type = dst_type
        self.dtype = dtype
        if dtype.is_floating_point:
            self.storage = dtype
            self.highest = torch.finfo(dtype).max

    @property
    def smallest(self) -> float:  # type: ignore[override]
        return torch.finfo(self.storage).tiny if self.storage else 1.0

    def encode(self, p: Tensor, round_mode: str) -> Tensor:
        """The bytes of float32 values. This is the reference that the kernels must equal."""
        return p.nan_to_num(0).clamp(self.lowest, self.highest).to(self.dtype).view(torch.uint8)

    def values(self) -> Tensor:
        """The value of each of the 256 codes."""
        return torch.arange(256, dtype=torch.uint8).view(self.dtype).float()

    def table(self, round_mode: str) -> Tensor:
        """The code for each sign, exponent and first four fraction bits, and then a flag: any later bit is set."""
        upper_bits, flags = _table_keys()
        return self.encode((upper_bits | flags).view(torch.float32), round_mode)

    def cast(self, x: Tensor, scale: Tensor, round_mode: str) -> tuple[Tensor, Tensor]:
        """The bytes of `x * scale` and the largest magnitude in `x`, from the device's kernel if it has one."""
        y = torch.empty(x.shape, dtype=torch.uint8, device=x.device)
        if not x.numel():
            return y, x.new_zeros(1)
        return y, self._cast_into(y, x.detach(), scale, round_mode)

    def _cast_into(self, y: Tensor, x: Tensor, scale: Tensor, round_mode: str) -> Tensor:
        if x.numel() > _PIECE and not x.is_contiguous():
            axis = next(axis for axis, size in enumerate(x.shape) if size > 1)
            size = max(1, _PIECE * x.shape[axis] // x.numel())
            pieces = zip(y.split(size, axis), x.split(size, axis), strict=True)
            return torch.stack([self._cast_into(*piece, scale, round_mode) for piece in pieces]).amax(0)
        if kernels := kernels_for(x.device.type):
            table = _table(self, round_mode, x.device)
            return kernels.quant_max(
                x.contiguous(), scale.to(x.device), table, round_mode == "hybrid", y.view(self.dtype)
            )
        y.copy_(self.encode(x.float() * scale.to(x.device), round_mode))
        return x.abs().max()[None]

    def nearest(self, x: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return self._nearest_without_kernel(x)
        in_memory_order = x.permute(x.dim_order())
        flat = in_memory_order.reshape(-1).float()
        codes, _ = self.cast(flat, flat.new_ones(1), self.round_modes[0])
        rounded = _values(self, x.device).index_select(0, codes.int()).view(in_memory_order.shape)
        in_memory_order.mul_(0).add_(rounded)  # The cast turns NaN into zero, and a student must not hide NaN.
        return x

    def _nearest_without_kernel(self, x: Tensor) -> Tensor:
        """`torch.export` can record only torch's own ops, and its tensors have no memory for a kernel to read."""
        with without_dispatch_modes():
            values = _values(self, x.device)
        codes = self.encode(x.detach().float(), self.round_modes[0])
        return x.mul_(0).add_(values[codes.long()])

    def __repr__(self) -> str:
        return self.name


# HiFloat8's exponents in the order of their codes. Each group lists its exponents, and their number of fraction bits.
_HIF8_GROUPS = (
    ((0, 1, -1, 2, 3, -2, -3), 3),
    ((*range(4, 8), *range(-4, -8, -1)), 2),
    ((*range(8, 16), *range(-8, -16, -1)), 1),
)
_HIF8_INFINITY = 0x6F
_HIF8_LOWEST_EXPONENT = -22


def _fraction_bits(exponents: Tensor) -> Tensor:
    sizes = exponents.abs()
    return (sizes <= 3).int() + (sizes <= 7).int() + (sizes <= 15).int()


class HiFloat8Format(Float8Format):
    """Huawei's tapered format: three fraction bits near one, and fewer the farther away."""

    highest = 32768.0
    peak = 15.0  # The part with three fraction bits ends here.
    round_modes = ("round", "hybrid")

    def values(self) -> Tensor:
        denormals = [2.0 ** (_HIF8_LOWEST_EXPONENT + step) for step in range(7)]
        magnitudes = [0.0, *denormals]
        for exponents, fraction_bits in _HIF8_GROUPS:
            steps = 2**fraction_bits
            magnitudes += [2.0**exponent * (1 + step / steps) for exponent in exponents for step in range(steps)]
        magnitudes[_HIF8_INFINITY] = math.inf
        negatives = [-value for value in magnitudes[1:]]
        return torch.tensor([*magnitudes, math.nan, *negatives], dtype=torch.float32)  # NaN has the code of -0.

    def encode(self, p: Tensor, round_mode: str, by_chance: Tensor | None = None) -> Tensor:
        """`by_chance` stands in for the comparison that the hybrid mode makes."""
        bits = p.nan_to_num(0).abs().view(torch.int32)
        exponents = (bits >> 23) - 127
        fraction = bits & 0x7FFFFF
        kept = _fraction_bits(exponents)
        dropped = 23 - kept
        is_below_lowest = exponents == _HIF8_LOWEST_EXPONENT - 1  # Its first dropped bit is the implicit one.
        goes_up = ((fraction >> (dropped - 1)) & 1).bool() | is_below_lowest
        if round_mode == "hybrid":
            # Away from one, rounding is stochastic: the first 14 dropped bits are compared with the last 14 bits.
            if by_chance is None:
                first_dropped = (fraction >> (dropped - 14)) & 0x3FFF
                first_dropped = torch.where(is_below_lowest, 0x2000 + (fraction >> 10), first_dropped)
                by_chance = first_dropped >= (fraction & 0x3FFF)
            goes_up = goes_up.where(kept == 3, by_chance)
        rounded = (((bits >> dropped) + goes_up) << dropped).view(torch.float32)
        rounded = rounded.where(rounded >= 2.0**_HIF8_LOWEST_EXPONENT, 0).clamp(max=self.highest)
        magnitudes, codes = self.values()[:128].to(p.device).sort()  # The codes are not in the order of their values.
        found = codes[torch.searchsorted(magnitudes, rounded.contiguous())]
        is_negative = (p < 0) & (found > 0)
        return torch.where(is_negative, found + 128, found).to(torch.uint8)

    def table(self, round_mode: str) -> Tensor:
        """In hybrid mode the flag is the outcome of that mode's comparison."""
        upper_bits, flags = _table_keys()
        return self.encode(upper_bits.view(torch.float32), round_mode, flags.bool())


HIFLOAT8 = HiFloat8Format("hif8", 34, torch.uint8)
"""HiFloat8, the 8-bit float of Ascend chips. Its precision tapers away from one, and a tensor holds it as uint8."""
E5M2 = Float8Format("fp8_e5m2", 35, torch.float8_e5m2)
"""FP8 with 5 exponent bits and 2 mantissa bits. Its largest value is 57,344."""
E4M3FN = Float8Format("fp8_e4m3", 36, torch.float8_e4m3fn)
"""FP8 with 4 exponent bits and 3 mantissa bits. Its largest value is 448."""
FLOAT8_FORMATS = {grid.name: grid for grid in (E4M3FN, E5M2, HIFLOAT8)}

_SPELLINGS = {
    HIFLOAT8: (34, "hif8", "hifloat8"),
    E5M2: (35, "fp8_e5m2", "e5m2", "float8_e5m2", torch.float8_e5m2),
    E4M3FN: (36, "fp8_e4m3", "e4m3", "e4m3fn", "float8_e4m3fn", torch.float8_e4m3fn),
}


def float8_format(dst_type: Any) -> Float8Format:
    key = dst_type.lower() if isinstance(dst_type, str) else dst_type
    if not isinstance(key, (float, Tensor)):  # 35.0 would compare equal to 35, and so would a tensor.
        for grid, spellings in _SPELLINGS.items():
            if key in (grid, *spellings):
                return grid
    raise QuantMaxError(f"unknown dst_type {dst_type!r}: choose 34 or 'hif8', 35 or 'fp8_e5m2', 36 or 'fp8_e4m3'")


def decode_float8(y: Tensor, dst_type: Any = None) -> Tensor:
    """The float32 values of the 8-bit floats that `quant_max` returned. They are still multiplied by its scale.

    Args:
        y: a tensor of one of torch's 8-bit floats, or of uint8.
        dst_type: the format of `y`, as for `quant_max`. By default `y.dtype` decides, and uint8 means HiFloat8.
    """
    if not isinstance(y, Tensor) or y.dtype not in (grid.dtype for grid in _SPELLINGS):
        raise QuantMaxError(f"y must be a tensor of uint8 or of an 8-bit float, not {getattr(y, 'dtype', type(y))}")
    if dst_type is not None:
        grid = float8_format(dst_type)
    elif y.dtype == torch.uint8:
        grid = HIFLOAT8
    else:
        grid = float8_format(y.dtype)
    if y.dtype not in (torch.uint8, grid.dtype):
        raise QuantMaxError(f"y is {y.dtype}, which does not hold {grid.name}")
    return grid.values().to(y.device)[y.view(torch.uint8).int()]


@functools.cache
def _table(grid: Float8Format, round_mode: str, device: torch.device) -> Tensor:
    return grid.table(round_mode).to(device)


@functools.cache
def _values(grid: Float8Format, device: torch.device) -> Tensor:
    return grid.values().to(device)


@functools.cache
def kernels_for(device_type: str) -> Any:
    """The module of a device's kernels, or None without its compiler. It takes a moment, so it is imported late."""
    if device_type not in _KERNELS:
        return None
    compiler, module = _KERNELS[device_type]
    if importlib.util.find_spec(compiler) is None:
        return None
    kernels = importlib.import_module(f"fxquant.formats.{module}")
    if device_type == "cuda" and not kernels.can_compile():
        return None
    return kernels
