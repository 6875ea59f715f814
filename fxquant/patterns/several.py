"""Patterns that match any number of times: `siblings` side by side, and `repeat` one after another."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import fx

from fxquant.errors import ConfigError
from fxquant.graph.dataflow import readers
from fxquant.graph.ops import Op
from fxquant.patterns.core import Around, Capture, Found, Miss, Pattern, Search, checked

_LONGEST_MISS = 16
"""To explain a miss, a chain is followed for this many links beyond those that it needs."""


@dataclass(frozen=True, eq=False, repr=False)
class _Several(Around):
    at_least: int

    def _gathered(self, members: list[Found], feeds: tuple[fx.Node, ...]) -> Found:
        """One way made of `members`, which are in graph order. Each capture becomes a list."""
        captures: dict[str, Capture] = {name: [each.captures.get(name) for each in members] for name in self.names()}
        offered: dict[str, Capture] = {
            name: [each.offered.get(name) for each in members] for name in self.offered_names()
        }
        return Found(captures, tuple(op for each in members for op in each.ops), feeds, offered=offered)

    def _whole_ways(self, end: Op, search: Search) -> Iterator[Found]:
        return (found for found in search.fits(self.inner, end) if found.ops and not found.misses)


class SiblingsPattern(_Several):
    def fits(self, end: Op, search: Search) -> Iterator[Found]:
        for source in dict.fromkeys(node for found in self._whole_ways(end, search) for node in found.feeds):
            members = self._members(source, end, search)
            found = replace(self._gathered(list(members.values()), (source,)), results=tuple(members))
            if len(members) >= self.at_least:
                yield found
            elif search.is_tolerant:
                problem = f"is one of {len(members)} such readers of {end.at(source)}, where {self.at_least} are needed"
                yield replace(found, misses=(Miss(end, None, problem),))

    def _members(self, source: fx.Node, end: Op, search: Search) -> dict[fx.Node, Found]:
        """The ways that read `source`, end no later than `end` and share no op, by their last nodes in graph order."""
        members: dict[fx.Node, Found] = {}
        taken: set[fx.Node] = set()
        for last, found in self._ways_by_source(end, search)[source]:
            nodes = {op.node for op in found.ops}
            if last <= end.node and taken.isdisjoint(nodes) and search.claimed.isdisjoint(nodes):
                members[last] = found
                taken |= nodes
        return dict(reversed(members.items()))

    def _ways_by_source(self, end: Op, search: Search) -> dict[fx.Node, list[tuple[fx.Node, Found]]]:
        """Patterns match backwards, so the ways that start at a node are found by trying every end, once."""
        if self not in search.notes:
            ways = defaultdict(list)
            for node in reversed(end.node.graph.nodes):
                for found in self._whole_ways(end.at(node), search):
                    for source in dict.fromkeys(found.feeds):
                        ways[source].append((node, found))
            search.notes[self] = ways
        return search.notes[self]


class _Link(NamedTuple):
    """The start of a chain, which ends at the node `last` and goes on with `rest`."""

    found: Found
    last: fx.Node
    rest: "_Link | None"
    length: int


class RepeatPattern(_Several):
    def fits(self, end: Op, search: Search) -> Iterator[Found]:
        links = self._links(end, search)
        for link in links:
            if link.length >= self.at_least:
                yield self._chain(link)
        if self.at_least == 0:
            yield self._gathered([], (end.node,))
        elif search.is_tolerant and links and links[0].length < self.at_least:
            problem = f"ends a chain of {links[0].length}, where {self.at_least} are needed"
            yield replace(self._chain(links[0]), misses=(Miss(end, None, problem),))

    def fits_after(self, first: Pattern, end: Op, search: Search) -> Iterator[Found]:
        """If `first` precedes no part of a chain, that is noted, so that the chain is not walked from each link."""
        if search.is_tolerant:
            yield from super().fits_after(first, end, search)
            return
        hopeless = search.notes.setdefault((self, first), set())
        if end.node in hopeless:
            return
        links = self._links(end, search)
        has_fitted = False
        for link in links:
            if link.length < self.at_least:
                break
            for node in dict.fromkeys(link.found.feeds):
                for earlier in search.fits(first, end.at(node)):
                    has_fitted = True
                    yield self._chain(link).joined(earlier)
        if self.at_least == 0:
            yield from map(self._gathered([], (end.node,)).joined, search.fits(first, end))
        if not has_fitted:
            hopeless.update(link.last for link in links if link.rest)

    def _links(self, end: Op, search: Search) -> list[_Link]:
        """The start of each chain that ends at `end`, longest first. A loop finds them, as a chain may be long."""
        links = [_Link(found, end.node, None, 1) for found in self._whole_ways(end, search)]
        visited = set()
        for link in links:  # The list grows while it is read.
            if search.is_tolerant and link.length > self.at_least + _LONGEST_MISS:
                break
            inside = {op.node for op in link.found.ops}
            for node in link.found.feeds:
                state = (node, min(link.length, self.at_least))
                if state not in visited and inside.issuperset(readers(node)):
                    visited.add(state)
                    ways = self._whole_ways(end.at(node), search)
                    links += [_Link(found, node, link, link.length + 1) for found in ways]
        return sorted(links, key=lambda link: -link.length)

    def _chain(self, start: _Link) -> Found:
        members = []
        link: _Link | None = start
        while link:
            members.append(link.found)
            link = link.rest
        return self._gathered(members, start.found.feeds)


def _check(function: str, pattern: Pattern, at_least: int, lowest: int) -> None:
    if not any(atom.is_consumed for atom in checked(pattern).atoms()):
        raise ConfigError(f"{function} needs a pattern that holds an operation, and `{pattern}` holds none")
    if type(at_least) is not int or at_least < lowest:
        raise ConfigError(f"at_least of {function} must be a whole number from {lowest} up, not {at_least!r}")


def _text(function: str, pattern: Pattern, at_least: int | None) -> str:
    return f"{function}({pattern!r})" if at_least is None else f"{function}({pattern!r}, at_least={at_least})"


def siblings(pattern: Pattern, at_least: int | None = None) -> Pattern:
    """Match `pattern` wherever it reads the same value, such as the query, key and value projections of attention.

    Each capture is a list in graph order. If a rule declines, it is offered the match again without the last member.

    Args:
        pattern: what each member must match.
        at_least: the fewest members; 2 by default.
    """
    count = 2 if at_least is None else at_least
    _check("siblings", pattern, count, lowest=1)
    return SiblingsPattern(pattern, count, text=_text("siblings", pattern, at_least))


def repeat(pattern: Pattern, at_least: int | None = None) -> Pattern:
    """Match a chain `pattern >> pattern >> ...` of any length.

    Each capture is a list in graph order. A rule is offered the longest chain first, and a shorter one if it declines.

    Args:
        pattern: what each link must match.
        at_least: the fewest links; 1 by default.
    """
    count = 1 if at_least is None else at_least
    _check("repeat", pattern, count, lowest=0)
    return RepeatPattern(pattern, count, text=_text("repeat", pattern, at_least))
