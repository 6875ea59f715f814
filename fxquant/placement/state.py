"""Gives a streaming model's state one grid, on which it is both returned and read at the next step.

With two grids, each step would round the state twice, and a caller could not hand its codes back as they are.
"""

from collections.abc import Iterator
from dataclasses import replace

from torch import fx

from fxquant.graph.info import info_of
from fxquant.graph.module import Captured
from fxquant.graph.nodes import Assemble
from fxquant.graph.ops import Op, ops
from fxquant.placement.grids import keeps_grid
from fxquant.placement.plan import Placement, Range
from fxquant.targets import Kernel


def returned_tensors(reader: Op) -> Iterator[tuple[Op, Op]]:
    """For the output of a graph: each tensor that it returns, in order, with the op that hands the tensor over."""
    nodes: list[fx.Node] = []
    fx.node.map_arg(reader.node.args, nodes.append)
    for source in map(reader.at, nodes):
        if isinstance(source.module, Assemble):
            yield from returned_tensors(source)
        elif source.shape is not None:
            yield source, reader


def returned_states(graph: Captured) -> list[fx.Node]:
    """The nodes whose values a streaming model gets back at its next step."""
    returned = list(returned_tensors(Op(graph, graph.graph.output_node())))
    return [returned[place][0].node for place in info_of(graph).states.values()]


def with_states_on_one_grid(graph: Captured, placement: Placement) -> Placement:
    """`placement`, changed so that each of the graph's states is read on the grid that it is returned on."""
    states = info_of(graph).states
    if not states:
        return placement
    by_name = {op.node.name: op for op in ops(graph)}
    returned = list(returned_tensors(Op(graph, graph.graph.output_node())))
    for name, place in states.items():
        if name in by_name:  # A state that nothing reads may have lost its node.
            placement = _on_one_grid(placement, by_name[name], *returned[place])
    return placement


def _on_one_grid(placement: Placement, state: Op, new_state: Op, reader: Op) -> Placement:
    written = placement.copies.get((new_state.node, reader.node)) or _range_of(placement, new_state)
    read = _range_of(placement, state)
    if read is None:
        # The target has float ops, and only some readers round the state. Rounding to its own grid changes nothing.
        copies = [copy for (source, _), copy in placement.copies.items() if _moved_from(state.at(source)) is state.node]
        alike = [copy for copy in copies if written and copy.scheme == written.scheme and not copy.fixed]
        return _merged(placement, [written, *alike]) if written and alike else placement
    if read is written:
        return placement
    if written and written.scheme == read.scheme and _can_merge(placement, read, written):
        return _merged(placement, [written, read])
    # The new state is rounded once more, to the grid on which it will be read.
    copies_by_use = placement.copies | {(new_state.node, reader.node): read}
    return replace(placement, copies=copies_by_use, kernels={reader.node: Kernel(read.scheme)} | placement.kernels)


def _can_merge(placement: Placement, read: Range, written: Range) -> bool:
    """A grid that the runtime prescribes suits the state, but need not suit other tensors that share its range."""
    uses = [*placement.copies.values(), *(each for _, each in placement.outputs.values())]
    return not read.fixed and (not written.fixed or uses.count(read) == 1)


def _range_of(placement: Placement, op: Op) -> Range | None:
    """The range on whose grid the op's result lies."""
    ends = dict(placement.outputs.values())
    while op.node not in ends and keeps_grid(op):
        op = op.at(op.operands[0])
    return ends.get(op.node)


def _moved_from(op: Op) -> fx.Node:
    while keeps_grid(op):
        op = op.at(op.operands[0])
    return op.node


def _merged(placement: Placement, ranges: list[Range]) -> Placement:
    """The placement with one range in place of these. The first is that of the new state."""
    first = ranges[0]
    limits = (min(each.limits[0] for each in ranges), max(each.limits[1] for each in ranges))
    shared = first if first.fixed else Range(first.scheme, limits)
    return replace(
        placement,
        outputs={node: (end, shared if each in ranges else each) for node, (end, each) in placement.outputs.items()},
        copies={use: shared if each in ranges else each for use, each in placement.copies.items()},
    )
