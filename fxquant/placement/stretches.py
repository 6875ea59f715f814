"""A stretch is a connected set of ops between layers, such as a residual stream with its norms, or an attention.

On a target that `widens_ops`, all ops of a stretch have one width. A tensor that was rounded to 8 bits once gains
nothing from 16 bits later, and each change of width costs an operator.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

from torch import fx

from fxquant.graph.dataflow import readers
from fxquant.graph.op_table import Trait
from fxquant.graph.ops import Op
from fxquant.nn import QuantLayer

IS_WIDENED = "is_widened"
"""This key of `meta` marks the ops of a stretch that a repair gave 16 bits."""


class Stretch(NamedTuple):
    ops: list[Op]
    """In the graph's order."""
    layers: list[Op]
    """The layers that it reads from, or that read from it."""

    @property
    def is_wide(self) -> bool:
        schemes = [layer.module.precision.input_scheme for layer in self.layers]
        is_marked = any(op.node.meta.get(IS_WIDENED) for op in self.ops)
        return is_marked or any(scheme and scheme.bits > 8 for scheme in schemes)


def scales_channels(op: Op) -> bool:
    """Whether it is a layer that only scales and shifts each channel, as the gain of a norm does."""
    if not isinstance(op.module, QuantLayer):
        return False
    geometry = op.module.geometry
    return geometry.is_depthwise and math.prod(geometry.kernel) == 1


def stretches_of(found: list[Op], fixed: Collection[fx.Node]) -> list[Stretch]:
    """The stretches of one graph. `fixed` holds its constants, which each reader rounds for itself."""
    by_node = {op.node: op for op in found}
    unassigned = dict.fromkeys(op.node for op in found if op.node not in fixed and _is_between_layers(op))
    stretches = []
    while unassigned:
        members = [next(iter(unassigned))]
        del unassigned[members[0]]
        layers: set[fx.Node] = set()
        for node in members:  # The list grows while it is walked.
            for neighbor in (*node.all_input_nodes, *readers(node)):
                if neighbor in unassigned:
                    del unassigned[neighbor]
                    members.append(neighbor)
                elif _has_own_width(by_node[neighbor]):
                    layers.add(neighbor)
        stretches.append(Stretch(*([by_node[node] for node in sorted(nodes)] for nodes in (members, layers))))
    return stretches


def wide_nodes(found: list[Op], fixed: Collection[fx.Node]) -> set[fx.Node]:
    return {op.node for stretch in stretches_of(found, fixed) if stretch.is_wide for op in stretch.ops}


def _has_own_width(op: Op) -> bool:
    return isinstance(op.module, QuantLayer) and not op.module.takes_any_input_grid


def _is_between_layers(op: Op) -> bool:
    if op.kind == "output" or _has_own_width(op):
        return False
    if op.is_float or op.has(Trait.SPLIT):
        return True
    # A comparison or an argmax reads the stretch at its width.
    reads_floats = op.dtype is not None and any(op.at(node).is_float for node in op.node.all_input_nodes)
    return reads_floats and not op.has(Trait.IGNORES_VALUES_OF_OTHER)
