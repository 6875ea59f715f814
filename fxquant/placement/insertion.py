"""Carries out a placement."""

from collections import Counter
from typing import Any

from torch import fx

from fxquant.graph.analysis import readers
from fxquant.graph.editing import Editor, swap_modules
from fxquant.graph.module import Captured
from fxquant.graph.neighbors import producer_of
from fxquant.graph.ops import Op, ops
from fxquant.nn import ActivationQuantizer, DynamicQuantizer, FixedQuantizer, QuantLayer
from fxquant.placement.grids import RUNS_IN_FLOAT, RUNS_ON_INTEGERS, keeps_grid
from fxquant.placement.planning import Placement, Planner, Range, inputs_of
from fxquant.targets import Target


def insert_quantizers(graph: Captured, placement: Placement, target: Target) -> None:
    editor, device = Editor(graph), next(graph.parameters()).device
    paths: dict[Range, str] = {}
    made: dict[tuple[fx.Node, Range], fx.Node] = {}
    quantized: dict[fx.Node, fx.Node] = {}

    def quantize(source: Op, wanted: Range, users: list[fx.Node], reader: Op) -> fx.Node:
        if wanted not in paths:
            is_own = target.layers_own_quantizers and isinstance(reader.module, QuantLayer) and users == [reader.node]
            path = f"{reader.path}.input_quantizer" if is_own else f"quantizers.{source.node.name}"
            paths[wanted] = editor.add(_quantizer(wanted, reader).to(device), path)
        producer = producer_of(source)
        is_sink = isinstance(producer.module, QuantLayer) and len(producer.node.args) == 2
        if is_sink and target.requantizes and wanted.scheme.is_one_grid:
            _tell(producer.node, paths[wanted])
        return editor.insert_after(source.node, paths[wanted], users)

    found = ops(graph)
    for op, sources in [(op, inputs_of(op) if op.node in placement.kernels else []) for op in found]:
        for source in dict.fromkeys(sources):
            if copy := placement.copies.get((source, op.node)):
                given = quantized.get(source, source)
                made[given, copy] = made.get((given, copy)) or quantize(op.at(given), copy, [op.node], op)
                op.node.replace_input_with(given, made[given, copy])
        if isinstance(op.module, QuantLayer):
            op.node.args, op.node.kwargs = (op.operands[0],), {}
            op.node.meta[RUNS_IN_FLOAT] = not placement.kernels[op.node].weights
            if op.module.precision.input_scheme:
                _tell(op.node, _quantizer_before(op.at(op.operands[0])))
        elif op.node in placement.kernels:
            op.node.meta[RUNS_ON_INTEGERS] = True
        if op.node in placement.outputs:
            end, output = placement.outputs[op.node]
            quantized[end] = quantize(op.at(end), output, readers(end), op)
            end.meta.update({} if end is op.node or op.at(end).bounds else {RUNS_ON_INTEGERS: True})
    editor.finish()


def place_again(graph: Captured, target: Target, prefix: str) -> list[ActivationQuantizer]:
    """After layers have changed their precision. Returns the quantizers that stayed, with their ranges."""
    old, editor = _quantizers_by_place(graph), Editor(graph)
    for op in ops(graph):
        op.node.meta.pop(RUNS_ON_INTEGERS, None)
        if isinstance(op.module, QuantLayer):
            op.node.args = op.node.args[:1]
        elif isinstance(op.module, ActivationQuantizer):
            op.node.replace_all_uses_with(op.operands[0])
    editor.finish()
    insert_quantizers(graph, Planner(graph, target, prefix).place(), target)
    kept = {new: old[place] for place, new in _quantizers_by_place(graph).items() if place in old}
    swap_modules(graph, kept)
    return list(kept.values())


def _quantizers_by_place(graph: Captured) -> dict[Any, ActivationQuantizer]:
    sources: dict[ActivationQuantizer, set[fx.Node]] = {}
    for op in (op for op in ops(graph) if isinstance(op.module, ActivationQuantizer)):
        source = op
        while source.kind == "quantize":
            source = source.at(source.operands[0])
        sources.setdefault(op.module, set()).add(source.node)
    places = Counter((type(each), each.scheme, frozenset(nodes)) for each, nodes in sources.items())
    keys = (((type(each), each.scheme, frozenset(nodes)), each) for each, nodes in sources.items())
    return {place: each for place, each in keys if places[place] == 1}


def _quantizer(wanted: Range, reader: Op) -> ActivationQuantizer:
    if wanted.fixed:
        return FixedQuantizer(wanted.scheme, *wanted.fixed)
    if wanted.scheme.is_one_grid:
        return ActivationQuantizer(wanted.scheme, wanted.limits)
    geometry = reader.module.geometry
    if wanted.scheme.dynamic:
        return DynamicQuantizer(wanted.scheme, geometry.channel_axis)
    return ActivationQuantizer(wanted.scheme, shape=geometry.per_channel(reader.module.input_factors).shape)


def _quantizer_before(op: Op) -> str:
    while keeps_grid(op):
        op = op.at(op.operands[0])
    return str(op.node.target)


def _tell(layer: fx.Node, quantizer: str) -> None:
    """Pass a quantizer to a layer as one more argument: first that of its input, then that of its output."""
    with layer.graph.inserting_before(layer):
        layer.args = (*layer.args, layer.graph.create_node("get_attr", quantizer, name="grid"))
