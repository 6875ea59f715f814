"""One op of a lowered student as its writer sees it: with real arguments, and with the tensors in the file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.errors import ExportError
from fxquant.export.lowering import FixedGrid
from fxquant.graph.analysis import readers
from fxquant.graph.ops import Op
from fxquant.runtimes.litert.flatbuffer import Grid
from fxquant.runtimes.litert.layout import Value
from fxquant.targets.kernel import CLIPS


def refusal(op: Op, reason: str) -> ExportError:
    name = getattr(op.module, "name", op.name)
    return ExportError(f"LiteRT cannot run `{name}`: {reason}. Make the student with target='litert'")


def grid_of(op: Op) -> Grid:
    """Of a `FixedGrid`. Unsigned codes move down by 128, which changes no value."""
    quantizer = op.module
    if not (quantizer.scheme.is_one_grid and quantizer.grid.is_uniform and quantizer.grid.bits <= 8):
        raise refusal(op, f"it takes activations of int8 per tensor, not of {quantizer.scheme}")
    return Grid(quantizer.plain_scale, quantizer.plain_zero - 128 * (quantizer.grid.lowest == 0))


def codes_of(x: Tensor, grid: Grid) -> Tensor:
    return ((x / grid.scale).round() + grid.zero_point).clamp(-128, 127).to(torch.int8)


@dataclass
class Step:
    op: Op
    result: Any
    resolve: Callable[[Any], Any]
    """Gives an argument with the value of each node in its place."""
    value_of: Callable[[Tensor], Value]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.result.shape)

    @property
    def operands(self) -> list[Any]:
        found = self.resolve(self.op.operands)
        return list(found[0]) if isinstance(found[0], (list, tuple)) else list(found)

    @property
    def x(self) -> Value:
        return self.value_of(self.operands[0])

    def option(self, name: str, position: int, default: Any = None) -> Any:
        return self.resolve(self.op.option(name, position, default))

    def axes(self, position: int = 1, default: Any = None) -> list[int]:
        """Those that the option `dim` names, or all."""
        given, rank = self.option("dim", position, self.option("axis", position, default)), self.operands[0].dim()
        return [axis % rank for axis in ([given] if isinstance(given, int) else given or range(rank))]

    @property
    def grid(self) -> Grid:
        """That of the result. Rounding and clipping commute, so a clip on the way is applied to the codes."""
        node: fx.Node = self.op.node
        while len(following := readers(node)) == 1:
            if isinstance((reader := self.op.at(node := following[0])).module, FixedGrid):
                return grid_of(reader)
            if reader.kind not in CLIPS:
                break
        raise refusal(self.op, "its result stays float")
