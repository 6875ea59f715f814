"""Cutting a graph into runs of nodes."""

from collections.abc import Iterable
from typing import Any

from torch import fx

from fxquant.errors import ConfigError
from fxquant.graph.analysis import readers, reads_only_size
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, all_ops, ops
from fxquant.nn import QuantLayer
from fxquant.patterns import Pattern, Rule, find_matches

_FEWEST_LAYERS = 2
_MOST_LAYERS = 8


def is_own_layer(op: Op) -> bool:
    """A layer of the model, calibrated or not, as opposed to a helper that a target added."""
    return isinstance(op.module, QuantLayer) and not op.module.is_helper


def is_model_layer(op: Op) -> bool:
    return is_own_layer(op) and op.module.weight_quantizer.enabled


def after_layers(nodes: Iterable[Op]) -> set[fx.Node]:
    """The layers among `nodes`, and all that is computed from their values."""
    found: set[fx.Node] = set()
    for op in nodes:
        if isinstance(op.module, QuantLayer) or (
            not found.isdisjoint(op.node.all_input_nodes) and not reads_only_size(op.node)
        ):
            found.add(op.node)
    return found


def split_before(nodes: Iterable[Op], starts: set[fx.Node]) -> list[list[Op]]:
    runs: list[list[Op]] = []
    for op in nodes:
        if not runs or op.node in starts:
            runs.append([])
        runs[-1].append(op)
    return runs


def chosen_blocks(model: Captured, blocks: Iterable[Any]) -> dict[fx.Node, int]:
    """Number the layers of the caller's blocks. A block is a name glob, a list of them, or each match of a pattern."""
    layers = [op for op in all_ops(model) if isinstance(op.module, QuantLayer)]
    groups: list[list[Op]] = []
    for block in [blocks] if isinstance(blocks, (str, Pattern, Rule)) else blocks:
        if isinstance(block, (Pattern, Rule)):
            found = [match.ops for match in find_matches(model, block)]
        else:
            globs = [block] if isinstance(block, str) else list(block)
            found = [[op for op in layers if op.lies_under(glob)] for glob in globs]
            found = [[op for part in found for op in part]] if all(found) else []
        if not found:
            raise ConfigError(f"the block {block!r} names something that is no quantized layer of the student")
        groups += found
    return {op.node: number for number, group in enumerate(groups) for op in group}


def find_blocks(graph: Captured, chosen: dict[fx.Node, int]) -> list[list[Op]]:
    """Cut before a layer where one tensor carries everything, as after a residual block; elsewhere at a size cap."""
    found = ops(graph)
    last_reads = {op.node: max(readers(op.node), default=op.node) for op in found}
    computed = after_layers(found)  # masks and positions run beside every block without joining them
    last_of = {chosen[op.node]: op.node for op in found if op.node in chosen}
    starts: set[fx.Node] = set()
    alive: set[fx.Node] = set()
    layers, open_until, must_cut = 0, None, False
    for op in found:
        if is_model_layer(op):
            if open_until is None:
                is_closed = len(alive) <= 1 and layers >= _FEWEST_LAYERS
                if layers and (is_closed or layers >= _MOST_LAYERS or must_cut or op.node in chosen):
                    starts.add(op.node)
                    layers, must_cut = 0, False
            layers += 1
        if op.node in chosen:
            open_until = max(last_of[chosen[op.node]], open_until or op.node)
        if op.node is open_until:
            open_until, must_cut = None, True
        if op.is_float and op.node in computed:
            alive.add(op.node)
        alive -= {source for source in (op.node, *op.node.all_input_nodes) if last_reads[source] <= op.node}
    return split_before(found, starts)
