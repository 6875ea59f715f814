"""Chooses what a picture shows: the ops that the data flows through, with each group of them in one box."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from torch import fx

from fxquant.graph.dataflow import reads_only_size, writes_in_place
from fxquant.graph.module import OPAQUE
from fxquant.graph.ops import Op
from fxquant.looking.contents import name_of, ops_by_graph
from fxquant.nn import ActivationQuantizer, QuantLayer
from fxquant.patterns import GROUPS, find_matches

Style = Literal["ops", "quantizer", "end"]


@dataclass
class Row:
    """One op. In a folded block it stands for several, and has the name of each."""

    names: list[str]
    what: str
    shape: tuple[int, ...] | None = None
    weight_shapes: tuple[tuple[int, ...], ...] = ()
    is_highlighted: bool = False
    noise: float | None = None
    """The share of the noise in the model's outputs. In a folded block, the largest share."""


@dataclass
class Box:
    """A group, a quantizer, or an input or output of a graph. Boxes refer to others by their index."""

    style: Style
    rows: list[Row]
    sources: list[int] = field(default_factory=list)
    is_wired: bool = True
    """False for the input of a graph below an opaque module, which only lies below its source: Python connects them."""


def boxes_of(model: fx.GraphModule, highlighted: set[fx.Node], noise: Mapping[str, float]) -> list[Box]:
    groups = {op.node: match.kind for match in find_matches(model, GROUPS) for op in match.ops}
    boxes = []
    if OPAQUE in vars(model):
        boxes.append(Box("ops", [Row([type(model).__name__], "runs its own Python")]))
    for found in ops_by_graph(model):
        _add_boxes(boxes, flowing(found, highlighted), groups, highlighted, noise)
    return boxes


def boxes_around(matched: list[Op], highlighted: set[fx.Node], noise: Mapping[str, float]) -> list[Box]:
    """The ops of a match, with those that they read and those that read them."""
    nodes = {op.node for op in matched}
    for op in matched:
        nodes.update(source for source in op.node.all_input_nodes if source.op != "get_attr")
        nodes.update(op.node.users)
    boxes: list[Box] = []
    _add_boxes(boxes, [matched[0].at(node) for node in sorted(nodes)], {}, highlighted, noise)
    return boxes


def _add_boxes(
    boxes: list[Box],
    shown: list[Op],
    groups: Mapping[fx.Node, str],
    highlighted: set[fx.Node],
    noise: Mapping[str, float],
) -> None:
    """Add the ops of one graph. A node knows only the kinds in its group, so a chain of those kinds is the group."""
    earlier_graph = [len(boxes) - 1] if boxes else []
    nodes = {op.node for op in shown}
    box_of: dict[fx.Node, int] = {}
    still_open: dict[fx.Node, tuple[str, list[str]]] = {}  # By a box's last node: its group, and the kinds to come.
    for op in shown:
        node = op.node
        row = _row(op, node in highlighted, noise.get(op.name))
        sources = [source for source in node.all_input_nodes if source in nodes]
        group = node.meta.get("group") or groups.get(node, "")
        open_group, to_come = still_open.get(sources[0], ("", [])) if len(sources) == 1 else ("", [])
        if open_group == group and op.kind in to_come:
            box_of[node] = box_of[sources[0]]
            boxes[box_of[node]].rows.append(row)
            to_come = to_come[to_come.index(op.kind) + 1 :]
        else:
            indices = list(dict.fromkeys(box_of[source] for source in sources))
            box_of[node] = len(boxes)
            boxes.append(Box(_style(op), [row], indices or earlier_graph, is_wired=bool(indices)))
            to_come = group.split("+")[1:]
        if len(nodes.intersection(node.users)) == 1:
            still_open[node] = group, to_come


def flowing(found: list[Op], highlighted: set[fx.Node]) -> list[Op]:
    """Leaves out constants, arithmetic on sizes, guards, and whatever else has no way to the output."""
    from_data: set[fx.Node] = set()
    for op in found:
        reads_data = not from_data.isdisjoint(op.node.all_input_nodes) and not reads_only_size(op.node)
        if reads_data or op.node.op in ("placeholder", "output") or _weight_shapes(op):
            from_data.add(op.node)
    kept: set[fx.Node] = set()
    for op in reversed(found):
        node = op.node
        matters = node.op == "output" or not kept.isdisjoint(node.users) or writes_in_place(op.graph, node)
        if node in highlighted or (node in from_data and (matters or isinstance(op.module, QuantLayer))):
            kept.add(node)
    return [op for op in found if op.node in kept]


def _style(op: Op) -> Style:
    if op.node.op in ("placeholder", "output"):
        return "end"
    return "quantizer" if isinstance(op.module, ActivationQuantizer) else "ops"


def _weight_shapes(op: Op) -> tuple[tuple[int, ...], ...]:
    if op.module is None or isinstance(op.module, ActivationQuantizer):
        return ()

    return tuple(tuple(parameter.shape) for parameter in op.module.parameters())


def _row(op: Op, is_highlighted: bool, noise: float | None) -> Row:
    return Row([name_of(op)], _what(op), op.shape, _weight_shapes(op), is_highlighted, noise)


def _what(op: Op) -> str:
    module = op.module
    if isinstance(module, ActivationQuantizer):
        return module.extra_repr().replace(" per tensor", "")
    if isinstance(module, QuantLayer):
        norm = "+norm" if module.norm is not None else ""
        return f"{type(module.layer).__name__}{norm} {module.precision}"
    if module is not None and OPAQUE in vars(module):
        return "runs its own Python"
    if op.node.op == "placeholder":
        return "input"
    return op.kind
