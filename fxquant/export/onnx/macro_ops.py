"""Puts one node in place of each chain of layers and grids while an exporter traces, and expands it afterwards.

Exporters are slow for each node and each buffer, and a student has several times as many as its model. That node, a
macro op, holds only the chain's index. It can also compute the chain's values, which the older exporter
needs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
import torch.nn.functional as F
from onnx.defs import OpSchema
from torch import Tensor, fx, nn

from fxquant.export.lowering import FixedGrid, IntegerLayer, Primitives
from fxquant.export.onnx.nodes import DOMAIN, NotRecorded, Recording
from fxquant.graph.dataflow import overwritten_nodes
from fxquant.graph.module import Captured, regions
from fxquant.graph.ops import Op, ops
from fxquant.internals.patching import holding
from fxquant.internals.torch import buffer_dict, set_member_dicts


class _Elementwise(NamedTuple):
    function: Callable[..., Tensor]
    operator: str
    attributes: dict[str, float] | None = None


ELEMENTWISE = {
    "relu": _Elementwise(torch.relu, "Relu"),
    "sigmoid": _Elementwise(torch.sigmoid, "Sigmoid"),
    "hardsigmoid": _Elementwise(F.hardsigmoid, "HardSigmoid", {"alpha": 1 / 6, "beta": 0.5}),
    "add": _Elementwise(torch.add, "Add"),
    "mul": _Elementwise(torch.mul, "Mul"),
}
_Operation = Recording | _Elementwise


class _Link(NamedTuple):
    operation: _Operation
    inputs: list[int]
    """0 is the chain's own input, 1 is the result of its first link, and so on."""


_Chain = list[_Link]
# A custom op takes only tensors and numbers, so it finds its chain here.
_CHAINS: ContextVar[list[_Chain]] = ContextVar("chains")


def _follow(chain: _Chain, start: Any, apply: Callable[..., Any]) -> Any:
    """The chain's result, where `apply(operation, *inputs)` gives the result of one link."""
    results = [start]
    for link in chain:
        results.append(apply(link.operation, *(results[index] for index in link.inputs)))
    return results[-1]


def _compute(x: Tensor, index: int) -> Tensor:
    def apply(operation: _Operation, *inputs: Tensor) -> Tensor:
        if isinstance(operation, Recording):
            return operation.written_by(Primitives(), *inputs)
        return operation.function(*inputs)

    return _follow(_CHAINS.get()[index], x, apply).contiguous()


def output_shape(index: int, sizes: list[Any]) -> list[Any]:
    """The shape that chain number `index` gives for an input of this shape. An unknown size is None."""

    def apply(operation: _Operation, sizes: list[Any], *_: Any) -> list[Any]:
        geometry = operation.geometry if isinstance(operation, Recording) else None
        if geometry is None:
            return sizes
        if not geometry.kernel:
            return [*sizes[:-1], geometry.out_channels]
        batch, _channels, *spatial = sizes
        if any(size is None for size in spatial):
            return [batch, geometry.out_channels, *[None] * len(spatial)]
        return [batch, geometry.out_channels, *geometry.output_sizes(spatial)]

    return _follow(_CHAINS.get()[index], sizes, apply)


_OPERATOR = torch.library.custom_op(f"{DOMAIN}::stand_in", _compute, mutates_args=())
_OPERATOR.register_fake(lambda x, index: x.new_empty(output_shape(index, list(x.shape))))
SCHEMA = OpSchema(
    "StandIn",
    DOMAIN,
    1,
    inputs=[OpSchema.FormalParameter("x", "T")],
    outputs=[OpSchema.FormalParameter("y", "T")],
    type_constraints=[("T", ["tensor(float)"], "")],
    attributes=[OpSchema.Attribute("index", OpSchema.AttrType.INT, "")],
)


def _macro_op(x: Tensor, index: int) -> Tensor:
    return torch.ops.fxquant.stand_in(x if x.dtype == torch.float32 else x.float(), index)


def _is_among(argument: Any, places: dict[fx.Node, int]) -> bool:
    return isinstance(argument, fx.Node) and argument in places


class _StandInPrimitives(Primitives):
    """The primitives of one recorded module. They serve each call of it that is no part of a longer chain."""

    def __init__(self, index: int) -> None:
        self.index = index

    def requantize(self, x: Tensor, *_: Any) -> Tensor:
        return _macro_op(x, self.index)

    def compute(self, x: Tensor, layer: IntegerLayer) -> Tensor:
        has_batch = x.dim() >= len(layer.geometry.kernel) + 2
        return _macro_op(x, self.index) if has_batch else _macro_op(x[None], self.index)[0]


class MacroOps:
    """Construct it on a lowered student, export that inside `active()`, and give the ONNX graph to `expand`."""

    def __init__(self, lowered: Captured) -> None:
        """Edits `lowered` in place."""
        self._chains: list[_Chain] = []
        self._recordings: dict[nn.Module, Recording] = {}
        for path, module in lowered.named_modules():
            if isinstance(module, (FixedGrid, IntegerLayer)):
                self._record(module, path)
        for _, graph in regions(lowered):
            self._replace_chains(graph)

    def _record(self, module: FixedGrid | IntegerLayer, path: str) -> None:
        try:
            recording = Recording(module, f"model.{path}")
        except NotRecorded:
            return  # Such a module, as for a format of the user's own, is traced as usual.
        self._recordings[module] = recording
        module.primitives = _StandInPrimitives(self._register([_Link(recording, [0])]))
        # The buffers become plain attributes, because the exporter would trace even a buffer that nothing reads.
        vars(module).update(buffer_dict(module))
        set_member_dicts(module, buffers={})

    def _register(self, chain: _Chain) -> int:
        self._chains.append(chain)
        return len(self._chains) - 1

    def _replace_chains(self, graph: Captured) -> None:
        overwritten = overwritten_nodes(graph)
        found = ops(graph)
        start = 0
        while start < len(found):
            chain = self._longest_chain(found, start, overwritten)
            if len(chain) > 1:
                nodes = [op.node for op in found[start : start + len(chain)]]
                chain_input = nodes[0].all_input_nodes[0]
                last = nodes.pop()
                last.op = "call_function"
                last.target = _macro_op
                last.kwargs = {}
                last.args = (chain_input, self._register(chain))
                for node in reversed(nodes):
                    graph.graph.erase_node(node)
            start += max(1, len(chain))
        graph.recompile()

    def _longest_chain(self, found: list[Op], start: int, overwritten: set[fx.Node]) -> _Chain:
        """The most ops from `start` on that read one tensor from outside, and of which only the last is read there."""
        places = dict.fromkeys(found[start].node.all_input_nodes[:1], 0)
        outside_readers: set[fx.Node] = set()  # They read a link other than the last.
        links: _Chain = []
        length = 0
        for index in range(start, len(found)):
            op = found[index]
            operation = None if op.node in overwritten else self._operation_of(op)
            if operation is None or not op.node.args or not all(_is_among(x, places) for x in op.node.args):
                break
            links.append(_Link(operation, [places[x] for x in op.node.args]))  # type: ignore[index]
            places[op.node] = len(links)
            outside_readers.discard(op.node)
            if not outside_readers:
                length = len(links)
            outside_readers.update(op.node.users)
        return links[:length]

    def _operation_of(self, op: Op) -> _Operation | None:
        """None for an op that cannot be part of a chain."""
        if isinstance(op.module, IntegerLayer):
            # A recording has neither the padding nor the reshapes that the layer's `forward` may add.
            geometry = op.module.geometry
            is_plain = not geometry.pads_first and len(op.shape or ()) == len(geometry.kernel) + 2
            return self._recordings.get(op.module) if is_plain else None
        has_options = op.node.kwargs not in ({}, {"inplace": False})
        if op.kind in ELEMENTWISE and not op.has_hooks and not has_options:
            has_one_shape = all(isinstance(x, fx.Node) and op.at(x).shape == op.shape for x in op.node.args)
            return ELEMENTWISE[op.kind] if has_one_shape and op.dtype == torch.float32 else None
        return self._recordings.get(op.module)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Inside, the macro ops can find their chains. The exporter must run here."""
        with holding(_CHAINS, self._chains):
            yield

    def expand(self, graph: ir.Graph) -> None:
        """Replace each macro op in the exported graph by the ONNX nodes of its chain."""
        constants: dict[int, ir.Value] = {}
        macro_nodes = [node for node in graph.all_nodes() if (node.domain, node.op_type) == (DOMAIN, SCHEMA.name)]
        for node in macro_nodes:
            self._expand(node, graph, constants)

    def _expand(self, node: ir.Node, graph: ir.Graph, constants: dict[int, ir.Value]) -> None:
        tape = ir.tape.Tape()

        def apply(operation: _Operation, *inputs: ir.Value) -> ir.Value:
            if isinstance(operation, Recording):
                return operation.write_to(tape, graph, inputs[0], constants)
            return tape.op(operation.operator, inputs, operation.attributes)

        result = _follow(self._chains[node.attributes["index"].as_int()], node.inputs[0], apply)
        ir.convenience.replace_nodes_and_values(node.graph, node, [node], tape.nodes, node.outputs, [result])  # type: ignore[arg-type]
