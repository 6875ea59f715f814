"""The ways in which files for LiteRT's runtimes differ."""

from dataclasses import dataclass

import torch

from fxquant.runtimes.litert.builtin import Builtin
from fxquant.runtimes.litert.tensors import FLOAT, Grid, plain


@dataclass(frozen=True)
class Dialect:
    """What the runtime has. The defaults are LiteRT's.

    Attributes:
        wide_in_float: tensors that have 16 bits in the student are float in the file.
        has_int64: otherwise token ids and class indices are int32.
        prefers_int32_bias: a layer on int16 sums in 32 bits, where those cannot overflow.
        most_concat_inputs: a longer concat is written as several.
        lacks: operators that are written in terms of others, each as its name, or as `"NAME:type"` for one type.
    """

    wide_in_float: bool = False
    has_int64: bool = True
    prefers_int32_bias: bool = True
    most_concat_inputs: int | None = None
    lacks: frozenset[str] = frozenset()

    def held(self, grid: Grid) -> Grid:
        """How the file holds a tensor that the student rounds to `grid`."""
        return FLOAT if self.wide_in_float and grid.dtype == "int16" else grid

    def plain_grid(self, dtype: torch.dtype) -> Grid:
        """How the file holds an integer or bool tensor."""
        if dtype == torch.int64 and not self.has_int64:
            dtype = torch.int32
        return plain(str(dtype).removeprefix("torch."))

    def has(self, builtin: Builtin, grid: Grid) -> bool:
        return self.lacks.isdisjoint((builtin.name, f"{builtin.name}:{grid.dtype}"))
