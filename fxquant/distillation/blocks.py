"""Cuts a graph into blocks: the runs of ops that are trained together."""

from collections.abc import Iterable
from typing import Any

from torch import fx

from fxquant.errors import ConfigError
from fxquant.graph.dataflow import readers, reads_only_size
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, all_ops, ops
from fxquant.nn import QuantLayer
from fxquant.patterns import Pattern, Rule, find_matches
from fxquant.running.ties import tied_nodes

# Layers that train together can make up for each other's errors, but a long block is slow and overfits little data.
_FEWEST_LAYERS = 2
_MOST_LAYERS = 8
_MOST_LAYERS_TO_A_TIE = 16  # A block waits this long for tied tensors. After a rotation there may be none.


def is_own_layer(op: Op) -> bool:
    """A layer of the model, calibrated or not, as opposed to a layer that a target added."""
    return isinstance(op.module, QuantLayer) and op.module.is_from_model


def is_model_layer(op: Op) -> bool:
    """A layer of the model whose weights are rounded."""
    return is_own_layer(op) and op.module.weight_quantizer.enabled


def after_layers(among: Iterable[Op]) -> set[fx.Node]:
    """The layers among these ops, and all that is computed from their values."""
    found: set[fx.Node] = set()
    for op in among:
        reads_found = not found.isdisjoint(op.node.all_input_nodes) and not reads_only_size(op.node)
        if isinstance(op.module, QuantLayer) or reads_found:
            found.add(op.node)
    return found


def chosen_blocks(model: Captured, blocks: Iterable[Any]) -> dict[fx.Node, int]:
    """Number the layers of the caller's blocks. A block is a name glob, a list of them, or each match of a pattern."""
    if isinstance(blocks, (str, Pattern, Rule)):
        blocks = [blocks]
    chosen: list[list[Op]] = []
    for block in blocks:
        found = _blocks_named_by(block, model)
        if not found:
            raise ConfigError(f"the block {block!r} names something that is no quantized layer of the student")
        chosen += found
    return {op.node: number for number, block_ops in enumerate(chosen) for op in block_ops}


def _blocks_named_by(block: Any, model: Captured) -> list[list[Op]]:
    """The list is empty if a pattern or any one glob matches nothing."""
    if isinstance(block, (Pattern, Rule)):
        return [match.ops for match in find_matches(model, block)]
    globs = [block] if isinstance(block, str) else list(block)
    layers = [op for op in all_ops(model) if isinstance(op.module, QuantLayer)]
    layers_by_glob = [[op for op in layers if op.lies_under(glob)] for glob in globs]
    if not all(layers_by_glob):
        return []
    return [[op for found in layers_by_glob for op in found]]


def find_blocks(graph: Captured, chosen: dict[fx.Node, int]) -> list[list[Op]]:
    """Cut before a layer where one tensor carries everything, as after a residual sum, or where a block is full.

    Cuts also go before and after each of the caller's `chosen` blocks, and never within one. Any other cut
    waits until all the tensors that cross it are tied to the model's, so that the block's targets are the model's.
    """
    found = ops(graph)
    crossing = _crossing(found)
    before_a_tie = _before_a_tie(found, crossing, tied_nodes(graph))
    last_nodes = {chosen[op.node]: op.node for op in found if op.node in chosen}
    blocks: list[list[Op]] = [[]]
    layers = 0
    chosen_until: fx.Node | None = None
    follows_chosen = False
    for op in found:
        if is_model_layer(op):
            is_long_enough = layers >= _MOST_LAYERS or (layers >= _FEWEST_LAYERS and len(crossing[op.node]) <= 1)
            is_complete = is_long_enough and op.node not in before_a_tie
            if layers and chosen_until is None and (is_complete or follows_chosen or op.node in chosen):
                blocks.append([])
                layers = 0
                follows_chosen = False
            layers += 1
        blocks[-1].append(op)
        if op.node in chosen:
            chosen_until = max(last_nodes[chosen[op.node]], chosen_until or op.node)
        if op.node is chosen_until:
            chosen_until = None
            follows_chosen = True
    return blocks


def _before_a_tie(found: list[Op], crossing: dict[fx.Node, set[fx.Node]], tied: set[fx.Node] | None) -> set[fx.Node]:
    """The layers before which an untied tensor is alive, though soon afterwards all are tied, or the graph ends."""
    if tied is None:
        return set()
    waiting: set[fx.Node] = set()
    untied_run: list[fx.Node] = []
    for op in found:
        if op.node.op == "output" or (is_own_layer(op) and crossing[op.node] <= tied):
            if len(untied_run) < _MOST_LAYERS_TO_A_TIE:
                waiting.update(untied_run)
            untied_run = []
        elif is_own_layer(op):
            untied_run.append(op.node)
    return waiting


def _crossing(found: list[Op]) -> dict[fx.Node, set[fx.Node]]:
    """For each node, the float tensors that come from a layer and are alive before it.

    Masks and positions come from no layer. They run beside every block, and must not join blocks together.
    """
    last_reads = {op.node: max(readers(op.node), default=op.node) for op in found}
    from_layers = after_layers(found)
    crossing = {}
    alive: set[fx.Node] = set()
    for op in found:
        crossing[op.node] = set(alive)
        if op.is_float and op.node in from_layers:
            alive.add(op.node)
        alive -= {source for source in (op.node, *op.node.all_input_nodes) if last_reads[source] <= op.node}
    return crossing
