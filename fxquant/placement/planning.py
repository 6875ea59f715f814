"""Decides from a target's table which tensors are quantized, without editing the graph."""

from collections.abc import Iterable
from dataclasses import replace

from torch import fx

from fxquant.formats import Scheme
from fxquant.graph.dataflow import overwritten_nodes, readers
from fxquant.graph.fixed import fixed_by_sizes
from fxquant.graph.module import Captured
from fxquant.graph.neighbors import spatial_mean_axes
from fxquant.graph.op_table import Trait, kinds_with
from fxquant.graph.ops import Op, ops
from fxquant.nn import ChannelScale, QuantLayer
from fxquant.placement.exact import exact_range
from fxquant.placement.grids import computes, keeps_grid
from fxquant.placement.plan import UNLIMITED, Placement, Range
from fxquant.placement.stretches import wide_nodes
from fxquant.targets import FixedRange, Kernel, Target

BY_TARGET = "target"
"""The key in `Op.declined` for the reason that a target's `why_not` gave."""
SIGMOID_SATURATES = 7.0
"""Beyond this input, 8 bits of a sigmoid's result no longer change."""
_TANH_SATURATES = SIGMOID_SATURATES / 2  # tanh(x) = 2 * sigmoid(2 * x) - 1
_USEFUL_INPUTS = {"sigmoid": (-SIGMOID_SATURATES, SIGMOID_SATURATES), "tanh": (-_TANH_SATURATES, _TANH_SATURATES)}
_MAKES_NEW_VALUES = ("add", "sub", "mul", "where", "masked_fill")
"""The results of these ops can exceed the limits of their inputs, even in a kernel with `output="same"`."""
_READS_INTEGERS = ("where", "masked_fill", "index_select", "Embedding", "quant_embedding", *kinds_with(Trait.CAST))
"""A kernel for one of these ops takes masks, indices or raw integers as they are."""
_GIVES_INTEGERS = ("eq", "ne", "gt", "ge", "lt", "le", "argmax", "argmin")


def inputs_of(op: Op) -> list[fx.Node]:
    """The op's operands except for plain numbers and sizes, and then any other float tensors that it reads."""
    operands = [] if op.kind == "output" else [node for node in op.main_operands if _holds_tensors(node)]
    if op.kind in _READS_INTEGERS:
        operands = [node for node in operands if op.at(node).is_float or op.at(node).dtype is None]
    if op.has(Trait.IGNORES_VALUES_OF_OTHER):
        return operands
    others = [node for node in op.node.all_input_nodes if op.at(node).is_float and node not in operands]
    return operands + others


def _holds_tensors(operand: object) -> bool:
    """In a graph without an example, every node may."""
    return isinstance(operand, fx.Node) and bool(operand.meta.get("bases", True))


def why_no_kernel(op: Op, target: Target) -> str | None:
    """Why the target has no kernel for an op that is no `QuantLayer`, or None if it has one."""
    if op.is_layer:
        return "it is not a quantized layer"
    if reason := op.declined.get(BY_TARGET):
        return reason
    source = op.source
    if op.kind == "getitem" and source is not None and source.shape is None:
        return f"it takes a part of what `{source.kind}` gives, which no kernel can"
    if op.kind not in target.kernels:
        return f"the table has no kernel for {op.kind!r}"
    inputs = inputs_of(op)
    if op.has(Trait.CAST) and inputs:
        return "only a cast of integers has a kernel"
    if all(kernel.optional for kernel in target.kernels[op.kind]) and op.kind != "output":
        if not all(operand in inputs for operand in op.main_operands) or "alpha" in op.node.kwargs:
            return "an optional kernel takes no plain number"
        if op.kind == "mean" and not _is_global_pool(op):
            return "it is no global pool"
    gives_floats = op.is_float or op.kind in ("output", *_GIVES_INTEGERS)
    if not gives_floats or not all(op.at(node).is_float for node in inputs):
        return "it is not on float tensors alone"
    return None


def _is_global_pool(mean: Op) -> bool:
    rank = len(mean.at(mean.operands[0]).shape or ())
    return spatial_mean_axes(mean) == list(range(2, rank))


def _widest(schemes: Iterable[Scheme]) -> Scheme:
    return max(schemes, key=lambda scheme: scheme.bits)


def _fuses(kernel: Kernel, op: Op, reader: Op) -> bool:
    if reader.kind not in kernel.fuses:
        return False
    if reader.kind in ("mean", "sum"):  # A square and its sum are one dot product.
        first, *others = op.main_operands
        return others == [first] and not reader.declined.get(BY_TARGET)
    return bool(reader.bounds) or not reader.has(Trait.CLIP)


def _is_wide(kernel: Kernel) -> bool:
    return kernel.inputs is not None and kernel.inputs.bits > 8


class Planner:
    """Plans in two walks. The backward walk finds what each tensor's readers want, and the forward walk places."""

    def __init__(self, graph: Captured, target: Target, prefix: str = "") -> None:
        self.target = target
        self.placement = Placement()
        self.ops = {op.node: op for op in ops(graph, prefix)}
        self.overwritten = overwritten_nodes(graph)
        """Tensors that do not stay on a grid."""
        self.fixed = fixed_by_sizes(list(self.ops.values()))
        """Tensors that a file holds as constants, and that only their readers quantize."""
        self.wide = wide_nodes(list(self.ops.values()), self.fixed) if target.widens_ops else set()
        """The ops that take a kernel of 16 bits if they have one."""
        self.wanted: dict[fx.Node, Scheme | None] = {}
        """Tensors that reach a kernel on integers, each with the widest scheme in which a kernel reads its values."""
        self.on_grid: dict[fx.Node, Range] = {}
        self._copies: dict[tuple[fx.Node, Scheme], Range] = {}
        """The quantized copies that later readers of a tensor can share."""
        self._block_copies: dict[tuple[fx.Node, Scheme, int], Range] = {}
        """Likewise for block formats, by the axis along which the blocks lie."""
        self._ends: set[fx.Node] = set()
        """The nodes in which a kernel ends, so that a quantizer follows them."""
        self._before_layers: set[fx.Node] = set()
        self._exact: set[fx.Node] = set()
        """The tensors that come from short integers, and that their grid holds without rounding."""

    def place(self) -> Placement:
        for op in reversed(self.ops.values()):
            self._look_ahead(op)
            if isinstance(op.module, QuantLayer) or op.node in self._before_layers:
                self._before_layers.update(op.node.all_input_nodes)
        for op in self.ops.values():
            if op.writes_in_place:
                self._forget_stale_copies()
            if isinstance(op.module, QuantLayer):
                self._place_layer(op)
            elif op.node not in self._ends:
                self._place_other_op(op)
        return self.placement

    def _kernels(self, op: Op) -> list[Kernel]:
        """The kernels that an op may take. An optional kernel needs another kernel behind it."""
        if op.node in self.fixed or why_no_kernel(op, self.target):
            return []
        is_wanted = op.node in self.wanted or op.kind == "output"
        return [kernel for kernel in self.target.kernels[op.kind] if is_wanted or not kernel.optional]

    def _is_fused_product(self, op: Op) -> bool:
        """Equalization inserts these products, so only a graph that is placed again has any."""
        return isinstance(op.module, ChannelScale) and bool(self.target.scales_channels_freely)

    def _look_ahead(self, op: Op) -> None:
        """Note which of the op's inputs reach a kernel on integers, and in which scheme."""
        if isinstance(op.module, QuantLayer):
            kernel, _ = self.target.kernel_of(op)
            if kernel.inputs:
                self._want_inputs(op, None if op.module.takes_any_input_grid else op.module.precision.input_scheme)
        elif kernels := self._kernels(op):
            passes_scheme_on = kernels[0].output == "same" or keeps_grid(op)
            self._want_inputs(op, self.wanted.get(op.node) if passes_scheme_on else None)
        elif op.node in self.wanted:
            if keeps_grid(op) or self._is_fused_product(op):
                self._want_inputs(op, self.wanted[op.node])
            elif op.bounds:
                self._want_inputs(op, None)

    def _want_inputs(self, op: Op, scheme: Scheme | None) -> None:
        for source in inputs_of(op):
            schemes = [each for each in (self.wanted.get(source), scheme) if each and each.is_one_grid]
            self.wanted[source] = _widest(schemes) if schemes else None

    def _forget_stale_copies(self) -> None:
        for source, scheme in list(self._copies):
            if source in self.overwritten:
                del self._copies[source, scheme]

    def _place_layer(self, op: Op) -> None:
        kernel, _ = self.target.kernel_of(op)
        scheme = op.module.precision.input_scheme
        self.placement.kernels[op.node] = kernel
        if scheme is None:
            return
        source = op.operands[0]
        given = self.on_grid.get(source)
        if self.target.layers_own_quantizers or not scheme.is_one_grid:
            given = Range(scheme)
            if scheme.scale_format and not self.target.layers_own_quantizers and source not in self.overwritten:
                given = self._block_copies.setdefault((source, scheme, op.module.geometry.channel_axis), given)
            self.placement.copies[source, op.node] = given
        elif not given or (given.scheme != scheme and not op.module.takes_any_input_grid):
            given = self._copy(source, op, scheme)
        elif self.target.widens_ops and not kernel.takes(given.scheme):  # It takes the width of its input.
            scheme = given.scheme
            kernel, _ = self.target.kernel_of(op, replace(op.module.precision, activations=scheme))
        self._place_output(op, kernel, [(source, given)], scheme)

    def _place_other_op(self, op: Op) -> None:
        if self._try_exact_range(op):
            return
        for kernel in self._kernels_by_preference(op):
            if self._try_kernel(op, kernel):
                self.placement.kernels[op.node] = kernel
                return
        if keeps_grid(op) and op.operands[0] in self.on_grid and op.node not in self.overwritten:
            self.on_grid[op.node] = self.on_grid[op.operands[0]]
            if op.operands[0] in self._exact:
                self._exact.add(op.node)
        elif not self.target.allows_float and op.is_float and not computes(op) and op.node not in self.fixed:
            self._place_input(op)

    def _try_exact_range(self, op: Op) -> bool:
        """Short integers lie on a grid as they are, and stay on one when a number scales them."""
        kernels = self._kernels(op)
        sources = inputs_of(op) if kernels else []
        if not kernels or len(sources) > 1 or not all(source in self._exact for source in sources):
            return False
        given = self.on_grid[sources[0]] if sources else None
        exact = exact_range(op, given, kernels)
        if exact is None:
            return False
        self.placement.kernels[op.node] = next(kernel for kernel in kernels if kernel.takes(exact.scheme))
        self._end(op, op, exact)
        if op.node in self.on_grid:
            self._exact.add(op.node)
        return True

    def _place_input(self, op: Op) -> None:
        """Quantize an input before any op moves its values, in the scheme of its readers or else of the first layer."""
        following = [reader for reader in op.readers if reader.kind != "unpack"]
        is_clamped = len(following) == 1 and following[0].kind == "clamp"
        limits = (following[0].bounds if is_clamped else None) or UNLIMITED
        wanted = self.wanted.get(op.node)
        if op.node in self.wide:
            wanted = _widest(kernel.inputs for kernel in self.target.kernels["linear"])
        if wanted:
            self._end(op, op, Range(wanted, limits))
            return
        for layer in self.ops.values():
            scheme = layer.module.precision.input_scheme if isinstance(layer.module, QuantLayer) else None
            if scheme and self.target.widens_ops and scheme.bits > 8:
                scheme = self.target.kernels["linear"][0].inputs
            if scheme and scheme.is_one_grid:
                self._end(op, op, Range(scheme.at_least(8, signed=False), limits))
                return

    def _kernels_by_preference(self, op: Op) -> list[Kernel]:
        """On the way from the last layers to an output, 16 bits that have been paid for are not rounded to 8."""
        if self.target.widens_ops:
            return sorted(self._kernels(op), key=lambda kernel: _is_wide(kernel) != (op.node in self.wide))
        given = [self.on_grid[source].scheme for source in inputs_of(op) if source in self.on_grid]
        if not given or op.node in self._before_layers:
            return self._kernels(op)
        widest = _widest(given)
        return sorted(self._kernels(op), key=lambda kernel: not kernel.optional and not kernel.takes(widest))

    def _try_kernel(self, op: Op, kernel: Kernel) -> bool:
        """Place the quantizers around `op` if it can take `kernel`, and tell whether it can."""
        assert kernel.inputs  # `Target` requires them of every kernel that is no layer's.
        sources = inputs_of(op)
        if op.kind == "output" and isinstance(kernel.output, FixedRange):
            fixed = Range(kernel.inputs, fixed=kernel.output)
            self.placement.copies.update({(source, op.node): fixed for source in sources})
            return True
        if kernel.joins_conv:
            return self._try_joining_conv(op, kernel, sources)
        at_hand = [self._at_hand(source, kernel) for source in sources]
        follows_kernel = any(source in self.on_grid for source in sources)
        if kernel.optional and not (all(at_hand) and follows_kernel):
            return False
        inputs = []
        for source, given in zip(sources, at_hand, strict=True):
            if given is None:
                given = self._copy(source, op, kernel.inputs)
            elif given is not self.on_grid.get(source):
                self.placement.copies[source, op.node] = given
            inputs.append((source, given))
        if op.kind in _GIVES_INTEGERS:
            if kernel.output == "same" and inputs:
                self._shared(op, inputs)
        elif inputs:
            self._place_output(op, kernel, inputs, _widest(given.scheme for _, given in inputs))
        elif op.kind in _READS_INTEGERS and readers(op.node):
            self._end(op, op, Range(kernel.inputs))
        return True

    def _try_joining_conv(self, op: Op, kernel: Kernel, sources: list[fx.Node]) -> bool:
        if any(self.ops[source].shape != op.shape for source in sources):
            return False
        for conv in sources:
            layer = self.ops[conv].module
            if readers(conv) != [op.node] or not isinstance(layer, QuantLayer) or not layer.geometry.kernel:
                continue
            scheme = layer.precision.input_scheme
            if scheme and kernel.takes(scheme):
                for source in sources:
                    if source is not conv and source not in self.on_grid:
                        self._copy(source, op, scheme)
                return True
        return False

    def _at_hand(self, source: fx.Node, kernel: Kernel) -> Range | None:
        """A range in which `source` is quantized already, and which `kernel` takes.

        A copy that a layer reads in 8 bits or more is good enough too, as at the start of a skip path.
        """
        copies = [copy for (node, scheme), copy in self._copies.items() if node is source and scheme.bits in (8, 16)]
        choices = [self.on_grid.get(source), *sorted(copies, key=lambda copy: -copy.scheme.bits)]
        return next((each for each in choices if each and kernel.takes(each.scheme)), None)

    def _copy(self, source: fx.Node, reader: Op, scheme: Scheme) -> Range:
        """Let `reader` read a quantized copy of `source`."""
        copy = self._copies.get((source, scheme))
        if copy is None:
            bounds = None if source in self._ends else self.ops[source].bounds
            copy = Range(scheme, bounds or UNLIMITED)
        self.placement.copies[source, reader.node] = copy
        if source not in self.overwritten or source in self._ends:
            self._copies[source, scheme] = copy
        return copy

    def _place_output(self, op: Op, kernel: Kernel, inputs: list[tuple[fx.Node, Range]], widest: Scheme) -> None:
        """`widest` is the widest scheme in which the kernel reads an input."""
        if kernel.output == "float" or not readers(op.node):
            return
        end = self._end_of_kernel(op, kernel)
        scheme = self._output_scheme(kernel, end, widest)
        if isinstance(kernel.output, FixedRange):
            output = Range(kernel.inputs or scheme, fixed=kernel.output)
        elif kernel.output == "same":
            output = self._shared(op, inputs)
        else:
            output = Range(scheme, self._output_limits(op, end, widest))
        self._end(op, end, output)

    def _only_reader(self, op: Op) -> Op | None:
        following = readers(op.node)
        return self.ops[following[0]] if len(following) == 1 else None

    def _end_of_kernel(self, op: Op, kernel: Kernel) -> Op:
        """An activation that the kernel fuses is part of the kernel. If it is a clip, the range does its work."""
        end = op
        activation = self._only_reader(op)
        if activation and _fuses(kernel, op, activation):
            end = activation
        product = self._only_reader(end)
        if product and self._is_fused_product(product) and not isinstance(op.module, QuantLayer):
            end = product
        return end

    def _output_scheme(self, kernel: Kernel, end: Op, widest: Scheme) -> Scheme:
        """The scheme that the readers want, or else the scheme of the inputs with at least 8 bits."""
        widest = replace(widest, quantizer=None)  # A quantizer of the user's own is for what a layer reads.
        for scheme in (self.wanted.get(end.node), widest.at_least(8, signed=False), widest):
            if scheme and kernel.takes(scheme):
                return scheme
        return kernel.inputs or widest

    def _output_limits(self, op: Op, end: Op, widest: Scheme) -> tuple[float, float]:
        """The interval outside of which the result never lies, or makes no difference to its reader."""
        reader = self._only_reader(op)
        if reader and reader.kind in _USEFUL_INPUTS and end is op and widest.bits <= 8:
            is_rounded = self._kernels(reader) or (reader.kind == "sigmoid" and reader.node in self.wanted)
            if is_rounded:
                return _USEFUL_INPUTS[reader.kind]
        if end.kind == "sigmoid" or (op.kind == "sigmoid" and not end.bounds):
            return 0.0, 1.0
        return end.bounds or UNLIMITED

    def _end(self, op: Op, end: Op, output: Range) -> None:
        """Record that the kernel of `op` ends in `end`, and that its result is quantized to `output`."""
        if not readers(end.node):
            return
        self.placement.outputs[op.node] = (end.node, output)
        self._ends.add(end.node)
        if end.node not in self.overwritten:
            self.on_grid[end.node] = output

    def _shared(self, op: Op, inputs: list[tuple[fx.Node, Range]]) -> Range:
        """Merge the inputs' ranges. A fixed or narrower range cannot join, so its tensor is quantized again."""
        ranges = list(dict.fromkeys(given for _, given in inputs))
        keeps_limits = op.kind not in _MAKES_NEW_VALUES
        if len(ranges) == 1 and keeps_limits:
            return ranges[0]
        shared = Range(_widest(each.scheme for each in ranges))
        if keeps_limits:
            shared.limits = (min(each.limits[0] for each in ranges), max(each.limits[1] for each in ranges))
        joining = [each for each in ranges if each.scheme == shared.scheme and not each.fixed]
        for source, given in inputs:
            if given not in joining:
                self.placement.copies[source, op.node] = shared
        self._replace_ranges(joining, shared)
        return shared

    def _replace_ranges(self, old: list[Range], new: Range) -> None:
        copies, outputs = self.placement.copies, self.placement.outputs
        self.on_grid.update({key: new for key, each in self.on_grid.items() if each in old})
        self._copies.update({key: new for key, each in self._copies.items() if each in old})
        copies.update({key: new for key, each in copies.items() if each in old})
        outputs.update({key: (end, new) for key, (end, each) in outputs.items() if each in old})
