"""The 8-bit floats, defined in plain PyTorch. Every cast saturates, and turns NaN into zero."""

import functools
import importlib.util
import math
from typing import Any

import torch
from torch import Tensor

from fxquant.errors import QuantMaxError
from fxquant.formats.format import Format

_PIECE = 1 << 22  # values of a strided tensor that are gathered at a time


class Float8Format(Format):
    """A format that torch has a type for."""

    bits = 8
    round_modes: tuple[str, ...] = ("rint",)

    def __init__(self, name: str, dst_type: int, dtype: torch.dtype) -> None:
        self.name, self.dst_type, self.dtype = name, dst_type, dtype
        if dtype.is_floating_point:
            self.storage, self.highest = dtype, torch.finfo(dtype).max

    def encode(self, p: Tensor, round_mode: str) -> Tensor:
        """The bytes of float32 values. This is the reference that the kernels must equal."""
        return p.nan_to_num(0).clamp(self.lowest, self.highest).to(self.dtype).view(torch.uint8)

    def values(self) -> Tensor:
        """The value of each of the 256 codes."""
        return torch.arange(256, dtype=torch.uint8).view(self.dtype).float()

    def table(self, round_mode: str) -> Tensor:
        """The code for each sign, exponent and first four fraction bits, and then a flag: any later bit is set."""
        keys = torch.arange(1 << 14, dtype=torch.int32)
        return self.encode((keys >> 1 << 19 | keys & 1).view(torch.float32), round_mode)

    def cast(self, x: Tensor, scale: Tensor, round_mode: str) -> tuple[Tensor, Tensor]:
        """The bytes of `x * scale` and the largest magnitude in `x`, from the device's kernel if it has one."""
        y = torch.empty(x.shape, dtype=torch.uint8, device=x.device)
        return y, self._cast_into(y, x.detach(), scale, round_mode) if x.numel() else x.new_zeros(1)

    def _cast_into(self, y: Tensor, x: Tensor, scale: Tensor, round_mode: str) -> Tensor:
        if x.numel() > _PIECE and not x.is_contiguous():
            axis = next(axis for axis, size in enumerate(x.shape) if size > 1)
            size = max(1, _PIECE * x.shape[axis] // x.numel())
            pieces = zip(y.split(size, axis), x.split(size, axis), strict=True)
            return torch.stack([self._cast_into(*piece, scale, round_mode) for piece in pieces]).amax(0)
        if kernels := kernels_for(x.device.type):
            table = _table(self, round_mode, x.device)
            return kernels.quant_max(x.contiguous(), scale.to(x.device), table, round_mode == "hybrid", y)
        y.copy_(self.encode(x.float() * scale.to(x.device), round_mode))
        return x.abs().max()[None]

    def nearest(self, x: Tensor) -> Tensor:
        order = x.dim_order()
        flat = x.permute(order).reshape(-1).float()
        codes = self.cast(flat, flat.new_ones(1), self.round_modes[0])[0]
        rounded = _values(self, x.device).index_select(0, codes.int()).view(x.permute(order).shape)
        x.permute(order).mul_(0).add_(rounded)  # a student must not hide NaN
        return x

    def __repr__(self) -> str:
        return self.name


def _fraction_bits(exponents: Tensor) -> Tensor:
    return sum((exponents.abs() <= limit).int() for limit in (3, 7, 15))  # type: ignore[return-value]


class HiFloat8Format(Float8Format):
    """Huawei's tapered format: three fraction bits near one, and fewer the farther away."""

    highest = 32768.0
    peak = 15.0  # the end of the part with three fraction bits
    round_modes = ("round", "hybrid")

    def values(self) -> Tensor:
        magnitudes = [0.0, *(2.0 ** (code - 23) for code in range(1, 8))]
        for first, count, fraction_bits in (0, 1, 3), (1, 1, 3), (2, 2, 3), (4, 4, 2), (8, 8, 1):
            for sign in (1, -1) if first else (1,):
                for exponent in range(first, first + count):
                    magnitudes += [
                        2.0 ** (sign * exponent) * (1 + m / 2**fraction_bits) for m in range(2**fraction_bits)
                    ]
        magnitudes[0x6F] = math.inf
        return torch.tensor([*magnitudes, math.nan, *(-value for value in magnitudes[1:])], dtype=torch.float32)

    def encode(self, p: Tensor, round_mode: str, by_chance: Tensor | None = None) -> Tensor:
        """`by_chance` stands in for the comparison that the hybrid mode makes."""
        bits = p.nan_to_num(0).abs().view(torch.int32)
        exponents, fraction = (bits >> 23) - 127, bits & 0x7FFFFF
        kept = _fraction_bits(exponents)
        goes_up = (fraction >> 22 - kept & 1).bool() | (exponents == -23)
        if round_mode == "hybrid":
            cut = torch.where(exponents == -23, 0x2000 + (fraction >> 10), fraction >> 9 - kept & 0x3FFF)
            goes_up = goes_up.where(kept == 3, cut >= fraction & 0x3FFF if by_chance is None else by_chance)
        rounded = ((bits >> 23 - kept) + goes_up << 23 - kept).view(torch.float32)
        rounded = rounded.where(rounded >= 2.0**-22, 0).clamp(max=self.highest)
        magnitudes, codes = self.values()[:128].to(p.device).sort()  # code order is not value order
        found = codes[torch.searchsorted(magnitudes, rounded.contiguous())]
        return (found + 128 * ((p < 0) & (found > 0))).to(torch.uint8)

    def table(self, round_mode: str) -> Tensor:
        """In hybrid mode the flag is the outcome of its comparison."""
        keys = torch.arange(1 << 14, dtype=torch.int32)
        return self.encode((keys >> 1 << 19).view(torch.float32), round_mode, (keys & 1).bool())


HIFLOAT8 = HiFloat8Format("hif8", 34, torch.uint8)
E5M2 = Float8Format("fp8_e5m2", 35, torch.float8_e5m2)
E4M3FN = Float8Format("fp8_e4m3", 36, torch.float8_e4m3fn)
FLOAT8_FORMATS = {grid.name: grid for grid in (E4M3FN, E5M2, HIFLOAT8)}

_SPELLINGS = {
    HIFLOAT8: (34, "hif8", "hifloat8"),
    E5M2: (35, "fp8_e5m2", "e5m2", "float8_e5m2", torch.float8_e5m2),
    E4M3FN: (36, "fp8_e4m3", "e4m3", "e4m3fn", "float8_e4m3fn", torch.float8_e4m3fn),
}


def float8_format(dst_type: Any) -> Float8Format:
    key = dst_type.lower() if isinstance(dst_type, str) else dst_type
    for grid, spellings in _SPELLINGS.items():
        if not isinstance(key, (float, Tensor)) and key in (grid, *spellings):
            return grid
    raise QuantMaxError(f"unknown dst_type {dst_type!r}: choose 34 or 'hif8', 35 or 'fp8_e5m2', 36 or 'fp8_e4m3'")


def decode_float8(y: Tensor, dst_type: Any = None) -> Tensor:
    """The float32 values of what `quant_max` gave, still scaled. Plain bytes count as HiFloat8 by default."""
    if not isinstance(y, Tensor) or y.dtype not in (grid.dtype for grid in _SPELLINGS):
        raise QuantMaxError(f"y must be a tensor of uint8 or of an 8-bit float, not {getattr(y, 'dtype', type(y))}")
    own = HIFLOAT8 if y.dtype == torch.uint8 else float8_format(y.dtype)
    grid = own if dst_type is None else float8_format(dst_type)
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
    """None if the device's compiler is not installed. They are imported on first use, since each takes a moment."""
    compiler, module = {"cpu": ("numba", "cpu_kernels"), "cuda": ("triton", "gpu_kernels")}.get(device_type, ("", ""))
    return (
        importlib.import_module(f"fxquant.formats.{module}")
        if compiler and importlib.util.find_spec(compiler)
        else None
    )
