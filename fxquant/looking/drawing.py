"""`draw`, and the picture that it returns."""

import math
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import fx

from fxquant.accuracy import Report
from fxquant.errors import ConfigError, nearest
from fxquant.files import staged
from fxquant.graph.ops import Op, lies_under
from fxquant.looking import folding
from fxquant.looking.boxes import boxes_around, boxes_of, flowing
from fxquant.looking.contents import name_of, ops_by_graph, require_graph
from fxquant.looking.svg import svg_of
from fxquant.patterns import Match, Pattern, Rule, UnmatchedRuleWarning, find_matches, why_unmatched


@dataclass(frozen=True, repr=False)
class Drawing:
    """What `draw` returns: a picture that a notebook shows, with its text in `svg`.

    The SVG holds names, kinds, shapes and formats. It holds no tensor values, file paths, scripts or links.
    """

    svg: str

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the picture to a `.svg` file, and return the path."""
        if not isinstance(path, (str, os.PathLike)) or Path(path).suffix.lower() != ".svg":
            raise ConfigError(f"a drawing is saved as .svg, not as `{path}`")
        with staged(path) as draft:
            draft.write_text(self.svg, encoding="utf-8")
        return Path(path)

    def _repr_svg_(self) -> str:
        return self.svg

    def __repr__(self) -> str:
        return "<Drawing: show it in a notebook, or call save('graph.svg')>"


def draw(
    graph: fx.GraphModule | Match, highlight: Any = None, *, report: Report | None = None, fold: bool = True
) -> Drawing:
    """Draw a graph, a student, or a match with its neighbours. This needs the extra `draw`.

    Constants, guards and arithmetic on sizes are left out. A tall picture is cut into columns.

    Args:
        graph: a GraphModule or a `Match`.
        highlight: a match, a pattern, a rule, an op, a node or a name glob, or a list of these. A match in the float
            graph also marks its ops in the student. A pattern or a rule that matches nowhere gives a warning.
        report: this student's report. Each layer is then coloured by its share of the noise in the outputs.
        fold: whether to draw repeated blocks once, with the noise of the worst repeat. Blocks that differ only in their
            sizes fold too, if the picture would otherwise be large. Small graphs never fold, nor do blocks that the
            highlight tells apart.
    """
    model = graph.ops[0].graph if isinstance(graph, Match) else graph
    require_graph(model, "draw")
    if isinstance(graph, Match):
        everything = [graph.ops[0].at(node) for node in model.graph.nodes]
        highlighted = _highlighted([graph, highlight], model, everything)
        if not highlighted.issuperset(op.node for op in graph.ops):
            raise ConfigError(f"the graph has been edited since the match `{graph}` was found; find it again")
        boxes = boxes_around(graph.ops, highlighted, _noise_shares(report))
    else:
        everything = [op for found in ops_by_graph(model) for op in found]
        noise = _noise_shares(report)
        if unknown := noise.keys() - {op.name for op in everything}:
            raise ConfigError(f"the report is of another model: this one has no layer `{min(unknown)}`")
        highlighted = _highlighted(highlight, model, everything)
        if not highlighted and isinstance(highlight, (Pattern, Rule)):
            warnings.warn(f"nothing is highlighted: {why_unmatched(model, highlight)}", UnmatchedRuleWarning, 2)
        boxes = boxes_of(model, highlighted, noise)
    boxes, blocks = folding.fold(boxes) if fold else (boxes, [])
    return Drawing(svg_of(boxes, blocks))


def _noise_shares(report: Report | None) -> dict[str, float]:
    if report is None:
        return {}
    if not isinstance(report, Report):
        raise ConfigError(f"report= takes what fxquant.report returns, not a {type(report).__name__}")
    return {row.name: max(0.0, 1 - 10 ** (-row.gain_db / 10)) for row in report.layers if not math.isnan(row.gain_db)}


def _highlighted(what: Any, model: fx.GraphModule, everything: list[Op]) -> set[fx.Node]:
    if what is None:
        return set()
    if isinstance(what, str):
        found = {op.node for op in everything if name_of(op) == what or lies_under(name_of(op), what)}
        if not found:
            raise ConfigError(f"the highlight {what!r} matches no op; {nearest(what, map(name_of, everything))}")
        # A module's name also selects its constants and guards, which should stay out of the picture.
        return found.intersection(op.node for op in flowing(everything, set())) or found
    if isinstance(what, (Pattern, Rule)):
        return {op.node for match in find_matches(model, [what]) for op in match.ops}
    if isinstance(what, fx.Node):
        return _same_ops([Op(what.graph.owning_module or model, what)], everything)
    if isinstance(what, Op):
        return _same_ops([what], everything)
    if isinstance(what, Match):
        return _same_ops(what.ops, everything)
    if isinstance(what, (list, tuple, set, frozenset, Iterator)):
        return set().union(*(_highlighted(each, model, everything) for each in what))
    raise ConfigError(
        f"highlight= takes a match, a pattern, a rule, an op, a node, a name or a list, not a {type(what).__name__}"
    )


def _same_ops(wanted: list[Op], everything: list[Op]) -> set[fx.Node]:
    """The ops may be those of another copy of the graph, such as the one that a student was made from."""
    found: set[fx.Node] = set()
    for each in wanted:
        own = [op.node for op in everything if op.node is each.node]
        namesakes = own or [op.node for op in everything if op.name == each.name]
        found.update([node for node in namesakes if node.name == each.node.name] or namesakes)
    if not found:
        raise ConfigError(f"the highlight `{wanted[0].name}` is not in this graph")
    return found
