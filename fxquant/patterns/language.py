"""Patterns are values. `a >> b` means that a feeds only b; `a | b` is either."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from fxquant.errors import ConfigError, nearest
from fxquant.graph.op_table import Trait, same_operation
from fxquant.graph.ops import Op


class Miss(NamedTuple):
    """`op` stands where `atom` should. Without a `problem`, it is another operation altogether."""

    op: Op
    atom: "OpPattern | None"
    problem: str = ""


@dataclass(frozen=True)
class Found:
    """A way in which a pattern fits, apart from its `misses`. A pattern to its left may end at any of `feeds`."""

    captures: dict[str, Op] = field(default_factory=dict)
    ops: tuple[Op, ...] = ()
    feeds: tuple[fx.Node, ...] = ()
    misses: tuple[Miss, ...] = ()

    def joined(self, earlier: "Found") -> "Found":
        clashes = [
            Miss(op, None, f"is not {self.captures[name]}, but the pattern calls both `{name}`")
            for name, op in earlier.captures.items()
            if self.captures.get(name, op).node is not op.node
        ]
        misses = (*earlier.misses, *self.misses, *clashes)
        return Found(earlier.captures | self.captures, earlier.ops + self.ops, earlier.feeds, misses)


class Pattern:
    def fits(self, end: Op, tolerant: bool = False) -> Iterator[Found]:
        """Each way to match with `end` as the last op, longest first. If `tolerant`, it goes on past a wrong op."""
        raise NotImplementedError

    def atoms(self) -> list["OpPattern"]:
        raise NotImplementedError

    def __rshift__(self, later: "Pattern") -> "Pattern":
        return _Chain(self, _checked(later))

    def __or__(self, other: "Pattern") -> "Pattern":
        return _Either(self, _checked(other))


def _checked(pattern: Any) -> Pattern:
    if not isinstance(pattern, Pattern):
        raise ConfigError(f"{pattern!r} is not a pattern; wrap a module type or a function in op(...)")
    return pattern


@dataclass(frozen=True)
class OpPattern(Pattern):
    """One operation. Call it with a name to capture the op under that name."""

    test: Callable[[Op], bool]
    wanted: str
    conditions: tuple[Callable[[Op], bool], ...] = ()
    name: str | None = None
    operands: tuple[Pattern, ...] = ()
    module_types: tuple[type, ...] = ()
    is_consumed: bool = True

    def __call__(self, name: str) -> "OpPattern":
        return replace(self, name=name)

    def where(self, test: Callable[[Op], bool]) -> "OpPattern":
        """Match only the ops that also pass `test`."""
        return replace(self, conditions=(*self.conditions, test))

    def of(self, *operands: Pattern) -> "OpPattern":
        """Match the operands too. The operands of an add or a mul match in either order."""
        return replace(self, operands=tuple(map(_checked, operands)))

    def atoms(self) -> list["OpPattern"]:
        return [self, *(atom for operand in self.operands for atom in operand.atoms())]

    def fits(self, end: Op, tolerant: bool = False) -> Iterator[Found]:
        if not self.test(end):
            if tolerant:
                yield Found(feeds=tuple(end.node.all_input_nodes) or (end.node,), misses=(Miss(end, self),))
            return
        sources = tuple(source for source in end.operands if isinstance(source, fx.Node))
        captures = {self.name: end} if self.name else {}
        consumed = (end,) if self.is_consumed else ()
        own = Found(captures, consumed, sources)
        if problem := self._problem(end, len(sources)):
            if tolerant:
                yield replace(own, misses=(Miss(end, self, problem),))
        elif not self.operands:
            yield own
        else:
            yield from self._with_operands(own, end, sources, tolerant)
            if end.has(Trait.COMMUTATIVE):
                yield from self._with_operands(own, end, sources[::-1], tolerant)

    def _with_operands(self, own: Found, end: Op, sources: tuple[fx.Node, ...], tolerant: bool) -> Iterator[Found]:
        choices = (part.fits(end.at(node), tolerant) for part, node in zip(self.operands, sources, strict=True))
        for parts in itertools.product(*choices):
            yield functools.reduce(Found.joined, reversed(parts), own)

    def _problem(self, end: Op, operand_count: int) -> str | None:
        for number, test in enumerate(self.conditions, 1):
            if not test(end):
                return f"fails `.where` test {number}, `{getattr(test, '__name__', test)}`"
        if self.operands and operand_count != len(self.operands):
            return f"has {operand_count} operands where `.of` lists {len(self.operands)}"
        return None


@dataclass(frozen=True)
class _Pair(Pattern):
    first: Pattern
    second: Pattern

    def atoms(self) -> list[OpPattern]:
        return self.first.atoms() + self.second.atoms()


class _Chain(_Pair):
    def fits(self, end: Op, tolerant: bool = False) -> Iterator[Found]:
        for later in self.second.fits(end, tolerant):
            for node in later.feeds:
                yield from map(later.joined, self.first.fits(end.at(node), tolerant))


class _Either(_Pair):
    def fits(self, end: Op, tolerant: bool = False) -> Iterator[Found]:
        yield from self.first.fits(end, tolerant)
        yield from self.second.fits(end, tolerant)


class _Nothing(Pattern):
    def fits(self, end: Op, tolerant: bool = False) -> Iterator[Found]:
        yield Found(feeds=(end.node,))

    def atoms(self) -> list[OpPattern]:
        return []


def optional(pattern: Pattern) -> Pattern:
    """`pattern` if it is there. Its captures are None when it is not."""
    return _checked(pattern) | _Nothing()


def op(*spellings: Any) -> OpPattern:
    """Any of these module types, functions or method names, and the other spellings of the same operations."""
    if not spellings:
        raise ConfigError("op takes module types, functions and method names, and needs at least one")
    for spelling in spellings:
        _check_spelling(spelling)
    wanted = " or ".join(f"`{getattr(spelling, '__name__', spelling)}`" for spelling in spellings)
    known = {same for spelling in spellings for same in same_operation(spelling)}
    types = tuple(spelling for spelling in spellings if isinstance(spelling, type))
    return OpPattern(lambda found: found.spelling in known, wanted, module_types=types)


def _check_spelling(spelling: Any) -> None:
    if isinstance(spelling, str):
        if not hasattr(Tensor, spelling):
            raise ConfigError(f"op({spelling!r}) names no method of a Tensor; {nearest(spelling, dir(Tensor))}")
    elif not callable(spelling) or isinstance(spelling, (nn.Module, Pattern)):
        near = nearest(type(spelling).__name__, dir(nn))
        raise ConfigError(f"op takes module types, functions and method names, not {spelling!r}; in torch.nn, {near}")


def _of_kind(kind: str) -> OpPattern:
    return OpPattern(lambda found: found.kind == kind, f"a {kind}")


def _combines_tensors(found: Op) -> bool:
    """False for arithmetic on sizes, token ids or literals, and for `add(..., alpha=2)`."""
    operands = found.operands
    are_nodes = len(operands) == 2 and all(isinstance(operand, fx.Node) for operand in operands)
    if not are_nodes or found.node.kwargs.keys() - {"input", "other"}:
        return False
    return all(found.at(operand).is_float or "dtype" not in operand.meta for operand in operands)


conv = _of_kind("conv")
"""A conv of 1 to 3 dimensions, transposed or not."""
linear = _of_kind("linear")
layer = OpPattern(lambda found: found.is_layer, "a conv or a linear")
batch_norm = _of_kind("batch_norm")
relu = _of_kind("relu")
activation = OpPattern(lambda found: found.has(Trait.ACTIVATION), "an activation")
add = OpPattern(lambda found: found.kind == "add" and _combines_tensors(found), "a sum of two float tensors")
"""The sum of two float tensors."""
mul = OpPattern(lambda found: found.kind == "mul" and _combines_tensors(found), "a product of two float tensors")
value = OpPattern(lambda _: True, "a value", is_consumed=False)
"""Any value. It stays outside the match; one name used twice means the same node."""
