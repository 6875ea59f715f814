"""The pass that gives later passes one spelling to match."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import fx, nn

from fxquant.graph.editing import Editor
from fxquant.graph.examples import give_example, is_annotated
from fxquant.graph.module import Captured
from fxquant.graph.ops import constant_nodes, ops
from fxquant.passes.base import Pass
from fxquant.passes.contractions import decompose_contractions
from fxquant.passes.functionalize import functionalize
from fxquant.passes.lift import Lifter
from fxquant.running.batches import Batches


class Normalize(Pass, tends_shapes=True):
    """Put a graph in the form that rules and later passes expect.

    An in-place op such as `relu_` becomes `relu`, unless another tensor aliases its input. Functional convs, Linears
    and BatchNorms, and matrix products with a parameter, become module calls. Unused nodes and modules are dropped.

    Args:
        data: gives an example input to a graph that has none, such as a graph from `torch.fx.symbolic_trace`.
    """

    def __init__(self, data: Batches | None = None) -> None:
        self.data = data

    def apply(self, model: Captured) -> Captured:
        if model.example is None and self.data is not None:
            give_example(model, self.data.example_for(model))
        return super().apply(model)

    def edit(self, graph: Captured, prefix: str) -> None:
        with _editing(graph) as editor:
            _drop_identities(graph)
            functionalize(editor)
        self.decompose_contractions(graph)
        with _editing(graph) as editor:
            Lifter(editor, self.constants(graph)).run()

    def decompose_contractions(self, graph: Captured) -> None:
        """Files of format 1 override this step, and `constants`."""
        if decompose_contractions(graph):
            Editor(graph).finish()

    def constants(self, graph: Captured) -> set[fx.Node]:
        """The nodes that can be the weight of a layer."""
        return constant_nodes(graph)


@contextmanager
def _editing(graph: Captured) -> Iterator[Editor]:
    """Most graphs need few of these edits, and a graph whose nodes are as they were need not run for its shapes."""

    def calls() -> list[Any]:
        return [(node, node.target, node.args, node.kwargs) for node in graph.graph.nodes]

    editor, before = Editor(graph), calls()
    yield editor
    editor.finish(annotate=calls() != before or not is_annotated(graph))


def _drop_identities(graph: Captured) -> None:
    for op in ops(graph):
        if op.spelling is nn.Identity and not op.has_hooks:
            op.node.replace_all_uses_with(op.operands[0])
            graph.graph.erase_node(op.node)
