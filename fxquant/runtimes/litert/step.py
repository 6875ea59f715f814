"""One op of a lowered student as its writer sees it: with real arguments, and with the tensors in the file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fxquant.errors import ExportError
from fxquant.export.lowering import FixedGrid
from fxquant.graph.dataflow import readers
from fxquant.graph.op_table import Trait
from fxquant.graph.ops import Op
from fxquant.runtimes.litert.flatbuffer import File
from fxquant.runtimes.litert.layout import Value
from fxquant.runtimes.litert.table import INT16_ACTIVATIONS
from fxquant.runtimes.litert.tensors import Grid
from fxquant.targets.int8 import as_int8_code, fits_int8


def refusal(op: Op, reason: str) -> ExportError:
    name = getattr(op.module, "name", op.name)
    return ExportError(f"LiteRT cannot run `{name}`: {reason}. Quantize with target='litert'")


def grid_of(op: Op) -> Grid:
    """The grid of an op that calls a `FixedGrid`."""
    quantizer = op.module
    if fits_int8(quantizer.scheme):
        return Grid(quantizer.scale_value, as_int8_code(quantizer.zero_point_value, quantizer.grid))
    if INT16_ACTIVATIONS.covers(quantizer.scheme):
        return Grid(quantizer.scale_value, 0, "int16")
    raise refusal(op, f"it takes activations of int8 or symmetric int16 per tensor, not of {quantizer.scheme}")


def is_summed_square(op: Op) -> bool:
    """Whether it is a square that a mean or a sum reads with no quantizer between. The reader's writer writes both."""
    is_square = op.kind == "mul" and op.is_float and op.main_operands[0] is op.main_operands[1]
    return is_square and [reader.kind for reader in op.readers] in (["mean"], ["sum"])


@dataclass
class Step:
    op: Op
    result: Any
    file: File
    resolve: Callable[[Any], Any]
    """Gives an argument with the value of each node in its place."""
    value_of: Callable[[Tensor], Value]
    """Gives the place of a tensor in the file."""
    is_constant: Callable[[Tensor], bool]
    """Tells whether a tensor depends on no input's values."""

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

    def applied_to(self, x: Tensor) -> Any:
        """What the op makes of `x` in place of its first operand."""
        node = self.op.node
        args = self.resolve(node.args[1:])
        kwargs = self.resolve({key: value for key, value in node.kwargs.items() if key != "input"})
        if node.op == "call_method":
            return getattr(x, str(node.target))(*args, **kwargs)
        return (self.op.spelling if self.op.module is None else self.op.module)(x, *args, **kwargs)

    @property
    def plain_grid(self) -> Grid:
        """The type of an integer or bool result."""
        return self.file.dialect.plain_grid(self.result.dtype)

    @property
    def grid(self) -> Grid:
        """How the file holds a float result."""
        return self.file.dialect.held(self.grid_in_student)

    @property
    def grid_in_student(self) -> Grid:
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
