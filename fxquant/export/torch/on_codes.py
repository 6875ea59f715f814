"""Makes a lowered graph compute on codes, so that no tensor is dequantized only for the next op to quantize it again.

Each grid gets a node that holds its codes. A kernel computes those from the codes of earlier grids if it can, and
otherwise they are quantized from floats. Dequantized values stay only where some op without a kernel reads them.
"""

from typing import Any, NamedTuple

from torch import fx, nn

from fxquant.export.lowering import FixedGrid, IntegerLayer
from fxquant.graph.dataflow import overwritten_nodes, readers, reads_only_size
from fxquant.graph.editing import Editor
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, ops


class Codes(NamedTuple):
    """A node that gives a tensor's codes on `grid`, in the form that the kernels of one kind of file take."""

    node: fx.Node
    grid: FixedGrid


class OnCodes:
    """The rewrite of one graph. A subclass has the kernels of one kind of file, and says how they hold codes."""

    def __init__(self, graph: Captured) -> None:
        self.graph = graph
        self.overwritten = overwritten_nodes(graph)
        self._editor = Editor(graph)
        self._codes: dict[fx.Node, Codes] = {}  # Each key is the node that dequantizes those codes.

    def takes(self, grid: FixedGrid) -> bool:
        """Whether the kernels can hold the codes of this grid."""
        raise NotImplementedError

    def quantize(self, floats: fx.Node, grid: FixedGrid) -> fx.Node:
        raise NotImplementedError

    def dequantize(self, codes: Codes) -> fx.Node:
        raise NotImplementedError

    def compute(self, op: Op, inputs: list[Codes], grid: FixedGrid) -> fx.Node | None:
        """The result of `op` as codes on `grid`, from the codes of its operands. None if there is no such kernel."""
        raise NotImplementedError

    def compute_floats(self, layer: Op, codes: Codes | None) -> fx.Node | None:
        """The result of a layer that no grid follows, or None. `codes` are those of its input, if that has any."""
        raise NotImplementedError

    def call(self, module: nn.Module, like: fx.Node, *inputs: fx.Node) -> fx.Node:
        """Add a call of a new module, which is named after the node `like`."""
        path = f"{like.name}_kernel"  # A file looks up each level of a path on every call.
        if info_of(self.graph).stands_for is not None and isinstance(Op(self.graph, like).module, IntegerLayer):
            path = str(like.target)  # The Python of an opaque parent may read the layer's attributes.
        return self.graph.graph.create_node("call_module", self._editor.add(module, path), inputs)

    def copy(self, op: Op, codes: Codes) -> fx.Node:
        """Add a copy of `op` that reads `codes` in place of its first operand."""
        return self.graph.graph.node_copy(op.node, lambda node: codes.node if node is op.operands[0] else node)

    def rewrite(self) -> None:
        for op in ops(self.graph):
            if isinstance(op.module, FixedGrid) and self.takes(op.module):
                source = op.at(op.operands[0])
                if self.overwritten.isdisjoint((op.node, source.node)):
                    self._replace_grid(op, source)
        for op in ops(self.graph):
            if isinstance(op.module, IntegerLayer) and op.node.users:
                self._replace_layer(op)
        self._editor.finish(annotate=False)

    def _replace_grid(self, op: Op, source: Op) -> None:
        grid = op.module
        with self.graph.graph.inserting_before(source.node):
            node = self._from_kernel(source, grid)
        with self.graph.graph.inserting_before(op.node):
            if node is None:
                node = self.quantize(source.node, grid)
            else:
                _move_size_readers(source.node, node)
            codes = Codes(node, grid)
            floats = self.dequantize(codes)
        _move_size_readers(op.node, node)
        floats.meta = op.node.meta
        op.node.replace_all_uses_with(floats)
        self.graph.graph.erase_node(op.node)
        self._codes[floats] = codes

    def _from_kernel(self, op: Op, grid: FixedGrid) -> fx.Node | None:
        inputs: list[Any] = [self._codes.get(node) if isinstance(node, fx.Node) else None for node in op.operands]
        is_plain_call = not op.has_hooks and not op.node.kwargs.keys() & {"alpha", "input", "other", "dtype"}
        if not inputs or None in inputs or not is_plain_call or len(readers(op.node)) > 1:
            return None
        return self.compute(op, inputs, grid)

    def _replace_layer(self, op: Op) -> None:
        with self.graph.graph.inserting_before(op.node):
            floats = self.compute_floats(op, self._codes.get(op.operands[0]))
        if floats is not None:
            floats.meta = op.node.meta
            op.node.replace_all_uses_with(floats)


def _move_size_readers(floats: fx.Node, codes: fx.Node) -> None:
    """A node that reads the size of `floats` would keep them alive. The codes have the same size, but not the type."""
    for user in list(floats.users):
        if reads_only_size(user) and "dtype" not in user.args:
            user.replace_input_with(floats, codes)
