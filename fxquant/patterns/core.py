"""Patterns are values. `a >> b` means that a feeds only b; `a | b` is either.

A pattern is matched backwards, from the op at which it ends.
"""

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from torch import fx

from fxquant.errors import ConfigError
from fxquant.graph.op_table import Trait
from fxquant.graph.ops import Op

Capture = Op | list[Any] | None
Test = Callable[[Op], bool]
_Self = TypeVar("_Self", bound="Pattern")

_MOST_NAMINGS = 8
"""A row of like `optional`s can name the same ops in exponentially many ways. A rule is offered this many."""


class Miss(NamedTuple):
    """`op` stands where `atom` should. Without a `problem`, it is another operation altogether."""

    op: Op
    atom: "OpPattern | None"
    problem: str = ""


@dataclass(slots=True)
class Found:
    """A way in which a pattern fits, apart from its `misses`. A pattern to its left may end at any of `feeds`."""

    captures: dict[str, Capture] = field(default_factory=dict)
    ops: tuple[Op, ...] = ()
    feeds: tuple[fx.Node, ...] = ()
    misses: tuple[Miss, ...] = ()
    offered: dict[str, Capture] = field(default_factory=dict)
    """Captures that the user did not name. They never clash, and a rule need not take them."""
    results: tuple[fx.Node, ...] = ()
    """The nodes, besides the last, that ops outside the match may read."""
    arguments: tuple[fx.Node, ...] = ()
    """If the whole pattern is an example, the values of its arguments."""

    def joined(self, earlier: "Found") -> "Found":
        misses = earlier.misses + self.misses
        for name in earlier.captures.keys() & self.captures.keys():
            ours, theirs = self.captures[name], earlier.captures[name]
            if _nodes_of(ours) != _nodes_of(theirs):
                culprit = theirs if isinstance(theirs, Op) else (*earlier.ops, *self.ops)[0]
                misses += (Miss(culprit, None, f"is not {ours}, but the pattern calls both `{name}`"),)
        return Found(
            earlier.captures | self.captures,
            earlier.ops + self.ops,
            earlier.feeds,
            misses,
            self.offered | earlier.offered,
            self.results if self.ops else earlier.results,
            () if self.ops and earlier.ops else self.arguments or earlier.arguments,
        )


def _nodes_of(capture: Capture) -> Any:
    if isinstance(capture, list):
        return [_nodes_of(item) for item in capture]
    return capture and capture.node


class Search:
    """One pattern's way through one graph. If it `is_tolerant`, it goes on past a wrong op, and notes the miss."""

    def __init__(self, *, claimed: set[fx.Node] | None = None, is_tolerant: bool = False) -> None:
        self.claimed = set() if claimed is None else claimed
        self.is_tolerant = is_tolerant
        self.notes: dict[Any, Any] = {}
        """What patterns have learned about the graph, each under a key of its own."""
        self._known: dict[tuple[Pattern, fx.Node], Iterator[Found]] = {}

    def start(self, pattern: "Pattern", end: Op) -> Iterator[Found]:
        """Like `fits`, but it forgets the ways found so far, in which a rule may since have edited a module."""
        self._known.clear()
        return pattern.fits(end, self)

    def fits(self, pattern: "Pattern", end: Op) -> Iterator[Found]:
        """`pattern.fits`, computed once for each node, however many ways lead there."""
        key = (pattern, end.node)
        if key not in self._known:
            self._known[key] = itertools.tee(pattern.fits(end, self), 1)[0]
        return copy.copy(self._known[key])


def written(item: Any) -> str:
    """A string, a function or a module as it stands in source code."""
    if isinstance(item, str):
        return f'"{item}"'
    return getattr(item, "__name__", None) or f"{type(item).__name__}()"


def checked(pattern: Any) -> "Pattern":
    if not isinstance(pattern, Pattern):
        raise ConfigError(f"{pattern!r} is not a pattern; wrap a module type or a function in op(...)")
    return pattern


@dataclass(frozen=True, eq=False, repr=False)
class Pattern:
    """A description of ops in a graph, such as `conv("c") >> optional(relu)`. It prints as it was written.

    `a >> b` matches where `a` feeds only `b`, and `a | b` matches either. `pattern("name")` captures the pattern's last
    op under that name. A name that is used twice must stand for one node. On `siblings` and `repeat`, a name or a
    `where` test applies to each member.
    """

    text: str = field(default="", kw_only=True)
    """How the pattern was written."""
    symbol: str = field(default="", kw_only=True)
    """The outermost operator in `text`, if it has one."""

    def fits(self, end: Op, search: Search) -> Iterator[Found]:
        """Each way to match with `end` as the last op, longest first."""
        raise NotImplementedError

    def fits_after(self, first: "Pattern", end: Op, search: Search) -> Iterator[Found]:
        """Each way in which `first >> self` matches."""
        for later in search.fits(self, end):
            for node in dict.fromkeys(later.feeds):
                yield from map(later.joined, search.fits(first, end.at(node)))

    def parts(self) -> Sequence["Pattern"]:
        return ()

    def atoms(self) -> list["OpPattern"]:
        return [atom for part in self.parts() for atom in part.atoms()]

    def names(self) -> list[str]:
        return [name for part in self.parts() for name in part.names()]

    def offered_names(self) -> list[str]:
        return [name for part in self.parts() for name in part.offered_names()]

    def input_names(self) -> Sequence[str]:
        """The captures that a replacement of the whole match is called with first."""
        return ()

    def __call__(self, name: str) -> "Pattern":
        if not isinstance(name, str) or not name:
            raise ConfigError(f"a pattern is called with the name of its capture, not {name!r}; operands go in .of()")
        return self._written_as(self._named(name), f"({written(name)})")

    def where(self, test: Test) -> "Pattern":
        """This pattern, but only where `test(op)` is true for the pattern's last `Op`."""
        if not callable(test) or isinstance(test, Pattern):
            raise ConfigError(f".where takes a function of an op, not {test!r}")
        return self._written_as(self._tested(test), f".where({written(test)})")

    def of(self, *operands: "Pattern") -> "Pattern":
        """This pattern, but only where its inputs match `operands`, as in `add.of(conv, value("skip"))`.

        List every tensor that flows in, masks and keyword arguments too, in the order of the function's parameters.
        Weights may be left out, so `linear.of(x)` matches both `nn.Linear` and `F.linear`. The operands of `add` and
        `mul` match in either order. On a pattern of several ops, `operands` are the inputs of the whole match.
        """
        listed = ", ".join(repr(checked(operand)) for operand in operands)
        return self._written_as(self._fed(operands), f".of({listed})")

    def _named(self, name: str) -> "Pattern":
        return RefinedPattern(self, name=name)

    def _tested(self, test: Test) -> "Pattern":
        return RefinedPattern(self, test=test)

    def _fed(self, operands: tuple["Pattern", ...]) -> "Pattern":
        return RefinedPattern(self, operands=operands)

    def _written_as(self, pattern: _Self, suffix: str) -> _Self:
        return replace(pattern, text=self._bracketed(">>", "|") + suffix, symbol="")

    def _bracketed(self, *symbols: str) -> str:
        return f"({self!r})" if self.symbol in symbols else repr(self)

    def __rshift__(self, later: "Pattern") -> "Pattern":
        text = f"{self._bracketed('|')} >> {checked(later)._bracketed('>>', '|')}"
        return ChainPattern(self, later, text=text, symbol=">>")

    def __or__(self, other: "Pattern") -> "Pattern":
        return EitherPattern(self, other, text=f"{self!r} | {checked(other)._bracketed('|')}", symbol="|")

    def __repr__(self) -> str:
        return self.text


def _with_operands(
    own: Found, patterns: Sequence[Pattern], orders: Iterable[Sequence[fx.Node]], end: Op, search: Search
) -> Iterator[Found]:
    """Each way to extend `own` by `patterns`, which end at the nodes of one of the `orders`."""

    def extend(found: Found, feeds: tuple[fx.Node, ...], sources: Sequence[fx.Node], index: int) -> Iterator[Found]:
        if index == len(patterns):
            yield replace(found, feeds=feeds)
            return
        for part in search.fits(patterns[index], end.at(sources[index])):
            longer = found.joined(part)
            if search.is_tolerant or not longer.misses:
                yield from extend(longer, feeds + part.feeds, sources, index + 1)

    for sources in orders:
        yield from extend(own, (), sources, 0)


def _orders(op: Op, sources: Sequence[fx.Node]) -> list[Sequence[fx.Node]]:
    can_swap = len(set(sources)) == 2 and op.has(Trait.COMMUTATIVE) and op.node.kwargs.get("alpha", 1) == 1
    return [sources, sources[::-1]] if can_swap else [sources]


@dataclass(frozen=True, eq=False, repr=False)
class OpPattern(Pattern):
    """One operation."""

    test: Test
    wanted: str
    conditions: tuple[Test, ...] = ()
    name: str | None = None
    operands: tuple[Pattern, ...] = ()
    module_types: tuple[type, ...] = ()
    is_consumed: bool = True

    def __repr__(self) -> str:
        return self.text or f"<{self.wanted}>"

    def _named(self, name: str) -> Pattern:
        return replace(self, name=name)

    def _tested(self, test: Test) -> Pattern:
        return replace(self, conditions=(*self.conditions, test))

    def _fed(self, operands: tuple[Pattern, ...]) -> Pattern:
        return replace(self, operands=operands)

    def parts(self) -> Sequence[Pattern]:
        return self.operands

    def atoms(self) -> list["OpPattern"]:
        return [self, *super().atoms()]

    def names(self) -> list[str]:
        return [self.name, *super().names()] if self.name else super().names()

    def fits(self, end: Op, search: Search) -> Iterator[Found]:
        if self.is_consumed and end.node in search.claimed:
            return
        if not self.test(end):
            if search.is_tolerant:
                yield Found(feeds=tuple(end.node.all_input_nodes) or (end.node,), misses=(Miss(end, self),))
            return
        captures: dict[str, Capture] = {self.name: end} if self.name else {}
        if self.is_consumed:
            own = Found(captures, (end,), tuple(end.tensor_arguments(with_options=False)))
        else:
            own = Found(captures, (), (end.node,))
        sources = self._sources(end) if self.operands else []
        if problem := self._problem(end, len(sources)):
            if search.is_tolerant:
                yield replace(own, misses=(Miss(end, self, problem),))
        elif self.operands:
            yield from _with_operands(own, self.operands, _orders(end, sources), end, search)
        else:
            yield own

    def _sources(self, end: Op) -> list[fx.Node]:
        """The nodes that `.of` stands for. It may list the tensors among the options, such as weights, or not."""
        operands = [operand for operand in end.operands if isinstance(operand, fx.Node)]
        if len(operands) != len(self.operands):
            for with_options in (False, True):
                tensors = end.tensor_arguments(with_options=with_options)
                if len(tensors) == len(self.operands):
                    return tensors
        return operands

    def _problem(self, end: Op, operand_count: int) -> str | None:
        for number, test in enumerate(self.conditions, 1):
            if not test(end):
                return f"fails `.where` test {number}, `{getattr(test, '__name__', test)}`"
        if operand_count != len(self.operands):
            return f"has {operand_count} operands where `.of` lists {len(self.operands)}"
        return None


@dataclass(frozen=True, eq=False, repr=False)
class RefinedPattern(Pattern):
    """A pattern of several ops, with a name or a test for its last op, or with patterns for what flows into it."""

    inner: Pattern
    name: str | None = None
    test: Test | None = None
    operands: tuple[Pattern, ...] = ()

    def parts(self) -> Sequence[Pattern]:
        return (self.inner, *self.operands)

    def input_names(self) -> Sequence[str]:
        return () if self.operands else self.inner.input_names()

    def names(self) -> list[str]:
        return [self.name, *super().names()] if self.name else super().names()

    def fits(self, end: Op, search: Search) -> Iterator[Found]:
        for found in search.fits(self.inner, end):
            if self.name and found.ops:
                found = found.joined(Found({self.name: end}, feeds=found.feeds))
            if found.misses:
                yield found
            elif problem := self._problem(end, found):
                if search.is_tolerant:
                    yield replace(found, misses=(Miss(end, None, problem),))
            elif self.operands:
                orders = _orders(found.ops[0], found.feeds) if found.ops and not found.arguments else [found.feeds]
                yield from _with_operands(found, self.operands, orders, end, search)
            else:
                yield found

    def _problem(self, end: Op, found: Found) -> str | None:
        if self.test and found.ops and not self.test(end):
            return f"fails the `.where` test `{written(self.test)}`"
        if self.operands and len(found.feeds) != len(self.operands):
            return f"ends a match with {len(found.feeds)} inputs where `.of` lists {len(self.operands)}"
        return None


@dataclass(frozen=True, eq=False, repr=False)
class _Pair(Pattern):
    first: Pattern
    second: Pattern

    def parts(self) -> Sequence[Pattern]:
        return (self.first, self.second)


class ChainPattern(_Pair):
    def fits(self, end: Op, search: Search) -> Iterator[Found]:
        namings: Counter[Any] = Counter()
        seen = set()
        for found in self.second.fits_after(self.first, end, search):
            if found.misses and not search.is_tolerant:
                continue
            nodes = frozenset(op.node for op in found.ops)
            named = {(name, op.node) for name, op in found.captures.items() if isinstance(op, Op)}
            values = frozenset(pair for pair in named if pair[1] not in nodes)
            extent = (nodes, found.feeds, values, len(found.misses))
            naming = (extent, frozenset(named))
            if naming not in seen and namings[extent] < _MOST_NAMINGS:
                seen.add(naming)
                namings[extent] += 1
                yield found


class EitherPattern(_Pair):
    def fits(self, end: Op, search: Search) -> Iterator[Found]:
        yield from self.first.fits(end, search)
        yield from self.second.fits(end, search)

    def _named(self, name: str) -> Pattern:
        return self.first(name) | self.second(name)

    def _tested(self, test: Test) -> Pattern:
        return self.first.where(test) | self.second.where(test)

    def _fed(self, operands: tuple[Pattern, ...]) -> Pattern:
        return self.first.of(*operands) | self.second.of(*operands)


@dataclass(frozen=True, eq=False, repr=False)
class Around(Pattern):
    """A pattern that hands a name or a test on to the pattern inside it."""

    inner: Pattern

    def parts(self) -> Sequence[Pattern]:
        return (self.inner,)

    def _named(self, name: str) -> Pattern:
        return replace(self, inner=self.inner(name))

    def _tested(self, test: Test) -> Pattern:
        return replace(self, inner=self.inner.where(test))


class OptionalPattern(Around):
    def fits(self, end: Op, search: Search) -> Iterator[Found]:
        for found in self.inner.fits(end, search):
            if found.ops or not found.misses:  # That it is absent is no miss.
                yield found
        yield Found(feeds=(end.node,))

    def _fed(self, operands: tuple[Pattern, ...]) -> Pattern:
        return replace(self, inner=self.inner.of(*operands))


def optional(pattern: Pattern) -> Pattern:
    """Match `pattern` if it is there, and nothing otherwise. The captures of an absent pattern are None."""
    return OptionalPattern(checked(pattern), text=f"optional({pattern!r})")
