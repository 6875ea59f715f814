"""Runs a lowered student on its example, and writes an operator for whatever depends on the inputs' values."""

import math
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.errors import ExportError
from fxquant.export.lowering import FixedGrid, IntegerLayer
from fxquant.graph import analysis, dataflow
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured
from fxquant.graph.op_table import Trait
from fxquant.graph.ops import Op, ops
from fxquant.graph.trees import map_tensors, tensors_in
from fxquant.nn.floor import LogitFloor
from fxquant.runtimes.litert import builtin
from fxquant.runtimes.litert.aliasing import copy_what_would_be_overwritten
from fxquant.runtimes.litert.dialect import Dialect
from fxquant.runtimes.litert.edges import is_channels_last
from fxquant.runtimes.litert.flatbuffer import File
from fxquant.runtimes.litert.integers import INTEGERS, ON_PLAIN_INTEGERS, as_plain
from fxquant.runtimes.litert.layers import NHWC, write_layer
from fxquant.runtimes.litert.layout import Value, aligned, stored_value
from fxquant.runtimes.litert.lookups import LOOKUPS
from fxquant.runtimes.litert.moves import MOVES
from fxquant.runtimes.litert.operators import OPERATORS, clipped
from fxquant.runtimes.litert.pools import POOLS
from fxquant.runtimes.litert.step import Step, grid_of, refusal
from fxquant.runtimes.litert.table import why_not
from fxquant.runtimes.litert.tensors import FLOAT, Grid
from fxquant.targets.int8 import LOWEST_CODE

WRITERS = MOVES | OPERATORS | POOLS | INTEGERS | LOOKUPS
_SHORT_INTEGERS = (torch.uint8, torch.int8, torch.int16)
"""An input of these types lies on a grid as it is."""
_BYTES_AS_INT8 = Grid(1.0, LOWEST_CODE)


def _ignores_values(op: Op) -> bool:
    return dataflow.reads_only_size(op.node) or op.kind in ("len", "is_floating_point", "is_contiguous")


def _drop_needless_clips(lowered: Captured) -> None:
    """A clip whose work a quantizer does is still in the graph if the model reads its size.

    Lowering also keeps each clip ahead of 16 bits, although the floor of masked logits only serves calibration.
    """
    for op in ops(lowered):
        is_unread = op.has(Trait.CLIP) and not dataflow.readers(op.node) and not op.writes_in_place
        if is_unread or isinstance(op.module, LogitFloor):
            op.node.replace_all_uses_with(op.operands[0])
            lowered.graph.erase_node(op.node)
    lowered.recompile()


class Translation:
    """Tensors are known by identity, so an op that only hands one on, such as dropout, needs no operator."""

    def __init__(self, lowered: Captured, example: Call, io_type: str, channels_last: bool, dialect: Dialect) -> None:
        self.file = File(dialect)
        self.io_type, self.channels_last = io_type, channels_last
        self.rounded: dict[fx.Node, Value] = {}
        """The result of each quantizer."""
        self.given_on: dict[fx.Node, Grid] = {}
        """For each quantizer that reads an input, the grid on which the caller gives that input."""
        self._grids: dict[Tensor, Grid] = {}
        """The student's grid of each quantizer's result, which the file may hold in float."""
        self._values: dict[Tensor, Value] = {}
        self._makers: dict[Tensor, str] = {}
        """The name of the op that made each tensor, for the operators that turn it into an output."""
        self._constants: dict[Tensor, Grid] = {}
        """The quantized tensors that depend on no input. Each reader stores them in the file."""
        example = map_tensors(torch.clone, example)  # One tensor may have been given twice.
        self._given: dict[Tensor, Value | None] = dict.fromkeys(tensors_in(example))
        """The inputs, each with its place in the file once it has one."""
        self._in_own_order: set[Tensor] = set()
        """The inputs that are channels-last in the model already."""
        _drop_needless_clips(lowered)
        analysis.annotate(lowered, example)
        self._ops = {op.node: op for op in ops(lowered)}
        results = tensors_in(analysis.run(lowered, example, evaluate=self._evaluate))
        self.inputs = [self._input(x, Grid(1.0, 0, io_type)).index for x in self._given]
        self.unturned = [number for number, x in enumerate(self._given) if x in self._in_own_order]
        """The numbers of the inputs with four axes that keep their order in spite of `channels_last`."""
        self.outputs: list[int] = []
        for number, result in enumerate(results):
            if result.is_floating_point() and result not in self._values and result not in self._constants:
                raise ExportError(
                    f"output {number} is a constant, or the student was not quantized with target='litert'"
                )
            self.outputs.append(self._output(result))
        copy_what_would_be_overwritten(self.file)

    def order_at_edge(self, rank: int) -> tuple[int, ...]:
        return NHWC if rank == 4 and self.channels_last else tuple(range(rank))

    def _evaluate(self, graph: fx.GraphModule, node: fx.Node, values: dict[str, Any]) -> Any:
        op = self._ops[node]
        result = analysis.evaluate(graph, node, values)
        is_input = isinstance(result, Tensor) and result in self._given and self._given[result] is None
        if is_input and result.dim() == 4 and self.channels_last and is_channels_last(op):
            self._in_own_order.add(result)
        read = tensors_in(analysis.arguments(graph, node, values))
        depends_on_inputs = not all(map(self._is_constant, read))
        if not depends_on_inputs or _ignores_values(op):
            if isinstance(op.module, FixedGrid):
                self._constants[result] = grid_of(op)
            return result
        results = tensors_in(result)
        only_hands_on = results and set(results) <= set(read) and not op.writes_in_place
        if only_hands_on:
            return result

        def resolve(argument: Any) -> Any:
            return fx.node.map_arg(argument, lambda source: analysis.value_of(graph, source, values))

        self.file.scope = getattr(op.module, "name", op.name)
        written = self._write(Step(op, result, self.file, resolve, lambda x: self._value_of(x, op), self._is_constant))
        if isinstance(written, Value):
            written = [written]
        self._values.update(zip(results, written, strict=True))
        self._makers.update(dict.fromkeys(results, self.file.scope))
        return result

    def _is_constant(self, x: Tensor) -> bool:
        return x not in self._values and x not in self._given

    def _write(self, step: Step) -> Value | list[Value]:
        op = step.op
        if isinstance(op.module, FixedGrid):
            self.rounded[op.node] = self._round(step)
            return self.rounded[op.node]
        if isinstance(op.module, IntegerLayer):
            return _layer(step)
        if self._scales_an_output(step):
            return self._scaled_in_float(step)
        if op.kind not in WRITERS:
            raise refusal(op, f"it has no int8 operator for {op.kind!r}")
        if reason := why_not(op):
            raise refusal(op, reason)
        if op.kind in ON_PLAIN_INTEGERS and not op.is_float:
            return ON_PLAIN_INTEGERS[op.kind](step)
        return WRITERS[op.kind](step)

    def _scales_an_output(self, step: Step) -> bool:
        """Whether it is a last product with a constant that no quantizer rounds, such as a change of units."""
        if step.op.kind != "mul" or not step.op.is_float or any(each.kind == "FixedGrid" for each in step.op.readers):
            return False
        factor = step.operands[1]
        is_unrounded = isinstance(factor, Tensor) and self._is_constant(factor) and factor not in self._constants
        return is_unrounded and all(each.shape is None or each.kind == "output" for each in step.op.readers)

    def _scaled_in_float(self, step: Step) -> Value:
        x = step.x.requantized(FLOAT).with_rank(len(step.shape))
        x, factors = aligned([x, x.constant(step.operands[1])], len(step.shape))
        return x.through(builtin.MUL, factors.read(), shape=step.shape)

    def _round(self, step: Step) -> Value:
        x, grid = step.operands[0], grid_of(step.op)
        value = self._input(x, grid) if x in self._given else step.x
        if x in self._given:
            self.given_on[step.op.node] = value.grid
        self._grids[step.result] = grid
        value = value.requantized(self.file.dialect.held(grid))
        quantizer = step.op.module
        if quantizer.grid.highest - quantizer.grid.lowest == grid.highest - grid.lowest:
            return value
        # A format with fewer codes than its type needs a clip.
        ends = torch.tensor([quantizer.grid.lowest, quantizer.grid.highest]) - quantizer.zero_point_value
        return clipped(value, *(ends * grid.scale))

    def _input(self, x: Tensor, grid: Grid = FLOAT) -> Value:
        """An input as the caller gives it. If the caller quantizes it, it takes the range of its first quantizer."""
        value = self._given[x]
        if value is None:
            if x.is_floating_point():
                grid = self._at_edge(grid)
            else:
                grid = self.file.dialect.plain_grid(x.dtype)._replace(scale=float(x.dtype in _SHORT_INTEGERS))
            order = tuple(range(4)) if x in self._in_own_order else self.order_at_edge(x.dim())
            index = self.file.tensor([x.shape[axis] for axis in order], grid)
            value = self._given[x] = Value(self.file, index, tuple(x.shape), order, grid)
        return value

    def _at_edge(self, grid: Grid) -> Grid:
        """The grid of the caller's type that covers the range of `grid`."""
        if self.io_type == FLOAT.dtype:
            return FLOAT
        if self.io_type == grid.dtype:
            return grid
        if grid.dtype == "int16":
            return Grid(grid.scale * (grid.highest + 1) / -LOWEST_CODE, 0)
        # Each int8 code gets a whole number of int16 steps, so nothing is rounded twice.
        farthest = max(grid.highest - grid.zero_point, grid.zero_point - grid.lowest)
        return Grid(grid.scale / math.floor(torch.iinfo(torch.int16).max / farthest), 0, "int16")

    def _output(self, result: Tensor) -> int:
        self.file.scope = self._makers.get(result, "output")
        value = self._value_of(result).arranged(self.order_at_edge(result.dim()))
        if not result.is_floating_point():
            value = as_plain(value, self.file.dialect.plain_grid(result.dtype))
        elif value.is_float and result not in self._grids and self.io_type != FLOAT.dtype:
            raise ExportError(
                f"an output joins very different ranges, which one {self.io_type} tensor cannot hold. "
                "Keep io_dtype=torch.float32, or let the model return the parts as separate outputs"
            )
        else:
            value = value.requantized(self._at_edge(self._grids.get(result, value.grid)))
        index, sizes = value.read(), value.sizes()
        # An output needs a tensor of its own, which no input, constant or other output is.
        if index in self.inputs + self.outputs or self.file.tensors[index].data is not None:
            return self.file.apply(builtin.RESHAPE, [index, self.file.stored(sizes)], sizes, value.grid, newShape=sizes)
        return index

    def _value_of(self, x: Tensor, reader: Op | None = None) -> Value:
        if x in self._values:
            return self._values[x]
        if x in self._constants:
            return stored_value(self.file, x, self.file.dialect.held(self._constants[x]))
        if x.is_floating_point():
            assert reader is not None
            raise refusal(reader, "it reads a float tensor")
        if x not in self._given:
            return stored_value(self.file, x, self.file.dialect.plain_grid(x.dtype))
        value = self._input(x)
        self._values[x] = value.requantized(_BYTES_AS_INT8) if x.dtype == torch.uint8 else value
        return self._values[x]


def _layer(step: Step) -> Value:
    layer = step.op.module
    has_integers = layer.bias_scale is not None and layer.weight.dtype == torch.int8
    if not has_integers or layer.weight_zero_point is not None or layer.weight.min() == LOWEST_CODE:
        raise refusal(step.op, "it takes integer inputs, and int8 weights within ±127 that have no zero point")
    if step.x.grid.dtype != step.grid.dtype:
        raise refusal(step.op, "its input and its result must have the same number of bits")
    return write_layer(layer, step.x, step.shape, step.grid)
