"""One node in place of each run of layers and grids, while an exporter traces.

Exporters are slow for each node and each buffer, and a student has several times as many as its model. A stand-in also
computes the values of its run, which the older exporter needs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
import torch.nn.functional as F
from onnx.defs import OpSchema
from onnxscript import values
from torch import Tensor, fx

from fxquant.export.lowering import FixedGrid, IntegerLayer, Primitives
from fxquant.export.onnx.nodes import DOMAIN, NotRecorded, Recording
from fxquant.graph.analysis import overwritten_nodes
from fxquant.graph.module import Captured, regions
from fxquant.graph.ops import Op, ops


class _Elementwise(NamedTuple):
    function: Callable[..., Tensor]
    operator: str
    attributes: dict[str, float] | None = None


_ELEMENTWISE = {
    "relu": _Elementwise(torch.relu, "Relu"),
    "sigmoid": _Elementwise(torch.sigmoid, "Sigmoid"),
    "hardsigmoid": _Elementwise(F.hardsigmoid, "HardSigmoid", {"alpha": 1 / 6, "beta": 0.5}),
    "add": _Elementwise(torch.add, "Add"),
    "mul": _Elementwise(torch.mul, "Mul"),
}
Part = Recording | _Elementwise
Run = list[tuple[Part, list[int]]]
"""Each part, with the places of its inputs: 0 is the run's own input, and then come the results of the parts."""
_RUNS: ContextVar[list[Run]] = ContextVar("runs")


def _through(run: Run, start: Any, step: Callable[..., Any]) -> Any:
    results = [start]
    for part, places in run:
        results.append(step(part, *(results[place] for place in places)))
    return results[-1]


def _values(x: Tensor, index: int) -> Tensor:
    def step(part: Part, *inputs: Tensor) -> Tensor:
        return part.written_by(Primitives(), *inputs) if isinstance(part, Recording) else part.function(*inputs)

    return _through(_RUNS.get()[index], x, step).contiguous()


def sizes_after(index: int, sizes: list[Any]) -> list[Any]:
    """A size that is not known is None."""

    def step(part: Part, sizes: list[Any], *_: Any) -> list[Any]:
        if not isinstance(part, Recording) or not part.geometry:
            return sizes
        if not part.geometry.kernel:
            return [*sizes[:-1], part.geometry.out_channels]
        inner = (
            [None] * len(sizes[2:])
            if any(size is None for size in sizes[2:])
            else part.geometry.output_sizes(sizes[2:])
        )
        return [sizes[0], part.geometry.out_channels, *inner]

    return _through(_RUNS.get()[index], sizes, step)


_OPERATOR = torch.library.custom_op(f"{DOMAIN}::stand_in", _values, mutates_args=())
_OPERATOR.register_fake(lambda x, index: x.new_empty(sizes_after(index, list(x.shape))))
SCHEMA = OpSchema(
    "StandIn",
    DOMAIN,
    1,
    inputs=[OpSchema.FormalParameter("x", "T")],
    outputs=[OpSchema.FormalParameter("y", "T")],
    type_constraints=[("T", ["tensor(float)"], "")],
    attributes=[OpSchema.Attribute("index", OpSchema.AttrType.INT, "")],
)


def _as_node(x: Any, index: int) -> Any:
    return values.Op(values.Opset(DOMAIN, 1), SCHEMA.name, SCHEMA)(x, index=index)


TRANSLATIONS: dict[Any, Any] = {torch.ops.fxquant.stand_in.default: _as_node}


def _stand_in(x: Tensor, index: int) -> Tensor:
    return torch.ops.fxquant.stand_in(x if x.dtype == torch.float32 else x.float(), index)


class _Alone(Primitives):
    def __init__(self, index: int) -> None:
        self.index = index

    def requantize(self, x: Tensor, *_: Any) -> Tensor:
        return _stand_in(x, self.index)

    def compute(self, x: Tensor, layer: IntegerLayer) -> Tensor:
        has_batch = x.dim() >= len(layer.geometry.kernel) + 2
        return _stand_in(x, self.index) if has_batch else _stand_in(x[None], self.index)[0]


class StandIns:
    def __init__(self, lowered: Captured) -> None:
        """Puts them in. What cannot be recorded, such as a format of the user's own, is traced as usual."""
        self._runs: list[Run] = []
        self._recordings: dict[Any, Recording] = {}
        for path, module in lowered.named_modules():
            if isinstance(module, (FixedGrid, IntegerLayer)):
                with suppress(NotRecorded):
                    self._recordings[module] = Recording(module, f"model.{path}")
                    module.primitives = _Alone(self._added([(self._recordings[module], [0])]))
                    vars(module).update(module._buffers, _buffers={})  # or they would be traced, though unused
        for _, graph in regions(lowered):
            self._join_runs(graph)

    def _added(self, run: Run) -> int:
        self._runs.append(run)
        return len(self._runs) - 1

    def _part(self, op: Op) -> Part | None:
        if isinstance(layer := op.module, IntegerLayer):
            is_plain = not layer.geometry.pads_first and len(op.shape or ()) == len(layer.geometry.kernel) + 2
            return self._recordings.get(layer) if is_plain else None
        if op.kind in _ELEMENTWISE and not op.has_hooks and op.node.kwargs in ({}, {"inplace": False}):
            is_plain = all(isinstance(x, fx.Node) and op.at(x).shape == op.shape for x in op.node.args)
            return _ELEMENTWISE[op.kind] if is_plain and op.node.meta.get("dtype") == torch.float32 else None
        return self._recordings.get(op.module)

    def _join_runs(self, graph: Captured) -> None:
        """A run is consecutive nodes that read one tensor from outside, and of which only the last is read there."""
        overwritten, pending = overwritten_nodes(graph), ops(graph)[::-1]
        while pending:
            members, run, length = pending[-1].node.all_input_nodes[:1], Run(), 0
            for op in reversed(pending):
                part = self._part(op) if op.node not in overwritten else None
                if not part or not op.node.args or not all(x in members for x in op.node.args):
                    break
                run.append((part, [members.index(x) for x in op.node.args]))  # type: ignore[arg-type]
                members.append(op.node)
                length = len(run) if all(user in members for node in members[1:-1] for user in node.users) else length
            del pending[-max(1, length) :]
            if length > 1:
                last = members[length]
                last.op, last.target, last.kwargs = "call_function", _stand_in, {}
                last.args = members[0], self._added(run[:length])
                for node in reversed(members[1:length]):
                    graph.graph.erase_node(node)
        graph.recompile()

    @contextmanager
    def known(self) -> Iterator[None]:
        """For the time in which an exporter runs."""
        token = _RUNS.set(self._runs)
        try:
            yield
        finally:
            _RUNS.reset(token)

    def spell_out(self, graph: ir.Graph) -> None:
        constants: dict[int, ir.Value] = {}
        for node in [node for node in graph.all_nodes() if (node.domain, node.op_type) == (DOMAIN, SCHEMA.name)]:
            tape = ir.tape.Tape()

            def step(part: Part, *inputs: ir.Value, tape: ir.tape.Tape = tape) -> ir.Value:
                if isinstance(part, Recording):
                    return part.spell(tape, graph, inputs[0], constants)
                return tape.op(part.operator, inputs, part.attributes)

            result = _through(self._runs[node.attributes["index"].as_int()], node.inputs[0], step)
            ir.convenience.replace_nodes_and_values(node.graph, node, [node], tape.nodes, node.outputs, [result])  # type: ignore[arg-type]
