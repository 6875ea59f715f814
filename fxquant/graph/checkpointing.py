"""Gradient checkpointing for a flat graph.

Capture numbers each call of `torch.utils.checkpoint`, and marks its nodes. Passes see one graph as ever. For training,
the graph's code is generated a second time in pieces, and each marked piece runs under `checkpoint` again.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

CHECKPOINT = "checkpoint"
"""The key in a node's `meta` for the number, from 1 on, of the checkpoint that it ran in."""


class _Piece(NamedTuple):
    """Some nodes in a row, as a function of the graph's module and of the values of earlier nodes."""

    function: Callable[..., Any]
    is_checkpointed: bool
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    last_read: tuple[str, ...]
    """The inputs that no later piece reads."""


def checkpointed_forward(graph: fx.Graph, forward: Callable[..., Any]) -> Callable[..., Any] | None:
    """A function like the graph's `forward`, which keeps fewer activations. None if the graph has no checkpoint."""
    if not any(CHECKPOINT in node.meta for node in graph.nodes):
        return None
    first, *middle, last = [_piece(graph, nodes, is_checkpointed) for nodes, is_checkpointed in _runs(graph)]

    @functools.wraps(forward)
    def forward_in_pieces(self: fx.GraphModule, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(self, *args, **kwargs)
        values = dict(zip(first.outputs, first.function(self, *args, **kwargs), strict=True))
        for piece in middle:
            values.update(zip(piece.outputs, _run(piece, self, values), strict=True))
        return _run(last, self, values)

    return forward_in_pieces


def _run(piece: _Piece, module: fx.GraphModule, values: dict[str, Any]) -> Any:
    inputs = [values[name] for name in piece.inputs]
    for name in piece.last_read:
        del values[name]
    if piece.is_checkpointed:
        return checkpoint(piece.function, module, *inputs, use_reentrant=False)
    return piece.function(module, *inputs)


def _runs(graph: fx.Graph) -> list[tuple[list[fx.Node], bool]]:
    """The nodes in runs, each with whether it is checkpointed. The first run has the inputs, and the last the output.

    A checkpoint reaches from its first node to its last, so that it takes in what passes have put between them.
    """
    computing = [node for node in graph.nodes if node.op not in ("placeholder", "get_attr", "output")]
    last_nodes = {node.meta[CHECKPOINT]: node for node in computing if CHECKPOINT in node.meta}
    numbers = {}
    current = None
    for node in computing:
        if current is None:
            current = node.meta.get(CHECKPOINT)
        numbers[node] = current
        if current is not None and node >= last_nodes[current]:
            current = None
    runs = [(list(nodes), number is not None) for number, nodes in itertools.groupby(computing, numbers.get)]
    return [(graph.find_nodes(op="placeholder"), False), *runs, (graph.find_nodes(op="output"), False)]


def _piece(graph: fx.Graph, nodes: list[fx.Node], is_checkpointed: bool) -> _Piece:
    """Each piece reads the module's attributes itself, so that only computed values pass between pieces."""
    own = set(nodes)
    sources = dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in own)
    inputs = [source for source in sources if source.op != "get_attr"]
    outputs = [node for node in nodes if not own.issuperset(node.users)]

    piece = type(graph)()
    copies = {source: piece.placeholder(source.name) for source in inputs}
    for node in (*(source for source in sources if source.op == "get_attr"), *nodes):
        copies[node] = piece.node_copy(node, copies.__getitem__)
    if not piece.find_nodes(op="output"):
        piece.output(tuple(copies[node] for node in outputs))
    code = piece.python_code("self")
    namespace = dict(code.globals)
    exec(compile(code.src, "<a piece of a captured graph>", "exec"), namespace)

    last_read = [source for source in inputs if max(source.users) in own]
    names = (tuple(node.name for node in each) for each in (inputs, outputs, last_read))
    return _Piece(namespace["forward"], is_checkpointed, *names)
