"""Decides from a target's table which tensors are quantized, without editing the graph."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from fxquant.formats import Scheme
from fxquant.graph.analysis import overwritten_nodes, readers
from fxquant.graph.module import Captured
from fxquant.graph.neighbors import spatial_mean_axes
from fxquant.graph.ops import Op, ops
from fxquant.nn import ChannelScale, QuantLayer
from fxquant.placement.grids import computes, fixed_by_sizes, keeps_grid
from fxquant.targets import FixedRange, Kernel, Target
from fxquant.targets.kernel import CLIPS

BY_TARGET = "target"
"""Among the `declined` of a node: what its target's `why_not` said."""
UNLIMITED = (-math.inf, math.inf)
SIGMOID_SATURATES = 7.0
# Beyond these inputs, 8 bits of the results no longer change.
_SATURATED = {"sigmoid": (-SIGMOID_SATURATES, SIGMOID_SATURATES), "tanh": (-3.5, 3.5)}


@dataclass(eq=False)
class Range:
    """One quantizer to be. All the places that hold this very object share it."""

    scheme: Scheme
    limits: tuple[float, float] = UNLIMITED
    fixed: FixedRange | None = None


@dataclass(frozen=True)
class Placement:
    outputs: dict[fx.Node, tuple[fx.Node, Range]] = field(default_factory=dict)
    """For a kernel: the node in which it ends, and the range through which all read that."""
    copies: dict[tuple[fx.Node, fx.Node], Range] = field(default_factory=dict)
    """For a tensor and a reader: the range of a quantized copy that the tensor's other readers need not see."""
    kernels: dict[fx.Node, Kernel] = field(default_factory=dict)


def inputs_of(op: Op) -> list[fx.Node]:
    """Its operands but for plain numbers, and any other float tensors that it reads."""
    operands = [] if op.kind == "output" else [node for node in op.operands if isinstance(node, fx.Node)]
    operands = [node for node in operands if node.meta.get("bases", True)]  # a size is a plain number too
    if op.kind in ("view_as", "reshape_as", "expand_as", "type_as", "to"):  # which read no value of the other
        return operands
    return [*operands, *(node for node in op.node.all_input_nodes if op.at(node).is_float and node not in operands)]


def why_no_kernel(op: Op, target: Target) -> str | None:
    """For an op that is no `QuantLayer`."""
    if op.is_layer:
        return "it is not a quantized layer"
    if reason := op.node.meta.get("declined", {}).get(BY_TARGET):
        return str(reason)
    if op.kind == "getitem" and (whole := op.at(op.operands[0])).shape is None:
        return f"it takes a part of what `{whole.kind}` gives, which no kernel can"
    if op.kind not in target.kernels:
        return f"the table has no kernel for {op.kind!r}"
    if all(kernel.optional for kernel in target.kernels[op.kind]) and op.kind != "output":
        if not all(operand in inputs_of(op) for operand in op.operands) or "alpha" in op.node.kwargs:
            return "an optional kernel takes no plain number"
        if op.kind == "mean" and spatial_mean_axes(op) != list(range(2, len(op.at(op.operands[0]).shape or ()))):
            return "it is no global pool"
    is_float = op.is_float or op.kind == "output"
    return (
        None if is_float and all(op.at(node).is_float for node in inputs_of(op)) else "it is not on float tensors alone"
    )


class Planner:
    keeps_grid = staticmethod(keeps_grid)

    def __init__(self, graph: Captured, target: Target, prefix: str = "") -> None:
        self.target, self.placement = target, Placement()
        self.ops = {op.node: op for op in ops(graph, prefix)}
        self.overwritten = overwritten_nodes(graph)
        """Tensors that do not stay on a grid."""
        self.fixed = fixed_by_sizes(list(self.ops.values()))
        """Tensors that a file holds as constants, and that only their readers quantize."""
        self.wanted: dict[fx.Node, Scheme | None] = {}
        """Tensors that reach a kernel on integers, each with the widest scheme in which one reads its own values."""
        self.on_grid: dict[fx.Node, Range] = {}
        self._copies: dict[tuple[fx.Node, Scheme], Range] = {}
        self._ends: set[fx.Node] = set()
        self._before_layers: set[fx.Node] = set()

    def place(self) -> Placement:
        for op in reversed(self.ops.values()):
            self._look_ahead(op)
            if isinstance(op.module, QuantLayer) or op.node in self._before_layers:
                self._before_layers.update(op.node.all_input_nodes)
        for op in self.ops.values():
            if op.node.meta.get("writes"):
                self._copies = {key: copy for key, copy in self._copies.items() if key[0] not in self.overwritten}
            if isinstance(op.module, QuantLayer):
                self._place_layer(op)
            elif op.node in self._ends or self._place_kernel(op):
                continue
            elif self.keeps_grid(op) and op.operands[0] in self.on_grid and op.node not in self.overwritten:
                self.on_grid[op.node] = self.on_grid[op.operands[0]]
            elif not self.target.allows_float and not computes(op) and op.node not in self.fixed:
                self._place_input(op)
        return self.placement

    def output_scheme(self, kernel: Kernel, end: Op, inputs: list[Scheme]) -> Scheme:
        """That of its readers, or else that of its inputs with at least 8 bits."""
        widest = max(inputs, key=lambda scheme: scheme.bits)
        choices = (self.wanted.get(end.node), widest.at_least(8, signed=False), widest)
        return next((scheme for scheme in choices if scheme and kernel.takes(scheme)), kernel.inputs or widest)

    def _kernels(self, op: Op) -> list[Kernel]:
        kernels = () if op.node in self.fixed or why_no_kernel(op, self.target) else self.target.kernels[op.kind]
        return [kernel for kernel in kernels if not kernel.optional or op.node in self.wanted or op.kind == "output"]

    def _is_fused_product(self, op: Op) -> bool:
        """Only a graph that is placed again has one."""
        return isinstance(op.module, ChannelScale) and bool(self.target.scales_channels_freely)

    def _look_ahead(self, op: Op) -> None:
        if isinstance(op.module, QuantLayer):
            if not self.target.kernel_of(op)[0].inputs:
                return
            scheme = None if op.module.is_helper else op.module.precision.input_scheme
        elif kernels := self._kernels(op):
            scheme = self.wanted.get(op.node) if kernels[0].output == "same" or self.keeps_grid(op) else None
        elif op.node in self.wanted and (self.keeps_grid(op) or op.bounds or self._is_fused_product(op)):
            scheme = None if op.bounds and not self.keeps_grid(op) else self.wanted[op.node]
        else:
            return
        for source in inputs_of(op):
            schemes = [each for each in (self.wanted.get(source), scheme) if each and each.is_one_grid]
            self.wanted[source] = max(schemes, key=lambda each: each.bits, default=None)

    def _place_input(self, op: Op) -> None:
        """It is quantized before anything moves its values, in the scheme of its own readers or of the first layer."""
        layers = (each.module for each in self.ops.values() if isinstance(each.module, QuantLayer))
        schemes = (self.wanted.get(op.node), *(layer.precision.input_scheme for layer in layers))
        if op.is_float and (scheme := next((each for each in schemes if each and each.is_one_grid), None)):
            self._end(op, op, Range(scheme if self.wanted.get(op.node) else scheme.at_least(8, signed=False)))

    def _place_layer(self, op: Op) -> None:
        source, scheme, kernel = op.operands[0], op.module.precision.input_scheme, self.target.kernel_of(op)[0]
        self.placement.kernels[op.node] = kernel
        if scheme is None:
            return
        found = self.on_grid.get(source)
        if self.target.layers_own_quantizers or not scheme.is_one_grid:
            found = self.placement.copies[source, op.node] = Range(scheme)
        elif not found or (found.scheme != scheme and not op.module.is_helper):
            found = self._copy(source, op, scheme)
        self._place_output(op, kernel, [(source, found)], [scheme])

    def _place_kernel(self, op: Op) -> bool:
        for kernel in self._widest_first(op):
            sources = inputs_of(op)
            if op.kind == "output" and isinstance(kernel.output, FixedRange) and kernel.inputs:
                self.placement.kernels[op.node], fixed = kernel, Range(kernel.inputs, fixed=kernel.output)
                self.placement.copies.update({(source, op.node): fixed for source in sources})
                return True
            if kernel.joins_conv:
                if self._join_conv(op, kernel, sources):
                    return True
                continue
            found = [self._at_hand(source, kernel) for source in sources]
            if kernel.optional and not (all(found) and any(source in self.on_grid for source in sources)):
                continue
            inputs = []
            for source, at_hand in zip(sources, found, strict=True):
                inputs.append((source, at_hand or self._copy(source, op, kernel.inputs)))  # type: ignore[arg-type]
                if at_hand and at_hand is not self.on_grid.get(source):
                    self.placement.copies[source, op.node] = at_hand
            self.placement.kernels[op.node] = kernel
            self._place_output(op, kernel, inputs, [each.scheme for _, each in inputs])
            return True
        return False

    def _widest_first(self, op: Op) -> list[Kernel]:
        """On the way from the last layers to an output, 16 bits that have been paid for are not rounded to 8."""
        given = [self.on_grid[source].scheme for source in inputs_of(op) if source in self.on_grid]
        if not given or op.node in self._before_layers:
            return self._kernels(op)
        widest = max(given, key=lambda scheme: scheme.bits)
        return sorted(self._kernels(op), key=lambda kernel: not kernel.optional and not kernel.takes(widest))

    def _join_conv(self, op: Op, kernel: Kernel, sources: list[fx.Node]) -> bool:
        for conv in (self.ops[source] for source in sources if readers(source) == [op.node]):
            layer = conv.module if isinstance(conv.module, QuantLayer) and conv.module.geometry.kernel else None
            scheme = layer.precision.input_scheme if layer else None
            if scheme and kernel.takes(scheme) and all(self.ops[source].shape == op.shape for source in sources):
                self.placement.kernels[op.node] = kernel
                for source in sources:
                    if source is not conv.node and source not in self.on_grid:
                        self._copy(source, op, scheme)
                return True
        return False

    def _at_hand(self, source: fx.Node, kernel: Kernel) -> Range | None:
        """A copy that a layer reads in 8 bits or more is good enough too, as at the start of a skip path."""
        copies = [copy for (node, scheme), copy in self._copies.items() if node is source and scheme.bits in (8, 16)]
        choices = [self.on_grid.get(source), *sorted(copies, key=lambda copy: -copy.scheme.bits)]
        return next((each for each in choices if each and kernel.takes(each.scheme)), None)

    def _copy(self, source: fx.Node, reader: Op, scheme: Scheme) -> Range:
        limits = UNLIMITED if source in self._ends else self.ops[source].bounds or UNLIMITED
        copy = self.placement.copies[source, reader.node] = self._copies.get((source, scheme)) or Range(scheme, limits)
        if source not in self.overwritten or source in self._ends:
            self._copies[source, scheme] = copy
        return copy

    def _place_output(self, op: Op, kernel: Kernel, inputs: list[tuple[fx.Node, Range]], schemes: list[Scheme]) -> None:
        """An activation that the kernel fuses is part of it. If that is a clip, the range does its work."""
        if kernel.output == "float" or not readers(op.node):
            return
        following = [self.ops[node] for node in readers(op.node)]
        only = following[0] if len(following) == 1 else None
        end = only if only and only.kind in kernel.fuses and (only.bounds or only.kind not in CLIPS) else op
        products = [each for each in map(self.ops.__getitem__, readers(end.node)) if self._is_fused_product(each)]
        end = (
            products[0]
            if len(products) == len(readers(end.node)) == 1 and not isinstance(op.module, QuantLayer)
            else end
        )
        scheme, limits = self.output_scheme(kernel, end, schemes), end.bounds or UNLIMITED
        if end.kind == "sigmoid" or (op.kind == "sigmoid" and not end.bounds):
            limits = (0.0, 1.0)
        if only and end is op and max(each.bits for each in schemes) <= 8:
            is_rounded = self._kernels(only) or (only.kind == "sigmoid" and only.node in self.wanted)
            limits = _SATURATED.get(only.kind, limits) if is_rounded else limits
        if isinstance(kernel.output, FixedRange):
            self._end(op, end, Range(kernel.inputs or scheme, fixed=kernel.output))
        else:
            self._end(op, end, self._shared(op, inputs) if kernel.output == "same" else Range(scheme, limits))

    def _end(self, op: Op, end: Op, output: Range) -> None:
        if readers(end.node):
            self.placement.outputs[op.node] = (end.node, output)
            self._ends.add(end.node)
            self.on_grid.update({} if end.node in self.overwritten else {end.node: output})

    def _shared(self, op: Op, inputs: list[tuple[fx.Node, Range]]) -> Range:
        """Make the inputs' ranges one. A fixed or narrower one cannot join, and its tensor is quantized again."""
        ranges = list(dict.fromkeys(each for _, each in inputs))
        if len(ranges) == 1 and op.kind not in ("add", "sub", "mul"):
            return ranges[0]
        shared = Range(max((each.scheme for each in ranges), key=lambda scheme: scheme.bits))
        joining = [each for each in ranges if each.scheme == shared.scheme and not each.fixed]
        if op.kind not in ("add", "sub", "mul"):  # whose results leave the limits of their inputs
            shared.limits = (min(each.limits[0] for each in ranges), max(each.limits[1] for each in ranges))
        self.placement.copies.update({(source, op.node): shared for source, each in inputs if each not in joining})
        holders: list[dict[Any, Range]] = [self.on_grid, self._copies, self.placement.copies]
        for holder in holders:
            holder.update({key: shared for key, each in holder.items() if each in joining})
        outputs = self.placement.outputs
        outputs.update({key: (end, shared) for key, (end, each) in outputs.items() if each in joining})
        return shared
