"""Runs a lowered student on its example, and writes an operator for whatever depends on the inputs' values."""

from typing import Any

import torch
from torch import Tensor, fx

from fxquant.errors import ExportError
from fxquant.export.lowering import FixedGrid, IntegerLayer
from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, ops
from fxquant.graph.trees import map_tensors, tensors_in
from fxquant.runtimes.litert.flatbuffer import File, Grid
from fxquant.runtimes.litert.layers import NHWC, write_layer
from fxquant.runtimes.litert.layout import Value
from fxquant.runtimes.litert.moves import MOVES
from fxquant.runtimes.litert.operators import OPERATORS, clipped
from fxquant.runtimes.litert.step import Step, codes_of, grid_of, refusal
from fxquant.runtimes.litert.table import why_not
from fxquant.targets.kernel import CLIPS

_WRITERS = MOVES | OPERATORS


def _ignores_values(op: Op) -> bool:
    return analysis.reads_only_size(op.node) or op.kind in ("len", "is_floating_point", "is_contiguous")


def _drop_unread_clips(lowered: Captured) -> None:
    """One whose work a quantizer does is still there if the model reads its size."""
    for op in (op for op in ops(lowered) if op.kind in CLIPS and not analysis.readers(op.node)):
        if not op.node.meta.get("writes"):
            op.node.replace_all_uses_with(op.operands[0])
            lowered.graph.erase_node(op.node)
    lowered.recompile()


class Translation:
    """Tensors are known by identity, so an op that only hands one on, such as dropout, needs no operator."""

    def __init__(self, lowered: Captured, example: Call, is_int8: bool, channels_last: bool) -> None:
        self.file, self.is_int8, self.channels_last = File(), is_int8, channels_last
        self.rounded: dict[fx.Node, Value] = {}
        """The result of each quantizer."""
        self._values: dict[Tensor, Value] = {}
        self._constants: dict[Tensor, Grid] = {}
        example = map_tensors(torch.clone, example)  # one tensor may have been given twice
        self._given: dict[Tensor, int | None] = dict.fromkeys(tensors_in(example))
        _drop_unread_clips(lowered)
        analysis.annotate(lowered, example)
        self._ops = {op.node: op for op in ops(lowered)}
        results = tensors_in(analysis.run(lowered, example, evaluate=self._evaluate))
        self.inputs = [self._input(x, None) for x in self._given]
        self.outputs: list[int] = []
        for number, result in enumerate(results):
            if result not in self._values and result not in self._constants:
                raise ExportError(f"output {number} is a constant, or the student was not made with target='litert'")
            self.outputs.append(self._output(self._value_of(result)))

    def order_at_edge(self, rank: int) -> tuple[int, ...]:
        return NHWC if rank == 4 and self.channels_last else tuple(range(rank))

    def _evaluate(self, graph: fx.GraphModule, node: fx.Node, values: dict[str, Any]) -> Any:
        op, result = self._ops[node], analysis.evaluate(graph, node, values)
        read = tensors_in(analysis.arguments(graph, node, values))
        if not any(x in self._values or x in self._given for x in read) or _ignores_values(op):
            if isinstance(op.module, FixedGrid):
                self._constants[result] = grid_of(op)
        elif node.meta["writes"] or not tensors_in(result) or not set(tensors_in(result)) <= set(read):
            self.file.scope = getattr(op.module, "name", op.name)

            def resolve(argument: Any) -> Any:
                return fx.node.map_arg(argument, lambda source: self._argument(graph, source, values))

            written = self._write(Step(op, result, resolve, lambda x: self._value_of(x, op)))
            self._values.update(
                zip(tensors_in(result), written if isinstance(written, list) else [written], strict=True)
            )
        return result

    @staticmethod
    def _argument(graph: fx.GraphModule, node: fx.Node, values: dict[str, Any]) -> Any:
        return analysis.evaluate(graph, node, values) if node.op == "get_attr" else values[node.name]

    def _write(self, step: Step) -> Value | list[Value]:
        op = step.op
        if isinstance(op.module, FixedGrid):
            self.rounded[op.node] = self._round(step)
            return self.rounded[op.node]
        if isinstance(layer := op.module, IntegerLayer):
            if not layer.is_plain_int8 or layer.weight.min() < -127:
                raise refusal(op, "it takes int8 inputs, and int8 weights within ±127 that have no zero point")
            return write_layer(layer, step.x, step.shape, step.grid)
        if op.kind not in _WRITERS:
            raise refusal(op, f"it has no int8 operator for {op.kind!r}")
        if reason := why_not(op):
            raise refusal(op, reason)
        return _WRITERS[op.kind](step)

    def _round(self, step: Step) -> Value:
        x, grid, codes = step.operands[0], grid_of(step.op), step.op.module.grid
        if x in self._given:
            order, index = self.order_at_edge(x.dim()), self._input(x, grid)
            tensor = self.file.tensors[index]
            if tensor.scales:
                value = Value(self.file, index, step.shape, order, Grid(tensor.scales[0], tensor.zero_point))
            else:
                value = Value(
                    self.file, self.file.apply("QUANTIZE", [index], tensor.shape, grid), step.shape, order, grid
                )
        else:
            value = step.x
        if codes.bits == 8 and codes.lowest != -127:
            return value.on(grid)
        ends = (torch.tensor(end - 128 * (codes.lowest == 0)) for end in (codes.lowest, codes.highest))
        return clipped(value.on(grid), *ends)

    def _input(self, x: Tensor, grid: Grid | None) -> int:
        """Its tensor in the file, which takes the grid of its first quantizer."""
        if (index := self._given[x]) is None:
            shape = [x.shape[axis] for axis in self.order_at_edge(x.dim())]
            index = self._given[x] = self.file.tensor(shape, grid or Grid(1.0, 0) if self.is_int8 else None)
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
        if index in self.inputs + self.outputs or self.file.tensors[index].data is not None:
            return self.file.apply("RESHAPE", [index, self.file.stored(sizes)], sizes, value.grid, newShape=sizes)
        return index

    def _value_of(self, x: Tensor, reader: Op | None = None) -> Value:
        if x not in self._values:
            if x not in self._constants:
                assert reader is not None
                raise refusal(reader, "it reads a float tensor")
            grid, shape = self._constants[x], tuple(x.shape)
            index = self.file.tensor(shape, grid, codes_of(x, grid).contiguous().numpy())
            return Value(self.file, index, shape, tuple(range(x.dim())), grid)
        return self._values[x]
