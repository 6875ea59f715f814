"""The placement of format 1, frozen. A file's tensors fit only the quantizers that this planner places.

It shares no decision and no list of ops with the live planner, so that one may change. A target of format 1 allowed
float ops, gave each kernel's output an unsigned range of its own, and had only optional kernels besides its layers'.
"""

import operator
from collections.abc import Iterable

from torch import fx

from fxquant.formats import IntFormat, Scheme
from fxquant.graph.dataflow import overwritten_nodes, readers
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, ops
from fxquant.nn import ChannelGain, ChannelScale, QuantLayer
from fxquant.placement.plan import UNLIMITED, Placement, Range
from fxquant.targets import Kernel, Target

_MOVES_VALUES = ("identity", "reshape", "transpose", "max_pool", "relu")
_CLIPS = ("relu", "relu6", "hardtanh", "clamp")
_USEFUL_INPUTS = {"sigmoid": (-7.0, 7.0), "tanh": (-3.5, 3.5)}
"""Beyond these inputs, 8 bits of the results no longer change."""


def _keeps_grid(op: Op) -> bool:
    source = op.source
    if source is None or op.writes_in_place or op.dtype != source.dtype or not op.is_float:
        return False
    if op.kind == "resize":
        return bool(op.option("mode", 3, "nearest") == "nearest")
    if op.kind == "pad":
        return not op.option("value", 3)
    if op.kind == "dropout":
        return op.module is not None or op.option("training", 2, True) is not True
    return op.kind in _MOVES_VALUES or op.spelling is operator.getitem


def _inputs_of(op: Op) -> list[fx.Node]:
    """The op's operands except for plain numbers and sizes, and then any other float tensors that it reads."""
    operands = [node for node in op.main_operands if isinstance(node, fx.Node) and node.meta.get("bases", True)]
    return operands + [node for node in op.node.all_input_nodes if op.at(node).is_float and node not in operands]


def _is_global_pool(mean: Op) -> bool:
    rank = len(mean.at(mean.operands[0]).shape or ())
    given = mean.option("dim", 1)
    axes = [given] if isinstance(given, int) else given
    is_literal = isinstance(axes, (list, tuple)) and all(isinstance(axis, int) for axis in axes)
    reduced = sorted(axis % rank for axis in axes) if is_literal and rank else []
    return reduced == list(range(2, rank))


def _widest(schemes: Iterable[Scheme]) -> Scheme:
    return max(schemes, key=lambda scheme: scheme.bits)


class FrozenPlanner:
    def __init__(self, graph: Captured, target: Target, prefix: str) -> None:
        self.target = target
        self.placement = Placement()
        self.ops = {op.node: op for op in ops(graph, prefix)}
        self.overwritten = overwritten_nodes(graph)
        self.wanted: dict[fx.Node, Scheme | None] = {}
        """Tensors that reach a kernel on integers, each with the widest scheme in which a kernel reads its values."""
        self.on_grid: dict[fx.Node, Range] = {}
        self._copies: dict[tuple[fx.Node, Scheme], Range] = {}
        self._ends: set[fx.Node] = set()

    def place(self) -> Placement:
        for op in reversed(self.ops.values()):
            self._look_ahead(op)
        for op in self.ops.values():
            if op.writes_in_place:
                self._copies = {key: copy for key, copy in self._copies.items() if key[0] not in self.overwritten}
            if isinstance(op.module, QuantLayer):
                self._place_layer(op)
            elif op.node in self._ends or self._try_kernel(op):
                continue
            elif _keeps_grid(op) and op.operands[0] in self.on_grid and op.node not in self.overwritten:
                self.on_grid[op.node] = self.on_grid[op.operands[0]]
        return self.placement

    def _kernel(self, op: Op) -> Kernel | None:
        """The kernel of an op that is no layer. Of the target's kernels, format 1 had only the first, unsigned one."""
        if op.is_layer or op.kind not in self.target.kernels or op.node not in self.wanted:
            return None
        inputs = _inputs_of(op)
        takes_number = not all(operand in inputs for operand in op.main_operands) or "alpha" in op.node.kwargs
        is_on_floats = op.is_float and all(op.at(node).is_float for node in inputs)
        if takes_number or not is_on_floats or (op.kind == "mean" and not _is_global_pool(op)):
            return None
        return self.target.kernels[op.kind][0]

    def _is_fused_product(self, op: Op) -> bool:
        return isinstance(op.module, ChannelScale) and bool(self.target.scales_channels_freely)

    def _look_ahead(self, op: Op) -> None:
        if isinstance(op.module, QuantLayer):
            kernel, _ = self.target.kernel_of(op)
            if kernel.inputs:
                self._want_inputs(op, None if isinstance(op.module, ChannelGain) else op.module.precision.input_scheme)
        elif op.node in self.wanted:
            if _keeps_grid(op) or self._is_fused_product(op):
                self._want_inputs(op, self.wanted[op.node])
            elif op.bounds or self._kernel(op):
                self._want_inputs(op, None)

    def _want_inputs(self, op: Op, scheme: Scheme | None) -> None:
        for source in _inputs_of(op):
            schemes = [each for each in (self.wanted.get(source), scheme) if each and each.is_one_grid]
            self.wanted[source] = _widest(schemes) if schemes else None

    def _place_layer(self, op: Op) -> None:
        kernel, _ = self.target.kernel_of(op)
        self.placement.kernels[op.node] = kernel
        scheme = op.module.precision.input_scheme
        if scheme is None:
            return
        source = op.operands[0]
        given = self.on_grid.get(source)
        if self.target.layers_own_quantizers or not scheme.is_one_grid:
            self.placement.copies[source, op.node] = Range(scheme)
        elif not given or (given.scheme != scheme and not isinstance(op.module, ChannelGain)):
            self._copy(source, op, scheme)
        if kernel.output != "float":
            self._place_output(op, scheme)

    def _copy(self, source: fx.Node, reader: Op, scheme: Scheme) -> None:
        copy = self._copies.get((source, scheme))
        if copy is None:
            bounds = None if source in self._ends else self.ops[source].bounds
            copy = Range(scheme, bounds or UNLIMITED)
        self.placement.copies[source, reader.node] = copy
        if source not in self.overwritten or source in self._ends:
            self._copies[source, scheme] = copy

    def _try_kernel(self, op: Op) -> bool:
        """An op takes its kernel only if all its inputs are quantized already, and one comes from another kernel."""
        kernel = self._kernel(op)
        sources = _inputs_of(op)
        if kernel is None or not any(source in self.on_grid for source in sources):
            return False
        inputs = {}
        for source in sources:
            given = self._at_hand(source, kernel)
            if given is None:
                return False
            inputs[source] = given
        for source, given in inputs.items():
            if given is not self.on_grid.get(source):
                self.placement.copies[source, op.node] = given
        self.placement.kernels[op.node] = kernel
        self._place_output(op, _widest(given.scheme for given in inputs.values()))
        return True

    def _at_hand(self, source: fx.Node, kernel: Kernel) -> Range | None:
        copies = [copy for (node, scheme), copy in self._copies.items() if node is source and scheme.bits in (8, 16)]
        choices = [self.on_grid.get(source), *sorted(copies, key=lambda copy: -copy.scheme.bits)]
        return next((each for each in choices if each and kernel.takes(each.scheme)), None)

    def _only_reader(self, op: Op) -> Op | None:
        following = readers(op.node)
        return self.ops[following[0]] if len(following) == 1 else None

    def _place_output(self, op: Op, widest: Scheme) -> None:
        end = self._end_of_kernel(op)
        if not readers(end.node):
            return
        wanted = self.wanted.get(end.node)
        bits = wanted.bits if wanted else max(8, widest.bits)
        output = Range(Scheme(IntFormat(bits, signed=False)), self._output_limits(op, end, widest))
        self.placement.outputs[op.node] = (end.node, output)
        self._ends.add(end.node)
        if end.node not in self.overwritten:
            self.on_grid[end.node] = output

    def _end_of_kernel(self, op: Op) -> Op:
        end = op
        clip = self._only_reader(op)
        if clip and clip.kind in _CLIPS and clip.bounds:
            end = clip
        product = self._only_reader(end)
        if product and self._is_fused_product(product) and not isinstance(op.module, QuantLayer):
            end = product
        return end

    def _output_limits(self, op: Op, end: Op, widest: Scheme) -> tuple[float, float]:
        reader = self._only_reader(op)
        if reader and reader.kind in _USEFUL_INPUTS and end is op and widest.bits <= 8:
            is_rounded = self._kernel(reader) or (reader.kind == "sigmoid" and reader.node in self.wanted)
            if is_rounded:
                return _USEFUL_INPUTS[reader.kind]
        if op.kind == "sigmoid" and not end.bounds:
            return 0.0, 1.0
        return end.bounds or UNLIMITED
