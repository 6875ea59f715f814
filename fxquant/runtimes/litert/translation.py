"""Runs a lowered student on its example, and writes an operator for whatever depends on the inputs' values."""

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
from fxquant.runtimes.litert import builtin
from fxquant.runtimes.litert.flatbuffer import File, Grid
from fxquant.runtimes.litert.layers import NHWC, write_layer
from fxquant.runtimes.litert.layout import Value
from fxquant.runtimes.litert.moves import MOVES
from fxquant.runtimes.litert.operators import OPERATORS, clipped
from fxquant.runtimes.litert.pools import POOLS
from fxquant.runtimes.litert.step import Step, codes_of, grid_of, refusal
from fxquant.runtimes.litert.table import why_not
from fxquant.targets.int8 import LOWEST_CODE, as_int8_code

WRITERS = MOVES | OPERATORS | POOLS
_GRID_OF_UNREAD_INPUT = Grid(1.0, 0)


def _ignores_values(op: Op) -> bool:
    return dataflow.reads_only_size(op.node) or op.kind in ("len", "is_floating_point", "is_contiguous")


def _drop_unread_clips(lowered: Captured) -> None:
    """A clip whose work a quantizer does is still in the graph if the model reads its size."""
    for op in ops(lowered):
        if op.has(Trait.CLIP) and not dataflow.readers(op.node) and not op.writes_in_place:
            op.node.replace_all_uses_with(op.operands[0])
            lowered.graph.erase_node(op.node)
    lowered.recompile()


class Translation:
    """Tensors are known by identity, so an op that only hands one on, such as dropout, needs no operator."""

    def __init__(self, lowered: Captured, example: Call, is_int8: bool, channels_last: bool) -> None:
        self.file = File()
        self.is_int8, self.channels_last = is_int8, channels_last
        self.rounded: dict[fx.Node, Value] = {}
        """The result of each quantizer."""
        self._values: dict[Tensor, Value] = {}
        self._constants: dict[Tensor, Grid] = {}
        """The quantized tensors that depend on no input. Each reader stores them in the file."""
        example = map_tensors(torch.clone, example)  # One tensor may have been given twice.
        self._given: dict[Tensor, int | None] = dict.fromkeys(tensors_in(example))
        """The inputs, each with its index in the file once it has one."""
        _drop_unread_clips(lowered)
        analysis.annotate(lowered, example)
        self._ops = {op.node: op for op in ops(lowered)}
        results = tensors_in(analysis.run(lowered, example, evaluate=self._evaluate))
        self.inputs = [self._input(x, _GRID_OF_UNREAD_INPUT) for x in self._given]
        self.outputs: list[int] = []
        for number, result in enumerate(results):
            if result not in self._values and result not in self._constants:
                raise ExportError(f"output {number} is a constant, or the student was not made with target='litert'")
            self.outputs.append(self._output(self._value_of(result)))

    def order_at_edge(self, rank: int) -> tuple[int, ...]:
        return NHWC if rank == 4 and self.channels_last else tuple(range(rank))

    def _evaluate(self, graph: fx.GraphModule, node: fx.Node, values: dict[str, Any]) -> Any:
        op = self._ops[node]
        result = analysis.evaluate(graph, node, values)
        read = tensors_in(analysis.arguments(graph, node, values))
        depends_on_inputs = any(x in self._values or x in self._given for x in read)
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
        written = self._write(Step(op, result, resolve, lambda x: self._value_of(x, op)))
        if isinstance(written, Value):
            written = [written]
        self._values.update(zip(results, written, strict=True))
        return result

    def _write(self, step: Step) -> Value | list[Value]:
        op = step.op
        if isinstance(op.module, FixedGrid):
            self.rounded[op.node] = self._round(step)
            return self.rounded[op.node]
        if isinstance(op.module, IntegerLayer):
            if not op.module.is_plain_int8 or op.module.weight.min() == LOWEST_CODE:
                raise refusal(op, "it takes int8 inputs, and int8 weights within ±127 that have no zero point")
            return write_layer(op.module, step.x, step.shape, step.grid)
        if op.kind not in WRITERS:
            raise refusal(op, f"it has no int8 operator for {op.kind!r}")
        if reason := why_not(op):
            raise refusal(op, reason)
        return WRITERS[op.kind](step)

    def _round(self, step: Step) -> Value:
        x = step.operands[0]
        grid = grid_of(step.op)
        value = self._quantized_input(x, grid) if x in self._given else step.x
        # A format with fewer codes than int8 needs a clip. With all 256 codes, `clipped` writes nothing.
        codes = step.op.module.grid
        low, high = (torch.tensor(as_int8_code(end, codes)) for end in (codes.lowest, codes.highest))
        return clipped(value.requantized(grid), low, high)

    def _quantized_input(self, x: Tensor, grid: Grid) -> Value:
        index = self._input(x, grid)
        tensor = self.file.tensors[index]
        if tensor.grid is None:
            index = self.file.apply(builtin.QUANTIZE, [index], tensor.shape, grid)
        return Value(self.file, index, tuple(x.shape), self.order_at_edge(x.dim()), tensor.grid or grid)

    def _input(self, x: Tensor, grid: Grid) -> int:
        """The index of an input in the file. An int8 input takes the grid of its first quantizer."""
        index = self._given[x]
        if index is None:
            shape = [x.shape[axis] for axis in self.order_at_edge(x.dim())]
            index = self.file.tensor(shape, grid if self.is_int8 else None)
            self._given[x] = index
        return index

    def _output(self, value: Value) -> int:
        value = value.arranged(self.order_at_edge(len(value.shape)))
        if not self.is_int8:
            return value.dequantized().read()
        if value.is_float:
            raise ExportError(
                "an output joins parts of unlike scale, which one int8 tensor cannot hold. "
                "Keep io_dtype=torch.float32, or let the model return the parts apart"
            )
        index, sizes = value.read(), value.sizes()
        # An output needs a tensor of its own, which no input, constant or other output is.
        if index in self.inputs + self.outputs or self.file.tensors[index].data is not None:
            return self.file.apply(builtin.RESHAPE, [index, self.file.stored(sizes)], sizes, value.grid, newShape=sizes)
        return index

    def _value_of(self, x: Tensor, reader: Op | None = None) -> Value:
        if x in self._values:
            return self._values[x]
        if x not in self._constants:
            assert reader is not None
            raise refusal(reader, "it reads a float tensor")
        grid = self._constants[x]
        index = self.file.tensor(x.shape, grid, codes_of(x, grid).contiguous().numpy())
        return Value(self.file, index, tuple(x.shape), tuple(range(x.dim())), grid)
