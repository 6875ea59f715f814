"""One op of a lowered student as its writer sees it: with real arguments, and with the tensors in the file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxquant.errors import ExportError
from fxquant.export.lowering import FixedGrid
from fxquant.graph.dataflow import readers
from fxquant.graph.op_table import Trait
from fxquant.graph.ops import Op
from fxquant.runtimes.litert.flatbuffer import Grid
from fxquant.runtimes.litert.layout import Value
from fxquant.targets.int8 import HIGHEST_CODE, LOWEST_CODE, as_int8_code, fits_int8


def refusal(op: Op, reason: str) -> ExportError:
    name = getattr(op.module, "name", op.name)
    return ExportError(f"LiteRT cannot run `{name}`: {reason}. Make the student with target='litert'")


def grid_of(op: Op) -> Grid:
    """The grid of an op that calls a `FixedGrid`."""
    quantizer = op.module
    if not fits_int8(quantizer.scheme):
        raise refusal(op, f"it takes activations of int8 per tensor, not of {quantizer.scheme}")
    return Grid(quantizer.scale_value, as_int8_code(quantizer.zero_point_value, quantizer.grid))


def codes_of(x: Tensor, grid: Grid) -> Tensor:
    return ((x / grid.scale).round() + grid.zero_point).clamp(LOWEST_CODE, HIGHEST_CODE).to(torch.int8)


@dataclass
class Step:
    op: Op
    result: Any
    resolve: Callable[[Any], Any]
    """Gives an argument with the value of each node in its place."""
    value_of: Callable[[Tensor], Value]
    """Gives the place of a tensor in the file."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.result.shape)

    @property
    def operands(self) -> list[Any]:
        found = self.resolve(self.op.operands)
        return list(found[0]) if isinstance(found[0], (list, tuple)) else list(found)

    @property
    def x(self) -> Value:
        """The first operand."""
        return self.value_of(self.operands[0])

    def option(self, name: str) -> Any:
        return self.resolve(self.op.option(name))

    @property
    def dim(self) -> Any:
        """The option `dim`, which torch also takes under NumPy's name."""
        return self.option("axis" if "axis" in self.op.node.kwargs else "dim")

    @property
    def axes(self) -> list[int]:
        """The axes that `dim` names, counted from the front. Without a `dim`, all axes."""
        rank = self.operands[0].dim()
        given = [self.dim] if isinstance(self.dim, int) else self.dim
        return [axis % rank for axis in given or range(rank)]

    @property
    def grid(self) -> Grid:
        """The grid of the result. Rounding and clipping commute, so a clip on the way is applied to the codes."""
        op = self.op
        while len(readers(op.node)) == 1:
            op = op.at(readers(op.node)[0])
            if isinstance(op.module, FixedGrid):
                return grid_of(op)
            if not op.has(Trait.CLIP):
                break
        raise refusal(self.op, "its result stays float")


Writer = Callable[[Step], Value | list[Value]]
"""Adds the operators of one kind of op to the file, and returns the op's results."""
