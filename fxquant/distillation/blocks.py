"""Cuts a graph into blocks: the runs of ops that are trained together."""

import itertools
from collections.abc import Iterable
from typing import Any

from torch import fx

from fxquant.errors import ConfigError
from fxquant.graph.dataflow import readers, reads_only_size
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, all_ops, ops
from fxquant.nn import QuantLayer
from fxquant.patterns import Pattern, Rule, find_matches
from fxquant.running.outputs import kv_cache_nodes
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
            raise ConfigError(f"the block {block!r} names something that is not a quantized layer of the student")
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
    crossing = _crossing(found, after_layers(found))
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


def find_narrow_blocks(graph: Captured, chosen: dict[fx.Node, int]) -> list[list[Op]]:
    """As `find_blocks`, but a cut may also lie some ops before a layer, if one tensor carries everything there.

    That is before the norm of a transformer's attention or MLP. Each block then maps one hidden state to the next.
    """
    found, tied = ops(graph), tied_nodes(graph)
    # A KV cache is alive until the graph returns, and would join all the blocks.
    crossing = _crossing(found, (after_layers(found) | _before_first_layers(found)) - kv_cache_nodes(graph))
    usual_cuts = {block[0].node for block in find_blocks(graph, chosen)}
    cuts = [0]
    layers = 0
    narrow_at: int | None = None
    for position, op in enumerate(found):
        if len(crossing[op.node]) <= 1 and (tied is None or crossing[op.node] <= tied):
            narrow_at = position
        if not is_model_layer(op):
            continue
        if chosen:
            is_cut = op.node in usual_cuts
        elif narrow_at is None:
            is_cut = op.node in usual_cuts and layers >= _MOST_LAYERS
        else:
            is_cut = layers >= _FEWEST_LAYERS
        if is_cut and layers:
            cuts.append(position if narrow_at is None else narrow_at)
            layers = 0
        layers += 1
        narrow_at = None
    return [found[start:end] for start, end in itertools.pairwise([*cuts, len(found)])]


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


def _before_first_layers(found: list[Op]) -> set[fx.Node]:
    """What the first layers' inputs are computed from, such as the embeddings that begin a residual stream."""
    from_layers = after_layers(found)
    before: set[fx.Node] = set()
    for op in reversed(found):
        if (is_own_layer(op) or op.node in before) and not reads_only_size(op.node):
            before.update(set(op.node.all_input_nodes) - from_layers)
    return {node for node in before if node.op != "get_attr"}


def _crossing(found: list[Op], counted: set[fx.Node]) -> dict[fx.Node, set[fx.Node]]:
    """For each node, the float tensors among `counted` that are alive before it.

    Masks and positions come from no layer, and are not counted. They run beside every block, and would join them all.
    """
    last_reads = {op.node: max(readers(op.node), default=op.node) for op in found}
    crossing = {}
    alive: set[fx.Node] = set()
    for op in found:
        crossing[op.node] = set(alive)
        if op.is_float and op.node in counted:
            alive.add(op.node)
        alive -= {source for source in (op.node, *op.node.all_input_nodes) if last_reads[source] <= op.node}
    return crossing
