"""Places boxes and edges with Graphviz, and cuts a tall picture into columns. Graphviz gets sizes, and never a name."""

import itertools
import math
from typing import Any, NamedTuple

from fxquant.errors import ConfigError
from fxquant.looking.boxes import Box
from fxquant.looking.folding import Block

Point = tuple[float, float]
Size = tuple[float, float]

_POINTS_PER_INCH = 72
_PAGE_HEIGHT = 900
"""A picture that is no taller stays in one column."""
_SHORTEST_COLUMN = 250
_PAGE_ASPECT = 1.2
"""The width over the height, which the columns together come close to."""
_MOST_EDGE_LENGTH = 3000
"""In boxes passed, over all edges. Beyond it the layout is rougher, as the best one takes minutes for a DenseNet."""
_MOST_EDGES_CUT = 4
"""A reader cannot follow more edges than this from one column to the next."""


class Rectangle(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @property
    def middle(self) -> float:
        return (self.left + self.right) / 2


class Edge(NamedTuple):
    """The control points of a Bezier spline from top to bottom, and the tip of its arrow if it has one."""

    points: list[Point]
    tip: Point | None


class Layout(NamedTuple):
    boxes: list[Rectangle]
    blocks: list[Rectangle]
    edges: list[Edge]


def lay_out(boxes: list[Box], sizes: list[Size], blocks: list[Block], title_sizes: list[Size]) -> Layout:
    graph = _new_graph()
    graph.graph_attr.update(ranksep=0.16, nodesep=0.2)
    graph.node_attr.update(shape="box", fixedsize="true", label="")
    graph.edge_attr.update(arrowsize=0.5)
    for index, (width, height) in enumerate(sizes):
        graph.add_node(index, width=width / _POINTS_PER_INCH, height=height / _POINTS_PER_INCH)
    wires = []
    for index, box in enumerate(boxes):
        for source in box.sources:
            graph.add_edge(source, index, arrowhead="none" if box.style == "quantizer" else "normal")
            if box.is_wired:
                wires.append((source, index))
    if sum(index - source for source, index in wires) > _MOST_EDGE_LENGTH:
        graph.graph_attr.update(nslimit=0.5, mclimit=0.1)
    clusters: list[Any] = []
    for block, (width, height) in zip(blocks, title_sizes, strict=True):
        room = f'<<table fixedsize="true" width="{width:.0f}" height="{height:.0f}"><tr><td></td></tr></table>>'
        clusters.append(graph.add_subgraph(block.boxes, name=f"cluster{len(clusters)}", label=room, labeljust="l"))
    graph.layout(prog="dot")

    rectangles = []
    for index, (width, height) in enumerate(sizes):
        x, y = _point(graph.get_node(index).attr["pos"])
        rectangles.append(Rectangle(x - width / 2, y - height / 2, x + width / 2, y + height / 2))
    frames = []
    for cluster in clusters:
        left, bottom, right, top = map(float, cluster.graph_attr["bb"].split(","))
        frames.append(Rectangle(left, -top, right, -bottom))
    return Layout(rectangles, frames, [_edge(graph.get_edge(*wire).attr["pos"]) for wire in wires])


def _new_graph() -> Any:
    try:
        import pygraphviz
    except ImportError as error:
        raise ConfigError('drawing needs pygraphviz: pip install "fxquant[draw]"') from error
    return pygraphviz.AGraph(directed=True)


def _point(text: str) -> Point:
    x, y = text.split(",")[-2:]
    return float(x), -float(y)  # Graphviz counts y upward, and SVG downward.


def _edge(text: str) -> Edge:
    words = text.split()
    tip = _point(words.pop(0)) if words[0].startswith("e,") else None
    return Edge([_point(word) for word in words], tip)


def columns(layout: Layout) -> list[Rectangle]:
    """The parts of the picture to show side by side. A cut passes through no box, and through few edges."""
    solids = sorted([*layout.boxes, *layout.blocks], key=lambda solid: solid.top)
    top, bottom = solids[0].top, max(solid.bottom for solid in solids)
    width = max(solid.right for solid in solids) - min(solid.left for solid in solids)
    tallest = max(_PAGE_HEIGHT, math.sqrt((bottom - top) * width / _PAGE_ASPECT))
    count = math.ceil((bottom - top) / tallest)
    possible = _possible_cuts(solids, layout.edges)
    cuts = {top, bottom}
    for part in range(1, count if possible else 1):
        wanted = top + (bottom - top) * part / count
        # A cut through a single edge is worth some unevenness.
        best = min(possible, key=lambda y: abs(y - wanted) + possible[y] * tallest / 8)
        if all(abs(best - cut) >= _SHORTEST_COLUMN for cut in cuts):
            cuts.add(best)
    return [_extent(layout, above, below) for above, below in itertools.pairwise(sorted(cuts))]


def _possible_cuts(solids: list[Rectangle], edges: list[Edge]) -> dict[float, int]:
    """By the height of each gap that crosses the whole picture, the number of edges that pass through it."""
    possible = {}
    reached = solids[0].bottom
    for solid in solids:
        if solid.top > reached:
            y = (reached + solid.top) / 2
            crossing = sum(edge.points[0][1] < y < (edge.tip or edge.points[-1])[1] for edge in edges)
            if crossing <= _MOST_EDGES_CUT:
                possible[y] = crossing
        reached = max(reached, solid.bottom)
    return possible


def _extent(layout: Layout, top: float, bottom: float) -> Rectangle:
    solids = [solid for solid in (*layout.boxes, *layout.blocks) if top <= solid.top < bottom]
    xs = [x for solid in solids for x in (solid.left, solid.right)]
    for edge in layout.edges:
        for (x, y), (next_x, next_y) in itertools.pairwise(edge.points):
            if y < bottom and next_y > top:
                xs += [x, next_x]
    return Rectangle(min(xs), top, max(xs), bottom)
