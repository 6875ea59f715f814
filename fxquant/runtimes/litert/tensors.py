"""What a `.tflite` holds: tensors with their grids, and operators."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fxquant.runtimes.litert.builtin import Builtin


class Grid(NamedTuple):
    """The type of a tensor, with its scale and zero point. A scale of zero means that it holds plain numbers."""

    scale: float
    zero_point: int
    dtype: str = "int8"

    @property
    def is_quantized(self) -> bool:
        return self.scale > 0

    @property
    def lowest(self) -> int:
        return int(np.iinfo(self.dtype).min)

    @property
    def highest(self) -> int:
        return int(np.iinfo(self.dtype).max)

    def codes_of(self, x: Tensor) -> Tensor:
        """The values as the file stores them."""
        if self.is_quantized:
            x = ((x / self.scale).round() + self.zero_point).clamp(self.lowest, self.highest)
        return x.to(getattr(torch, self.dtype))

    def values_of(self, codes: Tensor) -> Tensor:
        return (codes.float() - self.zero_point) * self.scale if self.is_quantized else codes


def plain(dtype: str) -> Grid:
    return Grid(0.0, 0, dtype)


FLOAT, INT32, BOOL = plain("float32"), plain("int32"), plain("bool")


@dataclass
class FileTensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    scales: Sequence[float] = ()
    zero_point: int = 0
    axis: int = 0
    data: np.ndarray | None = None

    @property
    def grid(self) -> Grid:
        """The grid of an activation."""
        return Grid(self.scales[0], self.zero_point, self.dtype) if self.scales else plain(self.dtype)


@dataclass
class Operator:
    builtin: Builtin
    inputs: list[int]
    output: int
    options: dict[str, Any]
