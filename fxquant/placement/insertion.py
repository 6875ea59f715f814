"""Carries out a placement."""

from collections import Counter
from typing import Any

from torch import fx

from fxquant.graph.dataflow import readers
from fxquant.graph.editing import Editor, swap_modules
from fxquant.graph.module import Captured
from fxquant.graph.neighbors import producer_of
from fxquant.graph.ops import Op, ops
from fxquant.nn import ActivationQuantizer, DynamicQuantizer, FixedQuantizer, OwnActivationQuantizer, QuantLayer
from fxquant.nn.blocks import BlockQuantizer
from fxquant.placement.grids import RUNS_IN_FLOAT, RUNS_ON_INTEGERS, keeps_grid
from fxquant.placement.plan import Placement, Range
from fxquant.placement.planning import Planner, inputs_of
from fxquant.placement.state import with_states_on_one_grid
from fxquant.targets import Target


def insert_quantizers(graph: Captured, placement: Placement, target: Target) -> None:
    _Inserter(graph, with_states_on_one_grid(graph, placement), target).run()


class _Inserter:
    def __init__(self, graph: Captured, placement: Placement, target: Target) -> None:
        self.graph, self.placement, self.target = graph, placement, target
        self.editor = Editor(graph)
        self.device = next(graph.parameters()).device
        self._paths: dict[Range, str] = {}
        """Where the quantizer of each range stands in the module tree."""
        self._copies: dict[tuple[fx.Node, Range], fx.Node] = {}
        """The call that quantizes a tensor to a range, which all readers of that copy share."""
        self._quantized: dict[fx.Node, fx.Node] = {}
        """For the last node of a kernel, the call of the quantizer behind it."""

    def run(self) -> None:
        with_kernels = [op for op in ops(self.graph) if op.node in self.placement.kernels]
        # The placement knows the inputs as they are before any quantizer is inserted.
        inputs = {op.node: inputs_of(op) for op in with_kernels}
        for op in ops(self.graph):
            if op.node in inputs:
                self._quantize_inputs(op, inputs[op.node])
                self._mark_kernel(op)
            if op.node in self.placement.outputs:
                self._quantize_output(op)
        self.editor.finish()

    def _quantize_inputs(self, op: Op, sources: list[fx.Node]) -> None:
        for source in dict.fromkeys(sources):
            copy = self.placement.copies.get((source, op.node))
            if copy is None:
                continue
            given = self._quantized.get(source, source)
            if (given, copy) not in self._copies:
                self._copies[given, copy] = self._quantize(op.at(given), copy, [op.node], op)
            op.node.replace_input_with(given, self._copies[given, copy])

    def _mark_kernel(self, op: Op) -> None:
        if not isinstance(op.module, QuantLayer):
            op.node.meta[RUNS_ON_INTEGERS] = True
            return
        op.node.args = (op.operands[0],)
        op.node.kwargs = {}
        op.node.meta[RUNS_IN_FLOAT] = not self.placement.kernels[op.node].weights
        if op.module.precision.input_scheme:
            _pass_quantizer(op.node, _quantizer_before(op.at(op.operands[0])))

    def _quantize_output(self, op: Op) -> None:
        end, output = self.placement.outputs[op.node]
        self._quantized[end] = self._quantize(op.at(end), output, readers(end), op)
        is_fused_activation = end is not op.node and not op.at(end).bounds
        if is_fused_activation:
            end.meta[RUNS_ON_INTEGERS] = True

    def _quantize(self, source: Op, wanted: Range, users: list[fx.Node], owner: Op) -> fx.Node:
        """Make `users` read `source` through the quantizer of `wanted`. `owner` is the op whose kernel asks for it."""
        if wanted not in self._paths:
            is_layer_input = isinstance(owner.module, QuantLayer) and users == [owner.node]
            if is_layer_input and self.target.layers_own_quantizers:
                path = f"{owner.path}.input_quantizer"
            else:
                path = f"quantizers.{source.node.name}"
            self._paths[wanted] = self.editor.add(_new_quantizer(wanted, owner).to(self.device), path)
        producer = producer_of(source)
        lacks_output_grid = isinstance(producer.module, QuantLayer) and len(producer.node.args) == 2
        if lacks_output_grid and self.target.requantizes and wanted.scheme.is_one_grid:
            _pass_quantizer(producer.node, self._paths[wanted])
        return self.editor.insert_after(source.node, self._paths[wanted], users)


def place_again(graph: Captured, target: Target, prefix: str) -> list[ActivationQuantizer]:
    """Place the quantizers anew, after layers have changed their precision.

    A quantizer whose scheme and tensors are the same as before keeps its range. Returns the quantizers that did.
    """
    old = _quantizers_by_place(graph)
    _remove_quantizers(graph)
    insert_quantizers(graph, Planner(graph, target, prefix).place(), target)
    kept = {new: old[place] for place, new in _quantizers_by_place(graph).items() if place in old}
    swap_modules(graph, kept)
    return list(kept.values())


def _remove_quantizers(graph: Captured) -> None:
    editor = Editor(graph)
    for op in ops(graph):
        op.node.meta.pop(RUNS_ON_INTEGERS, None)
        if isinstance(op.module, QuantLayer):
            op.node.args = op.node.args[:1]
        elif isinstance(op.module, ActivationQuantizer):
            op.node.replace_all_uses_with(op.operands[0])
    editor.finish()


def _quantizers_by_place(graph: Captured) -> dict[Any, ActivationQuantizer]:
    """A place is a quantizer's type, scheme and tensors. Quantizers that share a place are left out."""
    sources: dict[ActivationQuantizer, set[fx.Node]] = {}
    for op in ops(graph):
        if isinstance(op.module, ActivationQuantizer):
            source = op
            while source.kind == "quantize":
                source = source.at(source.operands[0])
            sources.setdefault(op.module, set()).add(source.node)
    places = {quantizer: (type(quantizer), quantizer.scheme, frozenset(nodes)) for quantizer, nodes in sources.items()}
    counts = Counter(places.values())
    return {place: quantizer for quantizer, place in places.items() if counts[place] == 1}


def _new_quantizer(wanted: Range, reader: Op) -> ActivationQuantizer:
    if wanted.fixed:
        return FixedQuantizer(wanted.scheme, *wanted.fixed)
    quantizer_type = ActivationQuantizer if wanted.scheme.quantizer is None else OwnActivationQuantizer
    if wanted.scheme.is_one_grid:
        return quantizer_type(wanted.scheme, wanted.limits)
    geometry = reader.module.geometry
    if wanted.scheme.scale_format:
        return BlockQuantizer(wanted.scheme, geometry.channel_axis)
    if wanted.scheme.dynamic:
        return DynamicQuantizer(wanted.scheme, geometry.channel_axis)
    return quantizer_type(wanted.scheme, shape=geometry.per_channel(reader.module.input_factors).shape)


def _quantizer_before(op: Op) -> str:
    while keeps_grid(op):
        op = op.at(op.operands[0])
    return str(op.node.target)


def _pass_quantizer(layer: fx.Node, quantizer: str) -> None:
    """Give a layer one more argument. The quantizer of its input comes first, and then the quantizer of its output."""
    with layer.graph.inserting_before(layer):
        layer.args = (*layer.args, layer.graph.create_node("get_attr", quantizer, name="grid"))
