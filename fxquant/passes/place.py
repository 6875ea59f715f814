"""Decides which tensors are quantized."""

import math
from dataclasses import fields

from torch import fx

from fxquant.formats import Format, IntFormat
from fxquant.graph.analysis import overwritten_nodes, readers
from fxquant.graph.editing import Editor
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, ops
from fxquant.nn import ActivationQuantizer, QuantLayer
from fxquant.nn.equalization import producer_of, spatial_mean_axes
from fxquant.nn.grids import keeps_grid
from fxquant.nn.quantizers import PairLimit
from fxquant.passes.base import TargetPass
from fxquant.patterns import rewrite
from fxquant.targets import Target

_UNLIMITED = (-math.inf, math.inf)
_SIGMOID_INPUT = (-7.0, 7.0)  # beyond it, an 8-bit sigmoid no longer changes


class FitTarget(TargetPass):
    """Put a graph of `QuantLayer`s in the form that the target's integer kernels run exactly."""

    def edit(self, graph: Captured, prefix: str) -> None:
        rewrite(graph, self.target.rules, prefix)
        for layer in graph.modules():
            if isinstance(layer, QuantLayer):
                layer.weight_quantizer.is_symmetric |= self.target.symmetric_weights
                layer.weight_quantizer.pair_limit = self._pair_limit(layer)

    def _pair_limit(self, layer: QuantLayer) -> PairLimit | None:
        geometry = layer.geometry
        adds_pairs = layer.precision.is_integer and not (geometry.is_depthwise or geometry.is_transposed)
        if not self.target.pair_limit or not adds_pairs:
            return None
        # With one input channel to a group, there is nothing else to pair with.
        spans_positions = self.target.pairs_span_positions or 1 < geometry.groups == geometry.in_channels
        positions = math.prod(geometry.kernel) if spans_positions else 1
        return PairLimit(self.target.pair_limit, geometry.in_channels // geometry.groups * positions)


class PlaceQuantizers(TargetPass):
    """Quantize the input of every `QuantLayer`, and whatever else keeps the target on integers between them."""

    def apply(self, model: Captured) -> Captured:
        settings = {field.name: getattr(self.target, field.name) for field in fields(Target) if field.name != "rules"}
        model.meta["target"] = Target(**settings)  # the rules have done their work, and are code
        return super().apply(model)

    def edit(self, graph: Captured, prefix: str) -> None:
        if not any(op.kind == "quantize" for op in ops(graph)):
            _Placement(graph, self.target).run()


def _unsigned(bits: int) -> IntFormat:
    return IntFormat(bits, signed=False)


class _Placement:
    def __init__(self, graph: Captured, target: Target) -> None:
        self.graph, self.target, self.editor = graph, target, Editor(graph)
        self.ops = {op.node: op for op in ops(graph)}
        self.overwritten = overwritten_nodes(graph)
        """Tensors that do not stay on a grid."""
        self.wanted: set[fx.Node] = set()
        """Tensors that reach a layer through ops that run on integers."""
        self.read_as: dict[fx.Node, int] = {}
        """The widest format in which a layer reads a tensor's own values."""
        self.on_grid: dict[fx.Node, tuple[str, Format]] = {}
        """The quantizer whose grid a tensor lies on."""
        self.copies: dict[tuple[fx.Node, Format], fx.Node] = {}
        """Quantized copies that only some readers of a tensor see."""

    def run(self) -> None:
        for op in reversed(self.ops.values()):
            self._look_ahead(op)
        for op in self.ops.values():
            if isinstance(op.module, QuantLayer):
                self._feed_layer(op)
                geometry = op.module.geometry
                is_integer_conv = geometry.kernel and not geometry.is_transposed and op.module.precision.is_integer
                if self.target.quantizes_conv_outputs and is_integer_conv:
                    self._quantize_output(op, max(8, op.module.input_grid.bits))
            elif op.node in self.on_grid:
                continue
            elif keeps_grid(op) and op.operands[0] in self.on_grid and op.node not in self.overwritten:
                self.on_grid[op.node] = self.on_grid[op.operands[0]]
            elif self._is_integer_op(op) and op.node in self.wanted:
                self._run_on_integers(op)
        self.editor.finish()

    def _is_integer_op(self, op: Op) -> bool:
        if op.kind == "mean" and spatial_mean_axes(op) != list(range(2, len(op.at(op.operands[0]).shape or ()))):
            return False
        are_tensors = all(isinstance(operand, fx.Node) for operand in op.operands)
        return op.kind in self.target.integer_ops and op.is_float and are_tensors and "alpha" not in op.node.kwargs

    def _look_ahead(self, op: Op) -> None:
        if isinstance(op.module, QuantLayer) and op.module.precision.is_integer:
            bits = op.module.input_grid.bits if not op.module.is_helper else 0
        elif op.node in self.wanted and (keeps_grid(op) or op.bounds or self._is_integer_op(op)):
            bits = self.read_as.get(op.node, 0) if keeps_grid(op) else 0
        else:
            return
        for source in op.operands:
            self.wanted.add(source)
            self.read_as[source] = max(bits, self.read_as.get(source, 0))

    def _quantize(
        self, source: Op, grid: Format, limits: tuple[float, float], users: list[fx.Node], path: str = ""
    ) -> fx.Node:
        device = next(self.graph.parameters()).device
        target = self.editor.add(ActivationQuantizer(grid, limits).to(device), path or f"quantizers.{source.node.name}")
        node = self.editor.insert_after(source.node, target, users)
        self.on_grid[node] = (target, grid)
        producer = producer_of(source)
        lacks_sink = isinstance(producer.module, QuantLayer) and len(producer.node.args) == 2
        if lacks_sink and self.target.quantizes_conv_outputs:
            self._tell(producer.node, target)
        return node

    def _quantize_output(self, op: Op, default_bits: int) -> None:
        """A clip that follows is part of the op: the quantizer's range does its work."""
        following = [self.ops.get(node) for node in readers(op.node)]
        only = following[0] if len(following) == 1 else None
        end = only if only and only.bounds else op
        limits = end.bounds or ((0.0, 1.0) if op.kind == "sigmoid" else _UNLIMITED)
        if only and only.kind == "sigmoid" and only.node in self.wanted and default_bits <= 8:
            limits = _SIGMOID_INPUT
        if readers(end.node):
            node = self._quantize(end, _unsigned(self.read_as.get(end.node) or default_bits), limits, readers(end.node))
            if end.node in self.overwritten:
                del self.on_grid[node]

    def _run_on_integers(self, op: Op) -> None:
        """An operand that a layer reads in 8 bits or more is good enough here too, as at the start of a skip path."""
        copies = {x: self.copies.get((x, _unsigned(16))) or self.copies.get((x, _unsigned(8))) for x in op.operands}
        operands = [source if source in self.on_grid else copies[source] for source in op.operands]
        if all(operands) and any(source in self.on_grid for source in op.operands):
            for source, operand in zip(op.operands, operands, strict=True):
                op.node.replace_input_with(source, operand)  # type: ignore[arg-type]
            op.node.meta["runs_on_integers"] = True
            self._quantize_output(op, max(8, *(self.on_grid[operand][1].bits for operand in op.operands)))

    def _feed_layer(self, layer: Op) -> None:
        source, grid = layer.operands[0], layer.module.input_grid
        origin = self.ops.get(source) or layer.at(source)
        if self.target.layers_own_quantizers:
            source = self._quantize(origin, grid, _UNLIMITED, [layer.node], f"{layer.path}.input_quantizer")
        elif source not in self.on_grid or (self.on_grid[source][1] != grid and not layer.module.is_helper):
            if (source, grid) not in self.copies or source in self.overwritten:
                self.copies[source, grid] = self._quantize(origin, grid, origin.bounds or _UNLIMITED, [layer.node])
            source = self.copies.pop((source, grid)) if source in self.overwritten else self.copies[source, grid]
        layer.node.args, layer.node.kwargs = (source,), {}
        self._tell(layer.node, self.on_grid[source][0])

    def _tell(self, layer: fx.Node, quantizer: str) -> None:
        """Pass a quantizer to a layer as one more argument: first that of its input, then that of its output."""
        with self.graph.graph.inserting_before(layer):
            layer.args = (*layer.args, self.graph.graph.create_node("get_attr", quantizer, name="grid"))
