"""Patterns are values. `a >> b` means that a feeds only b; `a | b` is either."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from torch import fx

from fxquant.errors import ConfigError
from fxquant.graph.ops import ACTIVATIONS, Op, same_operation


@dataclass(frozen=True)
class Found:
    """One way in which a pattern fits. `feeds` are the nodes where a pattern to its left may end."""

    captures: dict[str, Op] = field(default_factory=dict)
    ops: tuple[Op, ...] = ()
    feeds: tuple[fx.Node, ...] = ()

    def joined(self, earlier: "Found") -> "Found | None":
        """None if one name would stand for two nodes."""
        if any(self.captures.get(name, op).node is not op.node for name, op in earlier.captures.items()):
            return None
        return Found(earlier.captures | self.captures, earlier.ops + self.ops, earlier.feeds)


class Pattern:
    def fits(self, end: Op) -> Iterator[Found]:
        """Each way to match with `end` as the last op, longest first."""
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
    name: str | None = None
    operands: tuple[Pattern, ...] = ()
    module_types: tuple[type, ...] = ()
    is_consumed: bool = True

    def __call__(self, name: str) -> "OpPattern":
        return replace(self, name=name)

    def where(self, test: Callable[[Op], bool]) -> "OpPattern":
        """Match only the ops that also pass `test`."""
        return replace(self, test=lambda op: self.test(op) and test(op))

    def of(self, *operands: Pattern) -> "OpPattern":
        """Match the operands too. Those of an add or a mul match in either order."""
        return replace(self, operands=tuple(map(_checked, operands)))

    def atoms(self) -> list["OpPattern"]:
        return [self, *(atom for operand in self.operands for atom in operand.atoms())]

    def fits(self, end: Op) -> Iterator[Found]:
        if not self.test(end):
            return
        sources = tuple(source for source in end.operands if isinstance(source, fx.Node))
        own = Found({self.name: end} if self.name else {}, (end,) if self.is_consumed else (), sources)
        if not self.operands:
            yield own
        elif len(sources) == len(self.operands):
            for order in (sources, sources[::-1]) if end.kind in ("add", "mul") else (sources,):
                choices = (pattern.fits(end.at(node)) for pattern, node in zip(self.operands, order, strict=True))
                for parts in itertools.product(*choices):
                    whole: Found | None = own
                    for part in reversed(parts):
                        whole = whole and whole.joined(part)
                    if whole:
                        yield whole


@dataclass(frozen=True)
class _Pair(Pattern):
    first: Pattern
    second: Pattern

    def atoms(self) -> list[OpPattern]:
        return self.first.atoms() + self.second.atoms()


class _Chain(_Pair):
    def fits(self, end: Op) -> Iterator[Found]:
        for later in self.second.fits(end):
            for node in later.feeds:
                yield from filter(None, map(later.joined, self.first.fits(end.at(node))))


class _Either(_Pair):
    def fits(self, end: Op) -> Iterator[Found]:
        yield from self.first.fits(end)
        yield from self.second.fits(end)


class _Nothing(Pattern):
    def fits(self, end: Op) -> Iterator[Found]:
        yield Found(feeds=(end.node,))

    def atoms(self) -> list[OpPattern]:
        return []


def optional(pattern: Pattern) -> Pattern:
    """`pattern` if it is there. Its captures are None when it is not."""
    return _checked(pattern) | _Nothing()


def op(*spellings: Any) -> OpPattern:
    """Any of these module types, functions or method names, and the other spellings of the same operations."""
    known = {same for spelling in spellings for same in same_operation(spelling)}
    types = tuple(spelling for spelling in spellings if isinstance(spelling, type))
    return OpPattern(lambda found: found.spelling in known, module_types=types)


def _of_kind(*kinds: str) -> OpPattern:
    return OpPattern(lambda found: found.kind in kinds)


def _combines_tensors(found: Op) -> bool:
    """Not arithmetic on sizes, token ids or literals, and not `add(..., alpha=2)`."""
    operands = found.operands
    are_nodes = len(operands) == 2 and all(isinstance(operand, fx.Node) for operand in operands)
    if not are_nodes or found.node.kwargs.keys() - {"input", "other"}:
        return False
    return all(found.at(operand).is_float or "dtype" not in operand.meta for operand in operands)


conv = _of_kind("conv")
"""A conv of 1 to 3 dimensions, transposed or not."""
linear = _of_kind("linear")
layer = OpPattern(lambda found: found.is_layer)
batch_norm = _of_kind("batch_norm")
relu = _of_kind("relu")
activation = _of_kind(*ACTIVATIONS)
add = _of_kind("add").where(_combines_tensors)
"""The sum of two float tensors."""
mul = _of_kind("mul").where(_combines_tensors)
value = OpPattern(lambda _: True, is_consumed=False)
"""Any value. It stays outside the match; one name used twice means the same node."""
