"""The pass that gives later passes one spelling to match."""

from torch import nn

from fxquant.graph.editing import Editor
from fxquant.graph.examples import give_example
from fxquant.graph.module import Captured
from fxquant.graph.ops import constant_nodes, ops
from fxquant.passes.base import Pass
from fxquant.passes.contractions import spell_out_contractions
from fxquant.passes.functionalize import functionalize
from fxquant.passes.lift import Lifter
from fxquant.running.batches import Batches


class Normalize(Pass):
    """Make in-place ops pure where that is safe, call convs, Linears and norms as modules, and drop what is unused.

    A graph that `capture` did not make has no example, and takes one from `data` if that is given.
    """

    constants = staticmethod(constant_nodes)
    spell_out = staticmethod(spell_out_contractions)

    def __init__(self, data: Batches | None = None) -> None:
        self.data = data

    def apply(self, model: Captured) -> Captured:
        if model.example is None and self.data is not None:
            give_example(model, self.data.example_for(model))
        return super().apply(model)

    def edit(self, graph: Captured, prefix: str) -> None:
        _simplify(editor := Editor(graph))
        editor.finish()
        if self.spell_out(graph):
            Editor(graph).finish()
        Lifter(editor := Editor(graph), self.constants(graph)).run()
        editor.finish()


def _simplify(editor: Editor) -> None:
    for op in ops(editor.graph):
        if op.spelling is nn.Identity and not (op.module._forward_hooks or op.module._forward_pre_hooks):
            op.node.replace_all_uses_with(op.operands[0])
            editor.graph.graph.erase_node(op.node)
    functionalize(editor)
